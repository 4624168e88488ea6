"""Keeps a node's own records: the latest in memory, and all on disk, where a thread of its own puts them."""

import errno
import logging
import re
import shutil
import threading
from collections import deque
from collections.abc import Callable, Generator
from itertools import takewhile
from pathlib import Path
from typing import Literal

from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import DiskChanged, Dropped, WorkerExited
from baton_agent.diagnostics.journal import Journal
from baton_agent.diagnostics.query import Marks, Query, advance
from baton_agent.diagnostics.shelf import Limits, Shelf
from baton_agent.diagnostics.store import OWN_LIMITS
from baton_agent.errors import BatonError

log = logging.getLogger(__name__)

MEMORY_BYTES = 4 << 20
LOW_DISK_BYTES = 256 << 20
# How long a worker's end waits for the disk. One that hangs must not hold up the recovery.
_URGENT_S = 0.2
_RETRY_S = 1.0
# Nothing is meant to record these. This is for an error that quotes one: an invite, a key or a collector's address.
_SECRETS = re.compile(rb"baton(?:\d+_[\w-]{16,}|-(?:send|read)-[0-9a-f]{16,}|-[\w-]{43}(?![\w-]))")

type Condition = Literal["fine", "low", "full"]


class Keeper:
    def __init__(self, journal: Journal, folder: Path, limits: Limits = OWN_LIMITS) -> None:
        self.journal = journal
        self._shelf = Shelf(folder, limits)
        self._changed = threading.Condition()
        self._recent: deque[tuple[int, bytes]] = deque()
        self._recent_bytes = 0
        self._last = self._written = self._tried = self._awaited = 0  # sequences
        self._closing = False
        self._condition: Condition = "fine"
        self._complaint = ""
        self._watchers: list[Callable[[], object]] = []
        journal.subscribe(self._keep)
        self._writer = threading.Thread(target=self._write, name="journal", daemon=True)
        self._writer.start()

    def watch(self, watcher: Callable[[], object]) -> Callable[[], None]:
        """It is called after each record, in the recorder's thread, until the returned function is."""
        self._watchers = [*self._watchers, watcher]

        def stop() -> None:
            self._watchers = [other for other in self._watchers if other is not watcher]

        return stop

    def close(self, timeout_s: float) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._writer.join(timeout_s)

    def read(self, after: Marks, query: Query) -> tuple[Marks, Generator[bytes]]:
        """As `Shelf.read`, with what has yet to reach the disk, or never will.

        It waits for no disk if memory holds all that follows `after`.
        """
        process = self.journal.process
        with self._changed:
            if (sequence := after.get(process)) and self._recent[0][0] <= sequence + 1:
                return {process: self._last}, (line for line in self._since(sequence) if query.wants(line))
            recent, last = list(self._recent), self._last
        try:
            marks, lines = self._shelf.read(after, query)
        except (OSError, BatonError):
            marks, lines = {}, (line for line in list[bytes]())
        known = max(marks.get(process, 0), after.get(process, 0))
        advance(marks, process, last)

        def joined() -> Generator[bytes]:
            yield from lines
            yield from (line for sequence, line in recent if sequence > known and query.wants(line))

        return marks, joined()

    def _keep(self, record: Record) -> None:
        # A name or a run may look like a secret, and a collector takes no record without them.
        envelope, separator, event = record.line().partition(b',"event":')
        line = envelope + separator + _SECRETS.sub(b"[secret]", event)
        with self._changed:
            self._recent.append((record.sequence, line))
            self._last = record.sequence
            self._recent_bytes += len(line)
            while self._recent_bytes > MEMORY_BYTES and len(self._recent) > 1:
                self._recent_bytes -= len(self._recent.popleft()[1])
            self._changed.notify_all()
            is_urgent = isinstance(record.event, WorkerExited) and record.event.ending != "stopped"
            if is_urgent and self._tried == self._written >= self._awaited:  # not for a disk that fails or lags
                self._awaited = record.sequence
                self._changed.wait_for(lambda: self._tried >= record.sequence, _URGENT_S)
        for watcher in self._watchers:
            watcher()

    def _since(self, sequence: int) -> list[bytes]:
        return [line for _, line in takewhile(lambda entry: entry[0] > sequence, reversed(self._recent))][::-1]

    def _write(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._last > self._written or self._closing)
                lines, last, closing = self._since(self._written), self._last, self._closing
            failure = None
            try:
                self._shelf.append(lines)
            except (OSError, BatonError) as error:
                failure = error
            with self._changed:
                lost = 0 if failure else last - self._written - len(lines)
                self._tried, self._written = last, self._written if failure else last
                self._changed.notify_all()
            if closing:
                return
            if lost:
                self.journal.record(Dropped("events on this node's own disk", lost))
            self._judge_disk(failure)
            if failure:
                with self._changed:
                    self._changed.wait_for(lambda: self._closing, _RETRY_S)

    def _judge_disk(self, failure: Exception | None) -> None:
        root = (folder := self._shelf.folder).parent
        free_bytes = free_disk_bytes(root)
        is_full = isinstance(failure, OSError) and failure.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        condition = disk_condition(0 if is_full else free_bytes, self._condition)
        if failure and not is_full:
            condition = self._condition
            if (words := str(failure)) != self._complaint:
                self._complaint = words
                log.warning("Cannot write the journal in %s, and will keep trying: %s", folder, words)
        if condition != self._condition:
            self._condition = condition
            reason = failure.strerror if isinstance(failure, OSError) else None
            self.journal.record(DiskChanged(condition, str(root), free_bytes, reason or ""))


def disk_condition(free_bytes: int, before: Condition) -> Condition:
    # The margin keeps a disk that hovers at the line from being news again and again.
    low_bytes = LOW_DISK_BYTES * (1 if before == "fine" else 1.25)
    return "full" if not free_bytes else "low" if free_bytes < low_bytes else "fine"


def free_disk_bytes(folder: Path) -> int:
    try:
        return shutil.disk_usage(folder).free
    except OSError:
        return 0
