"""The routes, through the official SDK, against a real node that serves a small random model in three slices."""

import contextlib
import http.client
import json
import os
import re
import signal
from typing import Literal
from urllib.parse import urlsplit

import httpx
import openai
import pydantic
import pytest

from baton_agent.api.bodies import MAX_BODY_BYTES
from baton_agent.api.dispatch import MAX_WAITING
from tests.agent.api.tiny import TEMPLATE, save_tiny
from tests.harness import wait_for
from tests.oracle import Oracle
from tests.parity.tiny import BOS_ID
from tests.storing import serving_stored

# The SDK marks text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CONTEXT, PARALLEL = 4096, 2
HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello there 🙂"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 24}
ENDLESS = {"model": "tiny", "prompt": "Once", "max_tokens": CONTEXT, "ignore_eos": True}


class Paint(pydantic.BaseModel):
    colour: Literal["red", "grün", "青"]
    glossy: bool


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("api") / "tiny", CONTEXT)


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


@pytest.fixture(scope="module")
def node(folder):
    with serving_stored(folder, "--slices", 3, "--parallel", PARALLEL) as node:
        yield node


@pytest.fixture
def client(node):
    with node.client() as client:
        yield client


@pytest.fixture
def web(node):
    with httpx.Client(base_url=node.url, headers={"Authorization": f"Bearer {node.key}"}, trust_env=False) as web:
        yield web


def begin(node, body):
    """A request that has been sent, on a connection of its own."""
    connection = http.client.HTTPConnection(urlsplit(node.url).netloc)
    connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {node.key}"})
    return contextlib.closing(connection)


def sequences(node):
    return [part["sequences"] for part in node.deployment()["slices"]]


def test_a_chat_answer_and_its_usage_are_those_of_transformers(client, oracle):
    prompt = oracle.prompt(HELLO)
    answer = oracle.greedy(prompt, 24)
    reply = client.chat.completions.create(messages=HELLO, **GREEDY)
    assert reply.choices[0].message.content == oracle.text(answer)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(answer))
    assert reply.usage.total_tokens == len(prompt) + len(answer)


