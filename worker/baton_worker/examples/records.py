"""Turns a record, in any of the layouts that people use, into a conversation. Pure."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from baton_contract.worker_pb2 import Conversation, Message, Tool, ToolCall

_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "user", "query")
_CONTEXTS = ("input", "context")
_ANSWERS = ("completion", "output", "response", "answer", "assistant")
_WEIGHTS = ("weight", "train", "training")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
# What a byte that is not UTF-8 was read as, and half of a pair of escapes.
_SURROGATE = re.compile("[\ud800-\udfff]")


class Fault(Exception):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.cause = cause  # follows the number of a line, and ends with the remedy
        self.line = line


@dataclass
class Record:
    layout: str = ""
    is_pair: bool = False  # one prompt and its answer, which needs no chat template
    conversation: Conversation = field(default_factory=Conversation)
    taught: list[int] = field(default_factory=list)  # which of its messages count towards the loss
    unused: set[str] = field(default_factory=set)  # the names of fields


def plain_name(name: str) -> str:
    return "_".join(name.replace("\ufeff", "").casefold().split())


def has_example(names: Iterable[str]) -> bool:
    found = set(names)
    return bool(found & {*_TURNS} or (found & {*_PROMPTS, "input"} and found & {*_ANSWERS}))


class _Fields:
    """An object's fields, whatever their case. One that is null or empty counts as absent."""

    def __init__(self, value: Any, subject: str) -> None:
        if not isinstance(value, dict):
            raise Fault(f"{subject} must be a JSON object, in braces.")
        self.names = [plain_name(name) for name in value]
        if len(set(self.names)) < len(value):
            raise Fault(f"{subject} has two fields whose names differ only in case. Keep one.")
        self.left = {plain_name(name): each for name, each in value.items() if each not in (None, "", [])}

    def take(self, *names: str) -> Any:
        found = [name for name in names if name in self.left]
        if len(found) > 1:
            raise Fault(f"it has both {found[0]!r} and {found[1]!r}, and either could be meant. Keep one.")
        return self.left.pop(found[0]) if found else None

    def text(self, *names: str) -> str:
        name = next((name for name in names if name in self.left), "")
        return _text(self.take(*names), name)


def parse(value: Any) -> Record:
    fields, record = _Fields(value, "an example"), Record()
    if not has_example(fields.names):
        raise Fault(
            f"it has {', '.join(map(repr, fields.names[:8])) or 'no fields'}, and an example needs 'messages', "
            "'conversations', 'prompt' and 'completion', or 'instruction' and 'output'."
        )
    if system := fields.text("system", "system_prompt"):
        record.conversation.messages.add(role="system", content=system)
    if fields.left.keys() & _TURNS:
        record.layout = "chats" if "messages" in fields.left else "ShareGPT conversations"
        _add_turns(record, _listed(fields.take(*_TURNS), "the messages"))
    else:
        record.layout = "Alpaca records" if "instruction" in fields.names else "prompts and completions"
        _add_pair(record, fields)
    record.conversation.tools.extend(map(_tool, _listed(fields.take("tools", "functions") or [], "tools")))
    for name, mark in fields.left.items():
        # A label of 0 is often only a class.
        if mark is False if name == "label" else name in _WEIGHTS and str(mark).lower() in ("0", "0.0", "false"):
            raise Fault(f"its {name!r} says that it is not to be learnt, and Baton learns every example. Delete it.")
    record.unused.update(fields.left)
    if not record.taught:
        raise Fault("it has no assistant's message to learn from. Add one, or delete the example.")
    if not any(message.role == "user" for message in record.conversation.messages[: record.taught[0]]):
        raise Fault("its first answer follows no user's message. Add one, or give that answer a weight of 0.")
    return record


