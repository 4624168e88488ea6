"""One node's records on disk: numbered files of JSON lines, of which the oldest go.

Each file's first line gives the format, and the marks of all that came before the file. So what the shelf holds follows
from its last file alone, and no crash can leave the records and the account of them at odds.
"""

import contextlib
import json
import os
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.query import Marks, Query, advance, covers, place
from baton_agent.errors import BatonError

FORMAT = 1
_PATTERN = "[0-9]" * 10 + ".jsonl"
_BLOCK_BYTES = 1 << 16

type _Position = tuple[Path, int]


@dataclass(frozen=True)
class Limits:
    file_bytes: int
    files: int


class Shelf:
    """Any thread may call it, and any process may read it while one writes."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self.folder = folder
        self._limits = limits
        self._lock = threading.Lock()
        self._marks: Marks = {}
        self._end: _Position | None = None  # after the last whole line

    def files(self) -> list[Path]:
        return sorted(self.folder.glob(_PATTERN))

    def marks(self) -> Marks:
        with self._lock:
            self._load()
            return dict(self._marks)

    def append(self, lines: Iterable[bytes]) -> int:
        """Adds those that it does not hold, and gives their size. After an `OSError` it holds none of them."""
        with self._lock:
            path, offset = self._load()
            marks = dict(self._marks)
            data = b"".join(line for line in lines if (found := place(line)) and advance(marks, *found))
            if not data:
                return 0
            if offset >= self._limits.file_bytes:
                path, offset = path.with_stem(f"{int(path.stem) + 1:010}"), 0
            if not offset:
                self.folder.parent.mkdir(0o700, exist_ok=True)
                self.folder.mkdir(0o700, exist_ok=True)
                for old in self.files()[: -self._limits.files + 1 or None]:
                    old.unlink()
                data = json.dumps({"format": FORMAT, "marks": self._marks}).encode() + b"\n" + data
            try:
                _write(path, offset, data)
            except FileNotFoundError:  # someone has deleted it to make room
                self._end = (path, 0)
                raise
            self._marks, self._end = marks, (path, offset + len(data))
            return len(data)

    def read(self, after: Marks, query: Query) -> tuple[Marks, Generator[bytes]]:
        """The marks of all that it holds now, and the wanted lines among those that `after` does not cover."""
        with self._lock:
            end, marks = self._load(), dict(self._marks)
        return marks, self._read(end, dict(after), query)

    def last(self) -> Record | None:
        """The latest record that can be read."""
        with self._lock:
            end = self._load()
        return next(parsed(line for _, line in self._backwards(end)), None)

    def _read(self, end: _Position, after: Marks, query: Query) -> Generator[bytes]:
        if query.latest is not None:
            yield from reversed(list(islice(self._latest(end, after, query), query.latest)))
            return
        start = None
        if after:
            start = next((position for position, line in self._backwards(end) if covers(after, line)), None)
        for path in self.files():
            if path <= end[0] and (start is None or path >= start[0]):
                offset = start[1] if start and path == start[0] else 0
                yield from filter(query.wants, _forwards(path, offset, end[1] if path == end[0] else None))

    def _latest(self, end: _Position, after: Marks, query: Query) -> Iterator[bytes]:
        for _, line in self._backwards(end):
            if after and covers(after, line):
                return
            if query.wants(line):
                yield line

    def _backwards(self, end: _Position) -> Iterator[tuple[_Position, bytes]]:
        """Each record, with the position that follows it. The header is a file's only line without one before it."""
        for path in reversed(self.files()):
            if path > end[0]:
                continue
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                start = stop = end[1] if path == end[0] else file.seek(0, os.SEEK_END)
                rest = b""
                while start:
                    size = min(start, _BLOCK_BYTES)
                    start -= size
                    rest, *lines = (os.pread(file.fileno(), size, start) + rest).splitlines(keepends=True) or [b""]
                    for line in reversed(lines):
                        if line.endswith(b"\n"):
                            yield (path, stop), line
                        stop -= len(line)

    def _load(self) -> _Position:
        if self._end:
            return self._end
        for path in reversed(self.files()):
            with path.open("rb") as file:
                if (marks := _header(file)) is None:
                    continue
                offset = file.tell()
                for line in file:
                    if line.endswith(b"\n"):
                        offset += len(line)
                        if found := place(line):
                            advance(marks, *found)
            self._marks, self._end = marks, (path, offset)
            return self._end
        self._end = (self.folder / f"{1:010}.jsonl", 0)
        return self._end


def parsed(lines: Iterable[bytes]) -> Iterator[Record]:
    """A line that the disk has damaged is skipped."""
    for line in lines:
        try:
            record = Record.parse(line)
        except ValueError:
            continue
        yield record


def _write(path: Path, offset: int, data: bytes) -> None:
    """Whatever follows `offset` is a line that a crash tore."""
    descriptor = os.open(path, os.O_WRONLY | (0 if offset else os.O_CREAT), 0o600)
    try:
        if (size := os.fstat(descriptor).st_size) < offset:
            raise FileNotFoundError(path)
        if size > offset:
            os.ftruncate(descriptor, offset)
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(descriptor, data[written:], offset + written)
        except OSError:
            os.ftruncate(descriptor, offset)
            raise
    finally:
        os.close(descriptor)


def _header(file: BinaryIO) -> Marks | None:
    """None if it is torn."""
    try:
        header = json.loads(line := file.readline())
    except ValueError:
        return None
    if header.get("format") != FORMAT:
        raise BatonError(f"{file.name} is not in format {FORMAT} of the journal. Run the release that wrote it.")
    return dict(header["marks"]) if line.endswith(b"\n") else None


def _forwards(path: Path, offset: int, end: int | None) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        if offset:
            file.seek(offset)
        else:
            offset = len(file.readline())
        for line in file:
            offset += len(line)
            if not line.endswith(b"\n") or (end is not None and offset > end):
                return
            yield line
