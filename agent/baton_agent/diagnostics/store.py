"""The records of many nodes: what a collector keeps, and what a reader gathers."""

import contextlib
import errno
import math
import re
import shutil
import threading
import time
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.pages import Page, paginate
from baton_agent.diagnostics.query import Marks, Query
from baton_agent.diagnostics.shelf import Limits, Shelf, parsed
from baton_agent.mesh.roster import NAME

OWN_LIMITS = Limits(4 << 20, 16)
LONGEST_LINE_BYTES = 1 << 18
_ID = "[0-9a-f]" * 16
_FORGOTTEN_S = 7 * 86400.0


@dataclass(frozen=True)
class Source:
    id: str
    name: str


@dataclass(frozen=True)
class Room:
    """A node's share of the total is more than a file. So whoever has the most always has an older file to lose."""

    each: Limits = Limits(2 << 20, 128)  # noqa: RUF009 (it is frozen)
    total_bytes: float = 1 << 30
    nodes: float = 256


UNBOUNDED = Room(Limits(64 << 20, 1 << 30), math.inf, math.inf)


class Store:
    """Any thread may call it."""

    def __init__(self, folder: Path, room: Room = UNBOUNDED) -> None:
        self.folder = folder
        self._room = room
        self._shelves: dict[str, Shelf] = {}
        self._lock = threading.Lock()
        self._spare_bytes = 0.0  # what may be added before the files are counted again

    def nodes(self) -> list[Source]:
        """Each under its latest name."""
        return [
            Source(folder.name, record.name)
            for folder in sorted(self.folder.glob(_ID))
            if (record := self.shelf(folder.name).last())
        ]

    def lines(self, node: str, kinds: Collection[str] = ()) -> Iterator[bytes]:
        return self.shelf(node).read({}, Query(kinds=tuple(kinds)))[1]

    def marks(self, node: str) -> Marks:
        return self.shelf(node).marks() if (self.folder / node).exists() else {}

    def pages(self, query: Query, after: dict[str, Marks]) -> Generator[Page]:
        for source in self.nodes():
            if query.wants_node(source.id, source.name):
                yield from paginate(source.id, *self.shelf(source.id).read(after.get(source.id, {}), query))

    def append(self, node: str, lines: Collection[bytes]) -> None:
        """Lines that it already holds are dropped. Raises `OSError` if there is no room."""
        with self._lock:
            if not (self.folder / node).exists():
                self._make_place(node)
            if self._spare_bytes < (size_bytes := sum(map(len, lines))):
                self._make_room(size_bytes)
            self._spare_bytes -= size_bytes
            self.shelf(node).append(lines)

    def shelf(self, node: str) -> Shelf:
        return self._shelves.get(node) or self._shelves.setdefault(node, Shelf(self.folder / node, self._room.each))

    def _make_place(self, newcomer: str) -> None:
        """A sender may invent nodes. Their number is bounded, so that each real one keeps its share."""
        if len(folders := list(self.folder.glob(_ID))) >= self._room.nodes:
            heard_s, folder = min((max(path.stat().st_mtime for path in (f, *f.iterdir())), f) for f in folders)
            if time.time() - heard_s < _FORGOTTEN_S:
                raise OSError(errno.EDQUOT, "it holds as many nodes as it may")
            shutil.rmtree(folder)
            self._shelves.pop(folder.name, None)
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        (self.folder / newcomer).mkdir(0o700)

    def _make_room(self, size_bytes: int) -> None:
        """At the cost of whoever has the most, so that a node that floods the store pushes out only its own past."""
        while True:
            files = {folder.name: self.shelf(folder.name).files() for folder in self.folder.glob(_ID)}
            sizes = {node: sum(path.stat().st_size for path in paths) for node, paths in files.items()}
            self._spare_bytes = self._room.total_bytes - sum(sizes.values())
            several = [node for node, paths in files.items() if len(paths) > 1]
            if self._spare_bytes >= size_bytes or not several:
                return
            files[max(several, key=sizes.__getitem__)][0].unlink()


@dataclass
class Gathered:
    """A reader's copy."""

    store: Store
    gaps: list[str] = field(default_factory=list)  # in sentences, what could not be read
    clock_s: float | None = None  # a standalone collector's, when the copy began
    offline: bool = False  # it is only what this machine's files hold

    def take(self, page: Page) -> None:
        if page.lines:
            self.store.append(page.node, page.lines.splitlines(keepends=True))
        self.gaps += filter(None, [page.gap])
        self.clock_s = self.clock_s or page.clock_s
        self.offline |= page.offline


def admitted(data: bytes, node: str, name: str | None = None) -> list[bytes]:
    """Those of a sender's lines that are sound records of its own, written afresh, under `name` if that is known."""
    lines = []
    for record in parsed(line for line in data.split(b"\n") if len(line) <= LONGEST_LINE_BYTES):
        with contextlib.suppress(TypeError, OverflowError):
            if record.node == node and _is_sound(record):
                lines.append((replace(record, name=name) if name else record).line())
    return [line for line in lines if len(line) <= LONGEST_LINE_BYTES]  # a number may have grown in the writing


def _is_sound(record: Record) -> bool:
    return bool(
        re.fullmatch(NAME, record.run)
        and re.fullmatch(NAME, record.name)
        and re.fullmatch(_ID, record.process)
        and type(record.sequence) is int
        and 0 < record.sequence < 1 << 53
        and all(type(time_s) is float and 0 <= time_s < 2e11 for time_s in (record.wall_s, record.monotonic_s))
    )
