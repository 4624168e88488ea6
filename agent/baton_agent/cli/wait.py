"""`baton wait`."""

import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from baton_agent.cli import client
from baton_agent.cli.terminal import printable, say
from baton_agent.errors import COMPUTE_ONLY, BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.state.formats import InUse

_EVERY_S = 0.5
# A node that is starting needs some seconds. One that is absent for this long is not coming.
_START_S = 120.0

type Status = Mapping[str, Any]


def wait(
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", min=0, help="Fail after this long. Default: no limit.")
    ] = None,
) -> None:
    """Return once this node is up and every replica of every model answers, so that another node can be stopped."""
    began_s, told = time.monotonic(), ""
    for look in _looks():
        if not isinstance(look, str) and not any(obstacles(look)):
            print(printable("\n".join(["Every replica answers.", *exposures(look)])))
            return
        awaited = look if isinstance(look, str) else " ".join(obstacles(look))
        if timeout is not None and time.monotonic() >= began_s + timeout:
            raise BatonError(f"The cluster is not ready after {timeout:g} s. {awaited}")
        if awaited != told:
            say(f"Waiting. {(told := awaited)}")
        time.sleep(_EVERY_S)


def _looks() -> Iterator[Status | str]:
    """This node's status, again and again, or why it gives none yet."""
    state = None
    while state is None:
        try:
            state = StateFolder.locate()
        except InUse:  # it may be finishing its answers, and the new release must then migrate its state
            yield "The node of the earlier release has yet to stop."
    heard_s = time.monotonic()
    while True:
        try:
            yield client.status(state)
            heard_s = time.monotonic()
        except BatonError as absence:
            if str(absence) == COMPUTE_ONLY or time.monotonic() > heard_s + _START_S:
                raise
            yield str(absence)


def obstacles(report: Status) -> Iterator[str]:
    """What is still to be waited for. It raises for what no waiting will mend."""
    for node in report["nodes"]:
        if node["stopping"]:  # its replicas answer for now, and are about to go
            yield f"Node {node['name']} is stopping."
        if node["coordinator"] and node["state"] != "alive":
            yield f"The coordinator, {node['name']}, is listed as {node['state']}."
    for each in report["deployments"]:
        if each["job"] or each["ready_replicas"] == each["replicas"]:
            continue
        words = f"{each['name']}: {each['reason']}" if each["reason"] else f"{each['name']} is {each['state']}."
        if any(pipeline["state"] == "failed" for pipeline in each["pipelines"]):
            raise BatonError(words)
        yield words
    # A member that is away has the other copy. One that has to be made afresh can take hours, and is only named.
    yield from (reason for reason, cause in _shortfalls(report).items() if cause == "waiting")


def exposures(report: Status) -> Iterator[str]:
    for each in (each for each in report["deployments"] if each["kind"] == "model"):
        replicas: dict[str, set[int]] = {}
        for part in each["slices"]:
            replicas.setdefault(part["node"], set()).add(part["replica"])
        if needed := [node for node, numbers in replicas.items() if len(numbers) == each["replicas"]]:
            yield f"{each['name']} cannot answer while {' or '.join(needed)} is stopped."
    yield from _shortfalls(report)


def _shortfalls(report: Status) -> dict[str, str]:
    """The layers that have fewer than two copies, in words, and the cause of each."""
    copies = filter(None, (each["copies"] for each in report["deployments"]))
    return {short["reason"]: short["cause"] for each in copies for short in each["short"]}
