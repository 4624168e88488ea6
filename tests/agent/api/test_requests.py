import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_agent.api.attachments import Attachment
from baton_agent.api.bodies import MAX_NESTING, MAX_STRINGS_AND_CONTAINERS, MAX_VALUES, parse
from baton_agent.api.conversation import MAX_MESSAGES, MAX_SCHEMA_BYTES, MAX_TOOLS
from baton_agent.api.errors import ApiError
from baton_agent.api.requests import MAX_CHOICES, MAX_N, ChatRequest, CompletionRequest
from baton_agent.api.responses_request import ResponsesRequest

CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
BASES = {
    ChatRequest: CHAT,
    CompletionRequest: {"model": "m", "prompt": "hi"},
    ResponsesRequest: {"model": "m", "input": "hi"},
}
SCHEMA = {"type": "object", "properties": {"é": {"type": "string"}, "a": {"type": "integer"}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
TOOL, FLAT_TOOL = {"type": "function", "function": FUNCTION}, {"type": "function"} | FUNCTION
LARGE = {"description": "x" * MAX_SCHEMA_BYTES}


def body(kind, **changes):
    return parse(kind, json.dumps(BASES[kind] | changes).encode())


def choices(kind, template="", **changes):
    request = body(kind, **changes)
    prompts = request.prompts() if kind is CompletionRequest else [request.talk().for_worker({}, template)]
    return list(request.for_worker(prompts, "scope"))


def read(kind, **changes):
    (only,) = choices(kind, **changes)
    return only


def message(**fields):
    return {"messages": [{"role": "user", "content": "hi"} | fields]}


def chat_file(**file):
    return message(content=[{"type": "file", "file": file}])


def input_part(**part):
    return {"input": [{"role": "user", "content": [part]}]}


def tools(count, **fields):
    return [{"type": "function", "function": {"name": f"f{index}"} | fields} for index in range(count)]


@pytest.mark.parametrize(
    ("kind", "changes", "param"),
    [
        (ChatRequest, {"n": MAX_N + 1}, "n"),
        (ChatRequest, {"tools": [{"type": "function"}]}, "tools[0].function"),
        (ChatRequest, {"tools": [{"type": "custom", "custom": {}}]}, "tools[0].type"),
        (ChatRequest, {"tools": tools(1, name='a"b')}, "tools[0].function.name"),
        (ChatRequest, {"tools": [TOOL, TOOL]}, "tools"),
        (ChatRequest, {"tools": tools(MAX_TOOLS + 1)}, "tools"),
        (ChatRequest, {"tools": tools(9, **LARGE)}, "tools"),
        (ChatRequest, {"tools": tools(1, parameters=LARGE)}, "tools[0].function.parameters"),
        (ChatRequest, {"tool_choice": "required"}, "tool_choice"),
        (ChatRequest, {"tool_choice": "any"}, "tool_choice"),
        (ChatRequest, {"tools": [TOOL], "tool_choice": tools(1)[0]}, "tool_choice"),
        (ChatRequest, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
        (ChatRequest, {"functions": [FUNCTION]}, "functions"),
        (ChatRequest, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (ChatRequest, {"response_format": {"type": "json_object", "schema": {}}}, "response_format.schema"),
        (
            ChatRequest,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": LARGE}}},
            "response_format.json_schema.schema",
        ),
        (ChatRequest, {"logit_bias": {"5": 101}}, "logit_bias.5"),
        (ChatRequest, {"logit_bias": {"five": 1}}, "logit_bias.five.[key]"),
        (ChatRequest, {"verbosity": "low"}, "verbosity"),
        (ChatRequest, {"temprature": 0}, "temprature"),
        (ChatRequest, {"temperature": 2.5}, "temperature"),
        (ChatRequest, {"temperature": "0"}, "temperature"),
        (ChatRequest, {"max_tokens": 0}, "max_tokens"),
        (ChatRequest, {"max_tokens": 5, "max_completion_tokens": 6}, "max_tokens"),
        (ChatRequest, {"top_logprobs": 2}, "top_logprobs"),
        (ChatRequest, {"stop": ["x"] * 65}, "stop"),
        (ChatRequest, {"messages": []}, "messages"),
        (ChatRequest, message(role="tool"), "messages[0].tool_call_id"),
        (ChatRequest, message(content=None), "messages[0].content"),
        (ChatRequest, message(reasoning_content="x"), "messages[0].reasoning_content"),
        (ChatRequest, message(content=[{"type": "image_url", "image_url": {}}]), "messages[0].content[0].type"),
        (ChatRequest, message(role="assistant", tool_calls=[{}]), "messages[0].tool_calls[0].id"),
        (ChatRequest, chat_file(), "messages[0].content[0].file"),
        (ChatRequest, chat_file(file_id="a", file_data="YQ=="), "messages[0].content[0].file"),
        (ChatRequest, chat_file(file_data="https://files.invalid/a.pdf"), "messages[0].content[0]"),
        (CompletionRequest, {"max_tokens": 0}, "max_tokens"),
        (CompletionRequest, {"suffix": "x"}, "suffix"),
        (CompletionRequest, {"best_of": 3}, "best_of"),
        (CompletionRequest, {"prompt": ["a"] * (MAX_CHOICES // 2 + 1), "n": 2}, "prompt"),
        (CompletionRequest, {"prompt": ["a", [1]]}, "prompt"),
        (CompletionRequest, {"prompt": [1, -1]}, "prompt"),
        (ResponsesRequest, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (ResponsesRequest, {"store": True}, "store"),
        (ResponsesRequest, {"background": True}, "background"),
        (ResponsesRequest, {"conversation": "conv_1"}, "conversation"),
        (ResponsesRequest, {"truncation": "auto"}, "truncation"),
        (ResponsesRequest, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (ResponsesRequest, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        (ResponsesRequest, input_part(type="input_image", image_url="x"), "input[0].content[0].type"),
        (ResponsesRequest, input_part(type="input_file", file_url="x"), "input[0].content[0].file_url"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(kind, changes, param):
    with pytest.raises(ApiError) as refusal:
        read(kind, **changes)
    assert refusal.value.response().status_code == 400
    assert refusal.value.body["error"]["param"] == param
    assert str(refusal.value).startswith(f"{param}: ")


def test_a_response_and_a_chat_that_say_the_same_are_one_request():
    shared = {"seed": 1, "parallel_tool_calls": False, "chat_template_kwargs": {"a": 1}, "top_logprobs": 2}
    calls = [{"name": "f", "arguments": '{"a": 1}'}, {"name": "f", "arguments": ""}]
    chat = read(
        ChatRequest,
        messages=[
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "hi"},
            {
                "role": "assistant",
                "content": "Wait.",
                "reasoning_content": "Hm.",
                "tool_calls": [{"id": f"c{index}", "function": call} for index, call in enumerate(calls)],
            },
            {"role": "tool", "tool_call_id": "c0", "content": "7"},
            {"role": "assistant", "content": "Seven."},
        ],
        tools=[TOOL],
        tool_choice={"type": "function", "function": {"name": "f"}},
        response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}},
        max_tokens=5,
        logprobs=True,
        **shared,
    )
    assert chat == read(
        ResponsesRequest,
        instructions="Be brief.",
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": "hi"}]},
            {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            *({"type": "function_call", "call_id": f"c{index}"} | call for index, call in enumerate(calls)),
            {"type": "function_call_output", "call_id": "c0", "output": "7"},
            {"role": "assistant", "content": "Seven."},
        ],
        tools=[FLAT_TOOL],
        tool_choice={"type": "function", "name": "f"},
        text={"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}},
        max_output_tokens=5,
        **shared,
    )
    talk = chat.conversation
    assert (talk.tool_choice, talk.required_tool, talk.single_tool_call) == (talk.TOOL_CHOICE_REQUIRED, "f", True)
    assert [(call.id, call.arguments) for call in talk.messages[2].tool_calls] == [("c0", '{"a": 1}'), ("c1", "{}")]
    assert (talk.messages[2].reasoning, talk.messages[3].tool_call_id) == ("Hm.", "c0")
    assert (talk.template_variables, chat.cache_scope, chat.sampling.top_logprobs) == ('{"a":1}', "scope", 2)
    assert chat.json_schema == talk.tools[0].parameters
    assert list(json.loads(chat.json_schema)["properties"]) == ["é", "a"], "a model writes them in this order"


@pytest.mark.parametrize("prefix", ["", "data:application/pdf;base64,", "DATA:text/plain;charset=utf-8;BASE64,"])
def test_a_file_is_base64_with_or_without_a_data_url_and_line_ends(prefix):
    data = bytes(range(256))
    file = {"filename": "a.pdf", "file_data": prefix + base64.encodebytes(data).decode().replace("\n", "\r\n")}
    assert body(ChatRequest, **chat_file(**file)).talk().attachments == [
        Attachment("messages[0].content[0]", "a.pdf", data, None)
    ]
    assert body(ResponsesRequest, **input_part(type="input_file", **file)).talk().attachments[0].data == data


@pytest.mark.parametrize(
    ("template", "effort", "variables"),
    [
        ("{% if enable_thinking is false %}<think></think>", "none", '{"enable_thinking":false}'),
        ("{% elif thinking %}", "low", '{"thinking":true}'),
        ("{% if reasoning_effort is not defined %}", "high", '{"reasoning_effort":"high"}'),
        ("plain", "none", ""),
        ("plain", "low", None),
        ("<think>", "none", None),
    ],
)
def test_a_reasoning_effort_sets_what_the_template_reads_or_is_refused(template, effort, variables):
    if variables is None:
        with pytest.raises(ApiError, match="no setting for thinking"):
            read(ChatRequest, template=template, reasoning_effort=effort)
    else:
        assert (
            read(ChatRequest, template=template, reasoning_effort=effort).conversation.template_variables == variables
        )


def test_choices_have_their_own_seeds_and_the_first_has_the_requests():
    def seeds(**changes):
        return [choice.sampling.seed for choice in choices(CompletionRequest, prompt=["a", "a"], n=3, **changes)]

    assert seeds(seed=7)[:3] == seeds(seed=7)[3:]
    assert seeds(seed=7)[0] == 7
    assert len({*seeds(seed=7), *seeds(seed=8)}) == len(set(seeds())) == 6


def test_nesting_is_limited_and_brackets_in_text_do_not_count():
    def nested(depth):
        return json.loads("[" * depth + '"[[{{"' + "]" * depth)

    assert body(ChatRequest, metadata=nested(MAX_NESTING - 1))
    with pytest.raises(ApiError, match=f"limit of {MAX_NESTING}"):
        body(ChatRequest, metadata=nested(MAX_NESTING))


def test_a_number_that_json_cannot_give_back_is_refused():
    with pytest.raises(ApiError):
        parse(ChatRequest, json.dumps(CHAT | {"chat_template_kwargs": {"a": 7}}).replace("7", "1e999").encode())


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


KEYS = st.sampled_from(["role", "content", "type", "function", "name", "file", "format", "schema", "json_schema"])
WORDS = st.sampled_from(["user", "assistant", "function", "text", "file", "json_schema", "reasoning", "required"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner),
    max_leaves=4,
)
NAMES = sorted({name for kind in BASES for name in (*kind.model_fields, *kind.unimplemented)})


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from([*BASES]), st.sampled_from(NAMES), VALUES)
def test_any_value_of_any_parameter_is_taken_or_refused_by_name(kind, name, value):
    try:
        assert choices(kind, "{% if thinking %}", **{name: value})[0].WhichOneof("prompt")
    except ApiError as refusal:
        assert name in str(refusal) or "not valid JSON" in str(refusal)
