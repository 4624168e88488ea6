"""Folds a timeline of any length into what the findings and the summary need."""

import bisect
import functools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Self

from baton_agent.diagnostics import events
from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import Event
from baton_agent.diagnostics.report.finding import LATEST_S
from baton_agent.diagnostics.report.tables import Tables
from baton_agent.diagnostics.report.timeline import Entry

# Of each kind of event, only the latest are examined. The bundle's files still hold them all.
MOST_KEPT = 5000
FAILED_OUTCOMES = ("unavailable", "error")


@dataclass(frozen=True, slots=True)
class Moment[E: Event]:
    time_s: float  # corrected
    node: str
    event: E


@dataclass
class Life:
    """One process of one node, as far as its events are held."""

    first_s: float
    last_s: float
    first_sequence: int
    last_sequence: int
    run: str = ""
    held: int = 0
    started: events.NodeStarted | None = None
    enrolled_s: float | None = None
    stopped: events.NodeStopped | None = None
    heartbeat_s: float = 0.0  # the time between two

    @property
    def missing(self) -> int:
        return self.last_sequence - self.first_sequence + 1 - self.held


@dataclass
class History:
    """One node's."""

    processes: dict[str, Life] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    cluster: str = ""
    coordinator: str = ""  # the last that it knew
    snapshot: Moment[events.Snapshot] | None = None


@dataclass
class Requests:
    """One deployment's."""

    outcomes: Counter[str] = field(default_factory=Counter)
    first_token_ms: Counter[int] = field(default_factory=Counter)  # how many took that long, to two figures


@dataclass(frozen=True)
class Vantage:
    """What is known beside the events: where they were read, and when."""

    now_s: float | None = None  # when the reading began, if a running node or a collector answered it
    is_collector: bool = False  # it was `baton collector`
    idle_node: str | None = None  # the node whose files were read because it does not run
    gaps: tuple[str, ...] = ()  # sentences on who did not answer


