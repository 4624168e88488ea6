"""What state a deployment is in, as any node can tell from its listing, the membership and the nodes' reports."""

from collections.abc import Collection, Mapping, Sequence

from baton_agent.coordinator.listings import Adapter, Listing, Placement, Trouble
from baton_agent.membership.driver import Cluster
from baton_agent.node.adapting import AdapterState, least_ready
from baton_agent.node.pipeline import Phase
from baton_agent.node.reports import NodeReport, SliceReport

_NEAREST_TO_ANSWERING = (Phase.READY, Phase.RESTARTING, Phase.LOADING, Phase.WAITING, Phase.FAILED)


def absences(placement: Placement, cluster: Cluster) -> str:
    """A sentence on the placement's nodes that are gone, or nothing."""
    clauses = [clause for node in placement.plan.nodes if (clause := cluster.absence(node))]
    return f"Node {', and '.join(clauses)}." if clauses else ""


def is_whole(listing: Listing, cluster: Cluster) -> bool:
    """Whether it has a pipeline for requests, with all its nodes."""
    return listing.current is not None and not absences(listing.current, cluster)


def is_well(listing: Listing, cluster: Cluster) -> bool:
    return is_whole(listing, cluster) and not listing.trouble


def can_do_without(nodes: Collection[str], replicas: Sequence[Listing], cluster: Cluster) -> bool:
    plans = (each.current.plan for each in replicas if each.current and is_well(each, cluster))
    return any({*plan.nodes}.isdisjoint(nodes) for plan in plans)


def hopeful(replicas: Sequence[Listing], cluster: Cluster) -> Sequence[Listing]:
    """Those that are worth waiting for. If none is, all of them, so that their reasons are heard."""
    return [each for each in replicas if not obstacle(each, cluster)] or replicas


def overall(states: Mapping[int, tuple[Phase, str | None]]) -> tuple[Phase, str | None]:
    """A deployment's state, from those of its replicas by number. It is ready while any of them is."""
    phase, reason = min(states.values(), key=lambda state: _NEAREST_TO_ANSWERING.index(state[0]))
    others = [
        f"Replica {number} {'has' if own is Phase.FAILED else 'is'} {own}. {why or ''}".rstrip()
        for number, (own, why) in states.items()
        if own is not Phase.READY
    ]
    if len(states) == 1 or not others:
        return phase, reason
    ready = len(states) - len(others)
    return phase, " ".join([f"{ready} of {len(states)} replicas answer{'s' * (ready == 1)}.", *others])


def obstacle(listing: Listing, cluster: Cluster) -> Trouble | None:
    """Why there is no use in waiting for this deployment."""
    if listing.trouble and not listing.next:
        return listing.trouble
    lost = absences(listing.current, cluster) if listing.current else "It has no pipeline."
    if lost and cluster.absence(cluster.coordinator):
        coordinator = cluster.name(cluster.coordinator)
        reason = f"{lost} Only the coordinator, {coordinator}, can rebuild the pipeline, and it is down."
        return Trouble(reason=f"{reason} The model returns by itself when the nodes do.", temporary=True)
    return None


def slice_reports(placement: Placement, reports: Mapping[str, NodeReport]) -> list[SliceReport]:
    """One for each slice, which is blank if its node has said nothing of it."""
    keys = ((part.node, f"{placement.id}/{index}") for index, part in enumerate(placement.plan.slices))
    return [(reports[node].slices.get(key) if node in reports else None) or SliceReport() for node, key in keys]


def failure(placement: Placement, reports: Mapping[str, NodeReport]) -> str | None:
    """Why some node has given up on one of the slices."""
    return next((part.failure for part in slice_reports(placement, reports) if part.failure), None)


def pipeline_state(placement: Placement, reports: Mapping[str, NodeReport]) -> tuple[Phase, str | None]:
    report = reports.get(placement.entry)
    phase, reason = report.pipelines.get(placement.id, (Phase.LOADING, None)) if report else (Phase.LOADING, None)
    return (
        (Phase.RESTARTING, reason or placement.rebuilt)
        if phase is Phase.LOADING and placement.rebuilt
        else (phase, reason)
    )


def adapter_state(
    adapter: Adapter, base: Listing | None, cluster: Cluster, reports: Mapping[str, NodeReport]
) -> tuple[Phase, str | None]:
    phase, reason = state(base, cluster, reports) if base else (Phase.LOADING, None)
    if phase is not Phase.READY or not (base and base.current):
        return Phase.LOADING if phase is Phase.READY else phase, reason
    unheard = AdapterState(adapter.content, "loading")
    found = least_ready(part.adapters.get(adapter.deploy, unheard) for part in slice_reports(base.current, reports))
    return Phase(found.phase), found.reason


def state(listing: Listing, cluster: Cluster, reports: Mapping[str, NodeReport]) -> tuple[Phase, str | None]:
    placement = listing.current or listing.next
    lost = absences(placement, cluster) if placement else ""
    found = pipeline_state(placement, reports) if placement else (Phase.LOADING, None)
    if found[0] is Phase.READY and not lost:
        return found
    if trouble := obstacle(listing, cluster):
        return Phase.WAITING if trouble.temporary else Phase.FAILED, trouble.reason
    if lost:
        return Phase.RESTARTING, f"{lost} {listing.wait.reason}" if listing.wait else lost
    if placement and placement.entry not in reports:
        return found[0], f"Node {cluster.name(placement.entry)}, which runs the first slice, did not answer."
    return found
