"""What became of deployments, and of fine-tuning jobs, whose slices run under a deployment's name."""

import bisect
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from baton_agent.coordinator.listings import TRAINING
from baton_agent.diagnostics import events
from baton_agent.diagnostics.report.evidence import Evidence
from baton_agent.diagnostics.report.finding import sentence, stamp
from baton_agent.replica_names import belongs_to, deployment_of

# A node whose last event is this much older than the others' is not known to be running.
_FRESH_S = 10.0


class Notice(NamedTuple):
    """Something that did not work, though the cluster may be sound."""

    clause: str  # to follow "Healthy, but"
    line: str


def is_job(deployment: str) -> bool:
    return deployment.startswith(TRAINING)


def retry(deployment: str) -> str:
    """To follow "and" or "Then"."""
    return (
        "see `baton jobs` for how to go on" if is_job(deployment) else f"run `baton deploy {deployment_of(deployment)}`"
    )


def recoveries(evidence: Evidence, *also: str) -> dict[str, list[float]]:
    """For each replica, when it answered again, was no longer wanted, or came to one of the states in `also`."""
    states = ("ready", "retired", "undeployed", "paused", "cancelled", "succeeded", *also)
    deploys = evidence.of(events.DeploymentChanged)
    replicas = {each.event.deployment for each in evidence.of(events.Placed)}
    changes = [
        *(
            (each.time_s, each.event.deployment, "ready")
            for each in evidence.of(events.RingChanged)
            if each.event.ready
        ),
        *(
            (each.time_s, replica, each.event.state)
            for each in deploys
            for replica in {each.event.deployment, *replicas}
            if replica == each.event.deployment
            or (each.event.state != "retired" and belongs_to(replica, each.event.deployment))
        ),
        *((each.time_s, TRAINING + each.event.job, each.event.state) for each in evidence.of(events.TrainingChanged)),
    ]
    times_s: dict[str, list[float]] = {}
    for time_s, deployment, state in sorted(changes):
        if state in states:
            times_s.setdefault(deployment, []).append(time_s)
    return times_s


def of_any_replica(well_s: Mapping[str, list[float]], name: str) -> list[float]:
    """The times among `recoveries` at which some replica of this one's deployment was well."""
    return sorted(
        time_s for each, times_s in well_s.items() if belongs_to(each, deployment_of(name)) for time_s in times_s
    )


def first_after(times_s: list[float], time_s: float) -> float | None:
    index = bisect.bisect(times_s, time_s)
    return times_s[index] if index < len(times_s) else None


def notices(evidence: Evidence, since_s: float) -> Iterator[Notice]:
    """The gravest come first."""
    for words in _idle(evidence):
        yield Notice("a deployment is not answering", f"Not answering: {words}")
    for words in _degraded(evidence):
        yield Notice("a replica is not answering", f"Short of a replica: {words}")
    jobs = {each.event.job: each for each in evidence.of(events.TrainingChanged, since_s)}
    for job in sorted(jobs.values(), key=lambda each: -each.time_s):
        if job.event.state == "failed":
            words = f"{job.event.name} ({job.event.job}), at {stamp(job.time_s)} UTC. {sentence(job.event.reason)}"
            yield Notice("a fine-tuning job failed", f"Job failed: {words}")
    changes = evidence.of(events.DeploymentChanged, since_s)
    deploys = {
        each.event.deployment: each for each in changes if each.event.state not in ("degraded", "troubled", "failed")
    }
    for deploy in sorted(deploys.values(), key=lambda each: -each.time_s):
        if deploy.event.state == "abandoned":
            words = f"{deploy.event.deployment}, at {stamp(deploy.time_s)} UTC. {sentence(deploy.event.reason)}"
            yield Notice("a deploy failed", f"Not deployed: {words}")


def _idle(evidence: Evidence) -> Iterator[str]:
    """The deployments that are still listed and do not answer, in a cluster that runs."""
    if not evidence.vantage.now_s:
        return
    changes = evidence.of(events.DeploymentChanged)
    troubles = {each.event.deployment: each for each in changes if each.event.state in ("troubled", "failed")}
    views = (view for each in evidence.histories.values() if each.snapshot for view in each.snapshot.event.names)
    entries = {view.name: view for view in sorted(views, key=lambda view: view.version)}
    rings = {each.event.placement: each for each in evidence.of(events.RingChanged)}
    well_s = recoveries(evidence)

    def may_answer(entry: events.NameView, since_s: float) -> bool:
        if ring := rings.get(entry.address or ""):
            # A coordinator that was cut off gave up on a pipeline that never broke.
            runs_on = evidence.ran(ring.node, ring.time_s, max(since_s, evidence.end_s - _FRESH_S))
            return ring.event.ready and runs_on and not evidence.lives(ring.node)[-1].stopped
        # The first slice's node recorded its return, but a busy node's events are the first to go.
        lives = evidence.lives(entry.node or "")
        return bool(lives) and not lives[0].started and lives[0].first_s > since_s

    for name, trouble in sorted(troubles.items()):
        replicas = [entry for entry in entries.values() if belongs_to(entry.name, name)]
        if is_job(name) or not replicas or first_after(of_any_replica(well_s, name), trouble.time_s):
            continue
        if not any(may_answer(entry, trouble.time_s) for entry in replicas):
            yield f"{name}. {sentence(trouble.event.reason)}"


def _degraded(evidence: Evidence) -> Iterator[str]:
    changes = evidence.of(events.DeploymentChanged) if evidence.vantage.now_s else []
    losses = {each.event.deployment: each for each in changes if each.event.state == "degraded"}
    well_s = recoveries(evidence)
    for name, loss in sorted(losses.items()):
        if not first_after(well_s.get(name, []), loss.time_s):
            yield f"{deployment_of(name)}. {sentence(loss.event.reason)}"
