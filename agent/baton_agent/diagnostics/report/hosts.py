"""Faults that a node reports of itself: its disk, the names that it cannot resolve, and why it stopped."""

import re
from collections.abc import Iterator

from baton_agent.diagnostics import events
from baton_agent.diagnostics.report.deployments import first_after, recoveries, retry
from baton_agent.diagnostics.report.evidence import Evidence, Moment
from baton_agent.diagnostics.report.finding import Finding, Kind, duration, earliest, hour, sentence
from baton_agent.diagnostics.report.workers import layers
from baton_agent.membership.rules import UNHEARD_S
from baton_agent.sizes import format_bytes

_TRACEBACK = "\nTraceback (most recent call last)"  # one that is quoted from a worker is indented
_UNRESOLVED = re.compile(r"([^\s;]+:[0-9]+) does not resolve")


def host_findings(evidence: Evidence) -> Iterator[Finding]:
    for find in (_full_disks, _shortages, _unresolved_hosts, _missing_names, _failed_nodes, _defects):
        yield from find(evidence)


def _full_disks(evidence: Evidence) -> Iterator[Finding]:
    changes = evidence.of(events.DiskChanged)
    # The news of a disk that filled long ago has rotated out of the journals.
    for quiet in evidence.histories.keys() - {each.node for each in changes}:
        history, life = evidence.histories[quiet], evidence.lives(quiet)[-1]
        if history.snapshot and not history.snapshot.event.disk_free_bytes and not life.started:
            changes.append(Moment(history.snapshot.time_s, quiet, events.DiskChanged("full", "the state folder", 0)))
    freed_s: dict[tuple[str, str], float] = {}
    for moment in reversed(changes):
        disk, node = moment.event, evidence.name(moment.node)
        if disk.condition != "full":
            freed_s[moment.node, disk.path] = moment.time_s
            continue
        yield Finding(
            Kind.DISK_FULL,
            node,
            moment.time_s,
            f"The disk of node {node} is full.",
            f"Make room on the disk that holds {disk.path} on {node}. `baton models` and `baton remove NAME` show and "
            "delete what Baton stores.",
            earliest(freed_s.get((moment.node, disk.path)), evidence.superseded_s(moment.node, moment.time_s)),
            evidence=(f"It had {format_bytes(disk.free_bytes)} free. {disk.reason}".strip(),),
            lasting=True,
            involves=frozenset([moment.node]),
        )


def _shortages(evidence: Evidence) -> Iterator[Finding]:
    over_s = recoveries(evidence, "abandoned", "failed")
    for moment in evidence.of(events.SliceWaiting):
        wait, node = moment.event, evidence.name(moment.node)
        kind, what = (Kind.DISK_FULL, "disk space") if wait.lacks == "disk" else (Kind.OUT_OF_MEMORY, "memory")
        yield Finding(
            kind,
            node,
            moment.time_s,
            f"Node {node} has too little {what} for {layers(wait)} of {wait.deployment}.",
            f"Free some {what} on {node}, and the slice starts by itself. Or add a node, and {retry(wait.deployment)}.",
            first_after(over_s.get(wait.deployment, []), moment.time_s),
            evidence=(sentence(wait.reason),),
            lasting=True,
            deployment=wait.deployment,
            involves=frozenset([moment.node]),
        )


def _unresolved_hosts(evidence: Evidence) -> Iterator[Finding]:
    resolved_s: dict[tuple[str, str], float] = {}
    for moment in reversed(evidence.of(events.Dialed)):
        dial = moment.event
        if dial.outcome == "answered" or (dial.outcome == "dialing" and dial.reason):  # the reason is that it resolves
            resolved_s[moment.node, dial.address] = moment.time_s
        elif dial.outcome == "unresolved":
            owner = f"node {evidence.name(dial.peer)}" if dial.peer else "a node"
            mended_s = earliest(
                resolved_s.get((moment.node, dial.address)),
                evidence.superseded_s(moment.node, moment.time_s),
                evidence.revoked_s.get(dial.peer or ""),
            )
            yield _unresolved(
                evidence, moment.node, moment.time_s, dial.address, "a relay" if dial.is_relay else owner, mended_s
            )


