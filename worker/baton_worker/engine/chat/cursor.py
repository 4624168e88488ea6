"""A place in a text that is still arriving. Pure.

Each method is a generator that yields until enough has arrived to decide, so no result depends on how it was split.
"""

from collections.abc import Callable, Generator

type Waiting[Result] = Generator[None, None, Result]
type Sink = Callable[[str], object]


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # may be set back
        self.ended = False

    def peek(self) -> Waiting[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def sees(self, *markers: str) -> Waiting[str]:
        """The marker that comes next, if any. None of them may begin another."""
        while not self.text.startswith(markers, self.at):
            if self.ended or not any(
                marker.startswith(self.text[self.at : self.at + len(marker)]) for marker in markers
            ):
                return ""
            yield
        return next(marker for marker in markers if self.text.startswith(marker, self.at))

    def skip_spaces(self) -> Waiting[None]:
        while (yield from self.peek()).isspace():
            self.at += 1

    def skip(self, *markers: str) -> Waiting[str]:
        """Passes white space and then a marker, or else nothing."""
        start = self.at
        yield from self.skip_spaces()
        marker = yield from self.sees(*markers)
        self.at = self.at + len(marker) if marker else start
        return marker

    def sees_after_spaces(self, *markers: str) -> Waiting[bool]:
        start = self.at
        marker = yield from self.skip(*markers)
        self.at = start
        return bool(marker)

    def has_more(self) -> Waiting[bool]:
        """Whether anything but white space is left."""
        start = self.at
        yield from self.skip_spaces()
        found, self.at = self.at < len(self.text), start
        return found

    def copy_until(self, sink: Sink, *markers: str) -> Waiting[bool]:
        """Stops at the white space before a marker. False if the text ended first."""
        while True:
            start = self.at
            if markers:
                if (yield from self.sees_after_spaces(*markers)):
                    return True
                yield from self.skip_spaces()
            character = yield from self.peek()
            self.at += len(character)
            sink(self.text[start : self.at])
            if not character:
                return False

    def copy_value(self, sink: Sink, *markers: str) -> Waiting[None]:
        """Copies what has the brackets and quotes of one JSON value. A marker outside its strings cuts it short."""
        depth, in_string, escaped = 0, False, False
        while character := (yield from self.peek()):
            if not in_string and ((not depth and character in ",}]") or (yield from self.sees(*markers))):
                return
            self.at += 1
            sink(character)
            if escaped:
                escaped = False
            elif in_string:
                escaped, in_string = character == "\\", character != '"'
            else:
                in_string = character == '"'
                depth += (character in "{[") - (character in "}]")
            if not (depth or in_string) and character in '"}]':
                return
