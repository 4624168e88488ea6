"""Plain text for a terminal. Names, paths and workers' output are never read as markup or as commands."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with every control character but tab and newline spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    """To the operator, and not to a script that reads the result."""
    print(printable(text), file=sys.stderr, flush=True)


def is_confirmed(warning: str) -> bool:
    print(printable(f"{warning} Type yes to go on: "), end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def layers(part: Mapping[str, Any]) -> str:
    """A reported slice's first and last layer."""
    first, end = part["layers"]
    return f"{first}-{end - 1}"