def _unresolved(
    evidence: Evidence, asker: str, time_s: float, address: str, owner: str, mended_s: float | None
) -> Finding:
    node, host = evidence.name(asker), address.rpartition(":")[0]
    verdicts = (
        each for each in evidence.of(events.MemberChanged, time_s, time_s + 3 * UNHEARD_S) if each.node == asker
    )
    unheard = [each.event.peer for each in verdicts if each.event.incarnation == 0]
    return Finding(
        Kind.UNRESOLVED_HOST,
        node,
        time_s,
        f"The name {host} does not resolve on node {node}.",
        f"Add {host} to the DNS or to /etc/hosts on {node}. If it is misspelt, correct it where it was given: "
        "--advertise, BATON_RELAY or `baton invite --relay`.",
        mended_s,
        evidence=(f"{address} is the address of {owner}.",),
        lasting=asker in evidence.roles,
        involves=frozenset([asker, *unheard]),
    )


def _missing_names(evidence: Evidence) -> Iterator[Finding]:
    for lack in evidence.tables.lacks:
        node, entry = evidence.name(lack.node), "latest entry" if lack.has_older else "name"
        fate = (
            "never resolved"
            if lack.until_s is None
            else f"did not resolve for {duration(lack.until_s - lack.registered_s)}"
        )
        yield Finding(
            Kind.MISSING_NAME,
            node,
            lack.registered_s,
            f"The {entry} of the deployment {lack.name} {fate} on node {node}: it did not reach its table of names.",
            f"Run `baton doctor` on {node}: a link that loses large packets passes probes but not names. If its links "
            "are sound, restart that node, and it fetches the table again.",
            earliest(lack.until_s, evidence.revoked_s.get(lack.node)),
            evidence=(
                f"{evidence.name(lack.registered_on)} had registered it by {hour(lack.registered_s)}.",
                f"At {hour(lack.last_s)}, {node} was running and its table still lacked it.",
            ),
            lasting=True,
            deployment=lack.name,
            involves=frozenset([lack.node]),
        )


def _failed_nodes(evidence: Evidence) -> Iterator[Finding]:
    """A join that fails also stops the node, and is told once."""
    joins = {(moment.node, moment.event.reason): moment for moment in evidence.of(events.JoinFailed)}
    failures = [(moment.time_s, moment.node, "could not join", moment.event.reason) for moment in joins.values()]
    for stop in evidence.of(events.NodeStopped):
        is_told = any(node == stop.node and reason in stop.event.reason for node, reason in joins)
        if not stop.event.clean and not is_told and "was revoked" not in stop.event.reason:
            failures.append((stop.time_s, stop.node, "stopped with an error", stop.event.reason))
    for time_s, identifier, what, reason in failures:
        node = evidence.name(identifier)
        # A node that had not joined comes back under another id.
        returns = (each.time_s for each in evidence.of(events.Enrolled, time_s) if evidence.name(each.node) == node)
        # What stopped as a duplicate has an original that runs on.
        is_copy = evidence.ran(identifier, time_s, time_s + UNHEARD_S)
        mended_s = time_s if is_copy else next(returns, evidence.revoked_s.get(identifier))
        if unresolved := _UNRESOLVED.search(reason):
            yield _unresolved(evidence, identifier, time_s, unresolved[1], "the cluster in its invite", mended_s)
        yield Finding(
            Kind.NODE_FAILED,
            node,
            time_s,
            f"Node {node} {what}: {sentence(reason)}",
            f"Mend what it names, and start {node} again. `baton doctor` there checks the host.",
            mended_s,
            lasting=identifier in evidence.roles,
            involves=frozenset([identifier]),
        )


def _defects(evidence: Evidence) -> Iterator[Finding]:
    for moment in evidence.of(events.Logged):
        if _TRACEBACK in moment.event.text:
            node, lines = evidence.name(moment.node), moment.event.text.splitlines()
            yield Finding(
                Kind.DEFECT,
                node,
                moment.time_s,
                f"The agent of node {node} met an error that it does not expect: {sentence(lines[-1])}",
                f"It is a defect in Baton: report it with this bundle. Restart {node} if it does not recover.",
                last_lines=tuple(lines[-30:]),
                involves=frozenset([moment.node]),
            )
