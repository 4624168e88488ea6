"""Tells causes from their consequences, and chooses the first cause. Everything here is pure."""

import bisect
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from baton_agent.coordinator.listings import TRAINING
from baton_agent.diagnostics import events
from baton_agent.diagnostics.report import absences
from baton_agent.diagnostics.report.delays import delay_findings
from baton_agent.diagnostics.report.deployments import first_after, is_job, of_any_replica, recoveries, retry
from baton_agent.diagnostics.report.evidence import Evidence
from baton_agent.diagnostics.report.finding import Finding, Kind, episodes, sentence
from baton_agent.diagnostics.report.hosts import host_findings
from baton_agent.diagnostics.report.silences import silence_findings
from baton_agent.diagnostics.report.workers import worker_findings
from baton_agent.replica_names import belongs_to, deployment_of

# How far back a summary looks, unless it is told.
WINDOW_S = 86400.0
# Faults that follow each other within this time are one incident.
INCIDENT_GAP_S = 600.0
# The order of two nodes' events is not certain within this, and an absence is noticed only after it began.
_BEFORE_S = 3.0
_AFTER_S = 30.0
# Of the faults that began before a symptom, only so many can be its cause, beside those that are not mended.
_MOST_CANDIDATES = 50

_ABSENCES = (Kind.NODE_KILLED, Kind.NODE_SILENT, Kind.NODE_FROZEN, Kind.PARTITION, Kind.RELAY)
_WORKER_FAULTS = (Kind.SEGMENTATION_FAULT, Kind.OUT_OF_MEMORY, Kind.IMPORT_ERROR, Kind.WORKER_FAILED)
_NO_SPACE = re.compile("No space left|disk is full|no disk space|Disk quota")
# The words in which nodes refuse work because of what the operator did, or a client asked for.
_ASKED_FOR = re.compile(
    "has left|was revoked|is stopping|was undeployed|is still loading|was replaced|withdrawn|kept to its schema"
)
# Those in which they wait for a node, or for the memory that one would bring.
_WAITING = re.compile("returns by itself|has not answered for")


@dataclass(frozen=True)
class Diagnosis:
    first: Finding | None  # None if the cluster is healthy
    others: list[Finding]  # independent of the first, and within the window or still going on. Oldest first
    earlier: list[Finding]  # before the window. Oldest first
    since_s: float  # the window's start


@dataclass(frozen=True)
class _Symptom:
    time_s: float
    node: str
    deployment: str
    what: str  # a sentence that is the same for its like, so that they can be counted
    reason: str
    is_failure: bool  # it must be reported even if no cause is found


def diagnose(evidence: Evidence) -> Diagnosis:
    found = [
        *worker_findings(evidence),
        *host_findings(evidence),
        *silence_findings(evidence),
        *delay_findings(evidence),
    ]
    causes = _with_symptoms(evidence, _without_consequences(_merged(found)))
    run_s = _current_run_s(evidence)
    since_s = max(evidence.end_s - WINDOW_S, run_s) if evidence.since_s is None else evidence.since_s
    recent = [each for each in causes if max(each.last_s, (each.mended_s or 0) * each.lasting) >= since_s]
    standing = [each for each in causes if each.stands and run_s <= each.last_s < since_s]
    incidents = episodes(recent, lambda each: (each.time_s, each.last_s), INCIDENT_GAP_S)
    unmended = [incident for incident in incidents if any(each.stands for each in incident)]
    if evidence.since_s is not None:
        incidents = unmended = incidents[:1]
    first = (unmended or incidents)[-1][0] if incidents else standing[-1] if standing else None
    current = {id(each) for each in recent + standing}
    others = [each for each in causes if id(each) in current and each is not first]
    return Diagnosis(first, others, [each for each in causes if id(each) not in current], since_s)


def _current_run_s(evidence: Evidence) -> float:
    """When the latest run began, or the first of those that overlap it. A collector may hold many."""
    spans: dict[str, tuple[float, float]] = {}
    for life in (life for node in list(evidence.histories) for life in evidence.lives(node) if life.run):
        from_s, until_s = spans.get(life.run, (math.inf, -math.inf))
        spans[life.run] = (min(from_s, life.first_s), max(until_s, life.last_s))
    runs = episodes(spans.values(), lambda span: span, 0.0)
    return runs[-1][0][0] - _BEFORE_S if len(runs) > 1 else -math.inf


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """A fault that keeps coming back is one finding, with a count. Oldest first, and in the given order at a tie."""
    merged: list[Finding] = []
    latest: dict[tuple[str, ...], int] = {}
    for finding in sorted(findings, key=lambda each: each.time_s):
        # Durations differ from one time to the next. Layers and host names are what a worker's or a name's is about.
        subject = finding.headline if finding.kind in (*_WORKER_FAULTS, Kind.UNRESOLVED_HOST) else finding.remedy
        key = (finding.kind, finding.node, finding.deployment or "", subject)
        known = merged[latest[key]] if key in latest else None
        if known and (finding.time_s <= known.last_s + INCIDENT_GAP_S or known.stands):
            # A condition that is reported again has not happened again.
            again = not known.lasting or (known.mended_s or math.inf) <= finding.time_s
            merged[latest[key]] = replace(
                known,
                count=known.count + again,
                repeated_s=finding.last_s if again else known.repeated_s,
                mended_s=finding.mended_s,
            )
        else:
            latest[key] = len(merged)
            merged.append(finding)
    return merged


