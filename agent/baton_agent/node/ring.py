"""Carries frames from each slice to the next, on this node or another, without reading them.

The first slice's node opens an epoch by holding a `LINK` stream to every slice. Frames then go straight from each
slice's node to the next one's, and in training to the one before's too, on a stream for each direction. An epoch is a
random number, and a slice is in one at a time, so nothing from an earlier pipeline has a way into a later one.
"""

import asyncio
import contextlib
from functools import partial
from typing import Literal, Protocol, Self

import grpc

from baton_agent.coordinator.listings import Listings, Placement
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import WORKING_NODES
from baton_agent.mesh.roster import Record
from baton_agent.mesh.streams import Priority, Stream, StreamError
from baton_agent.node.adapting import AdapterState
from baton_agent.node.slices import LocalSlice, Slices
from baton_agent.node.worker import EXIT_NEWS_S, Worker, WorkerEnded
from baton_agent.waiting import race
from baton_contract.worker_pb2 import CONTRACT_VERSION, Frame

LINK = "link"
_FORWARD, _BACKWARD = "frames", "frames/backward"
# A long example's frame can outgrow a mesh message. A piece of exactly this size says that another follows.
_PIECE_BYTES = 16 << 20


class Interrupted(BatonError):
    """A pipeline cannot answer now. The request may go on in a later one."""


def foreign_contract(node: str, other: str, version: int) -> str:
    """Frames and requests mean the same only within one version, so nodes of two never exchange any."""
    return (
        f"Node {node} has version {CONTRACT_VERSION} of the worker contract, and {other} has version {version}. "
        "Install the same release of Baton on both."
    )


class Seat(Record):
    """One slice's place in one epoch."""

    placement: str
    index: int
    epoch: int
    contract_version: int = CONTRACT_VERSION


class LinkNews(Record):
    """What a slice's node says on a `LINK` stream. It hears only an empty message, once the ring has answered."""

    kind: Literal["linked", "adapters", "stopping", "foreign", "ended", "failed"]
    reason: str = ""
    adapters: dict[str, AdapterState] = {}  # noqa: RUF012 (pydantic copies it)


class Neighbour(Protocol):
    """The next slice of a ring, or the one before, wherever it runs."""

    async def send(self, frame: Frame) -> None:
        """Delivers frames in order. A neighbour that has gone drops them: its own supervisor reports that."""


class Link:
    """A local worker's place in the ring, for one epoch. It is the `Neighbour` of the slices beside it."""

    def __init__(self, worker: Worker, epoch: int) -> None:
        self.worker = worker
        self._epoch = epoch
        self._call = worker.stub.Link()
        self._writing = asyncio.Lock()  # gRPC takes one write at a time, and there are two neighbours

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._call.cancel()

    async def open(self, lanes: int) -> None:
        """Returns once the worker has emptied its cache for this epoch. Raises `WorkerEnded`."""
        await self.worker.ask("join the ring", self._greet(lanes))

    async def send(self, frame: Frame) -> None:
        if frame.epoch == self._epoch:
            # Whatever fails a write fails the next read too, and is explained there.
            with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
                async with self._writing:
                    await self._call.write(frame)

    async def carry(self, following: Neighbour, preceding: Neighbour | None = None) -> None:
        """Passes on all that the worker sends, until it raises `WorkerEnded`."""
        await self.worker.attend("keep its link", self._pass_on(following, preceding or following))

    async def _greet(self, lanes: int) -> None:
        await self.send(Frame(epoch=self._epoch, lanes=lanes))
        await self._read()

    async def _pass_on(self, following: Neighbour, preceding: Neighbour) -> None:
        while True:
            frame = await self._read()
            await (preceding if frame.backward else following).send(frame)

    async def _read(self) -> Frame:
        """The next frame of this epoch."""
        while isinstance(frame := await self._call.read(), Frame):
            if frame.epoch == self._epoch:
                return frame
        await asyncio.wait([self.worker.ended], timeout=EXIT_NEWS_S)
        self.worker.end("closed its link, and was killed")
        raise self.worker.obituary()


class _RemoteNeighbour:
    def __init__(self, stream: Stream, seat: Seat) -> None:
        self._stream = stream
        self._heading: bytes | None = seat.encode()

    async def send(self, frame: Frame) -> None:
        # The seat is named only with the first frame, since by then every slice is linked.
        if heading := self._heading:
            self._heading = None
            await self._stream.send(heading)
        payload = frame.payload
        for start in range(0, len(payload) + 1, _PIECE_BYTES):
            await self._stream.send(payload[start : start + _PIECE_BYTES])


class _LocalNeighbour:
    def __init__(self, links: dict[Seat, Link], seat: Seat) -> None:
        self._links = links
        self._seat = seat

    async def send(self, frame: Frame) -> None:
        if link := self._links.get(self._seat):
            await link.send(frame)


