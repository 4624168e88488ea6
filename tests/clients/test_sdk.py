from typing import Literal

import openai
import pydantic
import pytest

GREEDY = {"model": "model", "temperature": 0}
CAPITAL = "What is the capital of France?"
WEATHER = "What is the weather in Oslo now?"


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    continent: Literal["Asia", "Europe", "Africa"]


class Weather(pydantic.BaseModel):
    """Gets the current weather in a city."""

    city: str


def user(text):
    return [{"role": "user", "content": text}]


def test_the_helpers_stream_text_and_parse_a_schema(node):
    client = node.client(_strict_response_validation=True)
    with client.chat.completions.stream(messages=user(CAPITAL), max_tokens=30, **GREEDY) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    with client.responses.stream(input=CAPITAL, max_output_tokens=30, **GREEDY) as stream:
        assert "Paris" in text == stream.get_final_response().output_text
    parsed = client.chat.completions.parse(messages=user(CAPITAL), response_format=Capital, **GREEDY)
    assert parsed.choices[0].message.parsed.city == "Paris"
    assert client.responses.parse(input=CAPITAL, text_format=Capital, **GREEDY).output_parsed.city == "Paris"


def test_a_model_with_no_tools_says_so(node):
    with pytest.raises(openai.BadRequestError, match="tool") as refusal:
        node.client().chat.completions.create(
            messages=user(WEATHER), tools=[openai.pydantic_function_tool(Weather)], **GREEDY
        )
    assert refusal.value.param == "tools"


def test_a_chat_calls_a_tool_and_uses_its_result(tool_node):
    client = tool_node.client(_strict_response_validation=True)
    options = GREEDY | {"tools": [openai.pydantic_function_tool(Weather)], "max_tokens": 60}
    with client.chat.completions.stream(messages=user(WEATHER), **options) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == Weather(city="Oslo")
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "clear"}'}
    answer = client.chat.completions.create(messages=[*user(WEATHER), message, result], **options)
    assert "17" in answer.choices[0].message.content


def test_a_response_calls_a_function_and_uses_its_output(tool_node):
    client = tool_node.client(_strict_response_validation=True)
    options = GREEDY | {"tools": [openai.pydantic_function_tool(Weather)], "max_output_tokens": 60}
    with client.responses.stream(input=WEATHER, **options) as stream:
        (call,) = stream.get_final_response().output
    assert call.parsed_arguments == Weather(city="Oslo")
    output = {"type": "function_call_output", "call_id": call.call_id, "output": '{"celsius": 17, "sky": "clear"}'}
    assert "17" in client.responses.parse(input=[*user(WEATHER), call, output], **options).output_text
