"""Turns a conversation into a template's variables, with all that a client wrote disguised. Pure."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

from baton_contract.worker_pb2 import Conversation, Message, Tool, ToolCall
from baton_worker.engine.chat.formats import CallFormat, Layout
from baton_worker.engine.chat.probing import ToolSupport
from baton_worker.engine.refusal import Refused
from baton_worker.engine.template import ChatTemplate

type Turn = dict[str, Any]

_RESERVED = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now", "range", "namespace"}


def offered_tools(conversation: Conversation) -> Sequence[Tool]:
    """A model that saw tools would call them, so it is shown none that it may not call."""
    return [] if conversation.tool_choice == Conversation.TOOL_CHOICE_NONE else conversation.tools


def involves_tools(conversation: Conversation) -> bool:
    return bool(offered_tools(conversation)) or any(
        message.tool_calls or message.role == "tool" for message in conversation.messages
    )


def template_variables(conversation: Conversation, template: ChatTemplate, support: ToolSupport | None) -> Turn:
    further = json_object(conversation.template_variables or "{}", "chat_template_kwargs", "chat_template_kwargs")
    for name in further:
        if name in _RESERVED or name.endswith("_token"):
            raise Refused(f"chat_template_kwargs cannot set {name!r}. Leave it out.", param="chat_template_kwargs")
    turns = [_turn(message, template) for message in conversation.messages]
    tools = [template.disguise(_described(tool)) for tool in offered_tools(conversation)]
    return {
        **template.disguise(further),
        "messages": _fitted(turns, support) if support else turns,
        "tools": tools or None,
    }


def json_object(text: str, subject: str, param: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refused(f"{subject} must be JSON: {error}", param=param) from None
    if not isinstance(value, dict):
        raise Refused(f"{subject} must be a JSON object.", param=param)
    return value


def _described(tool: Tool) -> Turn:
    text = tool.parameters or '{"type": "object", "properties": {}}'
    parameters = json_object(text, f"The parameters of the tool {tool.name!r}", "tools")
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def _turn(message: Message, template: ChatTemplate) -> Turn:
    optional = {
        "name": message.name,
        "tool_calls": [_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
        # gpt-oss's name for it. Its template objects to a call that has both this and content.
        "thinking": "" if message.tool_calls and message.content else message.reasoning,
    }
    turn: Turn = template.disguise({"role": message.role} | {key: value for key, value in optional.items() if value})
    return turn | {"content": template.disguise(message.content, may_think=message.role == "assistant")}


def _call(call: ToolCall) -> Turn:
    try:
        arguments = json.loads(call.arguments or "{}")
    except ValueError:
        arguments = call.arguments  # the model may have written them so, and is then told what was wrong
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _fitted(turns: list[Turn], support: ToolSupport) -> list[Turn]:
    """Calls and results, as this template and its model expect them."""
    form, names = support.format, {}
    if support.calls_written == 1:
        turns = list(_one_call_at_a_time(turns))
    for turn in turns:
        for call in turn.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
            call["id"] = _id(call["id"], form)
        if turn["role"] == "tool":
            answered = turn.get("tool_call_id", "")
            turn.setdefault("name", names.get(answered, ""))
            turn.update(role=form.result_role, tool_call_id=_id(answered, form))
        if not support.calls_written and (calls := turn.pop("tool_calls", None)):
            turn["content"] += _written([call["function"] for call in calls], form)
    return turns


def _one_call_at_a_time(turns: list[Turn]) -> Iterator[Turn]:
    """Each call becomes a turn of its own, followed by its result."""
    waiting = turns[::-1]
    while waiting:
        turn = waiting.pop()
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield turn
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        for call in calls:
            yield turn | {"tool_calls": [call]}
            turn = {"role": turn["role"], "content": ""}
            if result := next((each for each in results if each.get("tool_call_id") == call["id"]), None):
                results.remove(result)
                yield result
        yield from results


def _id(given: str, form: CallFormat) -> str:
    return hashlib.sha256(given.encode()).hexdigest()[:9] if form.short_ids else given


def _written(functions: list[Turn], form: CallFormat) -> str:
    if form.layout is Layout.LISTED:
        return form.openers[0] + json.dumps(functions, ensure_ascii=False)
    return "\n".join(f"{form.openers[0]}\n{json.dumps(each, ensure_ascii=False)}\n{form.closer}" for each in functions)