def _without_consequences(findings: list[Finding]) -> list[Finding]:
    effects: dict[int, list[str]] = {}
    kept, index = [], _Index(findings)
    for finding in findings:
        candidates = index.around(finding.time_s, _AFTER_S)
        if cause := next((each for each in candidates if each is not finding and _leads_to(each, finding)), None):
            effects.setdefault(id(cause), []).append(_as_effect(finding))
        else:
            kept.append(finding)
    return [replace(each, consequences=(*each.consequences, *effects.get(id(each), ()))) for each in kept]


def _as_effect(finding: Finding) -> str:
    """These headlines put the blame on a link, which was not at fault after all."""
    if finding.kind in (Kind.PARTITION, Kind.NODE_SILENT, Kind.RELAY, Kind.SLOW_LINK):
        return f"Nodes lost touch with {finding.node}." if finding.lasting else "Replies to probes came late."
    return finding.headline


def _leads_to(cause: Finding, effect: Finding) -> bool:
    """No two kinds lead to each other, so every chain ends in a cause."""
    if not cause.involves & effect.involves:
        return False
    words = " ".join((effect.headline, *effect.last_lines[-3:]))
    is_delay = cause.kind is Kind.RELAY and not cause.lasting
    match effect.kind:
        case Kind.MISSING_NAME:
            return cause.kind in (*_ABSENCES, Kind.SLOW_LINK)
        case Kind.SLOW_LINK:
            return cause.kind in _ABSENCES
        case Kind.RELAY if not effect.lasting:
            return (
                cause.kind in (Kind.RELAY, Kind.NODE_KILLED)
                and cause.lasting
                and not cause.via_relay
                and _near(cause, effect)
            )
        case Kind.PARTITION | Kind.NODE_SILENT | Kind.RELAY:
            # A name that has long been of no use did not break a link that worked.
            is_by_name = cause.kind is Kind.UNRESOLVED_HOST and _near(cause, effect)
            return is_by_name or (is_delay and effect.via_relay)
        case Kind.NODE_FAILED if cause.kind is Kind.UNRESOLVED_HOST:
            return "does not resolve" in words
        case Kind.NODE_FAILED if cause.kind in _WORKER_FAULTS:
            return _near(cause, effect) and "worker for layers" in words
        case Kind.NODE_FAILED | Kind.WORKER_FAILED | Kind.DEFECT | Kind.DISK_FULL if cause.kind is Kind.DISK_FULL:
            is_symptom = effect.deployment if effect.kind is Kind.DISK_FULL else _NO_SPACE.search(words)
            return cause.deployment is None and bool(is_symptom)
        case Kind.WORKER_FAILED:
            return "failed its first request" in words and cause.kind is not effect.kind and _near(cause, effect)
    return False


def _near(cause: Finding, effect: Finding) -> bool:
    return cause.time_s - _AFTER_S <= effect.time_s <= cause.last_s + _AFTER_S


class _Index:
    """Findings by time, oldest first."""

    def __init__(self, findings: list[Finding]) -> None:
        self._findings = findings
        self._times_s = [each.time_s for each in findings]
        self._long = [each for each in findings if each.stands][-_MOST_CANDIDATES:]

    def around(self, time_s: float, ahead_s: float) -> Iterator[Finding]:
        """Those that were at work then, or began within `ahead_s`. The latest come first."""
        end = bisect.bisect(self._times_s, time_s + ahead_s)
        for finding in reversed([*self._long, *self._findings[max(0, end - _MOST_CANDIDATES) : end]]):
            if finding.time_s <= time_s + ahead_s and time_s <= (finding.mended_s or math.inf) + _AFTER_S:
                yield finding


