"""Rings of training workers, as a fine-tuning job holds them. Each is a listing, tended like a deployment's."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass

from baton_agent.coordinator import balance, health
from baton_agent.coordinator.balance import refuse_untrainable
from baton_agent.coordinator.census import Census
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.listings import TRAINING, Listings, Placement, Training
from baton_agent.coordinator.plan import Plan, Wishes
from baton_agent.coordinator.state import DesiredState
from baton_agent.coordinator.tending import Tending, new_placement
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.node.entries import generate_at
from baton_agent.node.inventory import Model
from baton_agent.node.pipeline import Interrupted, Phase, SliceFailed
from baton_agent.node.reports import SliceReport, reports_on, wait_until_released
from baton_agent.node.ring import Seat
from baton_agent.node.worker import EXIT_NEWS_S
from baton_contract.worker_pb2 import GenerateRequest, Question, Train, Trained

__all__ = ["RingState", "TrainingOrder", "TrainingRing", "TrainingRings", "refuse_untrainable"]

_LOOK_EVERY_S = 0.25


@dataclass(frozen=True)
class TrainingOrder:
    job: str
    model: Model
    rank: int  # zero trains all weights
    seed: int
    longest_example_tokens: int
    slices: int | None = None
    on_compute_nodes: bool = False  # every slice sees the data, and a compute node may be someone else's machine

    def desire(self) -> Desire:
        wishes = Wishes(self.slices, self.longest_example_tokens, parallel=1, speculation=False)
        balance.check(self.model, wishes)
        training = Training(self.job, self.rank, self.seed, self.on_compute_nodes)
        return Desire(wishes=wishes, model=self.model, training=training)


@dataclass(frozen=True)
class RingState:
    phase: Phase
    reason: str | None
    placement: Placement | None
    slices: list[SliceReport]
    epoch: int | None  # while it is ready


@dataclass(frozen=True)
class TrainingRing:
    """One epoch, for all of which the workers are the same. What they hold at its start is unknown."""

    cluster: Cluster
    placement: Placement
    epoch: int

    @property
    def seats(self) -> list[Seat]:
        count = len(self.placement.plan.slices)
        return [Seat(placement=self.placement.id, index=index, epoch=self.epoch) for index in range(count)]

    async def train(self, train: Train) -> Trained:
        """Asks once. After `Interrupted` or a cancellation, some slices may have taken the step and others not."""
        # A node's going ends only the streams that are open. A later one would wait out the mesh's silence.
        if lost := health.absences(self.placement, self.cluster):
            raise Interrupted(lost)
        request = GenerateRequest(question=Question(train=train))
        async with aclosing(generate_at(self.cluster.mesh, self.placement, request, set(), self.epoch)) as events:
            last = [event async for event in events][-1]
        if not last.HasField("response"):
            raise BatonError(last.failure or last.refusal.message)
        return last.response.trained

    async def is_over(self) -> bool:
        """For telling a slice's own fault from an interruption, news of which may be a moment behind."""
        for pause_s in (0, EXIT_NEWS_S):
            await asyncio.sleep(pause_s)
            entry = (await reports_on(self.placement, self.cluster)).get(self.placement.entry)
            if entry is None or entry.epochs.get(self.placement.id) != self.epoch:
                return True
        return False


class TrainingRings:
    def __init__(self, cluster: Cluster, desired: DesiredState, tending: Tending, turn: asyncio.Lock) -> None:
        self._cluster = cluster
        self._listings = Listings(cluster)
        self._desired = desired
        self._tending = tending
        self._turn = turn

    def held(self) -> list[str]:
        """The jobs that have a ring, which outlives a restart."""
        return [desire.training.job for desire in self._desired.all().values() if desire.training]

    async def plan(self, order: TrainingOrder) -> Plan:
        """Changes nothing."""
        desire = order.desire()
        census = await Census.take(self._cluster, desire.model.digest)
        (plan,) = await self._tending.plan(census, desire)
        return plan

    async def hold(self, order: TrainingOrder) -> None:
        """Returns once the ring is placed. It waits for deploys, which may have to return to an earlier placement."""
        desire = order.desire()
        if self._desired.get(desire.name) == desire:
            return
        await self.release(order.job)
        async with self._turn:
            await self._tending.serve_first()
            placement = new_placement(desire, await self.plan(order))
            self._desired.begin(desire.name)
            self._desired.confirm(desire)
            self._listings.put(desire.unplaced().but(current=placement))

    async def release(self, job: str) -> None:
        """Returns when its memory is free."""
        listing = self._listings.get(TRAINING + job)
        self._desired.forget(TRAINING + job)
        if listing:
            self._listings.delete(listing.name)
            await wait_until_released(listing.placements, self._cluster)

    async def look(self, job: str) -> RingState:
        if (listing := self._listings.get(TRAINING + job)) is None:
            return RingState(Phase.FAILED, f"The job {job} holds no workers.", None, [], None)
        if (placement := listing.current) is None:
            return RingState(*health.state(listing, self._cluster, {}), None, [], None)
        reports = await reports_on(placement, self._cluster)
        phase, reason = health.state(listing, self._cluster, reports)
        epoch = reports[placement.entry].epochs.get(placement.id) if phase is Phase.READY else None
        return RingState(phase, reason, placement, health.slice_reports(placement, reports), epoch)

    async def ready(self, job: str, on_wait: Callable[[RingState], None] | None = None) -> TrainingRing:
        """Waits for as long as the ring may yet come by itself. Raises `SliceFailed` once it cannot."""
        while True:
            state = await self.look(job)
            if state.placement and state.epoch is not None:
                return TrainingRing(self._cluster, state.placement, state.epoch)
            if state.phase is Phase.FAILED:
                raise SliceFailed(state.reason)
            if on_wait:
                on_wait(state)
            await asyncio.sleep(_LOOK_EVERY_S)
