"""Runs real `Membership` objects, exchanging real bytes, on a simulated clock and a faulty network."""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from baton_agent.membership import wire
from baton_agent.membership.detector import NO_PROBE
from baton_agent.membership.effects import Effect, MemberChanged, Send, State
from baton_agent.membership.names import Entry, fingerprint, restore_names, save_names
from baton_agent.membership.protocol import Membership

MESH_OVERHEAD_BYTES = 100

type Link = tuple[str, str]  # sender, recipient


@dataclass(frozen=True)
class Network:
    """Latency is one way, and uniform within the jitter. Both classes of message suffer every fault."""

    latency_s: float
    jitter_s: float
    loss: float = 0.0
    duplication: float = 0.0


LAN = Network(0.0005, 0.0003, loss=0.001, duplication=0.001)
WAN = Network(0.2, 0.05, loss=0.05, duplication=0.01)


@dataclass(frozen=True, slots=True)
class Change:
    at_s: float
    observer: str
    effect: MemberChanged


@dataclass(slots=True)
class Host:
    node: str
    clock_offset_s: float  # No two hosts' clocks agree.
    membership: Membership | None = None
    disk: bytes = save_names([])
    tick_s: float = math.inf
    paused_until_s: float = -math.inf


def sign(entry: Entry) -> Entry:
    """Stands in for the coordinator's key."""
    return replace(entry, signature=fingerprint(entry.signed_bytes()).to_bytes(8))


def is_signed(entry: Entry) -> bool:
    return entry == sign(entry)


