"""The whole cluster as one member sees it, as JSON. Scripts depend on these names."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from baton_agent.coordinator import health, views
from baton_agent.coordinator.census import stores, unasked
from baton_agent.coordinator.listings import Listing, Listings
from baton_agent.membership.driver import Cluster
from baton_agent.membership.effects import State
from baton_agent.mesh.mesh import Route
from baton_agent.mesh.roster import Node, Role
from baton_agent.node.pipeline import Phase
from baton_agent.node.reports import REPORT, NodeReport, SliceReport
from baton_agent.node.slices import contract_mismatch
from baton_agent.replica_names import deployment_of, number_of

# Status is wanted most when a node is frozen, so it does not wait long for one.
_ANSWER_S = 2.0


async def status(cluster: Cluster) -> views.View:
    reports = await REPORT.poll(cluster.mesh, cluster.present(), True, _ANSWER_S)
    return {
        "node": cluster.mesh.node.name,
        "nodes": [_node(cluster, node, reports) for node in cluster.nodes],
        "relays": [_relay(cluster, node) for node in cluster.mesh.roster.nodes if node.role is Role.RELAY],
        "deployments": [_deployment(cluster, each, reports) for each in Listings(cluster).deployments().values()],
    }


async def models(cluster: Cluster) -> views.View:
    """A model that several members hold is listed once."""
    merged: dict[tuple[object, ...], dict[str, Any]] = {}
    held = await stores(cluster)
    for node, store in held.items():
        for model in store:
            deployed = bool(Listings(cluster).replicas(model["name"]))
            key = (model["name"].lower(), model.get("digest"), model["problem"])
            merged.setdefault(key, model | {"deployed": deployed, "nodes": []})["nodes"].append(cluster.name(node))
    listed = sorted(merged.values(), key=lambda model: model["name"].lower())
    return {"models": listed, "unasked": unasked(cluster, held)}


def _node(cluster: Cluster, node: Node, reports: Mapping[str, NodeReport]) -> views.View:
    member, report = cluster.membership.member(node.id), reports.get(node.id)
    is_linked = node.id != cluster.id and member.state not in (State.DEAD, State.LEFT)
    problems = list(report.problems) if report else []
    ruling = reports.get(cluster.coordinator)
    if report and ruling and report.contract_version != ruling.contract_version:
        problems.append(contract_mismatch(node.name, report.contract_version, ruling.contract_version))
    return {
        "name": node.name,
        "state": member.state.value,
        "role": node.role.value,
        "coordinator": node.id == cluster.coordinator,
        "path": cluster.mesh.path(node.id).value if is_linked else None,
        "round_trip_ms": round(1000 * member.round_trip_s, 1) if is_linked and member.round_trip_s else None,
        "incarnation": member.incarnation,
        "counters": report.counters if report else None,
        "problems": problems,
        "links": _links(cluster, report) if report else None,
    }


def _links(cluster: Cluster, report: NodeReport) -> list[views.View]:
    return [
        {"node": cluster.name(peer), "path": path, "round_trip_ms": round_trip_s and round(1000 * round_trip_s, 1)}
        for peer, (path, round_trip_s) in report.links.items()
    ]


def _relay(cluster: Cluster, node: Node) -> views.View:
    connected = cluster.mesh.path(node.id) is not Route.NONE
    return {"name": node.name, "address": str(node.endpoints[0]), "connected": connected}


def _deployment(cluster: Cluster, replicas: Sequence[Listing], reports: Mapping[str, NodeReport]) -> views.View:
    listings, first = Listings(cluster), replicas[0]
    if adapter := first.adapter or first.next_adapter:
        bases = {number_of(each.name): each for each in listings.replicas(adapter.base)}
        states = {n: health.adapter_state(adapter, bases.get(n), cluster, reports) for n in bases or [1]}
    else:
        states = {number_of(each.name): health.state(each, cluster, reports) for each in replicas}
    phase, reason = health.overall(states)
    placements = {number_of(each.name): listings.promised(each.placements[0]) for each in replicas if each.placements}
    rebuilt = (
        f"Replica {number}: {each.rebuilt}" if len(replicas) > 1 else each.rebuilt
        for number, each in placements.items()
        if each.rebuilt and (len(replicas) == 1 or each.rebuilt != states[number][1])  # or the reason has said it
    )
    return {
        "name": deployment_of(first.name),
        "kind": first.kind,
        "base": first.base,
        "job": first.job,
        "adapter_bytes": sum(adapter.layer_bytes) if adapter else None,
        "state": phase.value,
        "reason": reason,
        "replicas": len(states),
        "ready_replicas": sum(own is Phase.READY for own, _ in states.values()),
        "pipelines": [{"replica": number, "state": own.value, "reason": why} for number, (own, why) in states.items()],
        "rebuilt": " ".join(rebuilt) or None,
        "draft": next((each.cargo.draft.name for each in placements.values() if each.cargo.draft), None),
        **views.capacity([each.plan for each in placements.values()]),
        "slices": [
            views.planned_slice(plan, number, cluster.name) | _slice(report)
            for number, each in placements.items()
            for plan, report in zip(each.plan.slices, health.slice_reports(each, reports), strict=True)
        ],
    }


def _slice(report: SliceReport) -> views.View:
    """Adapters are shown as deployments."""
    return {field: value for field, value in asdict(report).items() if field != "adapters"}
