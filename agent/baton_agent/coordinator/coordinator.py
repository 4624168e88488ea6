"""Carries out the operator's deploys and undeploys, by changing the listings."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from dataclasses import replace

from baton_agent.coordinator import adapters, health
from baton_agent.coordinator.census import Census, find_models, stores
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.listings import Adapter, Listing, Listings, Placement, refuse_if_job, with_adapters
from baton_agent.coordinator.plan import Wishes
from baton_agent.coordinator.rollout import Rollout, wait_until_held, wait_until_ready
from baton_agent.coordinator.state import DesiredState
from baton_agent.coordinator.tending import Tending, is_unplaced, new_placement
from baton_agent.coordinator.training import TrainingRings
from baton_agent.diagnostics.events import DeploymentChanged
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.node.reports import wait_until_released
from baton_agent.waiting import race

log = logging.getLogger(__name__)

_STOPPING = "The coordinator is stopping, or stepping down."


class Coordinator:
    """Deploys take turns. No other change waits, and each is published in one piece."""

    def __init__(self, cluster: Cluster, desired: DesiredState, *, has_restarted: bool) -> None:
        self._cluster = cluster
        self._listings = Listings(cluster)
        self._desired = desired
        self._rollouts: set[Rollout] = set()
        self._turn = asyncio.Lock()
        self._tending = Tending(cluster, desired)
        self._tending.prepare(has_restarted=has_restarted)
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
        desire, unlisted = await self._find(name, wishes), []
        if desire.model.base:
            adapter, desire = await self._find_base(desire)
            unlisted.append(adapter)
        is_deployed = self._desired.get(desire.name) is not None
        listing = self._listings.get(desire.name)
        if (placement := listing.current if unlisted and listing else self._running_as(desire)) is None:
            placement = (await self._plan(desire, *unlisted))[1]
        elif listing and listing.trouble:
            raise BatonError(listing.trouble.reason)
        elif unlisted:
            await self._require_room(unlisted[0], placement)
        notes = (*placement.plan.notes, *(adapters.note(each, is_deployed=is_deployed) for each in unlisted))
        placement = placement.but(plan=replace(placement.plan, notes=notes))
        return with_adapters(placement, [*self._listings.adapters(desire.name, desire.model.content), *unlisted])

    def deploy(self, name: str, wishes: Wishes) -> Rollout:
        rollout = Rollout(name, wishes)
        rollout.task = asyncio.create_task(self._roll_out(rollout))
        self._rollouts.add(rollout)
        rollout.task.add_done_callback(lambda _: self._rollouts.discard(rollout))
        rollout.task.add_done_callback(lambda _: self._cluster.changes.notify())
        return rollout

    async def undeploy(self, name: str) -> str | None:
        """Returns when its memory is free. For an adapter, it gives the base, which goes on."""
        refuse_if_job(name)
        adapters.refuse_if_carrying(name, self._listings.all().values())
        if not self.holds(name):
            self._desired.require(name)
        self._desired.forget(name)
        listing = self._listings.get(name)
        self._withdraw(self._rollouts_of(name), f"{listing.name if listing else name} was undeployed.")
        self._listings.delete(name)
        self._cluster.journal.record(DeploymentChanged(listing.name if listing else name, "undeployed"))
        await wait_until_released(listing.placements if listing else [], self._cluster)
        return listing.base if listing and listing.base and self._desired.get(listing.base) else None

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
                    elif listing.next_adapter:
                        self._listings.put(self._desired.all()[name].unplaced())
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
        return [each for each in self._rollouts if name.lower() in (each.name.lower(), (each.base or "").lower())]

    def _withdraw(self, rollouts: Iterable[Rollout], reason: str) -> None:
        for rollout in rollouts:
            rollout.withdrawn = reason
            rollout.task.cancel()

    def _running_as(self, desire: Desire) -> Placement | None:
        """One that was rebuilt and answers is planned afresh, which is how its slices spread back."""
        if (listing := self._listings.get(desire.name)) is None or (current := listing.current) is None:
            return None
        is_same = (current.cargo.wishes, current.cargo.content) == (desire.wishes, desire.model.content)
        return current if is_same and (listing.trouble or not current.rebuilt) else None

    async def _find(self, name: str, wishes: Wishes) -> Desire:
        refuse_if_job(name)
        known = self._desired.get(name)
        desire = await find_models(self._cluster, name, wishes, known, afresh=True)
        if known and known.model.content != desire.model.content:
            adapters.refuse_if_carrying(name, self._listings.all().values())
            if (known.model.base is None) != (desire.model.base is None):
                raise BatonError(f"{name} is deployed as another kind of model. Run `baton undeploy {name}` first.")
        return desire

    async def _find_base(self, desire: Desire) -> tuple[Adapter, Desire]:
        model, desires = desire.model, self._desired.all()
        if (base := adapters.deployed_base(model, desire.wishes, desires.values())) is None:
            entries = [entry for store in (await stores(self._cluster)).values() for entry in store]
            base = await self._find(adapters.stored_base(model, entries, desires), desire.wishes)
        return adapters.on_base(model, base.model), base

    async def _plan(self, desire: Desire, *unlisted: Adapter) -> tuple[Census, Placement]:
        census = await Census.take(self._cluster, desire.model.digest)
        return census, new_placement(desire, await self._tending.plan(census, desire, *unlisted))

    async def _require_room(self, adapter: Adapter, placement: Placement) -> None:
        census = await Census.take(self._cluster, adapter.digest)
        carried = self._listings.adapters(adapter.base, adapter.base_content)
        if adapter.content not in {each.content for each in carried}:
            plan = with_adapters(placement, [*carried, adapter]).plan
            census.require_room_for(adapter, plan, self._listings.others(adapter.base))

    async def _roll_out(self, rollout: Rollout) -> str | None:
        try:
            async with self._turn:
                desire = await self._find(rollout.name, rollout.wishes)
                rollout.name = desire.name
                await (self._deploy_adapter if desire.model.base else self._deploy_model)(rollout, desire)
        except (BatonError, OSError) as error:
            self._cluster.journal.record(DeploymentChanged(rollout.name, "abandoned", str(error)))
            return str(error)
        for name in filter(None, (rollout.base, rollout.name)):
            self._cluster.journal.record(DeploymentChanged(name, "ready"))
        return None

    async def _deploy_model(self, rollout: Rollout, desire: Desire) -> None:
        if (known := self._desired.get(desire.name)) and known.wishes == desire.wishes:
            await self._wait_until_placed(desire.name)
        planned = None if self._running_as(desire) else await self._plan(desire)
        # Or it may have found room in the meantime.
        if planned is None or self._running_as(desire):
            await wait_until_ready(self._cluster, rollout, desire.name, lambda listing: listing.current)
        else:
            await self._replace(rollout, desire, *planned)

    async def _deploy_adapter(self, rollout: Rollout, desire: Desire) -> None:
        """One that it replaces answers until it can. If it fails, a base that came with it goes too."""
        adapter, base = await self._find_base(desire)
        name, is_deployed = adapter.name, self._desired.get(base.name) is not None
        rollout.notes = (adapters.note(adapter, is_deployed=is_deployed),)
        if is_deployed:
            await self._wait_until_placed(base.name)
            await wait_until_ready(self._cluster, rollout, base.name, lambda listing: listing.current)
            if (listing := self._listings.get(base.name)) and listing.current:
                await self._require_room(adapter, listing.current)
        before = self._listings.get(name)
        rollout.base = None if is_deployed else base.name
        try:
            self._desired.begin(name)
            self._listings.put((before or Listing(name=name, base=base.name)).but(next_adapter=adapter))
            if not is_deployed:
                await self._deploy_model(rollout, base)
            await wait_until_held(self._cluster, adapter)
            self._desired.confirm(name, desire := desire.but(adapter=adapter))
        except BaseException:
            self._desired.forget_unconfirmed()
            if not is_deployed:
                self._desired.forget(base.name)
                self._listings.delete(base.name)
            if before and self._desired.holds(name):
                self._listings.put(before)
            else:
                self._listings.delete(name)
            raise
        self._listings.put(desire.unplaced())

    async def _replace(self, rollout: Rollout, desire: Desire, census: Census, new: Placement) -> None:
        """The old placement serves until the new one answers, if there is memory for both."""
        name = desire.model.name
        self._desired.begin(name)
        before = self._listings.get(name) or Listing(name=name)
        is_whole = before.current and not health.absences(before.current, self._cluster)
        listed = [self._listings.promised(each) for each in self._listings.placements().values()]
        overlaps = is_whole and census.has_room(self._listings.promised(new).plan, listed)
        self._listings.put(before.but(current=before.current if overlaps else None, next=new))
        try:
            await wait_until_ready(self._cluster, rollout, name, lambda listing: listing.next)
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
                await wait_until_ready(
                    self._cluster, Rollout(before.name, Wishes()), before.name, lambda listing: listing.current
                )

    async def _wait_until_placed(self, name: str) -> None:
        """After a restart, tending is about to place what was deployed."""
        await self._cluster.changes.until(lambda: not is_unplaced(self._listings.get(name)))
