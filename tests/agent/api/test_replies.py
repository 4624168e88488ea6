"""What the SDK makes of answers that no random model would give. The SDK checks each object against its own types."""

from itertools import permutations

import openai
import pytest
from fastapi import APIRouter
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from starlette.testclient import TestClient

from baton_agent.api import prompting
from baton_agent.api.caller import identified
from baton_agent.api.openai import create_app
from baton_agent.api.replies import ChatReply
from baton_agent.api.requests import ChatRequest
from baton_agent.api.serving import Unavailable
from baton_contract import worker_pb2 as pb

HELLO = [{"role": "user", "content": "Hello"}]
CALLS = [("f", '{"a": "é"}'), ("g", "{}")]
CALLER = "key-7"


class Script:
    """A node with two models that both send these events, and which reads a file as its bytes or its id."""

    created, parallel = 0, 2

    def __init__(self, *events, name="m", requests=None):
        self.events, self.name, self.requests = events, name, [] if requests is None else requests

    def deployed(self):
        return [self, Script(*self.events, name="org/other", requests=self.requests)]

    async def generate(self, request):
        self.requests.append((self.name, request))
        for event in self.events:
            if isinstance(event, Exception):
                raise event
            yield event

    def routes(self):
        return APIRouter()

    async def text(self, attachment, caller):
        return f"<{attachment.file_id or attachment.data.decode()} for {caller}>"

    def client(self):
        self.web = TestClient(identified(create_app(self, self), CALLER), raise_server_exceptions=False)
        options = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.web.base_url}/v1", http_client=self.web, **options)


ACCEPTED = pb.GenerateEvent(accepted=pb.Accepted(prompt=[1, 2, 3]))


def delta(**fields):
    return pb.GenerateEvent(delta=pb.Delta(**fields))


def finished(reason=pb.Finished.REASON_STOP):
    return pb.GenerateEvent(finished=pb.Finished(reason=reason, completion_tokens=9, reasoning_tokens=4))


def thinking_and_calling(size):
    def pieces(text):
        return [text[start : start + size] for start in range(0, len(text), size)]

    events = [ACCEPTED, delta(), *(delta(reasoning=piece) for piece in pieces("Let me see."))]
    events += [delta(text=piece) for piece in pieces("One moment.")]
    for index, (name, arguments) in enumerate(CALLS):
        for number, piece in enumerate(pieces(arguments)):
            events.append(
                delta(tool_calls=[pb.ToolCallDelta(index=index, name="" if number else name, arguments=piece)])
            )
    return Script(*events, finished(pb.Finished.REASON_TOOL_CALLS))


@pytest.mark.parametrize("size", [1, 100])
def test_thinking_and_parallel_calls_come_whole_or_streamed_and_can_be_sent_back(size):
    client = (script := thinking_and_calling(size)).client()
    whole = client.chat.completions.create(model="m", messages=HELLO, n=2)
    with client.chat.completions.stream(model="m", messages=HELLO, n=2) as stream:
        streamed = stream.get_final_completion()
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens_details.reasoning_tokens) == (3, 8)
    assert len({call.id for choice in whole.choices for call in choice.message.tool_calls}) == 4
    for choice in (*whole.choices, *streamed.choices):
        assert choice.finish_reason == "tool_calls"
        for message in (choice.message, choice.message.model_dump()):
            client.chat.completions.create(model="m", messages=[*HELLO, message])
            back = script.requests[-1][1].conversation.messages[1]
            assert (back.reasoning, back.content) == ("Let me see.", "One moment.")
            assert [(call.name, call.arguments) for call in back.tool_calls] == CALLS
            assert all(len(call.id) == 9 and call.id.isalnum() for call in back.tool_calls)


