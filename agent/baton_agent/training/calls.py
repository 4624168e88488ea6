"""What a member asks its coordinator about jobs."""

import contextlib
from collections.abc import AsyncIterable, Iterator, Mapping
from typing import Literal

from pydantic import TypeAdapter

from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import Call
from baton_agent.mesh.roster import Record
from baton_agent.mesh.streams import Priority, Stream, StreamError
from baton_agent.training.record import Event, Failure, JobError, Order, Standing, Use
from baton_agent.training.transfer import send_file

type Verb = Literal["get", "pause", "resume", "cancel", "keep", "delete"]


class Submission(Record):
    caller: str
    order: Order


class Request(Record):
    caller: str
    job: str  # its id, or for the operator the name of its model
    verb: Verb = "get"
    name: str | None = None  # for "keep"


class JobPage(Record):
    caller: str
    after: str | None = None
    limit: int
    metadata: dict[str, str] | None  # that they must have. None asks for the jobs that have none


class EventPage(Record):
    caller: str
    job: str
    newest_first: bool
    after: int | None  # an event's number
    limit: int


# The member sends a Submission. It hears an empty message if the files are wanted, and then or instead a Verdict.
SUBMIT = "training/submit"
VERDICT: TypeAdapter[Standing | Failure] = TypeAdapter(Standing | Failure)
ACT: Call[Request, Standing | Failure] = Call("training/act", Request, Standing | Failure)
LIST: Call[JobPage, list[Standing]] = Call("training/list", JobPage, list[Standing])
# The standing is from before the events were read, so those of a job that has stopped are complete.
type Events = tuple[Standing, list[tuple[int, Event]]]
EVENTS: Call[EventPage, Events | Failure] = Call("training/events", EventPage, Events | Failure)


class Desk:
    """A member's side. Every refusal is a `JobError`."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def submit(self, caller: str, order: Order, files: Mapping[Use, AsyncIterable[bytes]]) -> Standing:
        """When it returns, the coordinator has its own copy of the data. If it is cancelled, there is no job."""
        with self._coordinator() as node:
            async with self._cluster.mesh.open(node, SUBMIT, Priority.BULK) as stream:
                await stream.send(Submission(caller=caller, order=order).encode())
                if not (verdict := await _next(stream)):
                    with contextlib.suppress(StreamError):  # it may have said why it stopped listening
                        for use in order.sources:
                            await send_file(stream, files[use])
                    verdict = await _next(stream)
        return _unless_refused(VERDICT.validate_json(verdict))

    async def act(self, request: Request) -> Standing:
        with self._coordinator() as node:
            return _unless_refused(await ACT.ask(self._cluster.mesh, node, request))

    async def list(self, page: JobPage) -> list[Standing]:
        with self._coordinator() as node:
            return await LIST.ask(self._cluster.mesh, node, page)

    async def events(self, page: EventPage) -> Events:
        with self._coordinator() as node:
            return _unless_refused(await EVENTS.ask(self._cluster.mesh, node, page))

    @contextlib.contextmanager
    def _coordinator(self) -> Iterator[str]:
        remedy = "Its jobs go on when it is back."
        if absence := self._cluster.absence(self._cluster.coordinator):
            raise JobError("unavailable", f"The coordinator keeps the fine-tuning jobs, and {absence}. {remedy}")
        try:
            yield self._cluster.coordinator
        except StreamError as error:
            raise JobError("unavailable", f"The coordinator broke off: {error.reason.rstrip('.')}. {remedy}") from None


async def _next(stream: Stream) -> bytes:
    if (message := await stream.receive()) is None:
        raise BatonError("The coordinator gave no answer. Its output says why.")
    return message


def _unless_refused[T](answer: T | Failure) -> T:
    if isinstance(answer, Failure):
        raise JobError(answer.code, answer.message, answer.param)
    return answer
