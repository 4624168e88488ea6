import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_agent.api.bodies import MAX_STRINGS_AND_CONTAINERS, MAX_VALUES, parse
from baton_agent.api.errors import ApiError
from baton_agent.api.requests import (
    MAX_MESSAGES,
    ChatRequest,
    CompletionRequest,
)

CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
COMPLETION = {"model": "m", "prompt": "hi"}
BASES = {ChatRequest: CHAT, CompletionRequest: COMPLETION}


def read(kind, **changes):
    return parse(kind, json.dumps(BASES[kind] | changes).encode()).for_worker()


def message(**fields):
    return {"messages": [{"role": "user", "content": "hi"} | fields]}


@pytest.mark.parametrize(
    ("kind", "changes", "param"),
    [
        (ChatRequest, {"n": 2}, "n"),
        (ChatRequest, {"tools": [{"type": "function"}]}, "tools"),
        (ChatRequest, {"tool_choice": "required"}, "tool_choice"),
        (ChatRequest, {"response_format": {"type": "json_object"}}, "response_format"),
        (ChatRequest, {"logit_bias": {"5": 1}}, "logit_bias"),
        (ChatRequest, {"reasoning_effort": "low"}, "reasoning_effort"),
        (ChatRequest, {"temprature": 0}, "temprature"),
        (ChatRequest, {"temperature": 2.5}, "temperature"),
        (ChatRequest, {"temperature": "0"}, "temperature"),
        (ChatRequest, {"max_tokens": 0}, "max_tokens"),
        (ChatRequest, {"max_tokens": 5, "max_completion_tokens": 6}, "max_tokens"),
        (ChatRequest, {"top_logprobs": 2}, "top_logprobs"),
        (ChatRequest, {"stop": ["x"] * 65}, "stop"),
        (ChatRequest, {"messages": []}, "messages"),
        (ChatRequest, message(role="tool"), "messages[0].role"),
        (ChatRequest, message(content=None), "messages[0].content"),
        (ChatRequest, message(content=[{"type": "image_url", "image_url": {}}]), "messages[0].content[0].type"),
        (ChatRequest, message(role="assistant", tool_calls=[{}]), "messages[0].tool_calls"),
        (CompletionRequest, {"echo": True}, "echo"),
        (CompletionRequest, {"suffix": "x"}, "suffix"),
        (CompletionRequest, {"best_of": 3}, "best_of"),
        (CompletionRequest, {"prompt": ["a", "b"]}, "prompt"),
        (CompletionRequest, {"prompt": [1, -1]}, "prompt"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(kind, changes, param):
    with pytest.raises(ApiError) as refusal:
        read(kind, **changes)
    assert refusal.value.response().status_code == 400
    assert refusal.value.body["error"]["param"] == param
    assert str(refusal.value).startswith(f"{param}: ")


def test_nulls_and_values_that_ask_for_nothing_change_nothing():
    idle = {"n": 1, "tools": [], "logit_bias": None, "user": "u", "top_p": None, "response_format": {"type": "text"}}
    assert read(ChatRequest, seed=1, **idle) == read(ChatRequest, seed=1)


def test_developer_messages_parts_and_returned_replies_are_understood():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    returned = {"role": "assistant", "content": "c", "refusal": None, "tool_calls": None, "annotations": []}
    wanted = read(ChatRequest, messages=[{"role": "developer", "content": parts}, returned])
    assert [(m.role, m.content) for m in wanted.conversation.messages] == [("system", "a\nb"), ("assistant", "c")]


def test_a_list_of_one_prompt_is_that_prompt():
    assert read(CompletionRequest, prompt=["hi"]).text == "hi"
    assert list(read(CompletionRequest, prompt=[[4, 5]]).token_ids.ids) == [4, 5]


def test_requests_without_a_seed_each_get_their_own():
    assert read(ChatRequest).sampling.seed != read(ChatRequest).sampling.seed


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"\xff", b"[" * 100_000, b'{"model": "\\ud800"}', b'{"model": "m", "temperature": NaN}']
)
def test_a_body_that_is_not_a_json_object_is_refused(body):
    with pytest.raises(ApiError, match="JSON"):
        parse(ChatRequest, body)


@pytest.mark.parametrize(
    ("value", "count"), [(0, MAX_VALUES), *((value, MAX_STRINGS_AND_CONTAINERS) for value in ("\\", [], {}))]
)
def test_a_body_of_too_many_values_is_refused_before_it_is_parsed(value, count):
    body = json.dumps(CHAT | {"user": "\\", "metadata": [value] * count}).encode() + b"not JSON"
    with pytest.raises(ApiError, match="over the limit") as refusal:
        parse(ChatRequest, body)
    assert refusal.value.response().status_code == 413


def test_the_limit_on_values_admits_the_longest_prompts_and_any_text():
    assert len(read(CompletionRequest, prompt=[7] * 2**20).token_ids.ids) == 2**20
    text = '\\"[{,' * MAX_VALUES
    assert read(CompletionRequest, prompt=text).text == text
    messages = message(name="n", content=[{"type": "text", "text": "hi"}])["messages"] * (MAX_MESSAGES // 2)
    assert len(read(ChatRequest, messages=messages).conversation.messages) == len(messages)


def test_a_body_saved_on_windows_is_read():
    body = json.dumps(CHAT, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert parse(ChatRequest, body).model == "m"


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "type"]), inner),
    max_leaves=4,
)
NAMES = sorted({*ChatRequest.model_fields, *CompletionRequest.model_fields, *ChatRequest.unimplemented})


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from([*BASES]), st.sampled_from(NAMES), VALUES)
def test_any_value_of_any_parameter_is_taken_or_refused_by_name(kind, name, value):
    try:
        assert read(kind, **{name: value}).WhichOneof("prompt")
    except ApiError as refusal:
        assert name in str(refusal) or "not valid JSON" in str(refusal)
