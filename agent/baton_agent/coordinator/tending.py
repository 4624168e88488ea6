"""Keeps what is deployed running: places it after a restart, and again when it loses a node."""

import asyncio
import functools
import logging
import re
import secrets
import time
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from baton_agent.coordinator import awaiting, health, redeploying
from baton_agent.coordinator.census import Census, OutOfReach, find_models
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.estimate import layer_count
from baton_agent.coordinator.listings import Adapter, Cargo, Draft, Listing, Listings, Placement, Trouble, Wait
from baton_agent.coordinator.plan import DoesNotFit, Plan, Wishes
from baton_agent.coordinator.state import DesiredState
from baton_agent.diagnostics.events import DeploymentChanged
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.membership.effects import State
from baton_agent.mesh.streams import StreamError
from baton_agent.node.output import timestamp
from baton_agent.node.reports import SliceReport, reports_on
from baton_agent.replica_names import deployment_of, number_of

log = logging.getLogger(__name__)

_EVERY_S = 2.0


def new_placement(desire: Desire, plan: Plan) -> Placement:
    identifier, model, draft = secrets.token_hex(8), desire.model, None
    if small := desire.draft:
        draft = Draft(small.name, small.digest, layer_count(small.manifest), small.manifest.max_context_tokens)
    cargo = Cargo(
        desire.name,
        identifier,
        desire.wishes,
        model.digest,
        model.content,
        model.manifest.format,
        model.created,
        draft,
        desire.training,
    )
    return Placement(id=identifier, cargo=cargo, plan=plan)


def is_unplaced(listing: Listing | None) -> bool:
    return listing is not None and not (listing.placements or listing.adapters or listing.trouble)


def _outlook(listing: Listing) -> str:
    return f"The {'job goes on' if listing.job else 'model returns'} by itself when it can."


def _gist(listing: Listing) -> str:
    """Free memory wavers, and with it the figures in a reason. That is no news."""
    reason = re.sub(r"[0-9][0-9.,]*", "", why.reason) if (why := listing.trouble or listing.wait) else ""
    return f"{listing.current and listing.current.id} {reason}"


class _WorthWaiting(Exception):
    """Stops a rebuild before it has taken any job's memory."""

    def __init__(self, wait: Wait) -> None:
        self.wait = wait


