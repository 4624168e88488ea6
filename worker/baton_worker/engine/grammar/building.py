"""Gives a request its grammar, or refuses it before anything is computed."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Any

from baton_contract.worker_pb2 import Conversation, GenerateRequest, Tool
from baton_worker.engine.chat.formats import Shape
from baton_worker.engine.chat.messages import json_object, offered_tools
from baton_worker.engine.confined.child import Exhausted, Failed, ask
from baton_worker.engine.grammar.rules import reply_rules
from baton_worker.engine.grammar.schemas import Unenforceable, for_llguidance
from baton_worker.engine.refusal import Refused

_NO_ARGUMENTS = '{"additionalProperties": false}'
_PLACE = re.compile(r"at (\d+)\(\d+\): (failed to compile JSON schema: )?")
# What follows llguidance's reason: the grammar's text, or advice that a client cannot take.
_REST = re.compile(r"(\n\s*\d+ \||\. Enable '|; consider making|<state>|<non-verbose/>).*", re.DOTALL)
# The keywords that its reasons leave unnamed.
_KEYWORDS = {
    "regex parse error|lookarounds": '"pattern"',
    "Resource|Pointer|Anchor|circular": '"$ref"',
    "(integer|float) range": '"minimum" or "maximum"',
    "NoExtension|no value": '"$ref" or another keyword that no value can meet',
    "multiple of": '"multipleOf"',
    "anyOf is empty": '"enum" or "anyOf"',
}


@dataclass(frozen=True)
class _Schema:
    rule: str
    value: dict[str, Any]
    subject: str
    param: str

    def refused(self, reason: object) -> Refused:
        return Refused(f"{self.subject} cannot be enforced: {reason}.", param=self.param, code="unsupported_schema")


def grammar_for(request: GenerateRequest, shape: Shape) -> str:
    """Empty if the answer is free. Raises Refused."""
    conversation, schemas = request.conversation, []
    must_call = conversation.tool_choice == Conversation.TOOL_CHOICE_REQUIRED
    tools = [tool for tool in offered_tools(conversation) if conversation.required_tool in ("", tool.name)]
    if must_call and not tools:
        raise Refused("tool_choice requires a tool that is not among the tools.", param="tool_choice")
    if not (must_call or request.json_schema or any(tool.strict for tool in tools)):
        return ""
    if request.json_schema and not must_call:
        schema = json_object(request.json_schema, "The schema", "response_format")
        schemas.append(_Schema("answer", schema, "The schema", "response_format"))
    rules = reply_rules(replace(shape, tools=tuple(tool.name for tool in tools)), must_call=must_call)

    def built(*, all_strict: bool) -> str:
        arguments = [_arguments(number, tool, all_strict or tool.strict) for number, tool in enumerate(tools)]
        return _tried(rules, schemas + arguments)

    if must_call and not all(tool.strict for tool in tools):
        # A forced call is of most use with the right arguments, but only a strict tool was promised them.
        try:
            return built(all_strict=True)
        except Refused:
            pass
    return built(all_strict=False)


def _arguments(number: int, tool: Tool, strict: bool) -> _Schema:
    subject = f"The parameters of the tool {tool.name!r}"
    value = json_object(tool.parameters or _NO_ARGUMENTS, subject, "tools") if strict else {}
    schema = _Schema(f"arguments_{number}", {"type": "object"} | value, subject, "tools")
    if schema.value["type"] != "object":
        raise schema.refused('their "type" must be "object"')
    return schema


def _tried(rules: list[str], schemas: list[_Schema]) -> str:
    lines = []
    for schema in schemas:
        try:
            lines.append(f"{schema.rule}: %json {for_llguidance(schema.value)}")
        except Unenforceable as objection:
            raise schema.refused(objection) from None
    grammar = "\n".join(lines + rules)
    try:
        _try(grammar)
    except Failed as failure:
        place = _PLACE.match(str(failure))
        if place and int(place[1]) <= len(schemas):
            raise schemas[int(place[1]) - 1].refused(_reason(str(failure)[place.end() :])) from None
        reason = _reason(str(failure))
        if isinstance(failure, Exhausted):
            reason += '. Make it smaller, and lower any large "minItems", "maxItems" or repeat in a "pattern"'
        raise replace(schemas[0], subject="A schema").refused(reason) from None
    return grammar


@functools.lru_cache(maxsize=8)
def _try(grammar: str) -> None:
    ask("trial", grammar)


def _reason(objection: str) -> str:
    reason = " ".join(_REST.sub("", objection).split())[:400]
    keywords = next((named for sign, named in _KEYWORDS.items() if re.search(sign, reason)), None)
    return f"{keywords}: {reason}" if keywords else reason
