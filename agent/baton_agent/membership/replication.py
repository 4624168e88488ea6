"""Spreads the table of names.

A new entry is pushed to a few members, and each that takes it offers it to a few more. Digests find what that
missed: a mismatch brings an index, an index brings a request, and a request brings the entries.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from baton_agent.membership import rules
from baton_agent.membership.detector import Detector
from baton_agent.membership.effects import NameChanged
from baton_agent.membership.names import MAX_ENTRY_BYTES, Entry, Summary, Table
from baton_agent.membership.outbox import Outbox
from baton_agent.membership.wire import Entries, Kind, Summaries

_PUSH_FANOUT = 8
_BATCH_BYTES = 128 * 1024
# Repairs are paced for a link this slow, so that asking again never piles copies up on it.
_SLOW_LINK_BYTES_PER_S = 32 * 1024
_INDEX_BYTES_PER_ENTRY = 64
# An entry that fails the check may pass later, once the roster that names its signer has arrived.
_REJECTED_S = 3.0


@dataclass(frozen=True, slots=True)
class _Fetch:
    node: str
    keys: frozenset[str]
    deadline_s: float


class Replication:
    def __init__(self, table: Table, authentic: Callable[[Entry], bool], detector: Detector, outbox: Outbox) -> None:
        self._table = table
        self._authentic = authentic
        self._detector = detector
        self._outbox = outbox
        self._wanted: dict[str, tuple[str, Summary]] = {}  # key -> who last offered it, and what
        self._fetch: _Fetch | None = None
        self._rejected_until_s: dict[int, float] = {}  # by fingerprint
        self._index_due_s = -math.inf

    def publish(self, entry: Entry) -> None:
        known = self._table.entries.get(entry.key)
        if known and entry.version <= known.version:
            raise ValueError(f"{entry.key!r} is already at version {known.version}.")
        if not self._authentic(entry):
            raise ValueError(f"The other nodes would refuse the signature of {entry.key!r}.")
        self._store(entry)
        for node in self._detector.some_alive(_PUSH_FANOUT):
            self._outbox.send(node, Entries([entry]), bulk=True)

    def start_round(self, now_s: float) -> None:
        self._rejected_until_s = {entry: until for entry, until in self._rejected_until_s.items() if until > now_s}
        if self._fetch and now_s >= self._fetch.deadline_s:
            self._fetch = None
            self._fetch_next(now_s)

    def compare(self, sender: str, digest: int, now_s: float) -> None:
        if digest != self._table.digest and now_s >= self._index_due_s:
            summaries = [entry.summary for entry in self._table.entries.values()]
            self._index_due_s = now_s + len(summaries) * _INDEX_BYTES_PER_ENTRY / _SLOW_LINK_BYTES_PER_S
            self._outbox.send(sender, Summaries(Kind.INDEX, summaries), bulk=True)

    def receive_summaries(self, sender: str, message: Summaries, now_s: float) -> None:
        entries = self._table.entries
        theirs = {summary.key: summary for summary in message.summaries}
        if message.kind is Kind.WANT:
            self._outbox.send(sender, Entries([entries[key] for key in theirs if key in entries]), bulk=True)
            return
        for key, summary in theirs.items():
            if self._table.lacks(summary) and summary.fingerprint not in self._rejected_until_s:
                self._wanted[key] = (sender, summary)
        self._fetch_next(now_s)
        if message.kind is Kind.INDEX:
            newer = [
                entry.summary for key, entry in entries.items() if key not in theirs or entry.summary > theirs[key]
            ]
            if newer:
                self._outbox.send(sender, Summaries(Kind.OFFER, newer), bulk=True)

    def receive_entries(self, sender: str, entries: list[Entry], now_s: float) -> None:
        taken = []
        for entry in entries:
            if not self._table.lacks(entry.summary):
                continue
            if self._authentic(entry):
                self._store(entry)
                taken.append(entry.summary)
            else:
                self._outbox.counters.rejected_entries += 1
                self._rejected_until_s[entry.summary.fingerprint] = now_s + _REJECTED_S
        if taken:
            for node in self._detector.some_alive(rules.FANOUT):
                if node != sender:
                    self._outbox.send(node, Summaries(Kind.OFFER, taken), bulk=True)
        if self._fetch and self._fetch.node == sender and self._fetch.keys == {entry.key for entry in entries}:
            self._fetch = None
            self._fetch_next(now_s)

    def _store(self, entry: Entry) -> None:
        self._table.put(entry)
        self._outbox.effects.append(NameChanged(entry))

    def _fetch_next(self, now_s: float) -> None:
        """One batch is in flight at a time. If it is lost, the next digest asks for it again."""
        if self._fetch:
            return
        self._wanted = {
            key: (node, summary)
            for key, (node, summary) in self._wanted.items()
            if self._table.lacks(summary) and self._detector.is_alive(node)
        }
        if not self._wanted:
            return
        source, _ = next(iter(self._wanted.values()))
        batch, size_bytes = [], 0
        for key, (node, summary) in list(self._wanted.items()):
            if node == source and size_bytes < _BATCH_BYTES:
                batch.append(summary)
                size_bytes += min(summary.size_bytes, MAX_ENTRY_BYTES)
                del self._wanted[key]
        wait_s = self._detector.timeout_s(source) + size_bytes / _SLOW_LINK_BYTES_PER_S
        self._fetch = _Fetch(source, frozenset(summary.key for summary in batch), now_s + wait_s)
        self._outbox.send(source, Summaries(Kind.WANT, batch), bulk=True)
