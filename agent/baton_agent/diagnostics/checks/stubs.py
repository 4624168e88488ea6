"""A node's part in a ring of stub workers: started, confined and linked as a model's are, but in no listing."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from baton_agent.mesh.calls import WORKING_NODES
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.roster import Record
from baton_agent.mesh.streams import Priority, Stream, StreamError
from baton_agent.node import runtime
from baton_agent.node.folder import StateFolder
from baton_agent.node.ring import Link
from baton_agent.node.worker import Worker, WorkerEnded
from baton_agent.waiting import race
from baton_contract.worker_pb2 import Frame, HelloRequest

SEAT = "doctor/seat"
_FRAMES = "doctor/frames"
START_S = 60.0

type Inbox = Callable[[bytes], Awaitable[None]]


class Place(Record):
    """Whither frames go: to a stub of one ring, or after the last, back to whoever sent them."""

    epoch: int
    index: int


class StubSeat(Record):
    place: Place
    previous: str  # nodes' ids
    following: str


class News(Record):
    """What a stub's node says on its `SEAT` stream, so that a frame that is lost can be traced."""

    kind: Literal["ready", "arrived", "left", "ended", "cut"]  # the stub ended; the link to the next was cut
    reason: str = ""


@contextlib.asynccontextmanager
async def running_stub(node: str, state: StateFolder, program: Sequence[str], epoch: int) -> AsyncIterator[Link]:
    """Raises `WorkerEnded`."""
    title, command = f"The stub worker on {node}", [*program, "stub", "--parent", str(os.getpid())]
    async with contextlib.AsyncExitStack() as stack:
        try:
            environment = runtime.environment(state)
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=state.scratch, ignore_cleanup_errors=True))
            started = Worker.running(title, command, Path(folder), environment, state.logs / "stub.log")
            worker = await stack.enter_async_context(started)
        except OSError as error:
            raise WorkerEnded(f"{title} could not be started: {error}.") from error
        try:
            async with asyncio.timeout(START_S):
                await worker.ask("answer", worker.stub.Hello(HelloRequest(), wait_for_ready=True))
                link = stack.enter_context(Link(worker, epoch))
                await link.open(1)
        except TimeoutError:
            worker.end(f"did not start within {START_S:g} s")
            raise worker.obituary() from None
        yield link


class Forwarder:
    """The `Neighbour` of a stub."""

    def __init__(self, deliver: Inbox) -> None:
        self._deliver = deliver

    async def send(self, frame: Frame) -> None:
        await self._deliver(frame.payload)


class Stubs:
    def __init__(self, mesh: Mesh, state: StateFolder, program: Sequence[str]) -> None:
        self.mesh = mesh
        self._state = state
        self._program = program
        self._inboxes: dict[tuple[str, Place], Inbox] = {}  # by the only node that may write to each
        mesh.serve(SEAT, self._serve_seat)
        mesh.serve(_FRAMES, self._serve_frames, WORKING_NODES)

    @contextlib.contextmanager
    def receiving(self, sender: str, place: Place, inbox: Inbox) -> Iterator[None]:
        self._inboxes[sender, place] = inbox
        try:
            yield
        finally:
            del self._inboxes[sender, place]

    @contextlib.asynccontextmanager
    async def sending(self, node: str, place: Place) -> AsyncIterator[Stream]:
        stream = self.mesh.open(node, _FRAMES, Priority.INTERACTIVE)
        try:
            await stream.send(place.encode())
            yield stream
        finally:
            stream.abort("the check is over")

    async def _serve_frames(self, stream: Stream) -> None:
        place = Place.model_validate_json(await stream.receive() or b"")
        async for payload in stream:
            if inbox := self._inboxes.get((stream.peer.id, place)):  # a stub that has gone is reported by its seat
                await inbox(payload)

    async def _serve_seat(self, stream: Stream) -> None:
        """The stub lives until its asker ends the stream, or is lost."""
        seat = StubSeat.model_validate_json(await stream.receive() or b"")
        if news := await race(self._sit(stream, seat), _until_ended(stream)):
            await stream.send(news.encode())

    async def _sit(self, stream: Stream, seat: StubSeat) -> News | None:
        place = seat.place
        try:
            async with (
                running_stub(self.mesh.node.name, self._state, self._program, place.epoch) as link,
                self.sending(seat.following, place.but(index=place.index + 1)) as onward,
            ):

                async def arrive(payload: bytes) -> None:
                    await stream.send(News(kind="arrived").encode())
                    await link.send(Frame(epoch=place.epoch, payload=payload))

                async def leave(payload: bytes) -> None:
                    await stream.send(News(kind="left").encode())
                    await onward.send(payload)

                with self.receiving(seat.previous, place, arrive):
                    await stream.send(News(kind="ready").encode())
                    await race(link.carry(Forwarder(leave)), onward.broken())
        except WorkerEnded as ending:
            return News(kind="ended", reason=str(ending))
        except StreamError as error:
            return News(kind="cut", reason=error.reason)
        return None


async def _until_ended(stream: Stream) -> None:
    await stream.receive()
