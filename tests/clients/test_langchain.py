import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI, OpenAI

from tests.clients.test_sdk import CAPITAL, WEATHER, Capital

both_apis = pytest.mark.parametrize("use_responses_api", [False, True])


@tool
def get_weather(city: str) -> dict:
    """Gets the current weather in a city."""
    return {"city": city, "celsius": 17, "sky": "clear"}


def connect(kind, node, **options):
    options = {"model": "model", "temperature": 0, "max_tokens": 60, "max_retries": 0, **options}
    return kind(base_url=f"{node.url}/v1", api_key=node.key, **options)


def streamed(model, messages):
    first, *others = model.stream(messages)
    assert others
    return sum(others, first)


@both_apis
def test_chat_streams_what_it_answers_and_gives_structured_output(node, use_responses_api):
    chat = connect(ChatOpenAI, node, use_responses_api=use_responses_api, stream_usage=True)
    whole, pieces = chat.invoke(CAPITAL), streamed(chat, CAPITAL)
    assert "Paris" in whole.text == pieces.text
    assert whole.usage_metadata["total_tokens"] == pieces.usage_metadata["total_tokens"]
    assert chat.with_structured_output(Capital).invoke(CAPITAL).city == "Paris"


@both_apis
def test_chat_calls_a_tool_and_uses_its_result(tool_node, use_responses_api):
    chat = connect(ChatOpenAI, tool_node, use_responses_api=use_responses_api).bind_tools([get_weather])
    messages = [HumanMessage(WEATHER)]
    messages.append(streamed(chat, messages))
    (call,) = messages[-1].tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Oslo"})
    assert "17" in chat.invoke([*messages, get_weather.invoke(call)]).text


def test_structured_output_can_come_through_a_named_function(tool_node):
    chat = connect(ChatOpenAI, tool_node).with_structured_output(Capital, method="function_calling")
    assert isinstance(chat.invoke(CAPITAL), Capital)


def test_the_completions_class_batches_and_streams(node):
    model = connect(OpenAI, node, max_tokens=4)
    prompts = ["The capital of France is", "One, two, three, four,"]
    france, counting = model.batch(prompts)
    assert "Paris" in france and "five" in counting
    assert "".join(model.stream(prompts[0])) == france
    choices = connect(OpenAI, node, max_tokens=4, n=2).generate(prompts).generations
    assert [[choice.text for choice in each] for each in choices] == [[france] * 2, [counting] * 2]
