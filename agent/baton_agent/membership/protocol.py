"""The one object that a driver runs. It has no socket, no clock and no randomness of its own."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from random import Random

from baton_agent.membership import rules, wire
from baton_agent.membership.detector import Detector
from baton_agent.membership.effects import Counters, Effect, Member, State
from baton_agent.membership.names import Entry, Table
from baton_agent.membership.outbox import Outbox
from baton_agent.membership.replication import Replication
from baton_agent.membership.view import View

_ROUNDS_PER_DIGEST = 2
_FAREWELL_COPIES = 3
# A call this much later than we asked for means that this node was paused or starved.
_PAUSE_S = 0.25
# After a pause, timers wait this long for the messages that queued up during it.
_CATCH_UP_S = 0.05


class Membership:
    """Every method that takes the time returns effects, and may move `next_tick_s`.

    `now_s` is any monotonic clock. `authentic` judges each entry that would change the table, and must not raise.
    The `names` that a node starts with are trusted as they are.
    """

    def __init__(
        self,
        node: str,
        roster: Iterable[str],
        now_s: float,
        random: Random,
        authentic: Callable[[Entry], bool],
        names: Iterable[Entry] = (),
    ) -> None:
        if not re.fullmatch("[0-9a-f]{16}", node):
            raise ValueError(f"A node's id is 16 lower-case hexadecimal digits, not {node!r}.")
        self._outbox = Outbox()
        self._view = View(node, self._outbox)
        self._view.set_roster(roster, now_s)
        self._table = Table(names)
        self._authentic = authentic
        self._detector = Detector(self._view, self._outbox, random)
        self._replication = Replication(self._table, authentic, self._detector, self._outbox)
        # Every timer runs on a clock that stands still while this node is paused, so a pause blames nobody.
        self._clock_s = self._due_s = self._round_due_s = now_s
        self._paused_s = 0.0
        self._catching_up = False
        self._rounds = 0

    @property
    def next_tick_s(self) -> float:
        """When `tick` is next needed. An early or extra tick is harmless. Infinite after `leave`."""
        return self._due_s + self._paused_s

    @property
    def names(self) -> Mapping[str, Entry]:
        """The live table, deletions included."""
        return self._table.entries

    @property
    def counters(self) -> Counters:
        return replace(self._outbox.counters)

    def members(self) -> dict[str, Member]:
        """The whole roster, this node included."""
        return {node: self.member(node) for node in self._view.peers}

    def member(self, node: str) -> Member:
        peer = self._view.peers[node]
        return Member(node, peer.state, peer.incarnation, peer.round_trip.smoothed_s, peer.probes_succeeding)

    def retire_names(self) -> list[Entry]:
        """Takes out of the table, and returns, the entries that are no longer authentic since the writer changed."""
        retired = [entry for entry in self._table.entries.values() if not self._authentic(entry)]
        for entry in retired:
            self._table.remove(entry.key)
        return retired

    def tick(self, now_s: float) -> list[Effect]:
        if now_s >= self.next_tick_s and (clock_s := self._advance(now_s)) >= self._due_s - 1e-6:
            self._clock_s = clock_s = max(clock_s, self._due_s)  # Subtracting the pauses may round it down.
            self._catching_up = False
            if clock_s >= self._round_due_s:
                self._start_round(clock_s)
            self._detector.tick(clock_s)
        return self._finish()

    def receive(self, sender: str, payload: bytes, now_s: float) -> list[Effect]:
        """The caller vouches for `sender`."""
        clock_s = self._advance(now_s)
        peer = self._view.peers.get(sender)
        if peer is None or peer is self._view.me:
            self._outbox.counters.messages_from_strangers += 1
        elif (message := wire.decode(payload)) is None:
            self._outbox.counters.malformed_messages += 1
        elif isinstance(message, wire.Signal):
            was_absent = peer.absent
            self._detector.receive(sender, message, clock_s)
            if was_absent and peer.state is State.ALIVE:
                if message.kind < wire.Kind.PUSH_PULL:
                    self._detector.push(sender, wire.Kind.PUSH_PULL)
                self._send_digest(sender)
        elif isinstance(message, wire.Digest):
            if message.members and self._view.digest not in (0, message.members):
                self._detector.push(sender, wire.Kind.PUSH_PULL)
            self._replication.compare(sender, message.names, clock_s)
        elif isinstance(message, wire.Summaries):
            self._replication.receive_summaries(sender, message, clock_s)
        else:
            self._replication.receive_entries(sender, message.entries, clock_s)
        return self._finish()

    def set_roster(self, roster: Iterable[str], now_s: float) -> list[Effect]:
        """A newcomer starts as suspect and a revoked member is forgotten, both with no `MemberChanged`."""
        self._view.set_roster(roster, self._advance(now_s))
        return self._finish()

    def publish(self, entry: Entry, now_s: float) -> list[Effect]:
        """Raises ValueError unless the entry is authentic and its version is above the table's."""
        self._advance(now_s)
        self._replication.publish(entry)
        return self._finish()

    def leave(self, now_s: float) -> list[Effect]:
        """Announces a clean stop. The driver may exit as soon as these messages are on the wire."""
        self._advance(now_s)
        self._view.leave()
        for node, peer in self._view.peers.items():
            if not peer.absent:
                for _ in range(_FAREWELL_COPIES):
                    self._detector.gossip(node)
        return self._finish()

    def _start_round(self, clock_s: float) -> None:
        self._round_due_s = clock_s + rules.ROUND_S
        self._rounds += 1
        self._detector.start_round(clock_s)
        self._replication.start_round(clock_s)
        if self._rounds % _ROUNDS_PER_DIGEST == 0:
            for node in self._detector.some_alive(1):
                self._send_digest(node)

    def _send_digest(self, node: str) -> None:
        self._outbox.send(node, wire.Digest(self._view.digest, self._table.digest))

    def _advance(self, now_s: float) -> float:
        late_s = now_s - self.next_tick_s
        if late_s > _PAUSE_S:
            # Catching up only once per tick lets a node that is always late still make progress.
            self._paused_s += late_s + (0.0 if self._catching_up else min(_CATCH_UP_S, self._due_s - self._clock_s))
            self._catching_up = True
            self._outbox.counters.pauses += 1
            self._detector.doubt_ourselves(1)
        self._clock_s = max(self._clock_s, now_s - self._paused_s)
        return self._clock_s

    def _finish(self) -> list[Effect]:
        if self._view.me.state is State.LEFT:
            self._due_s = math.inf
        else:
            self._due_s = max(self._clock_s, min(self._round_due_s, self._detector.due_s))
        return self._outbox.take()
