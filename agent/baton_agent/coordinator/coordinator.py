"""Carries out the operator's deploys and undeploys, by changing the listings."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Sequence

from baton_agent.coordinator import adapters, health, redeploying, replicas
from baton_agent.coordinator.census import Census, find_models, stores
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.listings import Adapter, Listing, Listings, Placement, refuse_if_job, with_adapters
from baton_agent.coordinator.plan import Wishes
from baton_agent.coordinator.rollout import Rollout, retiring, wait_until_held, wait_until_ready
from baton_agent.coordinator.state import DesiredState
from baton_agent.coordinator.tending import Tending, is_unplaced, new_placement
from baton_agent.coordinator.training import TrainingRings
from baton_agent.diagnostics.events import DeploymentChanged
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.node.reports import wait_until_released
from baton_agent.replica_names import belongs_to, deployment_of, number_of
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

    async def plan(self, name: str, wishes: Wishes, count: int | None) -> tuple[list[Placement], list[str]]:
        """What `deploy` would run, and notes. It may have the memory of the deployment that it would replace."""
        deployed = self._desired.wishes(name)
        desire, unlisted = await self._find(name, redeploying.meant(wishes, count, deployed)), []
        dropped = redeploying.notes(desire.wishes, deployed)
        if desire.model.base:
            adapter, desire = await self._find_base(desire, count)
            unlisted.append(adapter)
        listed = self._listings.replicas(desire.name)
        running = [each.current for each in health.hopeful(listed, self._cluster) if each.current] if unlisted else []
        placements = running or (await self._plan(desire, count, *unlisted))[1].placements
        for listing in listed:
            if listing.trouble and listing.current in placements:
                raise BatonError(listing.trouble.reason)
        if running:
            await self._require_room(unlisted[0])
        notes = [adapters.note(each, is_deployed=bool(self._desired.replicas(desire.name))) for each in unlisted]
        carried = [*self._listings.adapters(desire.name, desire.model.content), *unlisted]
        return [with_adapters(each, carried) for each in placements], [*notes, *dropped]

    def deploy(self, name: str, wishes: Wishes, count: int | None = None) -> Rollout:
        rollout = Rollout(name, wishes, count)
        rollout.task = asyncio.create_task(self._roll_out(rollout))
        self._rollouts.add(rollout)
        rollout.task.add_done_callback(lambda _: self._rollouts.discard(rollout))
        rollout.task.add_done_callback(lambda _: self._cluster.changes.notify())
        return rollout

    async def undeploy(self, name: str) -> str | None:
        """Returns when its memory is free. For an adapter, it gives the base, which goes on."""
        refuse_if_job(name)
        replicas.refuse_if_replica(name)
        adapters.refuse_if_carrying(name, self._listings.all().values())
        if not self.holds(name):
            self._desired.require(name)
        self._desired.forget(name)
        listed = self._listings.replicas(name)
        name, base = (deployment_of(listed[0].name), listed[0].base) if listed else (name, None)
        self._withdraw(self._rollouts_of(name), f"{name} was undeployed.")
        for listing in listed:
            self._listings.delete(listing.name)
        self._cluster.journal.record(DeploymentChanged(name, "undeployed"))
        await wait_until_released([each for listing in listed for each in listing.placements], self._cluster)
        return base if base and self._desired.replicas(base) else None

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
        return [each for each in self._rollouts if belongs_to(name, each.name) or belongs_to(name, each.base or "")]

    def _withdraw(self, rollouts: Iterable[Rollout], reason: str) -> None:
        for rollout in rollouts:
            rollout.withdrawn = reason
            rollout.task.cancel()

    def _sort_out(self, desire: Desire, count: int) -> tuple[list[Placement], list[Listing], list[Listing]]:
        """The replicas that stay as they are, those to be replaced, and those that go.

        One that was rebuilt and answers is planned afresh, which is how its slices spread back; but not by a deploy
        that changes their number.
        """
        listed = self._listings.replicas(desire.name)
        well = {each.name for each in listed if health.is_well(each, self._cluster)}
        kept, staying = replicas.worth_keeping(listed, count, well), []
        for listing in kept:
            if current := listing.current:
                is_same = (current.cargo.wishes, current.cargo.content) == (desire.wishes, desire.model.content)
                if is_same and (listing.trouble or not current.rebuilt or count != len(listed)):
                    staying.append(current)
        replaced = [each for each in kept if each.current not in staying]
        return staying, replaced, [each for each in listed if each not in kept]

    async def _find(self, name: str, wishes: Wishes) -> Desire:
        refuse_if_job(name)
        replicas.refuse_if_replica(name)
        known = next(iter(self._desired.replicas(name)), None)
        desire = await find_models(self._cluster, name, wishes, known, afresh=True)
        if known and known.model.content != desire.model.content:
            adapters.refuse_if_carrying(name, self._listings.all().values())
            if (known.model.base is None) != (desire.model.base is None):
                raise BatonError(f"{name} is deployed as another kind of model. Run `baton undeploy {name}` first.")
        return desire

    async def _find_base(self, desire: Desire, count: int | None) -> tuple[Adapter, Desire]:
        model, desires = desire.model, self._desired.all()
        if (base := adapters.deployed_base(model, desire.wishes, count, desires.values())) is None:
            entries = [entry for store in (await stores(self._cluster)).values() for entry in store]
            base = await self._find(adapters.stored_base(model, entries, desires), desire.wishes)
        return adapters.on_base(model, base.model), base.but(replica=1)

    async def _plan(
        self, desire: Desire, asked: int | None, *unlisted: Adapter
    ) -> tuple[Census | None, replicas.Change]:
        """There is a census if anything is to be placed."""
        count = replicas.count_of(asked, len(self._desired.replicas(desire.name)))
        while True:
            staying, replaced, leaving = self._sort_out(desire, count)
            if len(staying) == count:
                return None, replicas.Change(staying, [], leaving)
            census = await Census.take(self._cluster, desire.model.digest)
            plans = await self._tending.plan(census, desire, *unlisted, count=count - len(staying), staying=staying)
            if self._sort_out(desire, count)[0] == staying:  # or else tending has placed or moved one meanwhile
                taken = {number_of(each.name) for each in self._listings.replicas(desire.name)}
                numbered = replicas.numbered(plans, replaced, taken).items()
                new = [new_placement(desire.but(replica=number), plan) for number, plan in numbered]
                return census, replicas.Change(staying, new, leaving)

    async def _require_room(self, adapter: Adapter) -> None:
        census = await Census.take(self._cluster, adapter.digest)
        carried = self._listings.adapters(adapter.base, adapter.base_content)
        if adapter.content not in {each.content for each in carried}:
            placements = (each.current for each in self._listings.replicas(adapter.base) if each.current)
            plans = [with_adapters(each, [*carried, adapter]).plan for each in placements]
            census.require_room_for(adapter, plans, self._listings.others(adapter.base))

    async def _roll_out(self, rollout: Rollout) -> str | None:
        try:
            async with self._turn:
                deployed = self._desired.wishes(rollout.name)
                desire = await self._find(rollout.name, redeploying.meant(rollout.wishes, rollout.replicas, deployed))
                rollout.name, rollout.notes = desire.name, tuple(redeploying.notes(desire.wishes, deployed))
                await (self._deploy_adapter if desire.model.base else self._deploy_model)(rollout, desire)
        except (BatonError, OSError) as error:
            self._cluster.journal.record(DeploymentChanged(rollout.name, "abandoned", str(error)))
            return str(error)
        for name in filter(None, (rollout.base, rollout.name)):
            self._cluster.journal.record(DeploymentChanged(name, "ready"))
        return None

    async def _deploy_model(self, rollout: Rollout, desire: Desire) -> None:
        listings = self._listings
        if any(known.wishes == desire.wishes for known in self._desired.replicas(desire.name)):
            await self._wait_until_placed(desire.name)
        census, change = await self._plan(desire, rollout.replicas)
        rollout.placements = [listings.promised(each) for each in change.placements]
        async with retiring(self._cluster, self._desired, change.leaving):
            listed = list(map(listings.promised, listings.placements().values()))
            if census:
                for batch in replicas.batches(census, list(map(listings.promised, change.new)), listed):
                    names = {each.cargo.name for each in batch}
                    new = [each for each in change.new if each.cargo.name in names]
                    await self._replace(rollout, desire, census, new)
            await self._wait_until_ready(rollout, [each.cargo.name for each in change.staying])

    async def _deploy_adapter(self, rollout: Rollout, desire: Desire) -> None:
        """One that it replaces answers until it can. If it fails, a base that came with it goes too."""
        adapter, base = await self._find_base(desire, rollout.replicas)
        name, is_deployed = adapter.name, bool(self._desired.replicas(base.name))
        rollout.notes = (adapters.note(adapter, is_deployed=is_deployed),)
        if is_deployed:
            await self._wait_until_placed(base.name)
            hopeful = health.hopeful(self._listings.replicas(base.name), self._cluster)
            rollout.placements = [self._listings.promised(each.current) for each in hopeful if each.current]
            await self._wait_until_ready(rollout, [each.name for each in hopeful])
            await self._require_room(adapter)
        before = self._listings.get(name)
        rollout.base = None if is_deployed else base.name
        try:
            self._desired.begin(name)
            self._listings.put((before or Listing(name=name, base=base.name)).but(next_adapter=adapter))
            if not is_deployed:
                await self._deploy_model(rollout, base)
            await wait_until_held(self._cluster, adapter)
            self._desired.confirm(desire := desire.but(adapter=adapter))
        except BaseException:
            self._desired.forget_unconfirmed()
            if not is_deployed:
                self._desired.forget(base.name)
                for listing in self._listings.replicas(base.name):
                    self._listings.delete(listing.name)
            if before and self._desired.holds(name):
                self._listings.put(before)
            else:
                self._listings.delete(name)
            raise
        self._listings.put(desire.unplaced())

    async def _replace(self, rollout: Rollout, desire: Desire, census: Census, batch: Sequence[Placement]) -> None:
        """All of the batch or none. The old placements serve until the new ones answer, if there is memory for both."""
        listings, names = self._listings, [new.cargo.name for new in batch]
        for name in names:
            self._desired.begin(name)
        befores = [listings.get(name) or Listing(name=name) for name in names]
        listed = [listings.promised(each) for each in listings.placements().values()]
        has_room = census.has_room([listings.promised(new).plan for new in batch], listed)
        stopped = [before for before in befores if not (has_room and health.is_whole(before, self._cluster))]
        for before, new in zip(befores, batch, strict=True):
            listings.put(before.but(current=None if before in stopped else before.current, next=new))
        try:
            await wait_until_ready(self._cluster, rollout, names, lambda listing: listing.next)
            self._desired.confirm(*(desire.but(replica=number_of(name)) for name in names))
        except BatonError:
            await self._roll_back(befores, stopped, batch)
            raise
        olds = [(listings.get(before.name) or before).current for before in befores]
        for new in batch:
            listings.put(Listing(name=new.cargo.name, current=new, has_answered=True))
        await wait_until_released([old for old in olds if old], self._cluster)

    async def _roll_back(
        self, befores: Sequence[Listing], stopped: Sequence[Listing], failed: Sequence[Placement]
    ) -> None:
        for before in befores:
            if not before.has_answered:
                self._listings.delete(before.name)
                self._desired.forget_unconfirmed()
            else:
                self._listings.put(
                    before if before in stopped else (self._listings.get(before.name) or before).but(next=None)
                )
        await wait_until_released(list(failed), self._cluster)
        with contextlib.suppress(BatonError):
            await self._wait_until_ready(Rollout("", Wishes()), [each.name for each in stopped if each.current])

    async def _wait_until_ready(self, rollout: Rollout, names: Sequence[str]) -> None:
        if names:
            await wait_until_ready(self._cluster, rollout, names, lambda listing: listing.current)

    async def _wait_until_placed(self, name: str) -> None:
        """After a restart, tending is about to place what was deployed."""
        await self._cluster.changes.until(lambda: not any(map(is_unplaced, self._listings.replicas(name))))
