"""Finds out how a template deals with tools, by giving it some. Its source would say less: templates are programs."""

import re
from dataclasses import dataclass
from typing import Any

from baton_worker.engine.chat.formats import CALL_FORMATS, CallFormat
from baton_worker.engine.confined.child import Exhausted, Failed
from baton_worker.engine.refusal import Refused
from baton_worker.engine.template import ChatTemplate

# Words that no template has. The formats' signs call them "f" and "v".
_NAME, _VALUE, _SECOND_VALUE = "qzname", "qzvalue", "qzsecond"
_PARAMETERS = {"type": "object", "properties": {"k": {"type": "string", "description": "Any."}}, "required": ["k"]}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "Any.", "parameters": _PARAMETERS}}


@dataclass(frozen=True)
class ToolSupport:
    format: CallFormat
    # How many calls the template writes for one message: none, one, or two and so any number.
    calls_written: int


def probe(template: ChatTemplate) -> ToolSupport:
    """Raises Refused if the model cannot be given tools."""
    offered, one, two = (_rendered(template, values) for values in ([], [_VALUE], [_VALUE, _SECOND_VALUE]))
    if _NAME not in offered:
        raise Refused(
            "This model does not support tools: its chat template has no place for them. "
            "Leave out tools, tool calls and their results, or deploy a model that was trained to call tools.",
            param="tools",
            code="tools_not_supported",
        )
    written = one.replace(_NAME, "f").replace(_VALUE, "v")
    for form in CALL_FORMATS:
        if re.search(form.sign, written) if _VALUE in one else form.instruction and form.instruction in offered:
            return ToolSupport(form, (_VALUE in one) + (_VALUE in two and _SECOND_VALUE in two))
    raise Refused(
        "This model writes tool calls in a format that Baton cannot read. It reads those of Hermes and Qwen, "
        "Llama 3, Mistral, Granite and gpt-oss. Leave out tools, or deploy such a model.",
        param="tools",
        code="tools_not_supported",
    )


def _rendered(template: ChatTemplate, values: list[str]) -> str:
    """A conversation with a call for each value, less its white space. Nothing if the template objects to it."""
    calls = [
        {"id": f"{number:09}", "type": "function", "function": {"name": _NAME, "arguments": {"k": value}}}
        for number, value in enumerate(values)
    ]
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Hello."}]
    if calls:
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages += [{"role": "tool", "content": "Done.", "tool_call_id": call["id"], "name": _NAME} for call in calls]
    try:
        spans = template.render({"messages": messages, "tools": [_TOOL]})
    except Exhausted:
        raise
    except Failed:
        return ""
    return "".join("".join(span.text for span in spans).split())
