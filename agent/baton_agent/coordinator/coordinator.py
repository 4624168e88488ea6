"""Carries out the operator's deploys and undeploys, by changing the listings."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from baton_agent.coordinator import health
from baton_agent.coordinator.census import Census, find_models
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.listings import Listing, Listings, Placement, refuse_if_job
from baton_agent.coordinator.plan import Wishes
from baton_agent.coordinator.state import DesiredState
from baton_agent.coordinator.tending import Tending, is_unplaced, new_placement
from baton_agent.coordinator.training import TrainingRings
from baton_agent.diagnostics.events import DeploymentChanged
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.node.pipeline import Phase
from baton_agent.node.reports import SliceReport, reports_on, wait_until_released
from baton_agent.waiting import race

log = logging.getLogger(__name__)

PROGRESS_EVERY_S = 0.25
_STOPPING = "The coordinator is stopping."


@dataclass(eq=False)
class Rollout:
    """One `deploy`. It goes on whether or not anyone is watching."""

    name: str
    wishes: Wishes
    placement: Placement | None = None  # once its turn has come and it is planned
    slices: list[SliceReport] = field(default_factory=list)
    withdrawn: str | None = None  # why the task was cancelled
    task: asyncio.Task[str | None] = field(init=False)  # gives the reason if it failed


class Coordinator:
    """Deploys take turns. No other change waits, and each is published in one piece."""

    def __init__(self, cluster: Cluster, desired: DesiredState) -> None:
        self._cluster = cluster
        self._listings = Listings(cluster)
        self._desired = desired
        self._rollouts: set[Rollout] = set()
        self._turn = asyncio.Lock()
        self._tending = Tending(cluster, desired)
        self._tending.prepare()
        self.training = TrainingRings(cluster, desired, self._tending, self._turn)

    async def run(self) -> None:
        try:
            await race(self._tending.run(), self._sweep())
        finally:
            self._withdraw(self._rollouts, _STOPPING)

    def holds(self, name: str) -> bool:
        return self._desired.holds(name) or bool(self._rollouts_of(name))

    async def plan(self, name: str, wishes: Wishes) -> Placement:
        """What `deploy` would run. It may have the memory of the deployment that it would replace."""
        if (running := self._running_as(name, wishes)) is None:
            return (await self._plan(name, wishes))[2]
        if (listing := self._listings.get(name)) and listing.trouble:
            raise BatonError(listing.trouble.reason)
        return running

    def deploy(self, name: str, wishes: Wishes) -> Rollout:
        rollout = Rollout(name, wishes)
        rollout.task = asyncio.create_task(self._roll_out(rollout))
        self._rollouts.add(rollout)
        rollout.task.add_done_callback(lambda _: self._rollouts.discard(rollout))
        rollout.task.add_done_callback(lambda _: self._cluster.changes.notify())
        return rollout

    async def undeploy(self, name: str) -> None:
        """Returns when its memory is free."""
        refuse_if_job(name)
        if not self.holds(name):
            self._desired.require(name)
        self._desired.forget(name)
        listing = self._listings.get(name)
        self._withdraw(self._rollouts_of(name), f"{listing.name if listing else name} was undeployed.")
        self._listings.delete(name)
        self._cluster.journal.record(DeploymentChanged(listing.name if listing else name, "undeployed"))
        await wait_until_released(listing.placements if listing else [], self._cluster)

    async def _sweep(self) -> None:
        """Withdraws what nobody is deploying or has deployed.

        Other nodes bring that back if this one's saved names are behind theirs, as after a power cut or on a full disk.
        """
        swept: dict[str, Listing] = {}
        async for _ in self._cluster.changes.watch():
            at_rest = {name: each for name, each in self._listings.all().items() if not self._rollouts_of(name)}
            try:
                for name, listing in at_rest.items():
                    if listing == swept.get(name):
                        continue
                    if name not in self._desired.all():
                        self._listings.delete(name)
                    elif listing.next:
                        self._listings.put(listing.but(next=None, has_answered=True))
                # After a restore, they bring back the undeploys since the backup too.
                for name, desire in self._desired.all().items() if at_rest != swept else ():
                    if not self._listings.get(name) and not self._rollouts_of(name):
                        self._listings.put(desire.unplaced())
            except BatonError as error:
                log.warning("%s", error)
            swept = {name: listing for name, listing in at_rest.items() if listing == self._listings.get(name)}

    def _rollouts_of(self, name: str) -> list[Rollout]:
        return [each for each in self._rollouts if each.name.lower() == name.lower()]

    def _withdraw(self, rollouts: Iterable[Rollout], reason: str) -> None:
        for rollout in rollouts:
            rollout.withdrawn = reason
            rollout.task.cancel()

    def _running_as(self, name: str, wishes: Wishes) -> Placement | None:
        """One that was rebuilt and answers is planned afresh, which is how its slices spread back."""
        refuse_if_job(name)
        listing = self._listings.get(name)
        if listing and listing.current and listing.current.cargo.wishes == wishes:
            return listing.current if listing.trouble or not listing.current.rebuilt else None
        return None

    async def _plan(self, name: str, wishes: Wishes) -> tuple[Desire, Census, Placement]:
        desire = await find_models(self._cluster, name, wishes, self._desired.get(name))
        census = await Census.take(self._cluster, desire.model.digest)
        return desire, census, new_placement(desire, await self._tending.plan(census, desire))

    async def _roll_out(self, rollout: Rollout) -> str | None:
        try:
            async with self._turn:
                name, wishes = rollout.name, rollout.wishes
                if (desire := self._desired.get(name)) and desire.wishes == wishes:
                    # After a restart, tending is about to place the very same.
                    await self._cluster.changes.until(lambda: not is_unplaced(self._listings.get(name)))
                planned = None if self._running_as(name, wishes) else await self._plan(name, wishes)
                # Or it may have found room in the meantime.
                if planned is None or self._running_as(name, wishes):
                    await self._wait_until_ready(rollout, lambda listing: listing.current)
                else:
                    await self._replace(rollout, *planned)
        except (BatonError, OSError) as error:
            self._cluster.journal.record(DeploymentChanged(rollout.name, "failed", str(error)))
            return str(error)
        name = listing.name if (listing := self._listings.get(rollout.name)) else rollout.name
        self._cluster.journal.record(DeploymentChanged(name, "ready"))
        return None

    async def _replace(self, rollout: Rollout, desire: Desire, census: Census, new: Placement) -> None:
        """The old placement serves until the new one answers, if there is memory for both."""
        name = desire.model.name
        self._desired.begin(name)
        before = self._listings.get(name) or Listing(name=name)
        is_whole = before.current and not health.absences(before.current, self._cluster)
        overlaps = is_whole and census.has_room(new.plan, list(self._listings.placements().values()))
        self._listings.put(before.but(current=before.current if overlaps else None, next=new))
        try:
            await self._wait_until_ready(rollout, lambda listing: listing.next)
            self._desired.confirm(name, desire)
        except BatonError:
            await self._roll_back(before, new, was_stopped=not overlaps)
            raise
        old = (self._listings.get(name) or before).current
        self._listings.put(Listing(name=name, current=new, has_answered=True))
        await wait_until_released([old] if old else [], self._cluster)

    async def _roll_back(self, before: Listing, failed: Placement, *, was_stopped: bool) -> None:
        if not before.has_answered:
            self._listings.delete(before.name)
            self._desired.forget_unconfirmed()
        else:
            self._listings.put(before if was_stopped else (self._listings.get(before.name) or before).but(next=None))
        await wait_until_released([failed], self._cluster)
        if was_stopped and before.current:
            with contextlib.suppress(BatonError):
                await self._wait_until_ready(Rollout(before.name, Wishes()), lambda listing: listing.current)

    async def _wait_until_ready(self, rollout: Rollout, choose: Callable[[Listing], Placement | None]) -> None:
        cluster = self._cluster
        async for _ in cluster.changes.watch(PROGRESS_EVERY_S):
            listing = self._listings.get(rollout.name) or Listing(name=rollout.name)
            placement = choose(listing)
            if placement is None or (listing.trouble and placement is listing.current):
                raise BatonError(listing.trouble.reason if listing.trouble else f"{rollout.name} was undeployed.")
            rollout.placement = placement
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
