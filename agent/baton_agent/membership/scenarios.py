"""The properties that membership promises, each as a seeded run that returns figures and their limits."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from baton_agent.membership import wire
from baton_agent.membership.detector import NO_PROBE
from baton_agent.membership.effects import State
from baton_agent.membership.simulator import LAN, WAN, Cluster, Network

_PROBE_LIMIT_BYTES = 1200


@dataclass(frozen=True)
class Figure:
    """Lower is better. Infinite means that it never happened."""

    name: str
    value: float
    limit: float | None = None

    @property
    def failed(self) -> bool:
        return self.limit is not None and self.value > self.limit


@dataclass(frozen=True)
class Scenario:
    play: Callable[[int, int], tuple[Cluster, list[Figure]]]
    sizes: tuple[int, ...]  # Seeds take these in turn.

    def run(self, seed: int, size: int | None = None) -> list[Figure]:
        cluster, figures = self.play(size or self.sizes[seed % len(self.sizes)], seed)
        return [*figures, Figure("largest probe, bytes", cluster.largest_probe_bytes, _PROBE_LIMIT_BYTES)]


def booted(size: int, network: Network, seed: int) -> Cluster:
    """A cluster whose nodes started in any order, and have had time to meet."""
    cluster = Cluster(size, network, seed).boot()
    cluster.run(cluster.random.uniform(5, 6))
    return cluster


def starve(cluster: Cluster, duration_s: float) -> None:
    """As on hosts saturated by inference: every agent is descheduled for 100 to 600 ms, about every two seconds."""
    for node in cluster.nodes:
        time_s = cluster.now_s
        while (time_s := time_s + cluster.random.uniform(0.6, 3.4)) < cluster.now_s + duration_s:
            cluster.at(time_s, cluster.pause, node, cluster.random.uniform(0.1, 0.6))


def _lossy(size: int, seed: int) -> tuple[Cluster, list[Figure]]:
    cluster = Cluster(size, WAN, seed).boot()
    meeting_s = cluster.time_until(lambda: len(cluster.running) == size and cluster.all_alive(), 30)
    cluster.run(300)
    return cluster, [
        Figure("seconds until all are alive", meeting_s, 10),
        Figure("deaths in 5 minutes", len(cluster.changes_to(State.DEAD)), 0),
        Figure("refutations by one node", max(cluster[node].counters.refutations for node in cluster.nodes)),
    ]


def _partition(size: int, seed: int) -> tuple[Cluster, list[Figure]]:
    """Both sides add, change and delete names while they are apart. One partition in three is one-way."""
    cluster = booted(size, WAN, seed)
    random, near, far = cluster.random, cluster.nodes[0], cluster.nodes[-1]
    entries = {key: cluster.publish(near, key, b"old") for key in ("kept", "changed", "deleted")}
    cluster.run(3)
    cluster.cut = cluster.links(cluster.nodes[: random.randrange(1, size)], both_ways=random.random() < 2 / 3)
    for node, key, value in [(near, "changed", b"new"), (near, "deleted", None), (near, "a", b"1"), (far, "b", b"2")]:
        entries[key] = cluster.publish(node, key, value)
        cluster.run(2.5)
    cluster.cut = set()
    spread_s = cluster.time_until(lambda: cluster.all_hold(entries.values()), 30)
    return cluster, [Figure("seconds until every name is everywhere", spread_s, 10)]


class _ProbeAudit:
    """Counts the probes that really failed from the bytes on the wire, without asking the protocol."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._started_s: dict[tuple[str, str, int], float] = {}  # by prober, target and sequence
        self._answered: set[tuple[str, str, int]] = set()
        cluster.on_send, cluster.on_delivery = self._sent, self._delivered

    def failed(self, target: str, before_s: float) -> int:
        return sum(
            probe[1] == target and started_s < before_s and probe not in self._answered
            for probe, started_s in self._started_s.items()
        )

    def _sent(self, sender: str, recipient: str, payload: bytes) -> None:
        match wire.decode(payload):
            case wire.Signal(wire.Kind.PING, sequence, _, prober) if prober == sender and sequence != NO_PROBE:
                self._started_s.setdefault((sender, recipient, sequence), self._cluster.now_s)

    def _delivered(self, sender: str, recipient: str, payload: bytes) -> None:
        match wire.decode(payload):
            case wire.Signal(wire.Kind.ACK | wire.Kind.RELAYED_ACK as kind, sequence, _, about):
                target = sender if kind is wire.Kind.ACK else about
                probe = (recipient, target, sequence)
                # A probe that its target slept on for over a second has failed, though it is answered in the end.
                if self._cluster.hosts[target].paused_until_s < self._started_s.get(probe, math.inf) + 1:
                    self._answered.add(probe)


