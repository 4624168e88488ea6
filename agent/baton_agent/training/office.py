"""Carries out what members ask about jobs, for the caller that each request names."""

import asyncio
from collections.abc import Awaitable, Callable

from baton_agent.api.caller import ADMIN
from baton_agent.durable import sync
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.streams import Stream, StreamError
from baton_agent.models import names
from baton_agent.models.files import writing_to
from baton_agent.node.folder import StateFolder
from baton_agent.training import calls, intake
from baton_agent.training.calls import EventPage, Events, JobPage, Request, Submission
from baton_agent.training.folder import JobFolder
from baton_agent.training.logbook import Logbook
from baton_agent.training.memory import require_memory
from baton_agent.training.queue import Queue
from baton_agent.training.record import Failure, Job, JobError, Standing, Status
from baton_agent.training.transfer import receive_file


class Office:
    def __init__(self, cluster: Cluster, state: StateFolder, queue: Queue) -> None:
        self._cluster, self._state, self._queue = cluster, state, queue
        self._arriving: dict[str, Job] = {}
        mesh = cluster.mesh
        mesh.serve(calls.SUBMIT, self._serve_submission)
        # An order that has begun is finished, even if its asker goes.
        calls.ACT.serve(mesh, lambda request: asyncio.shield(_or_failure(lambda: self._act(request))))
        calls.LIST.serve(mesh, self._list)
        calls.EVENTS.serve(mesh, lambda page: _or_failure(lambda: self._events(page)))

    async def _serve_submission(self, stream: Stream) -> None:
        submission = Submission.model_validate_json(await stream.receive() or b"")
        await stream.send(calls.VERDICT.dump_json(await _or_failure(lambda: self._take(stream, submission))))

    async def _take(self, stream: Stream, submission: Submission) -> Standing:
        order = submission.order
        model = await intake.find_base(self._cluster, submission.caller, order)
        job = intake.new_job(submission.caller, order, model.name)
        await require_memory(self._cluster, job, model)
        await intake.require_unused(self._cluster, job.name)
        intake.require_room(job, self._open_jobs())
        self._queue.require_disk(job, model, data_bytes=sum(source.size_bytes for source in order.sources.values()))
        folder, self._arriving[job.id] = JobFolder(self._state.training / job.id), job
        try:
            with writing_to(folder.path):
                folder.create(model)
                await stream.send(b"")
                for use, source in order.sources.items():
                    await receive_file(stream, folder.data(use), source.size_bytes)
                    if folder.data(use).stat().st_size < source.size_bytes:
                        raise BatonError(f"{source.name} became shorter while it was being read. Try again.")
                    await asyncio.to_thread(sync, folder.data(use))
                sync(folder.examples)
                folder.write(job)
        except BaseException:
            folder.delete()
            raise
        finally:
            del self._arriving[job.id]
        book = Logbook(folder, job, self._cluster.journal)
        book.say(f"Created the job {job.id}, which makes {job.name} from {model.name}.")
        self._queue.start(book)
        return book.standing()

    async def _list(self, page: JobPage) -> list[Standing]:
        books = [
            book
            for book in self._visible(page.caller)
            if page.after is None or book.job.id < page.after
            if _matches(book.job.order.metadata or {}, page.metadata)
        ]
        return [book.standing() for book in books[: page.limit]]

    async def _events(self, page: EventPage) -> Events:
        book = self._find(page.caller, page.job)
        standing = book.standing()
        if not page.newest_first:
            return standing, (await asyncio.to_thread(book.folder.events, page.after or 0))[: page.limit]
        events = reversed(await asyncio.to_thread(book.folder.events))
        return standing, [each for each in events if page.after is None or each[0] < page.after][: page.limit]

    async def _act(self, request: Request) -> Standing:
        book, queue = self._find(request.caller, request.job), self._queue
        if request.verb == "get":
            return book.standing()
        async with queue.ordering(book):
            status = book.job.status
            match request.verb:
                case "pause" if status.is_active:
                    await queue.pause(book)
                case "cancel" if not status.has_ended or book.job.can_resume:
                    await queue.halt(book, Status.CANCELLED, "The job was cancelled, and its examples were deleted.")
                case "resume" if book.job.can_resume:
                    await self._resume(book)
                case "keep" if not status.is_active:
                    await self._keep(book, request.name)
                case "delete" if not status.is_active:
                    await queue.delete(book, "The job was deleted.")
                case verb if (verb, status) not in (("pause", Status.PAUSED), ("cancel", Status.CANCELLED)):
                    raise JobError("invalid_status", _why_not(verb, book.job))
        return book.standing()

    async def _resume(self, book: Logbook) -> None:
        await self._queue.settled(book)
        await require_memory(self._cluster, book.job, await self._queue.chores.base(book))
        await intake.require_unused(self._cluster, book.job.name)
        intake.require_room(book.job, [job for job in self._open_jobs() if job.id != book.job.id])
        status = Status.QUEUED if book.job.recipe else Status.VALIDATING
        book.change(status=status, failure=None, finished_s=None, setbacks=0)
        book.say(f"The job was resumed, after step {book.saved_steps:,}.")
        self._queue.start(book)

    async def _keep(self, book: Logbook, name: str | None) -> None:
        job, checkpoint = book.job, book.checkpoint
        if checkpoint is None:
            stored = f" Its model is {job.stored_as}." if job.stored_as else ""
            raise JobError("invalid_status", f"{job.id} has no checkpoint.{stored}")
        ending = f"-step-{checkpoint.step}"
        name = name or job.name[: names.LONGEST_NAME - len(ending)] + ending
        await intake.require_unused(self._cluster, name)
        intake.require_unclaimed(name, self._open_jobs())
        await self._queue.chores.store(book, checkpoint, name)
        book.say(f"The checkpoint of step {checkpoint.step:,} is in the store as {name}.")

    def _open_jobs(self) -> list[Job]:
        jobs = (book.job for book in self._queue.books.values())
        return [*self._arriving.values(), *(job for job in jobs if not job.status.has_ended)]

    def _visible(self, caller: str) -> list[Logbook]:
        """Newest first."""
        books = (book for book in self._queue.books.values() if caller in (ADMIN, book.job.owner))
        return sorted(books, key=lambda book: book.job.id, reverse=True)

    def _find(self, caller: str, wanted: str) -> Logbook:
        """Another key's job does not exist, as far as the caller is told.

        Jobs that have ended may share a name. It means the one that has not, or else the newest.
        """
        for book in sorted(self._visible(caller), key=lambda book: book.job.status.has_ended):
            if wanted.lower() in (book.job.id, book.job.name.lower()):
                return book
        remedy = "`baton jobs` and GET /v1/fine_tuning/jobs list them."
        raise JobError("job_not_found", f"There is no fine-tuning job {wanted[:100]!r}. {remedy}")


def _matches(metadata: dict[str, str], wanted: dict[str, str] | None) -> bool:
    return not metadata if wanted is None else wanted.items() <= metadata.items()


def _why_not(verb: str, job: Job) -> str:
    if job.status.is_active:
        remedy = "" if verb == "resume" else " Pause it or cancel it first."
        return f"{job.id} is still under way.{remedy}"
    ending = "was cancelled" if job.status is Status.CANCELLED else f"has {job.status}"
    remedy = " Its examples were deleted, so start a new job." if verb == "resume" else ""
    return f"{job.id} {ending}, so there is nothing to {verb}.{remedy}"


async def _or_failure[T](work: Callable[[], Awaitable[T]]) -> T | Failure:
    try:
        return await work()
    except JobError as error:
        return error.failure
    except StreamError:
        raise
    except (BatonError, OSError) as error:
        return Failure(code="server_error", message=str(error))
