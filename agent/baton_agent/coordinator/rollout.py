"""A deploy under way, and the waiting for what it has published."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from baton_agent.coordinator import health
from baton_agent.coordinator.census import Census
from baton_agent.coordinator.listings import Adapter, Listing, Listings, Placement
from baton_agent.coordinator.plan import Wishes
from baton_agent.coordinator.state import DesiredState
from baton_agent.diagnostics.events import DeploymentChanged
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.node.pipeline import Phase
from baton_agent.node.reports import SliceReport, reports_on, wait_until_released

PROGRESS_EVERY_S = 0.25


@dataclass(eq=False)
class Rollout:
    """One `deploy`. It goes on whether or not anyone is watching."""

    name: str
    wishes: Wishes
    replicas: int | None = None
    placements: Sequence[Placement] = ()  # once its turn has come and it is planned
    slices: list[SliceReport] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    base: str | None = None  # an adapter's, if this deploys it too
    withdrawn: str | None = None  # why the task was cancelled
    task: asyncio.Task[str | None] = field(init=False)  # gives the reason if it failed


@contextlib.asynccontextmanager
async def retiring(cluster: Cluster, desired: DesiredState, leaving: Sequence[Listing]) -> AsyncIterator[None]:
    """Frees these replicas' memory for the rest of a deploy, and brings them back if that fails.

    Their requests go on at the replicas that stay.
    """
    listings, names = Listings(cluster), [listing.name for listing in leaving]
    desires = [desire for name in names if (desire := desired.get(name))]
    if leaving:
        desired.forget_replicas(*names)
        for name in names:
            listings.delete(name)
        await wait_until_released([each for listing in leaving for each in listing.placements], cluster)
    try:
        yield
    except BatonError:
        for desire in desires:
            desired.begin(desire.name)
            desired.confirm(desire)
        for listing in leaving:
            listings.put(listing)
        with contextlib.suppress(BatonError):
            well = [listing.name for listing in leaving if health.is_well(listing, cluster)]
            await wait_until_ready(cluster, Rollout("", Wishes()), well, lambda listing: listing.current)
        raise
    for name in names:
        cluster.journal.record(DeploymentChanged(name, "retired"))


async def wait_until_held(cluster: Cluster, adapter: Adapter) -> None:
    async for _ in cluster.changes.watch(PROGRESS_EVERY_S):
        if not (replicas := Listings(cluster).replicas(adapter.base)):
            raise BatonError(f"{adapter.base} was undeployed.")
        phases = set()
        for base in health.hopeful(replicas, cluster):
            reports = await reports_on(base.current, cluster) if base.current else {}
            phase, reason = health.adapter_state(adapter, base, cluster, reports)
            if phase in (Phase.WAITING, Phase.FAILED):
                raise BatonError(reason)
            phases.add(phase)
        if phases == {Phase.READY}:
            return


async def wait_until_ready(
    cluster: Cluster, rollout: Rollout, names: Sequence[str], choose: Callable[[Listing], Placement | None]
) -> None:
    """For these replicas, all at once."""
    async for _ in cluster.changes.watch(PROGRESS_EVERY_S):
        looks = [await _look(cluster, Listings(cluster).get(name) or Listing(name=name), choose) for name in names]
        rollout.slices = [part for _, parts in looks for part in parts]
        if all(is_ready for is_ready, _ in looks):
            return


async def _look(
    cluster: Cluster, listing: Listing, choose: Callable[[Listing], Placement | None]
) -> tuple[bool, list[SliceReport]]:
    """Whether it is ready, and how its slices are. It raises once there is no use in waiting."""
    placement = choose(listing)
    if placement is None or (listing.trouble and placement is listing.current):
        raise BatonError(listing.trouble.reason if listing.trouble else f"{listing.name} was undeployed.")
    reports = await reports_on(placement, cluster)
    parts = health.slice_reports(placement, reports)
    if health.pipeline_state(placement, reports)[0] is Phase.READY:
        return True, parts
    if failure := health.failure(placement, reports):
        raise BatonError(failure)
    # The current one is being tended, and so is mended or given its trouble.
    if placement is not listing.current:
        shortages = " ".join(f"Node {part.shortage}." for part in parts if part.shortage)
        if setback := health.absences(placement, cluster) or shortages:
            raise BatonError(f"{setback} Run `baton deploy` again to place the model on what remains.")
        if any(part.waiting_for for part in parts):
            census = await Census.take(cluster, placement.cargo.digest)
            if not census.silent:
                census.require_weights(placement.plan)
    return False, parts
