"""Holds a ring for a job, and takes the job through its interruptions to its last step."""

import asyncio
import time

from baton_agent.coordinator.census import OutOfReach
from baton_agent.coordinator.plan import DoesNotFit
from baton_agent.coordinator.training import RingState, TrainingRing, TrainingRings
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.streams import StreamError
from baton_agent.models.catalogue import layers_in_words
from baton_agent.node.inventory import Model
from baton_agent.node.pipeline import Interrupted, SliceFailed
from baton_agent.sizes import format_bytes
from baton_agent.training import chores
from baton_agent.training.checkpoints import Mover, file_bytes
from baton_agent.training.logbook import Logbook
from baton_agent.training.memory import ring_order
from baton_agent.training.record import JobError
from baton_agent.training.steps import Steps

# In a row, with no checkpoint between them.
MAX_SETBACKS = 5
_RETRY_S = 2.0
# A shorter wait is only shown, and leaves no event.
_NOTABLE_WAIT_S = 30.0


class Run:
    def __init__(self, cluster: Cluster, rings: TrainingRings, book: Logbook, model: Model) -> None:
        self._cluster, self._rings, self._book, self._model = cluster, rings, book, model
        self._placement: str | None = None

    async def train(self) -> None:
        """The caller releases the ring."""
        book, sizes = self._book, file_bytes(self._model.manifest, self._book.recipe.rank)
        steps = await asyncio.to_thread(Steps, book, sum(sizes.values()))
        await self._hold()
        spoilt: set[int] = set()
        while True:
            while (ring := await self._ready()).epoch in spoilt:
                # Only our own stream to it broke, so a step that we gave up may be running there still.
                await self._rings.release(book.job.id)
                await self._hold()
            spoilt.add(ring.epoch)
            try:
                return await steps.take(ring.train, Mover(self._cluster.mesh, ring.placement, ring.seats, sizes))
            except (JobError, SliceFailed):
                raise
            except BatonError as error:
                if not isinstance(error, Interrupted | StreamError) and not await ring.is_over():
                    raise
                note_setback(book, str(error) or "Its slices were moved.")
            await asyncio.sleep(_RETRY_S)

    async def _hold(self) -> None:
        """There was room when the job was queued, so what is missing now may well come back."""
        order, wait = ring_order(self._book.job, self._model), _Wait(self._book)
        self._book.show(f"Placing {self._model.name}")
        while True:
            try:
                await self._rings.hold(order)
                return
            except (DoesNotFit, OutOfReach) as error:
                wait.go_on(str(error))
            await asyncio.sleep(_RETRY_S)

    async def _ready(self) -> TrainingRing:
        book, name, wait = self._book, self._model.name, _Wait(self._book)

        def follow(state: RingState) -> None:
            copied = sum(part.copied_bytes for part in state.slices)
            to_copy = sum(part.copy_bytes for part in state.slices)
            loaded = round(1000 * sum(part.loaded_fraction for part in state.slices))
            wait.go_on(state.reason, state.placement.id if state.placement else None, (copied, loaded))
            if copied < to_copy:
                book.show(f"Copying {name}, {format_bytes(to_copy)}", copied, to_copy)
            elif not state.reason:
                book.show(f"Loading {name}", loaded, 1000 * len(state.slices))

        ring = await self._rings.ready(book.job.id, follow)
        if ring.placement.id != self._placement:
            self._placement, plan, node_name = ring.placement.id, ring.placement.plan, self._cluster.name
            parts = ", ".join(f"{layers_in_words(part.layers)} on {node_name(part.node)}" for part in plan.slices)
            memory = format_bytes(plan.total.estimated_bytes, round_up=True)
            book.say(f"It trains {parts}, in at most {memory} of memory.")
        return ring


def note_setback(book: Logbook, reason: str) -> None:
    """Raises once there have been too many."""
    reason = reason if "\n" in reason else f"{reason.rstrip('.')}."
    if book.job.setbacks >= MAX_SETBACKS:
        raise JobError("interrupted", f"The job was interrupted {MAX_SETBACKS + 1} times with no progress. {reason}")
    book.change(setbacks=book.job.setbacks + 1)
    start = f"the checkpoint of step {book.saved_steps:,}" if book.checkpoint else "its start"
    book.say(f"The job was interrupted, and will go on from {start}. {reason}", "warn")
    book.announce("interrupted", reason)
    book.show("Resuming")


class _Wait:
    """A wait gives its reason, and ends the job once nothing has moved for too long."""

    def __init__(self, book: Logbook) -> None:
        self._book = book
        self._since_s = time.monotonic()
        self._furthest: dict[str | None, tuple[int, int]] = {}  # bytes copied and share loaded, by placement
        self._has_spoken = False

    def go_on(self, reason: str | None, placement: str | None = None, progress: tuple[int, int] = (0, 0)) -> None:
        if progress > self._furthest.get(placement, (0, 0)):
            self._furthest[placement], self._since_s = progress, time.monotonic()
        if (waited_s := time.monotonic() - self._since_s) > chores.PATIENCE_S:
            raise chores.out_of_patience(reason or "Its slices did not load")
        if reason:
            self._book.show(f"Waiting: {reason.splitlines()[0]}")
            if waited_s > _NOTABLE_WAIT_S and not self._has_spoken:
                self._has_spoken = True
                self._book.say(f"The job waits. {reason}", "warn")
