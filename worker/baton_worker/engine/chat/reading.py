"""Takes a reply apart as it arrives: thinking, text and calls. Pure.

A call begins once it has named an offered tool and opened its arguments, which then stream as the model writes them.
Whatever looked like a call and did not get so far is text.
"""

import json
import re
from dataclasses import dataclass, field

from baton_contract.worker_pb2 import ToolCallDelta
from baton_worker.engine.chat.cursor import Cursor, Sink, Waiting
from baton_worker.engine.chat.formats import ARGUMENTS, CALL_ID, CHANNEL, END, MESSAGE, START, CallFormat, Layout, Shape

_ARGUMENT_KEYS = ("arguments", "parameters")
_KEYS = tuple(f'"{key}"' for key in ("name", "type", "id", *_ARGUMENT_KEYS))
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")


@dataclass
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class Reader:
    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._cursor = Cursor()
        self._parts = Parts()
        self._reading = self._channels() if shape.has_channels else self._reply()
        self.is_thinking = shape.is_thinking
        self.calls = 0
        self.is_complete = False  # whether the only call that is allowed has been made

    def feed(self, text: str, *, final: bool) -> Parts:
        self._cursor.text += text
        next(self._reading, None)
        if final:
            self._cursor.ended = True
            next(self._reading, None)
        parts, self._parts = self._parts, Parts()
        return parts

    def _think(self, text: str) -> None:
        self._parts.reasoning += text

    def _say(self, text: str) -> None:
        self._parts.text += text

    def _begin_call(self, name: str) -> None:
        self._parts.calls.append(ToolCallDelta(index=self.calls, name=name))
        self.calls += 1

    def _add_arguments(self, text: str) -> None:
        if not self._parts.calls:
            self._parts.calls.append(ToolCallDelta(index=self.calls - 1))
        self._parts.calls[-1].arguments += text

    def _reply(self) -> Waiting[None]:
        cursor, shape = self._cursor, self._shape
        if shape.thinking and (shape.is_thinking or (yield from cursor.sees_after_spaces(shape.thinking[0]))):
            opening, closing = shape.thinking
            self.is_thinking = True
            yield from cursor.skip(opening)
            yield from cursor.skip_spaces()
            yield from cursor.copy_until(self._think, closing)
            yield from cursor.skip(closing)
            self.is_thinking = False
            yield from cursor.skip_spaces()
        if shape.is_json:
            yield from cursor.skip_spaces()
        if shape.calls:
            yield from self._text_and_calls(shape.calls)
        else:
            yield from cursor.copy_until(self._say)

    def _text_and_calls(self, form: CallFormat) -> Waiting[None]:
        cursor, needs_opener = self._cursor, form.layout is not Layout.BARE
        while True:
            start, calls = cursor.at, self.calls
            opener = yield from cursor.skip(*form.openers)
            opened = cursor.at
            if opener or not needs_opener:
                yield from (self._named_call(form) if form.layout is Layout.NAMED else self._objects(form))
            needs_opener = True
            if self.calls == calls:
                cursor.at = opened
                self._say(cursor.text[start:opened])
                if not (yield from cursor.copy_until(self._say, *(() if self._shape.is_json else form.openers))):
                    return
            elif self._shape.single_call:
                self.is_complete = not cursor.ended
                return
            elif not (yield from cursor.has_more()):
                return

    def _objects(self, form: CallFormat) -> Waiting[None]:
        """Models mix the layouts up, so any of them is read: one object or several, in a list or not."""
        cursor, understood = self._cursor, None
        listed = form.layout is not Layout.BARE and (yield from cursor.skip("["))
        while (yield from self._object(form)):
            if self._shape.single_call:
                return
            understood = cursor.at
            yield from cursor.skip(",", ";")
        if understood is not None:
            cursor.at = understood
            if listed:
                yield from cursor.skip("]")
            if form.closer:
                yield from cursor.skip(form.closer)

    def _object(self, form: CallFormat) -> Waiting[bool]:
        """Whether it was a call. If so, the cursor is after as much of it as was understood."""
        cursor, members, understood = self._cursor, dict[str, object](), None
        more = yield from cursor.skip("{")
        while more and (key := (yield from cursor.skip(*_KEYS)).strip('"')) and (yield from cursor.skip(":")):
            yield from cursor.skip_spaces()
            if key in _ARGUMENT_KEYS and "name" in members and not understood and (yield from cursor.peek()) == "{":
                self._begin_call(str(members["name"]))
                yield from self._value(self._add_arguments, form)
                understood = cursor.at
            else:
                pieces: list[str] = []
                yield from self._value(pieces.append, form)
                members[key] = _parsed("".join(pieces))
                if key == "name" and members[key] not in self._shape.tools:
                    break
            more = yield from cursor.skip(",")
        closed = bool(members or understood) and (yield from cursor.skip("}"))
        if understood:
            cursor.at = cursor.at if closed else understood
            return True
        # The arguments came before the name, or as a string, or not at all.
        given = [members[key] for key in _ARGUMENT_KEYS if key in members] or [
            None if form.layout is Layout.BARE else {}
        ]
        arguments = _parsed(given[0]) if isinstance(given[0], str) else given[0]
        if not (closed and members.get("name") in self._shape.tools and isinstance(arguments, dict)):
            return False
        self._begin_call(str(members["name"]))
        self._add_arguments(json.dumps(arguments))
        return True

    def _named_call(self, form: CallFormat) -> Waiting[None]:
        cursor = self._cursor
        name = (yield from cursor.skip(*(f"{name}[" for name in self._shape.tools)))[:-1]
        if not name:
            return
        cursor.at -= 1
        if (yield from cursor.skip(CALL_ID)):
            while (yield from cursor.peek()).isalnum():
                cursor.at += 1
        if (yield from cursor.skip(ARGUMENTS)) and (yield from cursor.sees_after_spaces("{")):
            yield from cursor.skip_spaces()
            self._begin_call(name)
            yield from self._value(self._add_arguments, form)

    def _value(self, sink: Sink, form: CallFormat) -> Waiting[None]:
        return self._cursor.copy_value(sink, *filter(None, [*form.openers, form.closer]))

    def _channels(self) -> Waiting[None]:
        """gpt-oss writes a series of messages, each with a header that says whom it is for."""
        cursor = self._cursor
        while (yield from cursor.sees_after_spaces(START, CHANNEL, "to=")):
            header: list[str] = []
            if not (yield from cursor.copy_until(header.append, MESSAGE)):
                return
            yield from cursor.skip(MESSAGE)
            recipient = _RECIPIENT.search("".join(header))
            if recipient and recipient[1] in self._shape.tools:
                self._begin_call(recipient[1])
                yield from cursor.copy_value(self._add_arguments, END)
                self.is_complete = not cursor.ended  # it makes one call at a time
                return
            self.is_thinking = f"{CHANNEL}analysis" in "".join(header)
            if self._shape.is_json and not self.is_thinking:
                break
            yield from cursor.copy_until(self._think if self.is_thinking else self._say, END)
            yield from cursor.skip(END)
            self.is_thinking = False
        yield from cursor.copy_until(self._say)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
