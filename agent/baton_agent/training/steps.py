"""Takes a job's steps on one epoch of a ring, from its last checkpoint to its end or to an interruption."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable

from baton_agent.models.files import writing_to
from baton_agent.training import schedule
from baton_agent.training.checkpoints import Mover
from baton_agent.training.examples import Examples
from baton_agent.training.logbook import Logbook
from baton_agent.training.record import Checkpoint, JobError, Point
from baton_contract.worker_pb2 import Train, Trained

_TIMED_STEPS = 200


class Steps:
    def __init__(self, book: Logbook, checkpoint_bytes: int) -> None:
        """Blocks."""
        self._book, self._recipe = book, book.recipe
        self._examples = Examples(book.folder, book.recipe)
        self._checkpoint_s = schedule.guessed_checkpoint_s(checkpoint_bytes)
        # A step that is taken again gives the same loss, so its first point stands.
        self._plotted = max((event.point.step for _, event in book.folder.events() if event.point), default=0)

    async def take(self, train: Callable[[Train], Awaitable[Trained]], mover: Mover) -> None:
        """Returns when the last step's checkpoint is committed."""
        book, recipe, start = self._book, self._recipe, self._book.checkpoint
        book.show(f"Restoring step {start.step:,}" if start else "Starting")
        await mover.restore(book.folder.place_of(start) if start else None, start.checksums if start else {})
        saved_s, ends_s = time.monotonic(), deque[float](maxlen=_TIMED_STEPS)
        for step in range(book.saved_steps + 1, recipe.steps + 1):
            point = await self._step(train, step)
            ends_s.append(now_s := time.monotonic())
            left_s = (recipe.steps - step) * (now_s - ends_s[0]) / (len(ends_s) - 1) if len(ends_s) > 1 else None
            book.note_step(point, left_s)
            if step > self._plotted and schedule.is_plotted(recipe, step):
                self._plotted = step
                book.say(_in_words(point), point=point)
            is_due = schedule.is_checkpoint_due(now_s - saved_s, self._checkpoint_s, book.job.setbacks)
            if is_due or book.wants_checkpoint or step == recipe.steps:
                await self._save(train, mover, point)
                saved_s = time.monotonic()
                self._checkpoint_s = saved_s - now_s

    async def _step(self, train: Callable[[Train], Awaitable[Trained]], step: int) -> Point:
        rate = schedule.learning_rate(self._recipe, step)
        batch = await asyncio.to_thread(self._examples.batch, step)
        trained = await train(Train(examples=batch, learning_rate=rate))
        self._finite(trained, f"at step {step:,}", is_untrained=step == 1)
        return Point(
            step=step,
            total_steps=self._recipe.steps,
            train_loss=trained.loss,
            valid_loss=await self._validate(train, step) if schedule.is_evaluated(self._recipe, step) else None,
            learning_rate=rate,
            gradient_norm=trained.gradient_norm,
        )

    async def _validate(self, train: Callable[[Train], Awaitable[Trained]], step: int) -> float:
        batches, total, tokens = self._examples.validation(), 0.0, 0
        while batch := await asyncio.to_thread(next, batches, None):
            measured = self._finite(await train(Train(examples=batch, evaluate=True)), f"after step {step:,}")
            total, tokens = total + measured.loss * measured.counted_tokens, tokens + measured.counted_tokens
        return total / tokens

    async def _save(self, train: Callable[[Train], Awaitable[Trained]], mover: Mover, point: Point) -> None:
        book, step = self._book, point.step
        # A step's loss is from before it. Weights that it has ruined must not replace the last good ones.
        if point.valid_loss is None:
            batch = await asyncio.to_thread(self._examples.batch, step)
            self._finite(await train(Train(examples=batch, evaluate=True)), f"after step {step:,}")
        with writing_to(book.folder.path), book.folder.working() as folder:
            checkpoint = Checkpoint(
                step=step,
                checksums=await mover.save(folder),
                created_s=int(time.time()),
                train_loss=point.train_loss,
                valid_loss=point.valid_loss,
            )
            await book.commit(checkpoint, folder)
            book.change(setbacks=0)

    def _finite(self, trained: Trained, when: str, *, is_untrained: bool = False) -> Trained:
        if math.isfinite(trained.loss) and math.isfinite(trained.gradient_norm):
            return trained
        what = "gradient" if math.isfinite(trained.loss) else "loss"
        remedy = (
            "No weight had changed yet, so the base model is at fault. Import another copy of it."
            if is_untrained
            else f"Train again with a learning rate below {self._recipe.learning_rate:g}."
        )
        raise JobError("loss_not_finite", f"The {what} was not finite {when}. {remedy}", final=True)


def _in_words(point: Point) -> str:
    validation = "" if point.valid_loss is None else f", validation loss={point.valid_loss:.4f}"
    return f"Step {point.step}/{point.total_steps}: training loss={point.train_loss:.4f}{validation}"
