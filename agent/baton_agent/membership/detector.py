"""SWIM's probing and gossip, with Lifeguard's awareness, nacks, buddy system and confirmations."""

import bisect
import math
from dataclasses import dataclass
from random import Random

from baton_agent.membership import rules
from baton_agent.membership.effects import LateAnswer, State
from baton_agent.membership.outbox import Outbox
from baton_agent.membership.view import UNMEASURED, Peer, View
from baton_agent.membership.wire import MAX_RUMOURS, Kind, Rumour, Signal

# The sequence number of a message that is part of no probe.
NO_PROBE = 0
# No network takes this long: something on the way held the probe or its answer.
LATE_S = 1.0


@dataclass(slots=True)
class _Probe:
    sequence: int
    started_s: float
    due_s: float
    attempts: int = 0
    missing_nacks: int = 0


class Detector:
    def __init__(self, view: View, outbox: Outbox, random: Random) -> None:
        self._view = view
        self._outbox = outbox
        self._random = random
        self._probes: dict[str, _Probe] = {}
        # A random start keeps replies to an earlier run of this node from answering this run's probes.
        self._sequence = random.getrandbits(31)
        self._awareness = 0
        self._any_round_trip = UNMEASURED
        self._lap: list[str] = []
        self._absent_lap: list[str] = []
        self._successors_turn = False
        self._gossip_due_s = -math.inf

    @property
    def due_s(self) -> float:
        due_s = self._gossip_due_s if self._view.news and self._view.alive else math.inf
        for probe in self._probes.values():
            due_s = min(due_s, probe.due_s)
        return due_s

    def timeout_s(self, node: str) -> float:
        """A member that we have not measured is taken to be as far as the others."""
        round_trip = self._view.peers[node].round_trip
        return (self._any_round_trip if round_trip is UNMEASURED else round_trip).timeout_s

    def is_alive(self, node: str) -> bool:
        return node in self._view.peers and self._view.peers[node].state is State.ALIVE

    def doubt_ourselves(self, points: int) -> None:
        """Lifeguard's awareness: each sign that the fault may be ours gives every probe one more attempt."""
        self._awareness = max(0, min(rules.MAX_AWARENESS, self._awareness + points))

    def start_round(self, now_s: float) -> None:
        view = self._view
        if view.alive and (target := self._next_target()):
            self._start_probe(view.peers[target], now_s)
        absent = []
        for peer in view.not_alive:
            if not peer.absent:
                self._start_probe(peer, now_s)
                continue
            absent.append(peer.node)
            if peer.state is State.SUSPECT and now_s - peer.silent_since_s >= rules.UNHEARD_S:
                view.declare_dead(peer, f"it was not heard from within {rules.UNHEARD_S:.0f} s")
        # Retrying the absent is what heals a partition, and what joins nodes that boot in any order.
        self._absent_lap = self._absent_lap or self._random.sample(absent, len(absent))
        for node in self._absent_lap[-rules.FANOUT :]:
            if node in absent:
                self._send(node, Kind.PING, NO_PROBE, now_s, view.me.node)
        del self._absent_lap[-rules.FANOUT :]

    def tick(self, now_s: float) -> None:
        for node in [node for node, probe in self._probes.items() if probe.due_s <= now_s]:
            peer = self._view.peers.get(node)
            if peer is None or peer.absent:
                del self._probes[node]
            else:
                self._time_out(peer, self._probes[node], now_s)
        if self._view.news and now_s >= self._gossip_due_s:
            self._gossip_due_s = now_s + rules.GOSSIP_INTERVAL_S
            for node in self.some_alive(rules.FANOUT):
                if self._view.news:
                    self.gossip(node)

    def some_alive(self, count: int) -> list[str]:
        return self._random.sample(self._view.alive, min(count, len(self._view.alive)))

    def gossip(self, node: str) -> None:
        self._send(node, Kind.GOSSIP, NO_PROBE, 0.0, node)

    def push(self, node: str, kind: Kind) -> None:
        rumours = [peer.rumour() for peer in self._view.peers.values() if peer.incarnation]
        self._outbox.send(node, Signal(kind, NO_PROBE, 0.0, node, rumours), bulk=True)

    def receive(self, sender: str, signal: Signal, now_s: float) -> None:
        kind, sequence, sent_s, about, rumours = signal
        view = self._view
        if kind is Kind.RELAYED_ACK and about in view.peers:
            self._answered(view.peers[about], signal, now_s)
        elif kind is Kind.ACK and about == view.me.node:
            self._answered(view.peers[sender], signal, now_s)
        # A whole view holds nothing new to the cluster about members that only we had not heard of.
        is_gossip = kind < Kind.PUSH_PULL
        for rumour in rumours:
            if view.hear(rumour, now_s, is_gossip):
                self._changed(view.peers[rumour.node], now_s)
        if about not in view.peers:
            return
        if kind is Kind.PING:
            self._send(sender, Kind.ACK, sequence, sent_s, about)
        elif kind is Kind.ACK and about != view.me.node:
            self._send(about, Kind.RELAYED_ACK, sequence, sent_s, sender, view.peers[sender])
        elif kind is Kind.PING_REQUEST and about != view.me.node:
            self._send(about, Kind.PING, sequence, sent_s, sender)
            # A nack only tells the prober that its own network works, so there is no reason to wait.
            self._send(sender, Kind.NACK, sequence, sent_s, about)
        elif kind is Kind.NACK and (probe := self._probes.get(about)) and probe.sequence == sequence:
            probe.missing_nacks -= 1
        elif kind is Kind.PUSH_PULL:
            self.push(sender, Kind.PUSH)

    def _changed(self, peer: Peer, now_s: float) -> None:
        if peer is self._view.me:
            self.doubt_ourselves(1)
        elif peer.state is State.SUSPECT:
            self._start_probe(peer, now_s)
        else:
            # The news is later than the probe, whose failure would accuse an incarnation that it never tested.
            self._probes.pop(peer.node, None)

    def _next_target(self) -> str | None:
        """Every other probe goes to the next id, so each member is probed every second whatever the cluster's size."""
        alive = self._view.alive
        self._successors_turn = not self._successors_turn
        successor = alive[bisect.bisect(alive, self._view.me.node) % len(alive)]
        if self._successors_turn and successor not in self._probes:
            return successor
        self._lap = self._lap or alive.copy()
        while self._lap:
            node = self._lap.pop(self._random.randrange(len(self._lap)))
            if self.is_alive(node) and node not in self._probes:
                return node
        return None

    def _start_probe(self, peer: Peer, now_s: float) -> None:
        if peer.node not in self._probes and self._view.me.state is State.ALIVE:
            self._sequence = self._sequence % (2**32 - 1) + 1
            self._probes[peer.node] = probe = _Probe(self._sequence, now_s, now_s)
            self._outbox.counters.probes += 1
            self._attempt(peer, probe, now_s)

    def _attempt(self, peer: Peer, probe: _Probe, now_s: float) -> None:
        probe.attempts += 1
        probe.due_s = now_s + self.timeout_s(peer.node)
        self._send(peer.node, Kind.PING, probe.sequence, now_s, self._view.me.node)
        if probe.attempts == 2:
            # Every node probes a suspect, so one relay each is plenty.
            count = rules.FANOUT if peer.state is State.ALIVE else 1
            relays = [node for node in self.some_alive(count + 1) if node != peer.node][:count]
            probe.missing_nacks = len(relays) or 1
            for relay in relays:
                self._send(relay, Kind.PING_REQUEST, probe.sequence, now_s, peer.node, peer)

    def _time_out(self, peer: Peer, probe: _Probe, now_s: float) -> None:
        view = self._view
        silence_s = now_s - peer.silent_since_s
        if peer.state is State.SUSPECT and not peer.probes_succeeding and silence_s >= self._suspicion_s(peer):
            del self._probes[peer.node]
            view.declare_dead(peer, f"it answered none of our probes for {silence_s:.1f} s")
            return
        if probe.attempts < rules.PROBE_ATTEMPTS + (self._awareness if peer.state is State.ALIVE else 0):
            self._attempt(peer, probe, now_s)
            return
        del self._probes[peer.node]
        self._outbox.counters.failed_probes += 1
        peer.probes_succeeding = False
        if peer.state is State.ALIVE:
            self.doubt_ourselves(max(0, probe.missing_nacks))
        view.hear(Rumour(peer.node, State.SUSPECT, peer.incarnation, view.me.node), probe.started_s)
        self._start_probe(peer, now_s)

    def _suspicion_s(self, peer: Peer) -> float:
        confirmations = len(peer.accusers[1:])
        return rules.suspicion_s(self.timeout_s(peer.node), confirmations, len(self._view.alive), peer.condemned)

    def _answered(self, peer: Peer, signal: Signal, now_s: float) -> None:
        if not -math.inf < signal.sent_s <= now_s:
            return
        if signal.kind is Kind.ACK and now_s - signal.sent_s >= LATE_S:
            self._outbox.effects.append(LateAnswer(peer.node, now_s - signal.sent_s))
        peer.round_trip = peer.round_trip.after(signal.sent_s, now_s)
        self._any_round_trip = self._any_round_trip.after(signal.sent_s, now_s)
        # A reply shows that the member was alive when we asked, which says little if it comes out of a backlog.
        if now_s - signal.sent_s <= self._suspicion_s(peer):
            peer.probes_succeeding, peer.condemned = True, False
            peer.silent_since_s = now_s
        probe = self._probes.get(peer.node)
        if probe and probe.sequence == signal.sequence:
            del self._probes[peer.node]
            self.doubt_ourselves(-1)

    def _send(self, node: str, kind: Kind, sequence: int, sent_s: float, about: str, also: Peer | None = None) -> None:
        """Every signal says what we are and what we hold the recipient to be, so it can refute that in its reply."""
        view = self._view
        recipient = view.peers[node]
        rumours = [view.me.rumour(), recipient.rumour()]
        if also:
            rumours.append(also.rumour())
        if view.news and recipient.state is State.ALIVE:
            rumours += view.take_news(MAX_RUMOURS - len(rumours))
        self._outbox.send(node, Signal(kind, sequence, sent_s, about, rumours))
