"""When nodes lost each other, and when processes were not running. `silences` judges the one by the other."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from baton_agent.diagnostics import events
from baton_agent.diagnostics.report.evidence import Evidence, Life, Moment
from baton_agent.diagnostics.report.finding import earliest, episodes, hour

# Zenoh gives a link up after this long, so a path that ends was last good that much earlier.
_LEASE_S = 5.0
# A session that reopens is without its relay for less than this.
_BLINK_S = 8.0
# Nodes boot in any order, and one that has just started may take this long to make itself heard.
_BOOT_S = 30.0
# Shorter pauses are those of any busy machine, and cost no node its place.
SHORTEST_FREEZE_S = 2.0


@dataclass
class Loss:
    """One node's view that another is dead, or that a relay is out of reach."""

    observer: str
    peer: str
    from_s: float  # when it was first suspected
    dead_s: float
    relayed: bool  # the last path that worked
    verdict: events.MemberChanged | None  # a relay is no member
    found_s: float  # when the peer last came into view
    until_s: float | None = None

    @property
    def span(self) -> tuple[float, float]:
        return self.from_s, self.until_s or math.inf


@dataclass(frozen=True)
class Outage:
    node: str
    how: Literal["stopped", "killed", "rebooted", "frozen"]
    from_s: float
    until_s: float | None
    proof: str = ""

    def explains(self, loss: Loss) -> bool:
        """A pause too short to end a link must fill most of the time in which probes went unanswered."""
        if (until_s := self.until_s or math.inf) < loss.found_s:
            return False
        if self.how == "frozen" and until_s - self.from_s < _LEASE_S:
            return min(until_s, loss.dead_s) - max(self.from_s, loss.from_s) >= (loss.dead_s - loss.from_s) / 2
        return self.from_s - SHORTEST_FREEZE_S <= loss.dead_s and loss.from_s <= until_s + _LEASE_S


def losses(evidence: Evidence) -> list[Loss]:
    found: list[Loss] = []
    open_: dict[tuple[str, str], Loss] = {}
    relayed: dict[tuple[str, str], bool] = {}
    suspected: dict[tuple[str, str], tuple[float, bool]] = {}
    found_s: dict[tuple[str, str], float] = {}
    changes: list[Moment[events.MemberChanged] | Moment[events.PathChanged]]
    changes = [*evidence.of(events.MemberChanged), *evidence.of(events.PathChanged)]
    for moment in sorted(changes, key=lambda moment: moment.time_s):
        change, time_s = moment.event, moment.time_s
        pair = (moment.node, change.peer)
        if change.path != "none":
            relayed[pair] = change.path == "relayed"
        if isinstance(change, events.MemberChanged):
            state, verdict = change.state, change
        elif evidence.is_relay(change.peer):
            state, verdict = "dead" if change.path == "none" else "alive", None
            suspected[pair] = (time_s - _LEASE_S, False)
        else:
            continue
        if state == "suspect":
            suspected[pair] = (time_s, relayed.get(pair, False))
        elif state != "dead":
            suspected.pop(pair, None)
            found_s[pair] = time_s if state == "alive" else -math.inf
            if loss := open_.pop(pair, None):
                loss.until_s = time_s
        elif pair not in open_ and change.peer != moment.node:
            from_s, was_relayed = suspected.pop(pair, (time_s - 2 * _LEASE_S, relayed.get(pair, False)))
            open_[pair] = Loss(*pair, from_s, time_s, was_relayed, verdict, found_s.get(pair, -math.inf))
            found.append(open_[pair])
    for loss in open_.values():
        loss.until_s = _moot_s(evidence, loss)
    deaths = [loss for loss in found if loss.verdict and _matters(evidence, loss)]
    relays = [loss for loss in found if not loss.verdict and _matters(evidence, loss)]
    return sorted(deaths + [loss for loss in relays if _is_felt(evidence, loss, deaths)], key=lambda loss: loss.dead_s)


