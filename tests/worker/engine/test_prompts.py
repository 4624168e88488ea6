import copy
import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_contract.worker_pb2 import Conversation, GenerateRequest, TokenIds
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.refusal import Refused
from tests.parity.tiny import BOS_ID, CONTROL_TOKENS, END_ID, TURN_ID

# Trims, tests, splits and quotes what it is given, as real templates do.
BUSY_TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.content == '' %}{% continue %}{% endif %}
  {% if message.role == 'assistant' %}
{% generation %}{{ message.content.split('</think>')[-1] | trim }}{% endgeneration %}<|end|>
  {% else %}
<|turn|>{{ {'said': message.content} | tojson }}{{ message.content | trim }}
  {%- endif %}
{% endfor %}
{% if tools is not none %}tools{% endif %}{% if add_generation_prompt %}<|turn|>{% endif %}"""


@pytest.fixture(scope="module")
def prompts(slices):
    def make(context_tokens=1024, **changes):
        tokenizer = copy.copy(slices[0].tokenizer)
        tokenizer.vocabulary = dataclasses.replace(tokenizer.vocabulary, **changes)
        return Prompts(tokenizer, context_tokens)

    return make


def chat(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def ask(messages):
    return GenerateRequest(conversation=Conversation(messages=messages))


def texts(*pieces):
    return st.lists(st.lists(st.sampled_from(pieces), max_size=6).map("".join), min_size=1, max_size=4)


@settings(derandomize=True, deadline=None, max_examples=80)
@given(
    texts("\n", " the", "t", "h", "é猫", "<", '"', "</think>", "{{ 7 }}", "~1~"), st.sampled_from([None, BUSY_TEMPLATE])
)
def test_ordinary_messages_give_the_ids_of_transformers(prompts, oracle, contents, template):
    messages = chat(*contents)
    expected = oracle.tokenizer.apply_chat_template(messages, add_generation_prompt=True, chat_template=template)
    encoder = prompts(chat_template=template) if template else prompts()
    assert encoder.encode(ask(messages)) == expected["input_ids"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(texts("<|end|>", "<|turn|>", "<|", "<", "|", "end|>", "end", "|>", " ", "x"))
def test_control_tokens_typed_in_messages_stay_text_even_across_messages(prompts, contents):
    encoder = prompts(chat_template="<|turn|>{% for m in messages %}{{ m.content | trim }}{% endfor %}<|end|>")
    first, *middle, last = encoder.encode(ask(chat(*contents)))
    assert (first, last) == (TURN_ID, END_ID)
    assert min(middle, default=999) >= len(CONTROL_TOKENS)
    assert b"".join(map(encoder.tokenizer.spelling, middle)).decode() == "".join(text.strip() for text in contents)


@pytest.mark.parametrize("wanted", [ask(chat("hi")), GenerateRequest(text="hi"), GenerateRequest(text="<|bos|>hi")])
def test_there_is_exactly_one_beginning_token(prompts, wanted):
    tokens = prompts().encode(wanted)
    assert (tokens[0], tokens.count(BOS_ID)) == (BOS_ID, 1)


def test_token_ids_are_taken_as_they_are(prompts):
    assert prompts().encode(GenerateRequest(token_ids=TokenIds(ids=[9, 271]))) == [9, 271]


def test_without_a_template_chat_is_refused_and_completions_work(prompts):
    with pytest.raises(Refused, match="no chat template"):
        prompts(chat_template=None).encode(ask(chat("hi")))
    assert len(prompts(chat_template=None).encode(GenerateRequest(text="hi"))) == 3


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "template failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_objects_or_misbehaves_is_a_refusal_with_its_reason(prompts, template, cause):
    with pytest.raises(Refused, match=cause):
        prompts(chat_template=template).encode(ask(chat("hi")))


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        (GenerateRequest(token_ids=TokenIds(ids=[9] * 200)), "200 tokens.* 128 tokens"),
        (GenerateRequest(token_ids=TokenIds(ids=[9] * 128)), "128 tokens.* 128 tokens"),
        (GenerateRequest(text="x" * 10_000_000), "about 10000000 tokens.* 128 tokens"),
        (ask(chat("x" * 10_000_000)), "about 10000001 tokens.* 128 tokens"),
        (GenerateRequest(token_ids=TokenIds(ids=[272])), "272.* 271"),
        (GenerateRequest(token_ids=TokenIds()), "no tokens"),
    ],
    ids=["long", "no room to answer", "huge text", "huge message", "unknown id", "empty"],
)
def test_a_prompt_that_cannot_run_is_refused_with_the_numbers(prompts, wanted, cause):
    with pytest.raises(Refused, match=cause):
        prompts(context_tokens=128).encode(wanted)
