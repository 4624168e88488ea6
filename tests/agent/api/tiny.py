"""A small random model that takes all that the API offers."""

from tests.parity.tiny import save_model

# It has tools in Hermes' format, and thinks only if it is told to, since a random model would never stop.
TEMPLATE = (
    "{{ bos_token }}{% if tools %}<|turn|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n"
    "<think>\n{% if not enable_thinking %}</think>\n{% endif %}{% endif %}"
)


def save_tiny(folder, context_tokens):
    save_model("granite", folder, max_position_embeddings=context_tokens)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
