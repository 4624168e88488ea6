"""Log lines as events, so that a node's can be read when it is gone."""

import contextlib
import logging
import sqlite3
import sys
import time

from baton_agent.cli.terminal import printable
from baton_agent.diagnostics.events import Dropped, Logged
from baton_agent.diagnostics.journal import Journal
from baton_agent.errors import BatonError
from baton_contract.tracebacks import DiscreetFormatter

BURST_LINES = 500
LINES_PER_S = 5.0
LONGEST_CHARACTERS = 12_000  # a worker's last lines fit


class Lines:
    """One source's. A flood is thinned, or it would push the events that explain it out of the journal."""

    def __init__(self, journal: Journal, source: str) -> None:
        self._journal = journal
        self._source = source
        self._allowance = float(BURST_LINES)
        self._counted_s = time.monotonic()
        self._dropped = 0

    def add(self, text: str, level: str = "output") -> None:
        now_s = time.monotonic()
        self._allowance = min(BURST_LINES, self._allowance + (now_s - self._counted_s) * LINES_PER_S)
        self._counted_s = now_s
        if self._allowance < 1:
            self._dropped += 1
            return
        self._allowance -= 1
        self.flush()
        self._journal.record(Logged(self._source, level, text[:LONGEST_CHARACTERS]))

    def flush(self) -> None:
        if dropped := self._dropped:
            self._dropped = 0
            self._journal.record(Dropped(f"log lines of {self._source}", dropped))


class Formatter(DiscreetFormatter):
    harmless = (*DiscreetFormatter.harmless, BatonError, sqlite3.OperationalError)


class JournalHandler(logging.Handler):
    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self.lock = None  # the journal has its own, and logs while it holds it
        self.setFormatter(Formatter())
        self._journal = journal
        self._lines = Lines(journal, "agent")

    def handle(self, record: logging.LogRecord) -> bool:
        if event := getattr(record, "event", None):  # from code that also runs where there is no node
            self._journal.record(event)
        level = {logging.INFO: "info", logging.WARNING: "warning"}.get(record.levelno, "error")
        self._lines.add(self.format(record), level)
        return True


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar stands in for it. It may lead to a full disk or a closed pipe.
        with contextlib.suppress(OSError):
            print(printable(self.format(record)), file=sys.stderr, flush=True)


def log_to_standard_error() -> None:
    (handler := _Terminal()).setFormatter(Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("baton_agent").setLevel(logging.INFO)
