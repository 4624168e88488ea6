"""A deploy under way, and the waiting for what it has published."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from baton_agent.coordinator import health
from baton_agent.coordinator.census import Census
from baton_agent.coordinator.listings import Adapter, Listing, Listings, Placement
from baton_agent.coordinator.plan import Wishes
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.node.pipeline import Phase
from baton_agent.node.reports import SliceReport, reports_on

PROGRESS_EVERY_S = 0.25


@dataclass(eq=False)
class Rollout:
    """One `deploy`. It goes on whether or not anyone is watching."""

    name: str
    wishes: Wishes
    placement: Placement | None = None  # once its turn has come and it is planned
    slices: list[SliceReport] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    base: str | None = None  # an adapter's, if this deploys it too
    withdrawn: str | None = None  # why the task was cancelled
    task: asyncio.Task[str | None] = field(init=False)  # gives the reason if it failed


async def wait_until_held(cluster: Cluster, adapter: Adapter) -> None:
    async for _ in cluster.changes.watch(PROGRESS_EVERY_S):
        if (base := Listings(cluster).get(adapter.base)) is None:
            raise BatonError(f"{adapter.base} was undeployed.")
        reports = await reports_on(base.current, cluster) if base.current else {}
        phase, reason = health.adapter_state(adapter, base, cluster, reports)
        if phase is Phase.READY:
            return
        if phase in (Phase.WAITING, Phase.FAILED):
            raise BatonError(reason)


async def wait_until_ready(
    cluster: Cluster, rollout: Rollout, name: str, choose: Callable[[Listing], Placement | None]
) -> None:
    async for _ in cluster.changes.watch(PROGRESS_EVERY_S):
        listing = Listings(cluster).get(name) or Listing(name=name)
        placement = choose(listing)
        if placement is None or (listing.trouble and placement is listing.current):
            raise BatonError(listing.trouble.reason if listing.trouble else f"{name} was undeployed.")
        rollout.placement = Listings(cluster).promised(placement)
        reports = await reports_on(placement, cluster)
        rollout.slices = parts = health.slice_reports(placement, reports)
        if health.pipeline_state(placement, reports)[0] is Phase.READY:
            return
        if failure := health.failure(placement, reports):
            raise BatonError(failure)
        if placement is listing.current:
            continue  # it is being tended, and so is mended or given its trouble
        shortages = " ".join(f"Node {part.shortage}." for part in parts if part.shortage)
        if setback := health.absences(placement, cluster) or shortages:
            raise BatonError(f"{setback} Run `baton deploy` again to place the model on what remains.")
        if any(part.waiting_for for part in parts):
            census = await Census.take(cluster, placement.cargo.digest)
            if not census.silent:
                census.require_weights(placement.plan)
