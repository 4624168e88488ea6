"""The facts that follow a summary's lead, as plain text."""

import itertools
from collections import Counter
from collections.abc import Iterator

from baton_agent.diagnostics import events
from baton_agent.diagnostics.report.clocks import Clocks
from baton_agent.diagnostics.report.evidence import MOST_KEPT, Evidence, Life
from baton_agent.diagnostics.report.finding import duration, listed, sentence, stamp
from baton_agent.sizes import format_bytes

type Table = list[tuple[str, ...]]  # the header, and then the rows

MOST_ROWS = 300
_MOST_LIVES = 5  # of one node
_FRESH_S = 10.0


def lifetimes(evidence: Evidence) -> Table:
    table: Table = [("Node", "Role", "Host", "Version", "Run", "From", "To", "For", "End")]
    for node in _nodes(evidence):
        name, role, lives = evidence.name(node), evidence.roles.get(node, "not joined"), evidence.lives(node)
        if node in evidence.coordinators:
            role = "coordinator"
        if len(lives) > _MOST_LIVES or not lives:
            note = f"{len(lives) - _MOST_LIVES:,} earlier processes" if lives else "no events are held"
            table.append((name, role, *[""] * 6, note))
        for life in lives[-_MOST_LIVES:]:
            host, version = (life.started.host, life.started.version) if life.started else ("", "")
            began = f"{'' if life.started else 'before '}{stamp(life.first_s)}"
            times = (began, stamp(life.last_s), duration(life.last_s - life.first_s))
            table.append((name, role, host, version, life.run, *times, _end(evidence, life, is_last=life is lives[-1])))
    return table


def _end(evidence: Evidence, life: Life, *, is_last: bool) -> str:
    if life.stopped:
        return "stopped cleanly" if life.stopped.clean else sentence(life.stopped.reason)
    now_s = evidence.vantage.now_s
    return "running" if is_last and now_s and now_s - life.last_s < _FRESH_S else "no stop was recorded"


def incarnations(evidence: Evidence) -> Table:
    highest: Counter[str] = Counter()
    verdicts: Counter[tuple[str, str]] = Counter()
    views = (view for each in evidence.histories.values() if each.snapshot for view in each.snapshot.event.members)
    for view in views:
        highest[view.peer] = max(highest[view.peer], view.incarnation)
    for change in (moment.event for moment in evidence.of(events.MemberChanged)):
        highest[change.peer] = max(highest[change.peer], change.incarnation)
        verdicts[change.peer, change.state] += change.incarnation > 0
    refutations = Counter(moment.node for moment in evidence.of(events.Refuted))
    table: Table = [("Node", "Highest incarnation", "Processes", "Refutations", "Listed as suspect", "Listed as dead")]
    for node in filter(highest.__contains__, _nodes(evidence)):
        figures = (highest[node], len(evidence.lives(node)), refutations[node])
        table.append((evidence.name(node), *map(str, (*figures, verdicts[node, "suspect"], verdicts[node, "dead"]))))
    return table


def links(evidence: Evidence) -> Table:
    """From each node's last snapshot, whose counts run from the start of its process. The slowest come first."""
    delays: dict[tuple[str, str], list[float]] = {}
    for moment in evidence.of(events.ReplyDelayed):
        delays.setdefault((moment.node, moment.event.peer), []).append(moment.event.delay_s)
    rows = []
    for node in _nodes(evidence):
        snapshot = evidence.histories[node].snapshot if node in evidence.histories else None
        for link in snapshot.event.links if snapshot else ():
            late_s = delays.get((node, link.peer), [])
            row = (
                *(evidence.name(node), evidence.name(link.peer), link.path),
                "" if link.round_trip_s is None else f"{1000 * link.round_trip_s:.1f} ms",
                f"{len(late_s):,}, up to {duration(max(late_s))}" if late_s else "0",
                f"{link.sent_messages:,} in {format_bytes(link.sent_bytes)}",
                f"{link.received_messages:,} in {format_bytes(link.received_bytes)}",
                format_bytes(link.largest_message_bytes),
            )
            rows.append((-max(late_s, default=0.0), row))
    header = ("From", "To", "Path", "Round trip", "Late replies", "Messages sent", "Received", "Largest message")
    return [header, *(row for _, row in sorted(rows))]


