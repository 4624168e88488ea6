"""What real models are asked."""

from concurrent.futures import ThreadPoolExecutor

CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [{"role": "system", "content": "You repeat things."}, {"role": "user", "content": "\nSay: 🙂щ猫"}],
    [
        {"role": "user", "content": "Name a colour."},
        {"role": "assistant", "content": "Blue."},
        {"role": "user", "content": "Write a Python function that returns it."},
    ],
]


def streamed(node, messages, max_tokens):
    with node.client() as client:
        (model,) = client.models.list()
        chunks = client.chat.completions.create(
            model=model.id, messages=messages, temperature=0, max_tokens=max_tokens, stream=True
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def all_at_once(node, max_tokens):
    with ThreadPoolExecutor() as clients:
        return list(clients.map(lambda messages: streamed(node, messages, max_tokens), CONVERSATIONS))


def assert_same_answers(answers, oracle, max_tokens):
    assert answers == [oracle.reply(messages, max_tokens) for messages in CONVERSATIONS]
    assert "Paris" in answers[0]