@pytest.mark.parametrize("size", [1, 100])
def test_a_responses_items_come_whole_or_streamed_and_can_be_sent_back(size):
    client = (script := thinking_and_calling(size)).client()
    whole = client.responses.create(model="m", input=HELLO)
    with client.responses.stream(model="m", input=HELLO) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.reasoning_text.delta") == "Let me see."
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in streamed.output]
    for response in (whole, streamed):
        assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
        assert (response.status, response.usage.output_tokens_details.reasoning_tokens) == ("completed", 4)
        for output in (response.output, [item.model_dump() for item in response.output]):
            client.responses.create(model="m", input=[*HELLO, *output])
            _, back = script.requests[-1][1].conversation.messages
            assert (back.reasoning, back.content) == ("Let me see.", "One moment.")
            assert [(call.name, call.arguments) for call in back.tool_calls] == CALLS


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.lists(st.sampled_from(["reasoning", "text", "call", "arguments", "nothing"]), max_size=6))
def test_the_stream_helper_rebuilds_a_response_whose_pieces_come_in_any_order(kinds):
    events, calls = [], []
    for kind in kinds:
        if kind == "call":
            events.append(delta(tool_calls=[pb.ToolCallDelta(index=len(calls), name="f")]))
            calls.append("")
        elif kind == "arguments" and calls:
            events.append(delta(tool_calls=[pb.ToolCallDelta(index=len(calls) - 1, arguments="1")]))
            calls[-1] += "1"
        else:
            events.append(delta(**{kind: "x"} if kind in ("text", "reasoning") else {}))
    with Script(ACCEPTED, *events, finished()).client().responses.stream(model="m", input="Hello") as stream:
        response = stream.get_final_response()
    assert response.output_text == "x" * kinds.count("text")
    assert [item.arguments for item in response.output if item.type == "function_call"] == calls
    assert {item.status for item in response.output} == {"completed"}


def test_a_response_that_is_cut_short_says_so():
    client = Script(ACCEPTED, delta(text="a"), finished(pb.Finished.REASON_LENGTH)).client()
    last = list(client.responses.create(model="m", input="Hello", stream=True))[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.output_text, last.response.output[0].status) == ("a", "incomplete")


@pytest.mark.parametrize("ending", [[Unavailable("It is gone.", temporary=False)], []])
def test_a_stream_that_fails_or_merely_stops_raises_on_every_route(ending):
    client = Script(ACCEPTED, delta(text="a"), *ending).client()
    for create, prompt in [
        (client.chat.completions.create, {"messages": HELLO, "n": 3}),
        (client.responses.create, {"input": HELLO}),
    ]:
        with pytest.raises(openai.APIError, match=r"It is gone|before the answer was finished"):
            list(create(model="m", stream=True, **prompt))


@pytest.mark.parametrize(("theirs", "ours"), [("messages", "input"), ("response_format", "text.format")])
def test_a_refusal_of_a_response_names_its_own_parameter(theirs, ours):
    client = Script(pb.GenerateEvent(refusal=pb.Refusal(message="No.", param=theirs))).client()
    with pytest.raises(openai.BadRequestError) as refusal:
        client.responses.create(model="m", input="Hello", stream=True)
    assert refusal.value.param == ours


def test_files_become_text_in_their_places_for_their_caller(monkeypatch):
    client = (script := Script(ACCEPTED, finished())).client()
    parts = [{"type": "input_file", "file_id": "id"}, {"type": "input_text", "text": "and"}]
    parts.append({"type": "input_file", "file_data": "ZGF0YQ=="})
    client.responses.create(model="m", input=[{"role": "user", "content": parts}])
    ((_, request),) = script.requests
    assert request.conversation.messages[0].content == "<id for key-7>\nand\n<data for key-7>"
    assert request.cache_scope == CALLER

    with pytest.raises(openai.BadRequestError, match=f"{prompting.MAX_FILES} files"):
        client.responses.create(model="m", input=[{"role": "user", "content": parts[:1] * (prompting.MAX_FILES + 1)}])
    monkeypatch.setattr(prompting, "MAX_TEXT_BYTES", 20)
    with pytest.raises(openai.APIStatusError, match="over the limit"):
        client.responses.create(model="m", input=[{"role": "user", "content": parts}])


def test_among_several_models_the_tokenizer_is_never_guessed():
    (script := Script(ACCEPTED, pb.GenerateEvent(response=pb.Response(text="a")))).client()
    assert script.web.post("/detokenize", json={"tokens": [1]}).json()["error"]["param"] == "model"
    assert script.web.post("/models/org/other/detokenize", json={"tokens": [1]}).json() == {"prompt": "a"}
    assert script.web.post("/models/org/other/v1/completions", json={"model": "m", "prompt": [1]}).status_code == 400
    assert [name for name, _ in script.requests] == ["org/other"]


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_the_stream_helper_keeps_choices_apart_in_whatever_order_they_are_accepted(order):
    reply, helper = ChatReply(ChatRequest(model="m", messages=HELLO, n=3, stream=True)), ChatCompletionStreamState()
    for choice in order:
        for event in (ACCEPTED, delta(text=f"answer {choice}"), finished()):
            for chunk in reply.take(choice, event):
                helper.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    found = [(each.index, each.message.role, each.message.content) for each in helper.get_final_completion().choices]
    assert found == [(choice, "assistant", f"answer {choice}") for choice in range(3)]