def _is_felt(evidence: Evidence, loss: Loss, deaths: list[Loss]) -> bool:
    """Whether a relay was out of reach for long, or took another node with it."""
    lasted_s = (loss.until_s or evidence.lives(loss.observer)[-1].last_s) - loss.dead_s
    behind = (each for each in deaths if each.observer == loss.observer and each.relayed)
    return lasted_s >= _BLINK_S or any(abs(each.dead_s - loss.dead_s) <= _BLINK_S for each in behind)


def _moot_s(evidence: Evidence, loss: Loss) -> float | None:
    """A view that was never taken back stops counting when either node is revoked, or its holder has stopped."""
    last = evidence.lives(loss.observer)[-1]
    stopped_s = last.last_s if last.stopped and last.last_s < evidence.end_s - _BOOT_S else None
    return earliest(evidence.revoked_s.get(loss.peer), evidence.revoked_s.get(loss.observer), stopped_s)


def _matters(evidence: Evidence, loss: Loss) -> bool:
    if min(evidence.revoked_s.get(node, math.inf) for node in (loss.observer, loss.peer)) <= loss.dead_s + _BOOT_S:
        # Revoking a node that has died is its remedy, and does not unmake the death.
        return evidence.revoked_s.get(loss.peer, -math.inf) > loss.dead_s
    return loss.verdict is None or loss.verdict.incarnation > 0 or loss.span[1] - loss.dead_s >= _BOOT_S


def outages(evidence: Evidence) -> Iterator[Outage]:
    """Those that are certain. A node whose events merely end has none."""
    farewells: dict[str, list[float]] = {}
    left_s: dict[str, float] = {}
    for moment in evidence.of(events.MemberChanged):
        peer, state = moment.event.peer, moment.event.state
        if state == "left":
            farewells.setdefault(peer, []).append(moment.time_s)
            left_s.setdefault(peer, moment.time_s)
        elif state == "alive" and peer in left_s:
            yield Outage(peer, "stopped", left_s.pop(peer), moment.time_s)
    for peer, time_s in left_s.items():
        yield Outage(peer, "stopped", time_s, evidence.superseded_s(peer, time_s))
    for node in list(evidence.histories):
        for life, later in itertools.zip_longest(lives := evidence.lives(node), lives[1:]):
            until_s = later.first_s if later else evidence.revoked_s.get(node)
            said_farewell = any(
                life.last_s - _LEASE_S <= at_s <= (until_s or math.inf) for at_s in farewells.get(node, ())
            )
            if life.stopped or said_farewell:
                yield Outage(node, "stopped", life.last_s, until_s)
            elif outage := _death(evidence, node, life, later):
                yield outage
    yield from _freezes(evidence)


def _freezes(evidence: Evidence) -> Iterator[Outage]:
    """A process's threads each tell of the same pause, and a starved one has many in a row."""
    spans: dict[str, list[tuple[float, float]]] = {}
    for pause in evidence.of(events.Paused):
        spans.setdefault(pause.node, []).append((pause.time_s - pause.event.late_s, pause.time_s))
    for node, pauses in spans.items():
        for freeze in episodes(pauses, lambda span: span, 1.0):
            from_s, until_s = freeze[0][0], max(until_s for _, until_s in freeze)
            if until_s - from_s >= SHORTEST_FREEZE_S:
                yield Outage(node, "frozen", from_s, until_s, f"The same process went on at {hour(until_s)}.")


def _death(evidence: Evidence, node: str, life: Life, later: Life | None) -> Outage | None:
    """Of a process that recorded no stop."""
    if later is None:
        is_idle = node == evidence.vantage.idle_node
        return Outage(node, "killed", life.last_s, None, "It is not running now.") if is_idle else None
    if later.started is None:
        return None  # its stop may be among the events that are missing
    if life.started and life.started.boot != later.started.boot:
        return Outage(node, "rebooted", life.last_s, later.first_s, "Its next process ran under another boot.")
    return Outage(node, "killed", life.last_s, later.first_s, "Another process took its place.")
