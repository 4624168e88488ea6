"""`baton status`."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

from baton_agent.cli import client
from baton_agent.cli.options import AsJson
from baton_agent.cli.rollout import summary, with_replicas
from baton_agent.cli.terminal import columns, layers, printable
from baton_agent.node.folder import StateFolder
from baton_agent.sizes import format_bytes

_FIELDS = ("node", "pid", "compute", "sequences", "steps", "restarts")


def status(as_json: AsJson = False) -> None:
    """Show the nodes, the deployments and their workers, with the reason for any worker's last exit."""
    report = client.status(StateFolder.locate())
    print(json.dumps(report, indent=2) if as_json else printable("\n".join(_lines(report))))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    rows = [["NODE", "STATE", "ROLE", "VERSION", "PATH", "ROUND TRIP"]]
    for node in report["nodes"]:
        path = "(this node)" if node["name"] == report["node"] else node["path"] or "-"
        round_trip = "-" if node["round_trip_ms"] is None else f"{node['round_trip_ms']:g} ms"
        role = "coordinator" if node["coordinator"] else node["role"]
        rows.append([node["name"], node["state"], role, node["version"] or "-", path, round_trip])
    yield from columns(rows)
    for node in report["nodes"]:
        yield from (f"{node['name']}: {problem}" for problem in node["problems"])
    for relay in report["relays"]:
        yield f"Relay {relay['name']} at {relay['address']} is {'connected' if relay['connected'] else 'out of reach'}."
    yield f"API: {report['url']}/v1"
    if all(deployment["job"] for deployment in report["deployments"]):
        yield "Nothing is deployed. `baton deploy NAME` serves a model."
    for deployment in report["deployments"]:
        yield ""
        count = deployment["replicas"]
        everywhere = f", on all {count} replicas" if deployment["ready_replicas"] == count > 1 else ""
        yield f"{deployment['name']} is {deployment['state']}{everywhere}."
        yield textwrap.indent("\n".join(_details(deployment)), "  ")


def _details(deployment: dict[str, Any]) -> Iterator[str]:
    reason, slices = deployment["reason"] or "", deployment["slices"]
    if reason:
        yield reason
    if deployment["rebuilt"] and deployment["rebuilt"] not in reason:
        yield deployment["rebuilt"]
    if deployment["kind"] == "adapter":
        memory = format_bytes(deployment["adapter_bytes"], round_up=True)
        yield f"It is an adapter of {deployment['base']}, and takes {memory} in the slices of that."
    if deployment["job"]:
        yield f"These workers train {deployment['base']}. `baton jobs` shows how far the job is."
    if slices:
        yield from _slices(deployment, reason)
    yield from (each["reason"] for each in (deployment["copies"] or {}).get("short", ()))


def _slices(deployment: dict[str, Any], reason: str) -> Iterator[str]:
    slices = deployment["slices"]
    if not deployment["job"]:
        yield summary(deployment)
    rows = [["LAYERS", "MEMORY", *(field.upper() for field in _FIELDS)]]
    for part in slices:
        memory = format_bytes(part["estimated_bytes"], round_up=True)
        rows.append([layers(part), memory, *("-" if part[field] is None else str(part[field]) for field in _FIELDS)])
    yield from columns(with_replicas(rows, deployment))
    for part in slices:
        if part["copied_bytes"] < part["copy_bytes"]:
            copied = f"{format_bytes(part['copied_bytes'])} of {format_bytes(part['copy_bytes'])}"
            yield f"{part['node']} has {copied} for layers {layers(part)}."
        if part["waiting_for"]:
            yield f"{part['node']} is waiting: {part['waiting_for']}."
        if part["without_draft"]:
            yield part["without_draft"]
        if part["shortage"]:
            yield f"Node {part['shortage']}."
        if part["last_exit"] and part["last_exit"] not in reason:
            yield f"Last exit, at {part['last_exit_at']}: {part['last_exit']}"
