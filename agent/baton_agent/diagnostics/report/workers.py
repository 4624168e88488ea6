"""Why workers and jobs ended."""

import re
from collections.abc import Iterator

from baton_agent.diagnostics import events
from baton_agent.diagnostics.report.deployments import first_after, is_job, recoveries, retry
from baton_agent.diagnostics.report.evidence import Evidence, Moment
from baton_agent.diagnostics.report.finding import Finding, Kind, sentence
from baton_agent.sizes import format_bytes

_IMPORT_ERROR = re.compile(r"\b(?:ImportError|ModuleNotFoundError)\b[:(].*")
_NO_MEMORY = re.compile(r"MemoryError\b|std::bad_alloc|Cannot allocate memory|out of memory")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception)\b.*")
# A machine that shuts down signals the workers as well as their agent, which then drains.
_SHUTDOWN_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP")
_SHUTDOWN_S = 60.0

_REINSTALL = "Its runtime is damaged or incomplete. Run `baton verify` on {node}, and install the package again."
_REMEDIES = {
    Kind.SEGMENTATION_FAULT: "The node restarts the worker. If it happens again, run `baton verify` on {node} and "
    "test that machine's RAM. If both are sound, it is a defect in a backend: report it with this bundle.",
    Kind.OUT_OF_MEMORY: "Free some memory on {node}, or {smaller}. If other "
    "programs share that machine, start its node with --memory, so that plans leave them room.",
    Kind.IMPORT_ERROR: f"{_REINSTALL} Then {{retry}}.",
}
_SMALLER = {False: "deploy with a smaller --context or --parallel", True: "train on shorter examples"}
_OTHER_REMEDIES = {
    "hung": "The node restarts the worker. If it happens again, run `baton doctor` on {node}, and look there for a "
    "stalled disk, swapping or a stuck card.",
    "unstarted": _REINSTALL,
    "SIGKILL": "The node restarts the worker. Find out who or what sends signals on {node}.",
    "SIGILL": "Run `baton doctor` on {node}. In a virtual machine, pass the host's CPU type through.",
    "SIGBUS": "Check the disk of {node}, and import the model again.",
}
_READ_ITS_LINES = "Mend what its words and its last lines name, and {retry}."


def worker_findings(evidence: Evidence) -> Iterator[Finding]:
    well_s = recoveries(evidence)
    for moment in evidence.of(events.WorkerExited):
        if moment.event.ending != "stopped" and not _was_shut_down(evidence, moment):
            yield _explain(evidence, moment, first_after(well_s.get(moment.event.deployment, []), moment.time_s))
    for failure in evidence.of(events.JobFailed):
        # A document that crashes its reader is the client's trouble, and the client is told.
        if failure.event.job != "extract":
            yield _explain_job(evidence.name(failure.node), failure)


def layers(part: events.WorkerExited | events.SliceWaiting) -> str:
    return f"layers {part.first_layer}-{part.end_layer - 1}"


def _was_shut_down(evidence: Evidence, moment: Moment[events.WorkerExited]) -> bool:
    stops = evidence.of(events.NodeStopped, moment.time_s, moment.time_s + _SHUTDOWN_S)
    return moment.event.signal in _SHUTDOWN_SIGNALS and any(stop.node == moment.node for stop in stops)


def _explain(evidence: Evidence, moment: Moment[events.WorkerExited], mended_s: float | None) -> Finding:
    end, node = moment.event, evidence.name(moment.node)
    kind, what = _classify(end)
    remedy = _REMEDIES.get(kind) or _OTHER_REMEDIES.get(end.signal or end.ending, _READ_ITS_LINES)
    facts = [
        f"{'It had loaded its slice' if end.loaded else 'It had not finished loading'}. Its process was {end.pid}."
    ]
    snapshot = evidence.histories[moment.node].snapshot
    if kind is Kind.OUT_OF_MEMORY and snapshot:
        facts.append(f"The machine has {format_bytes(snapshot.event.memory.total_bytes)} of memory.")
    return Finding(
        kind,
        node,
        moment.time_s,
        f"The worker on node {node} for {layers(end)} of {end.deployment} " + sentence(what),
        remedy.format(node=node, retry=retry(end.deployment), smaller=_SMALLER[is_job(end.deployment)]),
        mended_s,
        evidence=tuple(facts if end.pid else ()),
        last_lines=end.last_lines,
        deployment=end.deployment,
        involves=frozenset([moment.node]),
    )


def _classify(end: events.WorkerExited) -> tuple[Kind, str]:
    """The kind, and a phrase to follow "the worker"."""
    if end.ending == "memory":
        return Kind.OUT_OF_MEMORY, "ran out of memory, and the kernel killed it"
    if end.signal == "SIGSEGV":
        return Kind.SEGMENTATION_FAULT, "crashed with a segmentation fault (SIGSEGV)"
    if end.ending not in ("exited", "refused") and end.signal != "SIGABRT":
        return Kind.WORKER_FAILED, end.cause
    # Only the last exception counts: a library may print an import error and carry on.
    thrown = next((line for line in reversed(end.last_lines) if _EXCEPTION.match(line)), "")
    for words in (end.cause, thrown):
        if error := _IMPORT_ERROR.search(words):
            return Kind.IMPORT_ERROR, f"met an import error{'' if end.loaded else ' at load'}: {error[0]}"
        if _NO_MEMORY.search(words):
            return Kind.OUT_OF_MEMORY, f"ran out of memory: {words}"
    return Kind.WORKER_FAILED, f"{end.cause}: {thrown}" if thrown and end.ending == "exited" else end.cause


def _explain_job(node: str, failure: Moment[events.JobFailed]) -> Finding:
    return Finding(
        Kind.WORKER_FAILED,
        node,
        failure.time_s,
        f"The {failure.event.job} job on node {node} {sentence(failure.event.cause)}",
        f"The command that asked for it printed its last lines. If they are lost, run `baton verify` on {node}, and "
        "give that command again.",
        deployment="",  # it harms none
        involves=frozenset([failure.node]),
    )