def names(evidence: Evidence) -> Table:
    holders: dict[tuple[str, int, str], list[str]] = {}
    for node, table in evidence.tables.held.items():
        for view in table.values():
            entry = evidence.name(view.node) if view.node else "nothing"
            holders.setdefault((view.name, view.version, entry), []).append(evidence.name(node))
    rows = ((name, str(version), entry, listed(nodes, 12)) for (name, version, entry), nodes in sorted(holders.items()))
    return [("Name", "Version", "Leads to", "Last held by"), *rows]


def requests(evidence: Evidence) -> Table:
    table: Table = [("Deployment", "Outcomes", "First token: median", "Slowest")]
    for name, each in sorted(evidence.requests.items()):
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in each.outcomes.most_common())
        times_ms = sorted(each.first_token_ms)
        below = itertools.accumulate(each.first_token_ms[time_ms] for time_ms in times_ms)
        upper_half = [ms for ms, count in zip(times_ms, below, strict=True) if 2 * count >= each.first_token_ms.total()]
        table.append((name, outcomes, *((f"{upper_half[0]:,} ms", f"{times_ms[-1]:,} ms") if times_ms else ("", ""))))
    return table


def hosts(evidence: Evidence, clocks: Clocks) -> Table:
    pauses_s: dict[str, float] = {}
    for pause in evidence.of(events.Paused):
        pauses_s[pause.node] = max(pauses_s.get(pause.node, 0.0), pause.event.late_s)
    table: Table = [("Node", "Clock", "Longest pause", "Memory available", "Held by workers", "Disk available")]
    for node in filter(evidence.histories.__contains__, _nodes(evidence)):
        if offset := clocks.offset(node):
            clock = f"{offset.ahead_s:+.3f} s, to within {offset.error_s:.3f} s"
        else:
            clock = "the reference" if node in clocks.references else "never sampled, so not corrected"
        sizes = ("", "", "")
        if snapshot := evidence.histories[node].snapshot:
            memory = snapshot.event.memory
            available = f"{format_bytes(memory.available_bytes)} of {format_bytes(memory.total_bytes)}"
            sizes = (available, format_bytes(memory.workers_bytes), format_bytes(snapshot.event.disk_free_bytes))
        table.append((evidence.name(node), clock, duration(pauses_s[node]) if node in pauses_s else "", *sizes))
    return table


def reference(evidence: Evidence, clocks: Clocks) -> str:
    if events.STANDALONE in clocks.references:
        return "the collector's clock"
    return f"the clock of {listed(map(evidence.name, clocks.references))}" if clocks.references else "each node's clock"


def counts(evidence: Evidence) -> Table:
    table: Table = [("Node", "Events", "By kind")]
    for node in filter(evidence.histories.__contains__, _nodes(evidence)):
        kinds = +evidence.histories[node].counts
        by_kind = ", ".join(f"{kind} {count:,}" for kind, count in sorted(kinds.items()))
        table.append((evidence.name(node), f"{kinds.total():,}", by_kind))
    return table


def gaps(evidence: Evidence, since_s: float | None) -> list[str]:
    """What the summary could not see. With `since_s`, only what may hide a fault after that time."""
    return [*evidence.vantage.gaps, *_gaps_in_events(evidence, since_s)]


def _gaps_in_events(evidence: Evidence, since_s: float | None) -> Iterator[str]:
    unheard = [node for node in evidence.roles if node not in evidence.histories and node not in evidence.revoked_s]
    if unheard:
        yield f"No event of {listed(map(evidence.name, unheard))} is held."
    for node in filter(evidence.histories.__contains__, _nodes(evidence)):
        name, lives = evidence.name(node), evidence.lives(node)
        recent = [life for life in lives if since_s is None or life.last_s >= since_s]
        if lost := sum(life.missing + (life.first_sequence - 1) * (life is not lives[0]) for life in recent):
            yield f"{lost:,} events of {name} were lost."
        if lives[0].first_sequence > 1 and (since_s is None or lives[0].first_s > since_s):
            yield f"The events of {name} from before {stamp(lives[0].first_s)} are not held."
    if since_s is None:
        dropped: Counter[tuple[str, str]] = Counter()
        for moment in evidence.of(events.Dropped):
            dropped[evidence.name(moment.node), moment.event.what] += moment.event.count
        yield from (f"{name} dropped {count:,} {what}." for (name, what), count in dropped.items())
    for kind, first_s in evidence.overflowed().items():
        if since_s is None or first_s > since_s:
            yield f"Only the last {MOST_KEPT:,} events of the kind {kind} were examined, from {stamp(first_s)} on."


def _nodes(evidence: Evidence) -> list[str]:
    return sorted(evidence.histories.keys() | (evidence.roles.keys() - evidence.revoked_s.keys()), key=evidence.name)
