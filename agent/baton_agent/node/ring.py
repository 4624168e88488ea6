"""Carries frames from each slice to the next, on this node or another, without reading them.

The first slice's node opens an epoch by holding a `LINK` stream to every slice. Frames then go straight from each
slice's node to the next one's, on a `_FRAMES` stream. An epoch is a random number, and a slice is in one at a time, so
nothing from an earlier pipeline has a way into a later one.
"""

import asyncio
import contextlib
from typing import Literal, Protocol, Self

import grpc

from baton_agent.coordinator.listings import Listings, Placement
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import WORKING_NODES
from baton_agent.mesh.roster import Record
from baton_agent.mesh.streams import Priority, Stream, StreamError
from baton_agent.node.slices import LocalSlice, Slices
from baton_agent.node.worker import EXIT_NEWS_S, Worker, WorkerEnded
from baton_agent.waiting import race
from baton_contract.worker_pb2 import Frame

LINK = "link"
_FRAMES = "frames"


class Seat(Record):
    """One slice's place in one epoch."""

    placement: str
    index: int
    epoch: int


class LinkNews(Record):
    """What a slice's node says on a `LINK` stream. It hears only an empty message, once the ring has answered."""

    kind: Literal["linked", "ended", "failed"]
    reason: str = ""


class Neighbour(Protocol):
    """The next slice of a ring, wherever it runs."""

    async def send(self, frame: Frame) -> None:
        """Delivers frames in order. A neighbour that has gone drops them: its own supervisor reports that."""


class Link:
    """A local worker's place in the ring, for one epoch. It is the `Neighbour` of the slice before it."""

    def __init__(self, worker: Worker, epoch: int) -> None:
        self._worker = worker
        self._epoch = epoch
        self._call = worker.stub.Link()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._call.cancel()

    async def open(self, lanes: int) -> None:
        """Returns once the worker has emptied its cache for this epoch. Raises `WorkerEnded`."""
        await self._worker.ask("join the ring", self._greet(lanes))

    async def send(self, frame: Frame) -> None:
        if frame.epoch == self._epoch:
            # Whatever fails a write fails the next read too, and is explained there.
            with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
                await self._call.write(frame)

    async def carry(self, neighbour: Neighbour) -> None:
        """Passes on all that the worker sends, until it raises `WorkerEnded`."""
        await self._worker.attend("keep its link", self._forward(neighbour))

    async def _greet(self, lanes: int) -> None:
        await self.send(Frame(epoch=self._epoch, lanes=lanes))
        await self._read()

    async def _forward(self, neighbour: Neighbour) -> None:
        while True:
            await neighbour.send(await self._read())

    async def _read(self) -> Frame:
        """The next frame of this epoch."""
        while isinstance(frame := await self._call.read(), Frame):
            if frame.epoch == self._epoch:
                return frame
        await asyncio.wait([self._worker.ended], timeout=EXIT_NEWS_S)
        self._worker.end("closed its link, and was killed")
        raise self._worker.obituary()


class _RemoteNeighbour:
    def __init__(self, stream: Stream, seat: Seat) -> None:
        self._stream = stream
        self._heading: bytes | None = seat.encode()

    async def send(self, frame: Frame) -> None:
        # The seat is named only with the first frame, since by then every slice is linked.
        if heading := self._heading:
            self._heading = None
            await self._stream.send(heading)
        await self._stream.send(frame.payload)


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
        self._cluster = cluster
        self._listings = Listings(cluster)
        self._slices = slices
        self._links: dict[Seat, Link] = {}
        cluster.mesh.serve(LINK, self._serve_link)
        cluster.mesh.serve(_FRAMES, self._serve_frames, WORKING_NODES)

    async def _serve_link(self, stream: Stream) -> None:
        seat = Seat.model_validate_json(await stream.receive() or b"")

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
                await self._carry(link, placement, seat.but(index=(seat.index + 1) % len(placement.plan.slices)))
            finally:
                del self._links[seat]

    async def _carry(self, link: Link, placement: Placement, following: Seat) -> None:
        node = placement.plan.slices[following.index].node
        if node == self._cluster.id:
            await link.carry(_LocalNeighbour(self._links, following))
            return
        stream = self._cluster.mesh.open(node, _FRAMES, Priority.INTERACTIVE)
        try:
            await race(link.carry(_RemoteNeighbour(stream, following)), stream.broken())
        finally:
            stream.abort("the epoch is over")

    async def _hear_of_answers(self, stream: Stream, part: LocalSlice) -> None:
        async for _ in stream:
            if part.supervisor:
                part.supervisor.note_answer()

    async def _serve_frames(self, stream: Stream) -> None:
        seat = Seat.model_validate_json(await stream.receive() or b"")
        placement = self._listings.placements().get(seat.placement)
        if placement and placement.plan.slices[seat.index - 1].node != stream.peer.id:
            raise BatonError(f"{stream.peer.name} does not run the slice before this one")
        neighbour = _LocalNeighbour(self._links, seat)
        async for payload in stream:
            if placement:
                await neighbour.send(Frame(epoch=seat.epoch, payload=payload))