class Evidence:
    """Made by `of_timeline`. Counts leave out what came before `since_s`."""

    def __init__(self, vantage: Vantage, since_s: float | None = None) -> None:
        self.vantage = vantage
        self.since_s = since_s
        self.end_s = -math.inf
        self.histories: defaultdict[str, History] = defaultdict(History)
        self.names: dict[str, str] = {}  # by id, as are the next two
        self.roles: dict[str, str] = {}
        self.revoked_s: dict[str, float] = {}
        self.tables = Tables()
        self.requests: defaultdict[str, Requests] = defaultdict(Requests)
        self._kept: defaultdict[type[Event], deque[Moment[Any]]] = defaultdict(lambda: deque(maxlen=MOST_KEPT))
        self._sorted: dict[type[Event], list[Moment[Any]]] = {}

    @classmethod
    def of_timeline(cls, entries: Iterable[Entry], vantage: Vantage, since_s: float | None = None) -> Self:
        evidence = cls(vantage, since_s)
        for time_s, record, _ in entries:
            evidence._add(time_s, record)
        for node, history in evidence.histories.items():
            evidence.end_s = max(evidence.end_s, *(each.last_s for each in history.processes.values()))
            # What a table held after the last snapshot follows from the names that were registered since.
            life, snapshot = evidence.lives(node)[-1], history.snapshot
            if snapshot and snapshot.event.members and snapshot.time_s >= life.first_s:
                table = tuple(evidence.tables.held[node].values())
                evidence.tables.compare(history.cluster, node, life.last_s, table, life.enrolled_s or life.first_s)
        return evidence

    def _add(self, time_s: float, record: Record) -> None:
        node, event = record.node, record.event
        history = self.histories[node]
        if (life := history.processes.get(record.process)) is None:
            life = history.processes[record.process] = Life(time_s, time_s, record.sequence, record.sequence)
        life.last_s, life.last_sequence, life.run = time_s, record.sequence, record.run
        life.held += 1
        self.names[node] = record.name
        counts = self.since_s is None or time_s >= self.since_s
        history.counts[event.kind] += counts
        match event:
            case events.RequestFinished():
                if counts:
                    self._count(event)
                if event.outcome not in FAILED_OUTCOMES:
                    return
            case events.Heartbeat():
                life.heartbeat_s = event.every_s
                return
            case events.Logged() if event.level != "error":
                return
            case events.Snapshot():
                self._photograph(history, life, Moment(time_s, node, event))
                return
            case events.RegisterName():
                self.tables.register(history.cluster, node, time_s, event)
            case events.NodeStarted():
                life.started = event
            case events.NodeStopped():
                life.stopped = event
            case events.Enrolled():
                life.enrolled_s = life.enrolled_s or time_s
                history.cluster, history.coordinator = event.cluster, event.coordinator
                self.names |= event.names
                self.roles |= event.roles
                self.revoked_s = dict.fromkeys(event.revoked, time_s) | self.revoked_s
        self._kept[type(event)].append(Moment(time_s, node, event))

    def of[E: Event](self, kind: type[E], from_s: float = -math.inf, until_s: float = math.inf) -> list[Moment[E]]:
        """Oldest first. Of requests and log lines, there are only the failures."""
        when = attrgetter("time_s")
        if kind not in self._sorted:
            self._sorted[kind] = sorted(self._kept.get(kind, ()), key=when)
        moments = self._sorted[kind]
        return moments[bisect.bisect_left(moments, from_s, key=when) : bisect.bisect(moments, until_s, key=when)]

    def between(self, from_s: float, until_s: float) -> list[Moment[Event]]:
        """Of every kind."""
        found = (moment for kind in list(self._kept) for moment in self.of(kind, from_s, until_s))
        return sorted(found, key=attrgetter("time_s"))

    def overflowed(self) -> dict[str, float]:
        """The kinds of which some were let go, and the time of the oldest that was not."""
        return {kind.kind: moments[0].time_s for kind, moments in self._kept.items() if len(moments) == MOST_KEPT}

    @property
    def coordinators(self) -> set[str]:
        """By what each node knew last, so one that was lost and replaced is among them."""
        return {history.coordinator for history in self.histories.values()}

    def name(self, node: str) -> str:
        return self.names.get(node) or node or "unnamed"

    def is_relay(self, node: str) -> bool:
        return self.roles.get(node) == "relay"

    def lives(self, node: str) -> list[Life]:
        """Oldest first."""
        return list(self.histories[node].processes.values()) if node in self.histories else []

    def ran(self, node: str, from_s: float, until_s: float) -> bool:
        """Whether one process is known to have lived through all that time."""
        return any(life.first_s <= from_s and life.last_s >= until_s for life in self.lives(node))

    def superseded_s(self, node: str, after_s: float) -> float | None:
        """When what a process said of itself stopped counting: at the node's next start, or at its revocation."""
        starts = (life.first_s for life in self.lives(node) if life.first_s > after_s)
        return next(starts, self.revoked_s.get(node))

    def _count(self, request: events.RequestFinished) -> None:
        requests = self.requests[request.deployment]
        requests.outcomes[request.outcome] += 1
        if request.first_token_s is not None and 0 <= request.first_token_s < LATEST_S:
            milliseconds = round(1000 * request.first_token_s)
            requests.first_token_ms[_to_two_figures(milliseconds)] += 1

    def _photograph(self, history: History, life: Life, moment: Moment[events.Snapshot]) -> None:
        history.snapshot = moment
        for member in moment.event.members:
            self.names.setdefault(member.peer, member.name)
        if moment.event.members:
            since_s = life.enrolled_s or life.first_s
            self.tables.compare(history.cluster, moment.node, moment.time_s, moment.event.names, since_s)


@functools.lru_cache(maxsize=1 << 14)
def _to_two_figures(number: int) -> int:
    return round(number, 2 - len(str(number)))
