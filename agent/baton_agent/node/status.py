"""The whole cluster as one member sees it, as JSON. Scripts depend on these names."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from baton_agent.coordinator import health, views
from baton_agent.coordinator.census import stores, unasked
from baton_agent.coordinator.listings import Listing, Listings
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.membership.effects import State
from baton_agent.mesh.mesh import Route
from baton_agent.mesh.roster import Node, Role
from baton_agent.node.pipeline import Phase
from baton_agent.node.reports import REPORT, NodeReport, SliceReport
from baton_agent.node.shortfalls import COPIES_VIEW
from baton_agent.node.slices import contract_mismatch
from baton_agent.node.stock import as_entry, kept_models
from baton_agent.replica_names import deployment_of, number_of

# Status is wanted most when a node is frozen, so it does not wait long for one.
_ANSWER_S = 2.0


async def status(cluster: Cluster) -> views.View:
    reports, copies = await asyncio.gather(
        REPORT.poll(cluster.mesh, cluster.present(), True, _ANSWER_S), _copies(cluster)
    )
    return {
        "node": cluster.mesh.node.name,
        "nodes": [_node(cluster, node, reports) for node in cluster.nodes],
        "relays": [_relay(cluster, node) for node in cluster.mesh.roster.nodes if node.role is Role.RELAY],
        "deployments": [
            _deployment(cluster, each, reports) | {"copies": copies.get(name)}
            for name, each in Listings(cluster).deployments().items()
        ],
    }


async def _copies(cluster: Cluster) -> views.View:
    """Nothing if this node's own disk is at fault, which its log then says."""
    with contextlib.suppress(BatonError):
        return await COPIES_VIEW.ask(cluster.mesh, cluster.id, None)
    return {}


async def models(cluster: Cluster) -> views.View:
    """A model that several members hold is listed once. So is one that no store has, if there are copies of it."""
    merged: dict[tuple[object, ...], dict[str, Any]] = {}
    held, kept = await asyncio.gather(stores(cluster), kept_models(cluster))
    entries = [(node, model) for node, store in held.items() for model in store]
    stored, digests = {model["name"].lower() for _, model in entries}, {model.get("digest") for _, model in entries}
    for node, copies in kept.items():
        unstored = (each for each in copies if each.name.lower() not in stored)
        entries += [(node, as_entry(each)) for each in unstored if each.digest not in digests]
    for node, model in entries:
        name = model["name"].lower()
        facts = {"deployed": bool(Listings(cluster).replicas(name)), "only_copies": name not in stored, "nodes": []}
        merged.setdefault((name, model.get("digest"), model["problem"]), model | facts)["nodes"].append(
            cluster.name(node)
        )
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
        "stopping": report is not None and report.is_stopping,
        "role": node.role.value,
        "coordinator": node.id == cluster.coordinator,
        "path": cluster.mesh.path(node.id).value if is_linked else None,
        "round_trip_ms": round(1000 * member.round_trip_s, 1) if is_linked and member.round_trip_s else None,
        "version": report.version if report else None,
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
    restarting = (each for each in replicas if each.current and states[number_of(each.name)][0] is Phase.RESTARTING)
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
        "waits_until": max((each.wait.until for each in restarting if each.wait), default=None),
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