def _add_pair(record: Record, fields: _Fields) -> None:
    for pair in _listed(fields.take("history") or [], "history"):
        if not (isinstance(pair, list) and len(pair) == 2):
            raise Fault("history must be a list of [prompt, answer] pairs.")
        _add_turns(record, [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}])
    prompt, answer = fields.take(*_PROMPTS), fields.take(*_ANSWERS)
    if isinstance(prompt, list) and isinstance(answer, list) and not all(map(_is_text_part, prompt)):
        _add_turns(record, prompt)
        record.taught.clear()
        _add_turns(record, answer)
        return
    prompt = "\n\n".join(filter(None, [_text(prompt, "the prompt"), fields.text(*_CONTEXTS)]))
    record.is_pair = not record.conversation.messages
    _add_turns(record, [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])


def _add_turns(record: Record, turns: list[Any]) -> None:
    messages = record.conversation.messages
    for turn in turns:
        fields = _Fields(turn, "each message")
        message = _message(fields)
        if (weight := fields.take(*_WEIGHTS, "label")) not in (None, 0, 1):
            raise Fault("a message's weight must be 0 or 1.")
        if message.role == "user" and not message.content.strip():
            raise Fault("its prompt is empty. Fill it in, or delete the example.")
        if message.role == "assistant" and weight != 0:
            if not (message.content.strip() or message.tool_calls):
                raise Fault("its answer is empty. Fill it in, or delete the example.")
            record.taught.append(len(messages))
        messages.append(message)
        record.unused.update(fields.left)


def _message(fields: _Fields) -> Message:
    role = plain_name(fields.text("role", "from"))
    if role not in _ROLES:
        raise Fault(f"a message has the role {role[:40]!r}. It must be system, user, assistant or tool.")
    content = fields.text("content", "value")
    calls = _listed(fields.take("tool_calls") or [], "tool_calls")
    if call := fields.take("function_call"):
        calls.append(call)
    if role == "function_call":
        calls, content = _listed(content if content.lstrip().startswith("[") else f"[{content}]", role), ""
    return Message(
        role=_ROLES[role],
        content=content,
        name=fields.text("name"),
        reasoning=fields.text("reasoning_content", "reasoning", "thinking"),
        tool_calls=map(_call, calls),
        tool_call_id=fields.text("tool_call_id"),
    )


def _function(value: Any, subject: str) -> _Fields:
    fields = _Fields(value, subject)
    if inner := fields.take("function"):
        fields.left |= _Fields(inner, subject).left
    if "name" not in fields.left:
        raise Fault(f"{subject} needs a name.")
    return fields


def _call(value: Any) -> ToolCall:
    fields = _function(value, "each tool call")
    return ToolCall(id=fields.text("id"), name=fields.text("name"), arguments=_object(fields, "arguments"))


def _tool(value: Any) -> Tool:
    fields = _function(value, "each tool")
    return Tool(
        name=fields.text("name"), description=fields.text("description"), parameters=_object(fields, "parameters")
    )


def _object(fields: _Fields, name: str) -> str:
    if not isinstance(value := _decoded(fields.take(name) or {}, name), dict):
        raise Fault(f"{name} must be a JSON object.")
    return _text(json.dumps(value, ensure_ascii=False), name) if value else ""


def _listed(value: Any, subject: str) -> list[Any]:
    if not isinstance(value := _decoded(value, subject), list):
        raise Fault(f"{subject} must be a list.")
    return value


def _decoded(value: Any, subject: str) -> Any:
    """A cell, or a field that was written as a string, holds its JSON as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise Fault(f"{subject} must be JSON ({error}).") from None


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _text(value: Any, subject: str) -> str:
    if isinstance(value, list) and all(map(_is_text_part, value)):
        value = "\n".join(part["text"] for part in value)
    if value is None or type(value) is int:
        return "" if value is None else str(value)
    if not isinstance(value, str):
        raise Fault(f"{subject} must be text, in quotes. Baton's models read no images or audio.")
    if _SURROGATE.search(value):
        raise Fault("it is not UTF-8. Save the file as UTF-8 (in a spreadsheet: CSV UTF-8).")
    return value