@pytest.mark.parametrize("seed", range(6))
def test_the_stream_helper_rebuilds_the_unstreamed_answer(client, seed):
    options = {"model": "tiny", "messages": HELLO, "seed": seed, "max_tokens": 40, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(stream_options={"include_usage": True}, **options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    counts = {"prompt_tokens", "completion_tokens", "total_tokens"}
    assert streamed.usage.model_dump(include=counts) == whole.usage.model_dump(include=counts)
    assert streamed.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason
    # What is cached or guessed decides the steps' shapes, and so the rounding.
    for ours, theirs in zip(streamed.choices[0].logprobs.content, whole.choices[0].logprobs.content, strict=True):
        for one, other in zip((ours, *ours.top_logprobs), (theirs, *theirs.top_logprobs), strict=True):
            assert (one.token, one.bytes) == (other.token, other.bytes)
            assert one.logprob == pytest.approx(other.logprob, abs=1e-4)


def test_a_returned_message_can_be_sent_back(client):
    first = client.chat.completions.create(messages=HELLO, **GREEDY)
    messages = [*HELLO, first.choices[0].message.model_dump(), {"role": "user", "content": "More"}]
    assert client.chat.completions.create(messages=messages, **GREEDY).usage.prompt_tokens > first.usage.prompt_tokens


def test_a_token_id_prompt_gives_the_logprobs_of_transformers(client, oracle):
    prompt = [40, 41, 99, 200]
    answer = oracle.greedy(prompt, 24)
    expected = oracle.logprobs(prompt, answer).topk(3).values
    choice = client.completions.create(prompt=prompt, logprobs=3, **GREEDY).choices[0]
    assert choice.text == oracle.text(answer)
    assert choice.logprobs.token_logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-4)
    for top, values in zip(choice.logprobs.top_logprobs, expected.tolist(), strict=True):
        assert list(top.values()) == pytest.approx(values, abs=1e-4)
    assert len(choice.logprobs.tokens) == len(choice.logprobs.text_offset) == len(answer)


def test_the_repetition_penalty_gives_the_text_of_transformers(client, oracle):
    prompt = [40, 41, 99, 200]
    expected = oracle.greedy(prompt, 24, repetition_penalty=3.0)
    assert expected != oracle.greedy(prompt, 24)
    reply = client.completions.create(prompt=prompt, extra_body={"repetition_penalty": 3}, **GREEDY)
    assert reply.choices[0].text == oracle.text(expected)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_each_filter_at_its_narrowest_is_greedy(client, narrow):
    greedy = client.completions.create(prompt="Hi", **GREEDY)
    hot = client.completions.create(prompt="Hi", extra_body=narrow, **GREEDY | {"temperature": 2})
    assert hot.choices[0].text == greedy.choices[0].text


def test_a_seed_replays_and_another_seed_differs(client):
    def sample(seed):
        return client.completions.create(model="tiny", prompt="Hi", seed=seed).choices[0].text

    assert sample(-5) == sample(-5) != sample(6)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_a_negative_penalty_makes_the_answer_repeat_itself(web, penalty):
    def distinct(value):
        body = ENDLESS | {"max_tokens": 60, "seed": 1, "logprobs": 0, penalty: value}
        return len(set(web.post("/v1/completions", json=body).json()["choices"][0]["logprobs"]["tokens"]))

    assert distinct(-2) < distinct(2)


def test_a_stop_string_ends_the_answer_before_it(client):
    options = {"model": "tiny", "prompt": "Hi", "seed": 3, "max_tokens": 40, "extra_body": {"ignore_eos": True}}
    text = client.completions.create(**options).choices[0].text
    stop = text[20:23]
    chunks = list(client.completions.create(stop=stop, stream=True, **options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_an_answer_ends_with_length_when_the_context_is_full(web):
    reply = web.post("/v1/completions", json=ENDLESS | {"prompt": [9] * (CONTEXT - 3)}).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["total_tokens"]) == ("length", CONTEXT)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_a_400_with_both_numbers(client, stream):
    with pytest.raises(openai.BadRequestError, match=f"5000 tokens.* {CONTEXT} tokens") as refusal:
        client.completions.create(model="tiny", prompt=[9] * 5000, stream=stream)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")


def test_the_parsing_helpers_get_valid_objects_from_a_random_model(client):
    options = {"model": "tiny", "messages": HELLO, "response_format": Paint, "seed": 1, "n": 4, "max_tokens": 99}
    whole = [choice.message.parsed for choice in client.chat.completions.parse(**options).choices]
    with client.chat.completions.stream(**options) as stream:
        assert [choice.message.parsed for choice in stream.get_final_completion().choices] == whole
    assert {type(paint) for paint in whole} == {Paint}

    options = {"model": "tiny", "instructions": HELLO[0]["content"], "input": HELLO[1]["content"], "text_format": Paint}
    with client.responses.stream(extra_body={"seed": 1}, **options) as stream:
        assert stream.get_final_response().output_parsed == whole[0]
    assert client.responses.parse(extra_body={"seed": 1}, **options).output_parsed == whole[0]


def test_a_json_object_is_one_even_if_the_model_would_rather_write_a_list(client, oracle):
    bias = dict.fromkeys(oracle.tokenizer.convert_tokens_to_ids(["[", "}"]), 100)
    options = {"response_format": {"type": "json_object"}, "logit_bias": bias}
    assert (
        json.loads(client.chat.completions.create(messages=HELLO, **GREEDY, **options).choices[0].message.content) == {}
    )


def test_a_schema_that_cannot_be_enforced_is_a_400_that_names_the_keyword(client):
    schema = {"name": "set", "schema": {"type": "array", "uniqueItems": True}}
    with pytest.raises(openai.BadRequestError, match="uniqueItems") as refusal:
        client.responses.create(model="tiny", input="Hi", text={"format": {"type": "json_schema"} | schema})
    assert refusal.value.param == "text.format"


def test_a_required_call_is_valid_and_its_result_reaches_the_next_turn(client, web, oracle):
    tools = [openai.pydantic_function_tool(Paint)]
    options = {"model": "tiny", "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    whole = client.chat.completions.parse(messages=HELLO, seed=2, **options).choices[0]
    with client.chat.completions.stream(messages=HELLO, seed=2, **options) as stream:
        streamed = stream.get_final_completion().choices[0]
    (item,) = client.responses.parse(input=HELLO, extra_body={"seed": 2}, **options).output
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, whole.message.content, type(item.parsed_arguments)) == ("tool_calls", None, Paint)
    assert call.function.parsed_arguments == streamed.message.tool_calls[0].function.parsed_arguments
    assert call.function.parsed_arguments == item.parsed_arguments

    messages = [*HELLO, whole.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "It is dry."}]
    tokens = web.post("/tokenize", json={"messages": messages, "tools": tools}).json()["tokens"]
    assert f'"colour": "{item.parsed_arguments.colour}"' in oracle.text(tokens)
    assert "tool\nIt is dry." in oracle.text(tokens)
    assert client.chat.completions.create(messages=messages, tools=tools, **GREEDY).usage.prompt_tokens == len(tokens)


def test_thinking_is_kept_apart_when_the_template_is_told_to_think(client):
    thinks = {"chat_template_kwargs": {"enable_thinking": True}}
    message = client.chat.completions.create(messages=HELLO, extra_body=thinks, **GREEDY).choices[0].message
    assert (bool(message.reasoning_content), message.content) == (True, "")
    options = {"model": "tiny", "input": HELLO, "temperature": 0, "max_output_tokens": GREEDY["max_tokens"]}
    (thought,) = client.responses.create(reasoning={"effort": "low"}, **options).output
    assert thought.content[0].text == message.reasoning_content


def test_choices_differ_replay_and_count_their_prompt_once(client):
    options = {"model": "tiny", "prompt": "Hi", "seed": 4, "max_tokens": 8, "extra_body": {"ignore_eos": True}}
    one, five = client.completions.create(**options), client.completions.create(n=5, **options)
    streamed = [""] * 5
    for chunk in client.completions.create(n=5, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in five.choices] == streamed
    assert (len(set(streamed)), streamed[0]) == (5, one.choices[0].text)
    assert (five.usage.prompt_tokens, five.usage.completion_tokens) == (one.usage.prompt_tokens, 40)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echoed_batch_has_the_logprobs_of_transformers(client, oracle, max_tokens):
    prompts = [[40, 41, 99, 200], [7], list(range(20, 90))]
    reply = client.completions.create(prompt=prompts, echo=True, logprobs=1, **GREEDY | {"max_tokens": max_tokens})
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        scored = prompt[1:] + (oracle.greedy(prompt, 1) if max_tokens else [])
        expected = oracle.logprobs(prompt[:1], scored)
        assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(
            expected[range(len(scored)), scored].tolist(), abs=1e-4
        )
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        assert best == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)


