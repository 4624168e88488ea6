"""Where a node's parts record what happens: `cluster.journal.record(event)`, or `mesh.journal`."""

import logging
import secrets
import threading
import time
from collections.abc import Callable

from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import Event

log = logging.getLogger(__name__)


class Journal:
    """Numbers events and hands them to its subscribers, of which the disk is one. With none, it keeps nothing."""

    def __init__(self, name: str = "", run: str = "") -> None:
        self.process = secrets.token_hex(8)
        self.run = run
        self.node = ""
        self.name = name
        self._sequence = 0
        self._lock = threading.RLock()
        self._subscribers: list[Callable[[Record], None]] = []

    def record(self, event: Event) -> None:
        """From any thread. It never raises or waits, except briefly for a worker's end to reach the disk."""
        with self._lock:
            self._sequence += 1
            record = Record(
                self.run, self.node, self.name, self.process, self._sequence, time.time(), time.monotonic(), event
            )
            for subscriber in self._subscribers:
                try:
                    subscriber(record)
                except Exception:
                    self._subscribers = [other for other in self._subscribers if other is not subscriber]
                    log.exception("A follower of the journal failed, and is told no more.")

    def subscribe(self, subscriber: Callable[[Record], None]) -> None:
        """It is called with each later record, in the thread that recorded it, so it must be quick."""
        self._subscribers.append(subscriber)
