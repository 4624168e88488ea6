"""The control routes of `baton train` and `baton jobs`."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Request
from starlette.requests import ClientDisconnect

from baton_agent.api.bodies import Json
from baton_agent.api.caller import ADMIN
from baton_agent.errors import BatonError
from baton_agent.training import calls
from baton_agent.training.calls import Desk, EventPage, JobPage, Verb
from baton_agent.training.limits import KEPT_RECORDS, MAX_OPEN_JOBS
from baton_agent.training.record import Order, Standing
from baton_agent.training.schedule import MOST_POINTS


def training_routes(desk: Desk) -> APIRouter:
    routes = APIRouter(prefix="/control/jobs")

    @routes.post("")
    async def create(http: Request) -> Json:
        """The body is a line with the order, and then the bytes of its files."""
        body = _Body(http.stream())
        order = Order.model_validate_json(await body.line())
        files = {use: body.take(source.size_bytes) for use, source in order.sources.items()}
        try:
            return _view(await desk.submit(ADMIN, order, files))
        except ClientDisconnect:
            raise BatonError("The command ended before it had sent its data.") from None

    @routes.get("")
    async def list_jobs() -> Json:
        return {
            "jobs": list(
                map(_view, await desk.list(JobPage(caller=ADMIN, limit=KEPT_RECORDS + MAX_OPEN_JOBS, metadata={})))
            )
        }

    @routes.get("/follow")
    async def follow(job: str, after: int = 0) -> Json:
        page = EventPage(caller=ADMIN, job=job, newest_first=False, after=after, limit=10 * MOST_POINTS)
        standing, events = await desk.events(page)
        messages = [event.message for _, event in events if not event.point and event.level != "error"]
        return _view(standing) | {"messages": messages, "after": events[-1][0] if events else after}

    @routes.post("/{verb}")
    async def act(verb: Verb, job: str, name: str | None = None) -> Json:
        return _view(await desk.act(calls.Request(caller=ADMIN, job=job, verb=verb, name=name)))

    return routes


def _view(standing: Standing) -> Json:
    """What `baton jobs --json` prints."""
    job, latest = standing.job, standing.job.latest
    return {
        "id": job.id,
        "name": job.name,
        "model": job.order.model,
        "owner": job.owner,
        "status": job.status,
        "created": job.created_s,
        "step": latest.step if latest else 0,
        "total_steps": job.recipe and job.recipe.steps,
        "train_loss": latest and latest.train_loss,
        "valid_loss": latest and latest.valid_loss,
        "left_s": standing.left_s,
        "activity": standing.activity and standing.activity.model_dump(),
        "checkpoint_step": standing.checkpoint and standing.checkpoint.step,
        "can_resume": job.can_resume,
        "stored_as": job.stored_as,
        "error": job.failure and job.failure.message,
    }


class _Body:
    def __init__(self, pieces: AsyncIterator[bytes]) -> None:
        self._pieces = pieces
        self._unread = b""

    async def line(self) -> bytes:
        while b"\n" not in self._unread and (piece := await anext(self._pieces, b"")):
            self._unread += piece
        line, _, self._unread = self._unread.partition(b"\n")
        return line

    async def take(self, size_bytes: int) -> AsyncIterator[bytes]:
        while size_bytes and (unread := self._unread or await anext(self._pieces, b"")):
            piece, self._unread = unread[:size_bytes], unread[size_bytes:]
            size_bytes -= len(piece)
            yield piece