def test_an_echos_offsets_point_into_its_text(client, oracle):
    bias = {oracle.tokenizer.convert_tokens_to_ids("z"): 100}
    choice = client.completions.create(prompt="in the", echo=True, logprobs=0, logit_bias=bias, **GREEDY).choices[0]
    assert choice.text == "in the" + "z" * GREEDY["max_tokens"]
    assert choice.logprobs.tokens[:4] == ["<|bos|>", "in", " the", "z"]
    assert choice.logprobs.text_offset[:5] == [0, 0, 2, 6, 7]


def test_the_prompt_that_spoils_a_batch_is_named(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(prompt=[[9], [9], [9999]], n=2, **GREEDY)
    assert refusal.value.param == "prompt[2]"


def test_the_tokenizer_is_that_of_transformers(web, oracle):
    text = "the 猫<|end|>"
    tokens = web.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"]
    assert [BOS_ID, *tokens] == web.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert tokens == oracle.tokenizer.encode(text, add_special_tokens=False)
    assert web.post("/detokenize", json={"model": "tiny", "tokens": tokens}).json() == {"prompt": text}
    assert web.post("/tokenize", json={"messages": HELLO}).json()["tokens"] == oracle.prompt(HELLO)
    info = web.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"], info["model_max_length"]) == ("<|eos|>", TEMPLATE, CONTEXT)


def test_the_description_has_every_route_and_no_loose_reference(web):
    description = web.get("/openapi.json")
    assert {"/v1/chat/completions", "/v1/responses", "/tokenize"} <= description.json()["paths"].keys()
    referred = set(re.findall(r'"#/components/schemas/(.*?)"', description.text))
    assert "ChatRequest._Message" in referred <= description.json()["components"]["schemas"].keys()


def test_models_are_listed_and_an_unknown_one_is_named(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match=r"gpt-4.*Deployed: tiny"):
        client.chat.completions.create(model="gpt-4", messages=HELLO)


@pytest.mark.parametrize("authorization", ["", "Bearer", "Bearer wrong", "Bearer é".encode()])
def test_every_route_but_health_requires_the_key(web, authorization):
    headers = {"Authorization": authorization}
    assert web.get("/health", headers=headers).status_code == 200
    for method, path in [("GET", "/v1/models"), ("POST", "/v1/completions"), ("POST", "/health"), ("GET", "/nothing")]:
        reply = web.request(method, path, headers=headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (401, "invalid_api_key")


def test_every_error_has_the_shape_of_openai(web):
    for status, reply in [
        (404, web.get("/v1/nothing")),
        (405, web.get("/v1/completions")),
        (400, web.post("/v1/completions", content=b"{")),
        (413, web.post("/v1/completions", content=b" " * (MAX_BODY_BYTES + 1))),
    ]:
        assert (reply.status_code, set(reply.json()["error"])) == (status, {"message", "type", "param", "code"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_is_freed_on_every_slice(node, stream):
    wait_for(lambda: sequences(node) == [0, 0, 0])
    steps = node.deployment()["slices"][0]["steps"]
    with begin(node, ENDLESS | {"stream": stream}):
        wait_for(lambda: sequences(node) == [1, 1, 1])
    wait_for(lambda: sequences(node) == [0, 0, 0])
    assert node.deployment()["slices"][0]["steps"] - steps < CONTEXT - 10, "it ran to its end"


def test_waiting_streams_get_keep_alives_and_a_full_queue_answers_429(node, client):
    with contextlib.ExitStack() as connections:
        replies = []
        while not replies or replies[-1].status == 200:
            assert len(replies) < 2 * MAX_WAITING
            replies.append(connections.enter_context(begin(node, ENDLESS | {"stream": True})).getresponse())
            connections.callback(replies[-1].close)
        *accepted, refused = replies
        assert len(accepted) >= PARALLEL + MAX_WAITING
        assert (refused.status, json.load(refused)["error"]["code"]) == (429, "queue_full")
        assert int(refused.getheader("Retry-After")) > 0
        assert accepted[-1].readline() == b": keep-alive\n"
    wait_for(lambda: sequences(node) == [0, 0, 0])
    assert client.completions.create(prompt="Hi", **GREEDY).usage.completion_tokens


def test_constrained_choices_and_their_echo_go_on_when_a_slice_is_killed(node, client):
    schema = {"type": "array", "items": {"enum": ["red", "青"]}, "minItems": 40, "maxItems": 40}
    options = {"model": "tiny", "prompt": "List:", "echo": True, "n": PARALLEL + 1, "seed": 1, "max_tokens": CONTEXT}
    format_ = {"response_format": {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}}
    texts, victim = [""] * options["n"], node.pids()[-1]
    for number, chunk in enumerate(client.completions.create(stream=True, extra_body=format_, **options)):
        if number == 20:
            os.kill(victim, signal.SIGKILL)
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert victim not in node.pids() and node.deployment()["state"] == "ready", "the answer ended before the slice did"
    assert [len(json.loads(text.removeprefix("List:"))) for text in texts] == [40] * options["n"]
