"""A job in the coordinator's memory, and the one way in which its record and its events change."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any, Literal

from baton_agent.diagnostics.events import TrainingChanged
from baton_agent.diagnostics.journal import Journal
from baton_agent.training.folder import JobFolder
from baton_agent.training.record import Activity, Checkpoint, Event, Failure, Job, Point, Recipe, Standing, Status
from baton_agent.training.scratch import in_thread

log = logging.getLogger(__name__)


class Logbook:
    def __init__(self, folder: JobFolder, job: Job, journal: Journal) -> None:
        self.folder, self.job = folder, job
        self.checkpoint = folder.checkpoint()
        self.activity: Activity | None = None
        self.left_s: float | None = None
        self.wants_checkpoint = False  # after the present step, whether or not one is due
        self._journal = journal

    @property
    def recipe(self) -> Recipe:
        """Of a job whose examples have been prepared."""
        assert self.job.recipe
        return self.job.recipe

    @property
    def saved_steps(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def standing(self) -> Standing:
        job, is_active = self.job, self.job.status.is_active
        return Standing(
            job=job,
            left_s=self.left_s if is_active else None,
            activity=self.activity if is_active else None,
            checkpoint=self.checkpoint,
        )

    def change(self, **changes: Any) -> None:
        """Raises OSError if the record cannot be written, and then changes nothing."""
        self.folder.write(job := self.job.but(**changes))
        self.job = job

    def show(self, label: str, done: int = 0, total: int = 0) -> None:
        self.activity, self.left_s = Activity(label=label, done=done, total=total), None

    def say(self, message: str, level: Literal["info", "warn", "error"] = "info", point: Point | None = None) -> None:
        self.folder.add(Event(created_s=int(time.time()), level=level, message=message, point=point))

    def note_step(self, point: Point, left_s: float | None) -> None:
        """Only in memory. It reaches the disk with the next change."""
        if point.valid_loss is None and self.job.latest:
            point = point.but(valid_loss=self.job.latest.valid_loss)
        self.job, self.left_s, self.activity = self.job.but(latest=point), left_s, None

    async def commit(self, checkpoint: Checkpoint, work: Path) -> None:
        self.change()  # after the last checkpoint no step is taken again, so the latest point must be on disk before it
        try:
            await in_thread(lambda _: self.folder.commit(checkpoint, work))
        finally:
            self.checkpoint = self.folder.checkpoint()

    def stop(self, status: Status, message: str, failure: Failure | None = None) -> None:
        """It works on a full disk too, where clearing up may make room for the record."""
        finished_s = int(time.time()) if status.has_ended else None
        self.job = self.job.but(status=status, failure=failure, finished_s=finished_s)
        with contextlib.suppress(OSError):
            self.change()
        self.clear_up()
        try:
            self.change()
        except OSError as error:
            log.warning("Cannot write %s: %s.", self.folder.record, error.strerror)
        self.say(message, "error" if failure else "info")
        # The refusal of a file may quote it.
        self.announce(status, "" if not failure else failure.code if failure.param else failure.message)

    def clear_up(self) -> None:
        """Deletes what the job can no longer need."""
        job = self.job
        if not job.status.is_active and not job.can_resume:
            self.folder.delete_examples()
        if job.status is Status.SUCCEEDED:
            self.forget_checkpoint()

    def announce(self, state: str, reason: str = "") -> None:
        """In the cluster's journal."""
        job = self.job
        step = job.latest.step if job.latest else 0
        self._journal.record(TrainingChanged(job.id, job.name, job.order.model, state, step, reason))

    def forget_checkpoint(self) -> None:
        self.checkpoint = None
        self.folder.delete_checkpoint()