def _symptoms(evidence: Evidence) -> Iterator[_Symptom]:
    for given_up in evidence.of(events.SliceFailed):
        name, node = given_up.event.deployment, evidence.name(given_up.node)
        yield _Symptom(
            given_up.time_s, given_up.node, name, f"{node} gave up its slice of {name}.", given_up.event.reason, True
        )
    for change in evidence.of(events.DeploymentChanged):
        name, state = change.event.deployment, change.event.state
        if state == "abandoned":
            yield _Symptom(change.time_s, change.node, name, f"A deploy of {name} failed.", change.event.reason, False)
        elif state in ("troubled", "failed") and not is_job(name):
            what = f"The deployment {name} {'failed' if state == 'failed' else 'could not answer'}."
            yield _Symptom(change.time_s, change.node, name, what, change.event.reason, True)
        elif state == "degraded":
            what = f"A replica of {deployment_of(name)} could not answer."
            yield _Symptom(change.time_s, change.node, name, what, change.event.reason, True)
    for job in evidence.of(events.TrainingChanged):
        if fate := {"failed": "failed", "interrupted": "was interrupted"}.get(job.event.state):
            what = f"The fine-tuning job {job.event.name} {fate}."
            yield _Symptom(job.time_s, job.node, TRAINING + job.event.job, what, job.event.reason, False)
    for placed in evidence.of(events.Placed):
        if reason := placed.event.reason:
            name = placed.event.deployment
            yield _Symptom(placed.time_s, placed.node, name, f"The slices of {name} were moved.", reason, False)
    for recovery in evidence.of(events.RequestRecovered):
        name = recovery.event.deployment
        what = f"An answer of {name} paused, and went on."
        yield _Symptom(recovery.time_s, recovery.node, name, what, recovery.event.cause, False)
    for request in evidence.of(events.RequestFinished):
        name = request.event.deployment
        yield _Symptom(request.time_s, request.node, name, f"A request to {name} failed.", request.event.reason, True)


def _with_symptoms(evidence: Evidence, causes: list[Finding]) -> list[Finding]:
    """What befell deployments and requests is told under its cause, and is a finding only if it has none."""
    told: dict[int, Counter[str]] = {}
    orphans: dict[str, list[_Symptom]] = {}
    index = _Index(causes)
    stops = [each for each in absences.outages(evidence) if each.how == "stopped" and not evidence.is_relay(each.node)]
    for symptom in sorted(_symptoms(evidence), key=lambda each: each.time_s):
        candidates = index.around(symptom.time_s, _BEFORE_S)
        if cause := next((each for each in candidates if _explains(evidence, each, symptom)), None):
            told.setdefault(id(cause), Counter())[symptom.what] += 1
        elif symptom.is_failure and not _was_asked_for(symptom, stops):
            orphans.setdefault(symptom.deployment, []).append(symptom)
    findings = [replace(each, consequences=(*each.consequences, *_counted(told.get(id(each), {})))) for each in causes]
    well_s = recoveries(evidence)
    for name, symptoms in orphans.items():
        for first, *rest in episodes(symptoms, lambda each: (each.time_s, each.time_s), INCIDENT_GAP_S):
            node, last_s = evidence.name(first.node), (rest or [first])[-1].time_s
            reason = f"this reason: {sentence(first.reason)}" if first.reason else "no reason."
            findings.append(
                Finding(
                    Kind.DEPLOYMENT_FAILED,
                    node,
                    first.time_s,
                    f"{first.what} Node {node} gave {reason}",
                    f"Mend what it names, and {retry(name)}. `baton logs --node {node}` may say more.",
                    first_after(of_any_replica(well_s, name), last_s),
                    consequences=_counted(Counter(each.what for each in rest)),
                    repeated_s=last_s,
                    deployment=name,
                )
            )
    return sorted(findings, key=lambda each: each.time_s)


def _was_asked_for(symptom: _Symptom, stops: list[absences.Outage]) -> bool:
    """A coordinator that has restarted does not know which of the nodes that it lacks were stopped on purpose."""
    if _WAITING.search(symptom.reason) and any(
        stop.from_s - _BEFORE_S <= symptom.time_s <= (stop.until_s or math.inf) + _AFTER_S for stop in stops
    ):
        return True
    return bool(_ASKED_FOR.search(symptom.reason))


def _explains(evidence: Evidence, cause: Finding, symptom: _Symptom) -> bool:
    if cause.deployment is not None:
        is_same = belongs_to(cause.deployment, deployment_of(symptom.deployment))
        # A request to an adapter fails in the words of its base's worker.
        is_same |= f" of {cause.deployment} on " in symptom.reason
        is_fresh = cause.lasting or symptom.time_s <= cause.last_s + _AFTER_S
        return is_same and (is_fresh or "worker for layers" in symptom.reason)
    if cause.kind is Kind.DISK_FULL:
        return bool(_NO_SPACE.search(symptom.reason))
    if cause.kind not in (*_ABSENCES, Kind.NODE_FAILED, Kind.SLOW_LINK):
        return False
    words = set(re.findall(r"[\w.-]*\w", symptom.reason))
    is_named = any(evidence.name(node) in words for node in cause.involves)
    return is_named or (cause.lasting and symptom.node in cause.involves) or symptom.time_s <= cause.last_s + _AFTER_S


def _counted(counts: dict[str, int]) -> tuple[str, ...]:
    return tuple(what if count == 1 else f"{what[:-1]} ({count:,} times)." for what, count in counts.items())