class Ring:
    """This node's part in every pipeline."""

    def __init__(self, cluster: Cluster, slices: Slices) -> None:
        self.is_stopping = False  # its pipelines are told so
        self._cluster = cluster
        self._listings = Listings(cluster)
        self._slices = slices
        self._links: dict[Seat, Link] = {}
        cluster.mesh.serve(LINK, self._serve_link)
        for service in (_FORWARD, _BACKWARD):
            cluster.mesh.serve(service, partial(self._serve_frames, backward=service == _BACKWARD), WORKING_NODES)

    def worker(self, seat: Seat) -> Worker:
        """The worker that has had this seat since its epoch began. One that was restarted has another epoch's."""
        if (link := self._links.get(seat)) is None or link.worker.ended.done():
            raise Interrupted(f"Node {self._cluster.mesh.node.name} has left the ring.")
        return link.worker

    async def _serve_link(self, stream: Stream) -> None:
        seat = Seat.model_validate_json(await stream.receive() or b"")
        if seat.contract_version != CONTRACT_VERSION:
            reason = foreign_contract(self._cluster.mesh.node.name, stream.peer.name, seat.contract_version)
            await stream.send(LinkNews(kind="foreign", reason=reason).encode())
            return

        def find() -> tuple[Placement, LocalSlice] | None:
            placement = self._listings.placements().get(seat.placement)
            part = placement and self._slices.get(placement.tasks[seat.index])
            return (placement, part) if placement and part and placement.entry == stream.peer.id else None

        # The listing can reach the first slice's node before it reaches this one.
        while not (found := find()):
            await race(self._cluster.changes.until(find), stream.broken())
        placement, part = found
        if part.linking:
            part.linking.cancel()
        part.linking = asyncio.current_task()
        try:
            await race(
                self._cluster.changes.until(lambda: part.failure or find() != found),
                self._sit(stream, seat, placement, part),
                self._hear_of_answers(stream, part),
            )
            news = LinkNews(kind="failed" if part.failure else "ended", reason=part.failure or "It is being moved.")
        except (WorkerEnded, StreamError) as ending:
            news = LinkNews(kind="ended", reason=str(ending))
        await stream.send(news.encode())

    async def _sit(self, stream: Stream, seat: Seat, placement: Placement, part: LocalSlice) -> None:
        await self._cluster.changes.until(lambda: part.supervisor)
        assert part.supervisor
        with Link(await part.supervisor.loaded(), seat.epoch) as link:
            await link.open(placement.plan.lanes)
            self._links[seat] = link
            try:
                await stream.send(LinkNews(kind="linked").encode())
                await race(self._carry(link, placement, seat), self._tell_of_changes(stream, part, link.worker))
            finally:
                del self._links[seat]

    async def _carry(self, link: Link, placement: Placement, seat: Seat) -> None:
        slices, trains, streams = placement.plan.slices, placement.cargo.training is not None, []

        def neighbour(index: int, service: str) -> Neighbour:
            if (node := slices[index].node) == self._cluster.id:
                return _LocalNeighbour(self._links, seat.but(index=index))
            # A job's frames give way to the steps of answers.
            streams.append(self._cluster.mesh.open(node, service, Priority.NORMAL if trains else Priority.INTERACTIVE))
            return _RemoteNeighbour(streams[-1], seat.but(index=index))

        try:
            following = neighbour((seat.index + 1) % len(slices), _FORWARD)
            preceding = neighbour(seat.index - 1, _BACKWARD) if trains and seat.index else None
            await race(link.carry(following, preceding), *(stream.broken() for stream in streams))
        finally:
            for stream in streams:
                stream.abort("the epoch is over")

    async def _tell_of_changes(self, stream: Stream, part: LocalSlice, worker: Worker) -> None:
        told: dict[str, AdapterState] = {}
        has_warned = False
        async for _ in self._cluster.changes.watch():
            if (states := part.adapters.states(worker)) != told:
                await stream.send(LinkNews(kind="adapters", adapters=(told := states)).encode())
            if self.is_stopping and not has_warned:
                has_warned = True
                await stream.send(LinkNews(kind="stopping").encode())

    async def _hear_of_answers(self, stream: Stream, part: LocalSlice) -> None:
        async for _ in stream:
            if part.supervisor:
                part.supervisor.note_answer()

    async def _serve_frames(self, stream: Stream, *, backward: bool) -> None:
        seat = Seat.model_validate_json(await stream.receive() or b"")
        placement = self._listings.placements().get(seat.placement)
        if placement and placement.plan.slices[seat.index + (1 if backward else -1)].node != stream.peer.id:
            raise BatonError(f"{stream.peer.name} does not run the slice {'after' if backward else 'before'} this one")
        neighbour, pieces = _LocalNeighbour(self._links, seat), []
        async for piece in stream:
            pieces.append(piece)
            if len(piece) != _PIECE_BYTES:
                frame, pieces = Frame(epoch=seat.epoch, payload=b"".join(pieces), backward=backward), []
                if placement:
                    await neighbour.send(frame)
