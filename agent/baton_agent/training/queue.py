"""The coordinator's jobs. One is checked at a time, and one trains at a time, in the order of their coming."""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator

from baton_agent.coordinator.training import TrainingRings
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.models.library import Library
from baton_agent.node.folder import StateFolder
from baton_agent.node.inventory import Model
from baton_agent.training import schedule
from baton_agent.training.checkpoints import file_bytes, require_disk
from baton_agent.training.chores import Chores
from baton_agent.training.folder import ID_PREFIX, JobFolder
from baton_agent.training.limits import KEPT_CHECKPOINTS, KEPT_DAYS, KEPT_RECORDS
from baton_agent.training.logbook import Logbook
from baton_agent.training.memory import require_memory
from baton_agent.training.record import Failure, Job, JobError, Status
from baton_agent.training.running import Run, note_setback
from baton_agent.waiting import cancel_all

log = logging.getLogger(__name__)

_TIDY_S = 10.0
_LAST_CHECKPOINT_S, _LOOK_S = 300.0, 0.05


class Queue:
    def __init__(
        self,
        cluster: Cluster,
        state: StateFolder,
        rings: TrainingRings,
        library: Library,
        is_revoked: Callable[[str], bool],
    ) -> None:
        self.books: dict[str, Logbook] = {}  # by id
        self.chores = Chores(cluster, state, library)
        self._cluster, self._state, self._rings, self._is_revoked = cluster, state, rings, is_revoked
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._checking, self._training = asyncio.Lock(), asyncio.Lock()
        self._orders: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._storing: set[str] = set()
        for path in sorted(state.training.glob(f"{ID_PREFIX}*")):
            self._open(JobFolder(path))

    async def run(self) -> None:
        try:
            running = [key for key, book in self.books.items() if book.job.status is Status.RUNNING]
            for book in sorted(self.books.values(), key=lambda book: book.job.id not in running):
                if book.job.status.is_active and book.job.id not in self._tasks:
                    self.start(book, after_restart=True)
            with contextlib.suppress(BatonError):  # a damaged database is reported by whatever else needs it
                await self._release_all_but(running)
            while True:
                await self._tidy()
                await asyncio.sleep(_TIDY_S)
        finally:
            await cancel_all(self._tasks.values())

    def require_disk(self, job: Job, model: Model, *, data_bytes: int = 0, checkpoints: int = 2) -> None:
        """For the checkpoints that exist at once, a third as much in the result, and the data with its tokens."""
        checkpoint_bytes = sum(file_bytes(model.manifest, schedule.rank_of(job.order.options)).values())
        needed_bytes = 3 * data_bytes + checkpoints * checkpoint_bytes + checkpoint_bytes // 3
        require_disk(self._state, self._cluster.mesh.node.name, needed_bytes, "the job's examples and checkpoints")

    def start(self, book: Logbook, *, after_restart: bool = False) -> None:
        key = book.job.id
        self.books[key] = book
        book.show("Starting")
        self._tasks[key] = asyncio.create_task(self._live(book, after_restart))

    @contextlib.asynccontextmanager
    async def ordering(self, book: Logbook) -> AsyncIterator[None]:
        """Orders about one job take turns."""
        async with self._orders[book.job.id]:
            if book.job.id not in self.books:
                raise JobError("job_not_found", f"{book.job.id} has just been deleted.")
            yield

    async def pause(self, book: Logbook) -> None:
        """A job that is taking steps first saves the one in hand, if that is soon done."""
        before, book.wants_checkpoint = book.checkpoint, True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_CHECKPOINT_S):
                while book.job.status.is_active and not book.activity and book.checkpoint is before:  # noqa: ASYNC110
                    await asyncio.sleep(_LOOK_S)
        book.wants_checkpoint = False
        await self.halt(book, Status.PAUSED, "The job was paused.")

    async def halt(self, book: Logbook, status: Status, message: str) -> None:
        """Returns when its memory is free. A job that is storing its model is left to succeed."""
        key = book.job.id
        if (task := self._tasks.get(key)) and book.job.status.is_active and key not in self._storing:
            task.cancel()
        await self.settled(book)
        if not book.job.status.has_ended or book.job.can_resume:
            book.stop(status, message)
            await self._release(key)

    async def settled(self, book: Logbook) -> None:
        """Waits for a job that has stopped, or is stopping, to give up its turn."""
        if task := self._tasks.get(book.job.id):
            await asyncio.wait([task])

    async def delete(self, book: Logbook, why: str) -> None:
        await self.halt(book, Status.CANCELLED, why)
        book.folder.delete()
        for table in (self.books, self._tasks, self._orders):
            table.pop(book.job.id, None)

    def _open(self, folder: JobFolder) -> None:
        if not folder.record.exists():
            folder.delete()  # its data was still arriving
            return
        try:
            book = Logbook(folder, folder.open(), self._cluster.journal)
        except (BatonError, OSError, ValueError, KeyError, TypeError):
            log.warning(
                "The job in %s is damaged, or from a later Baton. Its files are kept, but not used.", folder.path
            )
            return
        book.clear_up()
        self.books[book.job.id] = book

    async def _live(self, book: Logbook, after_restart: bool) -> None:
        with _failing(book):
            if book.job.recipe is None:
                book.show("Waiting for another job's data to be checked")
                async with self._checking:
                    await self.chores.prepare(book)
            if book.job.status is Status.VALIDATING:
                if not after_restart:  # when the other nodes may not be back yet
                    await require_memory(self._cluster, book.job, await self.chores.base(book))
                book.change(status=Status.QUEUED)
            book.show("Waiting for the jobs ahead")
            await self._training.acquire()
        if book.job.status.has_ended:
            return
        try:
            with _failing(book):
                await self._train(book)
            await self._release(book.job.id)
        finally:
            self._training.release()

    async def _train(self, book: Logbook) -> None:
        job = book.job
        if job.status is Status.RUNNING:
            note_setback(book, "The coordinator was restarted.")
        else:
            book.change(status=Status.RUNNING)
            book.announce("started")
        await self._release_all_but([job.id])  # one that was just halted may not have got that far
        if book.saved_steps < book.recipe.steps:
            model = await self.chores.base(book)
            self.require_disk(job, model, checkpoints=1 if book.checkpoint else 2)
            await Run(self._cluster, self._rings, book, model).train()
        await self._release(job.id)
        assert book.checkpoint
        self._storing.add(job.id)
        try:
            await self.chores.store(book, book.checkpoint, job.name)
        finally:
            self._storing.discard(job.id)
        book.stop(Status.SUCCEEDED, f"{job.name} is in the store. `baton deploy {job.name}` serves it.")

    async def _release_all_but(self, kept: Collection[str]) -> None:
        for job in self._rings.held():
            if job not in kept:
                await self._release(job)

    async def _release(self, job: str) -> None:
        try:
            await self._rings.release(job)
        except (BatonError, OSError) as error:
            log.warning("The slices of %s cannot be stopped: %s", job, error)

    async def _tidy(self) -> None:
        """Bounds the disk, and deletes the jobs of revoked keys as their files are deleted."""
        ended = [book for book in self.books.values() if book.job.status.has_ended]
        ended.sort(key=lambda book: book.job.finished_s or 0, reverse=True)
        # Each key has its own count, so that its jobs cannot push out the work of another.
        held, oldest_s = Counter[str](), time.time() - KEPT_DAYS * 86_400
        for book in [book for book in ended if book.checkpoint]:
            held[book.job.owner] += 1
            if held[book.job.owner] > KEPT_CHECKPOINTS or (book.job.finished_s or 0) < oldest_s:
                await self._unless_in_use(book, self._expire)
        revoked = [book for book in self.books.values() if self._is_revoked(book.job.owner)]
        for book in (*(book for book in ended[KEPT_RECORDS:] if not book.checkpoint), *revoked):
            await self._unless_in_use(book, lambda book: self.delete(book, "The job's key was revoked."))

    async def _unless_in_use(self, book: Logbook, change: Callable[[Logbook], Awaitable[None]]) -> None:
        if book.job.id in self.books and not self._orders[book.job.id].locked():
            with contextlib.suppress(BatonError, OSError):
                async with self.ordering(book):
                    await change(book)

    async def _expire(self, book: Logbook) -> None:
        if not book.job.status.has_ended:
            return
        if failure := book.job.failure:
            book.change(failure=failure.but(final=True))
        book.clear_up()
        book.forget_checkpoint()
        book.say(f"The checkpoint was deleted: a key's latest {KEPT_CHECKPOINTS} are kept, for {KEPT_DAYS} days.")


@contextlib.contextmanager
def _failing(book: Logbook) -> Iterator[None]:
    """Whatever goes wrong ends the job, with its cause."""
    try:
        yield
    except Exception as error:
        if isinstance(error, JobError):
            failure = error.failure
        elif isinstance(error, BatonError | OSError):
            failure = Failure(code="server_error", message=str(error))
        else:
            log.exception("The job %s failed.", book.job.id)
            failure = Failure(
                code="server_error",
                message=f"This is a fault in Baton: {type(error).__name__}. The coordinator's log has more.",
            )
        # With no checkpoint, a new job loses nothing, and so the examples need not be kept.
        book.stop(Status.FAILED, failure.message, failure.but(final=failure.final or not book.checkpoint))
