"""How records travel to a reader: a page at a time, on the mesh and over HTTP alike."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from baton_agent.diagnostics.query import Marks, Query, advance, place

PAGE_BYTES = 1 << 18
_READERS = ThreadPoolExecutor(4, "journal-reader")


@dataclass(frozen=True)
class Question:
    query: Query
    after: dict[str, Marks] = field(default_factory=dict)  # by node: what the reader has already


@dataclass(frozen=True)
class Page:
    """Some of one node's lines, or else a gap."""

    node: str = ""
    lines: bytes = b""
    marks: Marks = field(default_factory=dict)  # how far it has been read, should no more come
    gap: str = ""  # in a sentence, what could not be read
    clock_s: float | None = None  # on a standalone collector's first page
    offline: bool = False  # what follows is from this machine's files

    def line(self) -> bytes:
        return PAGE.dump_json(self) + b"\n"

    def note(self, after: dict[str, Marks]) -> None:
        for process, sequence in self.marks.items():
            advance(after.setdefault(self.node, {}), process, sequence)


PAGE = TypeAdapter(Page)
QUESTION = TypeAdapter(Question)


def paginate(node: str, marks: Marks, lines: Iterable[bytes]) -> Generator[Page]:
    for batch in batches(lines):
        last = place(batch[batch.rfind(b"\n", 0, -1) + 1 :])
        text = batch.decode(errors="replace")  # a damaged disk may hold any bytes
        yield Page(node, text.encode(), dict([last] if last else []))
    yield Page(node, marks=marks)


def written_by(node: str, lines: Iterable[bytes]) -> Iterator[bytes]:
    """A node's journal also holds what it did under an earlier identity, which is no business of its new cluster."""
    field = f'"node":"{node}","name":'.encode()
    return (line for line in lines if field in line)


def batches(lines: Iterable[bytes]) -> Iterator[bytes]:
    batch = bytearray()
    for line in lines:
        batch += line
        if len(batch) >= PAGE_BYTES:
            yield bytes(batch)
            batch.clear()
    if batch:
        yield bytes(batch)


async def in_thread[T](items: Iterator[T], threads: ThreadPoolExecutor | None = None) -> AsyncGenerator[T]:
    """So that a slow disk holds up neither the event loop nor the threads that serving uses."""
    loop = asyncio.get_running_loop()
    while (item := await loop.run_in_executor(threads or _READERS, next, items, None)) is not None:
        yield item