class Tending:
    """The listings are its only memory, so a coordinator that returns adopts whatever is running."""

    def __init__(self, cluster: Cluster, desired: DesiredState) -> None:
        self._cluster = cluster
        # A plan is made in a thread, and published before the next await, so no two are given the same memory.
        self._planning = asyncio.Lock()
        self._listings = Listings(cluster)
        self._desired = desired
        self._logged_exits: dict[str, set[tuple[str, str | None]]] = {}
        self._gone_s: dict[str, float] = {}  # when each node that is absent was first found so

    def prepare(self, *, has_restarted: bool) -> None:
        """Drops what does not outlive a coordinator: unfinished deploys, verdicts, and slices that died with it."""
        self._desired.forget_unconfirmed()
        desires = self._desired.all()
        for name in self._listings.all().keys() - desires.keys():
            self._listings.delete(name)
        for name, desire in desires.items():
            current = listing.current if (listing := self._listings.get(name)) else None
            survives = current and not (has_restarted and len(self._cluster.nodes) == 1)
            self._listings.put(desire.unplaced().but(current=current if survives else None))

    async def run(self) -> None:
        """Each deployment has a task of its own, since checking one's files can take minutes."""
        await self._cluster.changes.keep_running(
            lambda: {
                name: functools.partial(self._keep, name)
                for name, each in self._listings.all().items()
                if each.has_answered and not each.adapter
            }
        )

    async def plan(
        self, census: Census, desire: Desire, *unlisted: Adapter, count: int = 1, staying: Sequence[Placement] = ()
    ) -> list[Plan]:
        """`count` replicas. They may have the memory of all the deployment's others, but for those that are staying."""
        async with self._planning:
            adapters = [*self._listings.adapters(desire.name, desire.model.content), *unlisted]
            beside = [*self._listings.others(desire.name), *map(self._listings.promised, staying)]
            return await asyncio.to_thread(census.place_all, desire, beside, adapters, count)

    async def serve_first(self) -> None:
        """Gives deployments that lack a pipeline their choice of the memory, before a job is given any."""

        def in_need() -> list[Listing]:
            models = (each for each in self._listings.all().values() if each.kind == "model" and each.has_answered)
            return [each for each in models if not health.is_whole(each, self._cluster)]

        for listing in in_need():
            await self._tend(listing)
        await self._cluster.changes.until(lambda: all(each.trouble or each.next for each in in_need()))

    async def _keep(self, name: str) -> None:
        async for _ in self._cluster.changes.watch(_EVERY_S):
            if listing := self._listings.get(name):
                try:
                    await self._tend(listing)
                except Exception:
                    log.exception("This is a fault in Baton, in looking after %s:", name)

    async def _tend(self, listing: Listing) -> None:
        """Publishes only if the listing is still as it found it. If not, it is about to be called again."""
        try:
            if listing.current:
                changed = await self._check(listing, listing.current)
            elif listing.next or (listing.trouble and not listing.trouble.temporary):
                return
            else:
                changed = await self._place(listing)
        except StreamError:
            return
        except _WorthWaiting as verdict:
            changed = listing.but(trouble=None, wait=verdict.wait)
        except (DoesNotFit, OutOfReach) as error:
            lost = health.absences(listing.current, self._cluster) if listing.current else ""
            reason = f"{lost} {error} {_outlook(listing)}".lstrip()
            changed = listing.but(trouble=Trouble(reason=reason, temporary=True), wait=None)
        except BatonError as error:
            wishes = desire.wishes if (desire := self._desired.get(listing.name)) else Wishes()
            again = f"\n`{redeploying.command(deployment_of(listing.name), wishes)}` tries it again."
            reason = f"{error}{'' if listing.job else again}"
            changed = listing.but(current=None, trouble=Trouble(reason=reason, temporary=False), wait=None)
        if self._listings.get(listing.name) == listing and _gist(changed) != _gist(listing):
            self._publish(changed, listing)

    def _publish(self, changed: Listing, listing: Listing) -> None:
        if trouble := changed.trouble:
            name = deployment_of(listing.name)
            siblings = (each for each in self._listings.replicas(name) if each.name != listing.name)
            if any(health.is_well(each, self._cluster) for each in siblings):
                reason = f"Replica {number_of(listing.name)} cannot answer. {trouble.reason}"
                log.error("%s: %s", name, reason)
                change = DeploymentChanged(listing.name, "degraded", reason)
            else:
                log.error("%s cannot %s. %s", name, "go on" if listing.job else "answer", trouble.reason)
                change = DeploymentChanged(name, "troubled" if trouble.temporary else "failed", trouble.reason)
            self._cluster.journal.record(change)
        elif changed.wait and changed.current:
            log.warning("%s: %s %s", listing.name, health.absences(changed.current, self._cluster), changed.wait.reason)
        elif changed.current and changed.current != listing.current:
            nodes = ", ".join(map(self._cluster.name, changed.current.plan.nodes))
            log.info("%s is placed on %s. %s", listing.name, nodes, changed.current.rebuilt or "")
        self._listings.put(changed)

    async def _place(self, listing: Listing) -> Listing:
        known, desires = self._desire(listing), self._desired.all()
        # If memory is short, the deployments that were made first have it, then further replicas, and last jobs.
        firsts = {deployment_of(name): name for name in reversed(desires)}.values()
        names = sorted(desires, key=lambda name: (desires[name].training is not None, name not in firsts))
        older = names[: names.index(listing.name)]
        await self._cluster.changes.until(lambda: not any(is_unplaced(self._listings.get(name)) for name in older))
        if known.training:
            await self.serve_first()
        desire = await find_models(self._cluster, known.model.name, known.wishes, known)
        desire = desire.but(training=known.training, replica=known.replica)
        census = await Census.take(self._cluster, desire.model.digest)
        adapters = self._listings.adapters(listing.name, desire.model.content)
        # It leaves room for the replicas that are placed after it.
        count = 1 + sum(
            is_unplaced(each) for each in self._listings.replicas(deployment_of(listing.name)) if each != listing
        )
        try:
            plan = await self._before_jobs(
                listing, census, lambda beside: census.place(desire, beside, adapters, count)[0]
            )
        except (DoesNotFit, OutOfReach):
            if census.silent:
                return listing
            raise
        return listing.but(current=new_placement(desire, plan), trouble=None)

    async def _check(self, listing: Listing, placement: Placement) -> Listing:
        cluster = self._cluster
        reports = await reports_on(placement, cluster, _EVERY_S)
        self._note_absences()
        parts = health.slice_reports(placement, reports)
        self._log_exits(placement, parts)
        if failure := health.failure(placement, reports):
            raise BatonError(failure)
        slices = placement.plan.slices
        lost = [index for index, part in enumerate(parts) if part.shortage or cluster.absence(slices[index].node)]
        if not lost and not any(part.waiting_for for part in parts):
            return listing.but(trouble=None, wait=None)

        if lost and listing.job:
            await self.serve_first()
        census = await Census.take(cluster, placement.cargo.digest)
        if set(census.silent) & set(placement.plan.nodes):
            return listing  # membership's verdict on that node comes first
        # Only now, since a node that the census waited for may have been found dead meanwhile.
        if (
            cluster.present() == [cluster.id]
            and cluster.id not in placement.plan.nodes
            and len(placement.plan.nodes) > 1
        ):
            # Replacing this pipeline would throw away, when the link heals, one that has been serving all along.
            raise OutOfReach("The coordinator hears no other node, so it is probably the one that is cut off.")
        try:
            if not lost:
                census.require_weights(placement.plan)
                return listing.but(trouble=None, wait=None)
            desire, adapters = self._desire(listing), self._listings.adapters(listing.name, placement.cargo.content)
            require_no_wait = self._waiting_rule(placement, lost, census)
            plan = await self._before_jobs(
                listing, census, lambda beside: require_no_wait(census.mend(desire, placement, lost, beside, adapters))
            )
        except (DoesNotFit, OutOfReach):
            if census.silent:
                return listing
            raise
        cause = health.absences(placement, cluster) or f"Node {parts[lost[0]].shortage}."
        mended = placement.but(id=secrets.token_hex(8), plan=plan, rebuilt=f"It was rebuilt at {timestamp()}. {cause}")
        return listing.but(current=placement if plan.slices == slices else mended, trouble=None, wait=None)

    def _note_absences(self) -> None:
        absent = (node.id for node in self._cluster.nodes if self._cluster.absence(node.id))
        self._gone_s = {node: self._gone_s.get(node, time.monotonic()) for node in absent}

    def _waiting_rule(self, old: Placement, lost: Sequence[int], census: Census) -> Callable[[Plan], Plan]:
        """Passes a mended plan on, unless the lost nodes are better waited for. Any thread may call it."""
        cluster, nodes = self._cluster, {old.plan.slices[index].node for index in lost}
        if not nodes <= self._gone_s.keys():  # one was revoked, or is here and short of room
            return lambda plan: plan
        gone_s = time.monotonic() - min(self._gone_s[node] for node in nodes)
        # A move would put two replicas on one node, and the next node's upgrade would then stop both.
        can_afford = health.can_do_without(nodes, self._listings.replicas(old.cargo.deployment), cluster) and all(
            cluster.membership.member(node).state is State.LEFT for node in nodes
        )
        holdings = {node: survey.holding for node, survey in census.surveys.items()}
        rates = {node: survey.copy_bytes_per_s for node, survey in census.surveys.items()}

        def rule(plan: Plan) -> Plan:
            copy_s = awaiting.copy_s(old.plan, plan, holdings, rates)
            if (remaining_s := (awaiting.REBOOT_S if can_afford else awaiting.wait_s(copy_s)) - gone_s) <= 0:
                return plan
            until = (datetime.now().astimezone() + timedelta(seconds=remaining_s)).isoformat(timespec="seconds")
            why = "another replica answers" if can_afford else f"moving the layers would take {copy_s:.0f} s of copying"
            words = f"Baton waits until {until} in case that is only a restart, since {why}."
            raise _WorthWaiting(Wait(until=until, reason=f"{words} `baton revoke` gives a node up for good."))

        return rule

    async def _before_jobs(
        self, listing: Listing, census: Census, solve: Callable[[Sequence[Placement]], Plan]
    ) -> Plan:
        """A deployment that cannot otherwise answer takes the memory of jobs, which go back to their checkpoints."""
        listings = self._listings
        async with self._planning:
            beside = [listings.promised(each) for each in listings.placements().values() if each != listing.current]
            serving = [each for each in beside if not each.cargo.training]
            try:
                return await asyncio.to_thread(solve, beside)
            except DoesNotFit:
                if listing.job or serving == beside or census.silent:
                    raise
            plan = await asyncio.to_thread(solve, serving)
        for job in listings.all().values():
            if job.job and job.current and not {*job.current.plan.nodes}.isdisjoint(plan.nodes):
                reason = f"It gave its memory to {listing.name}, which had too little. {_outlook(job)}"
                self._publish(job.but(current=None, trouble=Trouble(reason=reason, temporary=True)), job)
        return plan

    def _desire(self, listing: Listing) -> Desire:
        if (desire := self._desired.get(listing.name)) is None:
            raise BatonError(f"{listing.name} is not among the coordinator's deployments.")
        return desire

    def _log_exits(self, placement: Placement, parts: list[SliceReport]) -> None:
        """So that the coordinator's output has the cause even if the worker's node is gone by the time anyone looks."""
        remote = (
            part for part, plan in zip(parts, placement.plan.slices, strict=True) if plan.node != self._cluster.id
        )
        exits = {(part.last_exit, part.last_exit_at) for part in remote if part.last_exit}
        for cause, _ in exits - self._logged_exits.get(placement.cargo.name, set()):
            log.warning("%s", cause)
        if exits:
            self._logged_exits[placement.cargo.name] = exits