def _incarnations(size: int, seed: int) -> tuple[Cluster, list[Figure]]:
    """Crashes, clean restarts, pauses and one-way partitions. The bound is checked ten times a second."""
    cluster = Cluster(size, replace(WAN, duplication=0.1), seed).boot()
    audit, random = _ProbeAudit(cluster), cluster.random
    restarts = Counter[str]()
    highest = dict.fromkeys(cluster.nodes, 1)
    rises: list[tuple[str, float, int]] = []  # node, when, and its incarnation less one and its restarts

    def watch(duration_s: float) -> None:
        for _ in range(round(duration_s * 10)):
            cluster.run(0.1)
            for node in cluster.running:
                if (incarnation := cluster[node].member(node).incarnation) > highest[node]:
                    highest[node] = incarnation
                    rises.append((node, cluster.now_s, incarnation - 1 - restarts[node]))

    watch(3)
    for _ in range(6):
        node, fault, duration_s = random.choice(cluster.nodes), random.randrange(4), random.choice([0.1, 2, 3, 9])
        if fault < 2:
            (cluster.kill if fault else cluster.stop)(node)
            restarts[node] += 1
            cluster.at(cluster.now_s + duration_s, cluster.start, node)
        elif fault == 2:
            cluster.pause(node, duration_s)
        else:
            cluster.cut = cluster.links([node], both_ways=False)
        watch(duration_s)
        cluster.cut = set()
        watch(random.uniform(1, 5))
    excess = max((rise - audit.failed(node, time_s) for node, time_s, rise in rises), default=0)
    return cluster, [
        Figure("incarnations above 1 + restarts + failed probes", max(0, excess), 0),
        Figure("highest incarnation", max(highest.values())),
    ]


def _stall(size: int, seed: int) -> tuple[Cluster, list[Figure]]:
    """Every link stalls, or one node's links, or one node's process.

    Settled means that all see all as alive, every name is everywhere, and no state changes again. Random loss ends
    with the stall, so that any later change is the backlog's doing.
    """
    cluster = booted(size, WAN, seed)
    victim, kind = cluster.nodes[-1], cluster.random.randrange(3)
    if kind == 0:
        cluster.pause(victim, 187)
    for node in ([], [victim], cluster.nodes)[kind]:
        cluster.hold(cluster.links([node]), 187)
    entry = cluster.publish(cluster.nodes[0], "published in the stall", b"1")
    cluster.run(187)
    cluster.network, released_s = replace(WAN, loss=0.0), cluster.now_s
    agreed_s = cluster.time_until(lambda: cluster.all_alive() and cluster.all_hold([entry]), 45)
    cluster.run(released_s + 45 - cluster.now_s)
    last_change_s = max((change.at_s for change in cluster.changes), default=0.0) - released_s
    settled_s = max(agreed_s, last_change_s) if cluster.all_alive() else math.inf
    return cluster, [Figure("seconds until settled", settled_s, 30)]


def _death(size: int, seed: int) -> tuple[Cluster, list[Figure]]:
    """Half of the runs starve every agent."""
    cluster = booted(size, LAN, seed)
    if cluster.random.random() < 0.5:
        starve(cluster, 20)
    cluster.run(3)
    victim = cluster.random.choice(cluster.nodes)
    killed_s = cluster.now_s
    cluster.kill(victim)
    known_s = cluster.time_until(lambda: cluster.all_see(victim, State.DEAD), 30)
    deaths = cluster.changes_to(State.DEAD)
    return cluster, [
        Figure("seconds until all know of the death", known_s, 10),
        Figure("false deaths", sum(death.effect.node != victim or death.at_s < killed_s for death in deaths), 0),
    ]


def _traffic(size: int, seed: int) -> tuple[Cluster, list[Figure]]:
    """Eight seconds of a running cluster on a LAN, in which a name spreads and a node dies and is found dead."""

    def measure(nodes: int) -> tuple[Cluster, float]:
        cluster = Cluster(nodes, LAN, seed)
        for node in cluster.nodes:
            cluster.at(cluster.random.uniform(0, 0.001), cluster.start_acquainted, node)
        cluster.run(0.001)
        cluster.publish(cluster.nodes[0], "deployment", bytes(200))
        cluster.kill(cluster.nodes[-1])
        cluster.run(8)
        return cluster, cluster.sent_bytes / nodes / 8

    (_, at_eight), (cluster, at_size) = measure(8), measure(size)
    return cluster, [
        Figure("traffic per node, relative to 8 nodes", at_size / at_eight, 3),
        Figure("bytes sent per node per second", at_size),
    ]


SCENARIOS = {
    "lossy": Scenario(_lossy, (3,)),
    "partition": Scenario(_partition, (2, 3, 5, 8)),
    "incarnations": Scenario(_incarnations, (2, 3, 5)),
    "stall": Scenario(_stall, (2, 3, 4)),
    "death": Scenario(_death, (2, 3, 8)),
    "traffic": Scenario(_traffic, (256,)),
}
