"""Writes the events that nodes would record, from a few lines on what happened. Times are seconds from the start."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field

from baton_agent.diagnostics import events
from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.report import summary, timeline
from baton_agent.diagnostics.report.clocks import Clocks
from baton_agent.diagnostics.report.evidence import Evidence, Vantage
from baton_agent.diagnostics.report.findings import diagnose
from baton_agent.diagnostics.store import Store
from tests.agent.diagnostics.records import add_records

START_S = 1_740_787_200.0  # 2025-03-01 00:00 UTC
HOUR, DAY = 3600, 86400
MEMORY = events.MemoryView(16 * 10**9, 9 * 10**9, 10**8, 10**9)


def id_of(name):
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def exited(ending, signal=None, cause="ended", lines=(), *, loaded=True, deployment="big"):
    status = 1 if ending == "exited" else None
    return events.WorkerExited(deployment, 4, 8, 77, ending, status, signal, cause, loaded, tuple(lines))


SEGFAULT = exited("signal", "SIGSEGV", "was killed by SIGSEGV (a fault in native code)")
READY = events.RingChanged("big", "p", True)


@dataclass
class _Process:
    from_s: float
    until_s: float
    run: str
    events: list = field(default_factory=list)


class Story:
    """The first node coordinates, and one named relay is a relay. `ahead_s` says whose clocks are wrong."""

    def __init__(self, *names, ahead_s=None):
        self.names = names
        self._ahead_s = defaultdict(float, ahead_s or {})
        self._processes = defaultdict(list)

    def runs(self, names, from_s, until_s, *, stops=False, boot="first", run="run", every_s=2.0):
        for name in names.split():
            self._processes[name].append(_Process(from_s, until_s, run))
            self.at(from_s, name, events.NodeStarted("serve", "1.0", name, 7, boot), self.roster(name))
            clock = (id_of(self.names[0]), self._ahead_s[name], 0.002)
            for beat in range(1, int((until_s - from_s) / every_s) + 1):
                self.at(from_s + beat * every_s, name, events.Heartbeat(every_s, 0.0, *clock))
            if stops:
                self.at(until_s, name, events.NodeStopped(True, "it was asked to stop"))
        return self

    def roster(self, name, revoked=()):
        roles = {id_of(each): "relay" if each == "relay" else "member" for each in self.names}
        names = {id_of(each): each for each in self.names}
        first = id_of(self.names[0])
        return events.Enrolled(roles[id_of(name)], first, first, names, roles, tuple(map(id_of, revoked)))

    def at(self, time_s, name, *happenings):
        (process,) = (each for each in self._processes[name] if each.from_s <= time_s <= each.until_s)
        process.events += [(time_s, each) for each in happenings]
        return self

    def sees(self, time_s, observer, peer, state, path="direct", incarnation=1):
        change = events.MemberChanged(id_of(peer), "alive", state, incarnation, "no probe came back", False, path)
        return self.at(time_s, observer, change)

    def loses(self, time_s, observers, peers, *, back_s=None, path="direct", refused=False):
        """The peers fall silent at `time_s`."""
        for observer, peer in ((one, other) for one in observers.split() for other in peers.split()):
            if peer == "relay":
                self.at(time_s + 5, observer, events.PathChanged(id_of(peer), "direct", "none"))
                if back_s:
                    self.at(back_s, observer, events.PathChanged(id_of(peer), "none", "direct"))
            else:
                self.sees(time_s + 1, observer, peer, "suspect", path).sees(time_s + 7, observer, peer, "dead", "none")
                if back_s:
                    self.sees(back_s, observer, peer, "alive", path, 2)
            self.at(time_s + 7.5, observer, events.Knocked(id_of(peer), "10.0.0.9:7447", refused))
        return self

    def delays(self, time_s, observer, peer, delay_s, path="relayed"):
        for later_s in (0, 3, 6):
            self.at(time_s + later_s, observer, events.ReplyDelayed(id_of(peer), path, delay_s, 200))
        return self

    def photographs(self, time_s, name, *names, dead=None, free_bytes=10**10):
        states = {each: "dead" if each == dead else "alive" for each in self.names}
        members = tuple(events.MemberView(id_of(each), each, state, 1, True) for each, state in states.items())
        links = tuple(events.LinkView(id_of(each), "direct", 0.004, 9, 900, 8, 800, 300) for each in self.names)
        return self.at(time_s, name, events.Snapshot(members, names, links, MEMORY, free_bytes, {}))

    def records(self, name):
        for number, process in enumerate(self._processes[name]):
            for sequence, (time_s, event) in enumerate(sorted(process.events, key=lambda each: each[0]), 1):
                clocks = (START_S + time_s + self._ahead_s[name], 500.0 + time_s)
                yield Record(process.run, id_of(name), name, id_of(f"{name} {number}"), sequence, *clocks, event)

    def store(self, folder):
        store = Store(folder)
        for name in list(self._processes):
            add_records(store, id_of(name), self.records(name))
        return store

    def told(self, *, since_s=None, now_s=None, keep=lambda record: True, **vantage):
        nodes = [list(filter(keep, self.records(name))) for name in list(self._processes)]
        clocks = Clocks(record for records in nodes for record in records)
        entries = timeline.merged(([record.line() for record in records] for records in nodes), clocks)
        since_s, now_s = (None if time_s is None else START_S + time_s for time_s in (since_s, now_s))
        return Told(Evidence.of_timeline(entries, Vantage(now_s, **vantage), since_s), clocks)


class Told:
    def __init__(self, evidence, clocks):
        self.diagnosis = diagnose(evidence)
        self.first = self.diagnosis.first
        self.causes = [(each.kind, each.node) for each in (self.first, *self.diagnosis.others) if each]
        self.markdown = summary.markdown(evidence, self.diagnosis, clocks)
        self.terminal = summary.for_terminal(evidence, self.diagnosis)
