"""`baton wait`."""

import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from baton_agent.cli import client
from baton_agent.cli.terminal import printable, say
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder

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
    state, told = StateFolder.locate(), list[str]()
    began_s = heard_s = time.monotonic()
    while True:
        try:
            report = client.status(state)
        except BatonError as absence:
            if time.monotonic() > heard_s + _START_S:
                raise
            awaited = [str(absence)]
        else:
            heard_s = time.monotonic()
            if not (awaited := ["This node is stopping."] if report["stopping"] else list(obstacles(report))):
                break
        if timeout is not None and time.monotonic() >= began_s + timeout:
            raise BatonError(f"The cluster is not ready after {timeout:g} s. {' '.join(awaited)}")
        if awaited != told:
            say(f"Waiting. {' '.join(told := awaited)}")
        time.sleep(_EVERY_S)
    print(printable("\n".join(["Every replica answers.", *exposures(report)])))


def obstacles(report: Status) -> Iterator[str]:
    """What is still to be waited for. It raises for what no waiting will mend."""
    for node in report["nodes"]:
        if node["coordinator"] and node["state"] != "alive":
            yield f"The coordinator, {node['name']}, is listed as {node['state']}."
    for each in report["deployments"]:
        if each["job"] or each["ready_replicas"] == each["replicas"]:
            continue
        words = f"{each['name']}: {each['reason']}" if each["reason"] else f"{each['name']} is {each['state']}."
        if any(pipeline["state"] == "failed" for pipeline in each["pipelines"]):
            raise BatonError(words)
        yield words


def exposures(report: Status) -> Iterator[str]:
    for each in (each for each in report["deployments"] if each["kind"] == "model"):
        replicas: dict[str, set[int]] = {}
        for part in each["slices"]:
            replicas.setdefault(part["node"], set()).add(part["replica"])
        if needed := [node for node, numbers in replicas.items() if len(numbers) == each["replicas"]]:
            yield f"{each['name']} cannot answer while {' or '.join(needed)} is stopped."
