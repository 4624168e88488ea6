import json

import llguidance
import pytest

from baton_contract.worker_pb2 import Conversation, GenerateRequest, Tool
from baton_worker.engine.confined.trial import LIMITS
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.refusal import Refused
from tests.worker.engine.talkers import TEMPLATES, Words, asking, tools

PROMPTS = Prompts(Words(TEMPLATES["hermes"]), 4096)
UNIQUE = json.dumps({"properties": {"a": {"uniqueItems": True}}})


def accepts(request, text, prompts=PROMPTS):
    grammar = prompts.prepare(request).grammar
    matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def following(schema):
    return GenerateRequest(text="x", json_schema=json.dumps(schema))


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"items": {"uniqueItems": True}}, "uniqueItems"),
        ({"not": {"type": "null"}}, "not"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "propertyNames": {"maxLength": 1}}, "propertyNames"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"not": {}, "x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "string", "format": "colour"}, "format"),
        ({"type": "string", "pattern": "(?=a)"}, '"pattern"'),
        ({"$ref": "other.json"}, r'"\$ref"'),
        ({"$ref": "#/$defs/missing"}, r'"\$ref"'),
        ({"enum": [2**53 + 1]}, '"enum"'),
        ({"enum": []}, '"enum"'),
        ({"type": "integer", "minimum": 2**53 + 1}, '"minimum"'),
        ({"minProperties": 2}, '"minProperties"'),
        ({"maximum": float("nan")}, "not finite"),
        ({"$ref": "#"}, r'"\$ref"'),
        ({"type": "array", "items": {"const": 1}, "minItems": 10**9}, '"minItems"'),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword(schema, named):
    with pytest.raises(Refused, match=named) as refused:
        PROMPTS.prepare(following(schema))
    assert refused.value.refusal.param == "response_format"
    assert not any(word in str(refused.value) for word in ("%json", "coerce"))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "-5", str(2**63)),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "date-time"}, '"2023-02-28T10:00:00Z"', '"1900-02-29T10:00:00Z"'),
        ({"properties": {"default": {"const": {"$schema": 1}}}}, '{"default": {"$schema": 1}}', '{"default": {}}'),
        ({"type": "array", "uniqueItems": False}, "[1, 1]", "[1,     1]"),
        ({"properties": {f"k{at}": {"type": "null"} for at in range(600)}}, '{"k7": null}', '{"k7": 1}'),
        ({"type": "object"}, "\n{}", "\n\n\n{}"),
    ],
)
def test_a_schema_means_what_it_means_to_a_validator_with_little_white_space(schema, valid, invalid):
    assert accepts(following(schema), valid)
    assert not accepts(following(schema), invalid)


def test_only_a_strict_tool_is_refused_for_its_schema():
    offered = [*tools(), Tool(name="odd", parameters=UNIQUE)]
    request = asking(tools=offered, tool_choice=Conversation.TOOL_CHOICE_REQUIRED)
    assert accepts(request, '<tool_call>{"name": "odd", "arguments": {"a": [1, 1]}}</tool_call>')
    request.conversation.tools[2].strict = True
    with pytest.raises(Refused, match=r"tool 'odd'.*uniqueItems"):
        PROMPTS.prepare(request)


def test_tools_that_are_neither_strict_nor_required_need_no_grammar():
    assert not PROMPTS.prepare(asking(tools=tools())).grammar


@pytest.mark.parametrize(
    ("style", "text", "allowed"),
    [
        ("thinking", "Any <tool text.", True),
        ("thinking", "<think>A <tool_call> would do.</think>No.", True),
        ("thinking", '<think>hm</think>\n\nSo <tool_call>{"name": "weather_now", "arguments": {}}</tool_call>', True),
        ("thinking", '<think>hm</think><tool_call>{"name": "weather", "arguments": {}}</tool_call>', False),
        ("thinking", 'So <tool_call>{"name": "weather", "arguments": {}}</tool_call>', False),
        ("granite", '<tool_call>[{"name": "weather", "arguments": {}}]', False),
        ("llama", "Use {braces}.", True),
        ("llama", '{"name": "weather_now", "parameters": {}}', True),
        ("llama", '\t{"name": "weather", "parameters": {}}', False),
        ("harmony", "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>final<|message|>No.", True),
    ],
)
def test_strict_tools_leave_text_free_and_no_way_to_a_wrong_call(style, text, allowed):
    assert accepts(asking(tools=tools(strict=True)), text, Prompts(Words(TEMPLATES[style]), 4096)) == allowed


@pytest.mark.parametrize("text", ['{"nation": 1}', '{"name": "weather_now", "parameters": {}}'])
def test_with_a_schema_and_tools_either_may_be_the_reply(text):
    request = asking(tools=tools())
    request.json_schema = json.dumps({"properties": {"nation": {"const": 1}}, "additionalProperties": False})
    assert accepts(request, text, Prompts(Words(TEMPLATES["llama"]), 4096))