class Cluster:
    """Hosts start switched off. Everything that happens follows from the seed."""

    def __init__(self, size: int, network: Network, seed: int) -> None:
        self.random = Random(seed)
        self.network = network
        self.now_s = 0.0
        self.nodes = [f"{self.random.getrandbits(64):016x}" for _ in range(size)]
        self.hosts = {node: Host(node, self.random.uniform(0, 1e6)) for node in self.nodes}
        self.cut: set[Link] = set()
        self.changes: list[Change] = []
        self.sent_bytes = 0
        self.largest_probe_bytes = 0
        # Both are called with the sender, the recipient and the payload.
        self.on_send: Callable[[str, str, bytes], None] | None = None
        self.on_delivery: Callable[[str, str, bytes], None] | None = None
        self._held_until_s: dict[Link, float] = {}
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order = itertools.count()

    def __getitem__(self, node: str) -> Membership:
        membership = self.hosts[node].membership
        assert membership, "the host is switched off"
        return membership

    @property
    def running(self) -> list[str]:
        return [node for node, host in self.hosts.items() if host.membership]

    def at(self, time_s: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), action, arguments))

    def run(self, duration_s: float) -> None:
        end_s, events = self.now_s + duration_s, self._events
        while events and events[0][0] <= end_s:
            self.now_s, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now_s = end_s

    def time_until(self, condition: Callable[[], bool], limit_s: float) -> float:
        """Runs until the condition holds, looking every 50 ms. Infinite if it does not within the limit."""
        start_s = self.now_s
        while not condition():
            if self.now_s - start_s >= limit_s:
                return math.inf
            self.run(0.05)
        return self.now_s - start_s

    def start(self, node: str) -> None:
        host = self.hosts[node]
        now_s, random = self.now_s + host.clock_offset_s, Random(self.random.getrandbits(64))
        host.membership = Membership(node, self.nodes, now_s, random, is_signed, restore_names(host.disk))
        self._apply(host, [])

    def boot(self) -> "Cluster":
        """Starts every node within a second, in any order."""
        for node in self.nodes:
            self.at(self.now_s + self.random.random(), self.start, node)
        return self

    def start_acquainted(self, node: str) -> None:
        """Starts a node and hands it a neighbour's view of a healthy cluster, to skip a large cluster's boot."""
        self.start(node)
        host = self.hosts[node]
        neighbour = self.nodes[self.nodes.index(node) - 1]
        self[node].receive(neighbour, _everyone_alive(tuple(self.nodes)), self.now_s + host.clock_offset_s)

    def kill(self, node: str) -> None:
        host = self.hosts[node]
        host.disk = save_names(self[node].names.values())
        host.membership, host.tick_s, host.paused_until_s = None, math.inf, -math.inf

    def stop(self, node: str) -> None:
        self.call(node, Membership.leave)
        self.kill(node)

    def pause(self, node: str, duration_s: float) -> None:
        """The process stands still, and its messages queue."""
        host = self.hosts[node]
        host.paused_until_s = max(host.paused_until_s, self.now_s + duration_s)

    def hold(self, links: Iterable[Link], duration_s: float) -> None:
        """The links keep their messages, and deliver the whole backlog at the end."""
        self._held_until_s.update(dict.fromkeys(links, self.now_s + duration_s))

    def links(self, group: Iterable[str], both_ways: bool = True) -> set[Link]:
        """From a group to the rest of the cluster, and perhaps back."""
        inside = set(group)
        outward = {(sender, node) for sender in inside for node in self.nodes if node not in inside}
        return outward | {(node, sender) for sender, node in outward} if both_ways else outward

    def publish(self, node: str, key: str, value: bytes | None) -> Entry:
        known = self[node].names.get(key)
        entry = sign(Entry(key, known.version + 1 if known else 1, value))
        self.call(node, Membership.publish, entry)
        return entry

    def call(self, node: str, method: Callable[..., list[Effect]], *arguments: Any) -> None:
        """Calls a method of a node's `Membership` at the present time, and carries out its effects."""
        host = self.hosts[node]
        self._apply(host, method(self[node], *arguments, self.now_s + host.clock_offset_s))

    def all_see(self, subject: str, state: State) -> bool:
        return all(self[node].member(subject).state is state for node in self.running)

    def all_alive(self) -> bool:
        return all(self.all_see(node, State.ALIVE) for node in self.nodes)

    def all_hold(self, entries: Iterable[Entry]) -> bool:
        return all(self[node].names.get(entry.key) == entry for entry in entries for node in self.running)

    def changes_to(self, state: State) -> list[Change]:
        return [change for change in self.changes if change.effect.state is state]

    def _tick(self, host: Host, tick_s: float) -> None:
        if host.membership is None or tick_s != host.tick_s:
            return
        if self.now_s < host.paused_until_s:
            self.at(host.paused_until_s, self._tick, host, tick_s)
            return
        host.tick_s = math.inf
        self._apply(host, host.membership.tick(max(tick_s, self.now_s + host.clock_offset_s)))

    def _deliver(self, sender: str, host: Host, payload: bytes) -> None:
        if self.now_s < host.paused_until_s:
            # Just after the overdue tick: the order that is hardest on a node that wakes up.
            self.at(host.paused_until_s + 1e-6, self._deliver, sender, host, payload)
        elif host.membership:
            if self.on_delivery:
                self.on_delivery(sender, host.node, payload)
            self._apply(host, host.membership.receive(sender, payload, self.now_s + host.clock_offset_s))

    def _apply(self, host: Host, effects: list[Effect]) -> None:
        for effect in effects:
            if isinstance(effect, Send):
                self._transmit(host.node, effect)
            elif isinstance(effect, MemberChanged):
                self.changes.append(Change(self.now_s, host.node, effect))
        if host.membership and (tick_s := host.membership.next_tick_s) < host.tick_s:
            host.tick_s = tick_s
            self.at(max(self.now_s, tick_s - host.clock_offset_s), self._tick, host, tick_s)

    def _transmit(self, sender: str, send: Send) -> None:
        size_bytes = len(send.payload) + MESH_OVERHEAD_BYTES
        self.sent_bytes += size_bytes
        if not send.bulk and size_bytes > self.largest_probe_bytes:
            self.largest_probe_bytes = size_bytes
        if self.on_send:
            self.on_send(sender, send.node, send.payload)
        network, random, link = self.network, self.random.random, (sender, send.node)
        if link in self.cut or random() < network.loss:
            return
        leaves_s = max(self.now_s, self._held_until_s.get(link, 0.0))
        for _ in range(2 if random() < network.duplication else 1):
            arrives_s = leaves_s + network.latency_s + network.jitter_s * (2 * random() - 1)
            self.at(arrives_s, self._deliver, sender, self.hosts[send.node], send.payload)


@functools.lru_cache(maxsize=1)
def _everyone_alive(nodes: tuple[str, ...]) -> bytes:
    rumours = [wire.Rumour(node, State.ALIVE, 1, node) for node in nodes]
    return wire.encode(wire.Signal(wire.Kind.PUSH, NO_PROBE, 0.0, nodes[0], rumours))
