"""Tracebacks that are fit for a log. An exception's message may quote a prompt; its type and its place cannot."""

import logging
import traceback
from collections.abc import Iterator
from typing import Any, ClassVar

type Kinds = tuple[type[BaseException], ...]

# Their messages speak of modules, files and memory.
HARMLESS: Kinds = (ImportError, OSError, MemoryError)
WITHHELD = "(its message is withheld, since it may quote a request)"


class MayQuote(Exception):
    """Marks one of Baton's own errors whose words are for the client alone."""


def summary(error: BaseException, harmless: Kinds = HARMLESS) -> str:
    """A traceback's last line."""
    if isinstance(error, harmless) and not isinstance(error, MayQuote):
        return f"{type(error).__name__}: {error}"
    return f"{type(error).__name__} {WITHHELD}"


def describe(error: BaseException, harmless: Kinds = HARMLESS) -> str:
    """Its causes come first, as Python prints them."""
    return "\n".join(
        f"Traceback (most recent call last):\n{''.join(traceback.format_tb(each.__traceback__))}"
        + summary(each, harmless)
        for each in _chain(error, set())
    )


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield from _chain(error.__cause__ or (None if error.__suppress_context__ else error.__context__), seen)
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _chain(member, seen)
    yield error


class DiscreetFormatter(logging.Formatter):
    harmless: ClassVar[Kinds] = HARMLESS

    def format(self, record: logging.LogRecord) -> str:
        # asyncio's further lines show a task's result and a callback's arguments, and so may its first.
        message = record.getMessage()
        if record.name == "asyncio":
            message = message.partition("\n")[0].partition("(")[0]
        return super().format(logging.makeLogRecord(vars(record) | {"msg": message, "args": (), "exc_text": None}))

    def formatException(self, ei: Any) -> str:
        return describe(ei[1], self.harmless) if ei[1] else ""
