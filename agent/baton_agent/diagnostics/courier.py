"""Carries a node's records over the mesh to the coordinator, which collects them."""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from baton_agent.diagnostics.delivery import (
    GREETING,
    LINGER_S,
    PATIENCE_S,
    RECEIPT,
    RETRY_S,
    ClockSample,
    Intake,
    unsent,
)
from baton_agent.diagnostics.pages import in_thread
from baton_agent.diagnostics.query import Marks
from baton_agent.diagnostics.recorder import Recorder
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.mesh import Mesh, Route
from baton_agent.mesh.roster import Role
from baton_agent.mesh.streams import Stream
from baton_agent.waiting import race

log = logging.getLogger(__name__)

SERVICE = "journal/deliver"
_LAST_DELIVERY_S = 2.0


def collect(mesh: Mesh, intake: Intake) -> None:
    """Any node may send, as itself, on one stream at a time, while this one is the coordinator."""
    streams: dict[str, Stream] = {}
    taking: dict[str, asyncio.Task[bytes]] = {}
    refusals: set[str] = set()

    async def receive(stream: Stream) -> None:
        peer = stream.peer
        if earlier := streams.get(peer.id):
            earlier.abort("a later stream took its place")
        streams[peer.id] = stream
        if peer.id in taking:  # or a node could queue batches without end, each on a new stream
            await race(asyncio.wait([taking[peer.id]]), stream.broken())
        async for batch in stream:
            if streams[peer.id] is not stream or not mesh.is_coordinator:
                return
            taking[peer.id] = asyncio.create_task(intake.take(batch, peer.id, peer.name))
            try:
                receipt = await taking[peer.id]
            except BatonError as error:
                if str(error) not in refusals:
                    refusals.add(str(error))
                    log.warning("%s Nodes hold theirs until it can.", error)
                raise
            await stream.send(receipt)

    mesh.serve(SERVICE, receive, tuple(Role))


class Courier:
    def __init__(self, mesh: Mesh, cluster: Cluster | None, recorder: Recorder) -> None:
        self._mesh = mesh
        self._cluster = cluster
        self._recorder = recorder
        self._due = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "courier")  # a disk that hangs takes all of the readers'

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        unwatch = self._recorder.keeper.watch(lambda: self._due.is_set() or loop.call_soon_threadsafe(self._due.set))
        try:
            while True:
                if self._has_a_way():
                    await self._try(goes_on=True)
                await asyncio.sleep(RETRY_S if self._has_a_way() else RETRY_S / 5)
        finally:
            unwatch()

    async def finish(self) -> None:
        """One last delivery, once `run` has ended."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_DELIVERY_S):
                # The news that this node has left fails its streams, once.
                for _ in range(2):
                    if not self._has_a_way() or await self._try(goes_on=False):
                        return

    def _has_a_way(self) -> bool:
        if self._mesh.is_coordinator:
            return True
        collector = self._mesh.roster.coordinator
        return not (self._cluster and self._cluster.absence(collector)) and self._mesh.path(collector) is not Route.NONE

    async def _try(self, *, goes_on: bool) -> bool:
        with contextlib.suppress(BatonError, OSError, ValueError):
            async with self._mesh.open(self._mesh.roster.coordinator, SERVICE) as stream:
                marks = await self._send(stream, GREETING)
                while True:
                    self._due.clear()
                    async for batch in in_thread(unsent(self._recorder.keeper, marks), self._thread):
                        await self._send(stream, batch)
                    if not goes_on:
                        return True
                    await self._due.wait()
                    await asyncio.sleep(LINGER_S)
        return False

    async def _send(self, stream: Stream, batch: bytes) -> Marks:
        async with asyncio.timeout(PATIENCE_S):
            sent_s = time.time()
            await stream.send(batch)
            receipt = RECEIPT.validate_json(await stream.receive() or b"")
        if self._mesh.is_coordinator:
            self._recorder.note_sample(ClockSample(stream.peer.id, 0.0, 0.0))
        else:
            self._recorder.note_sample(ClockSample.of(stream.peer.id, sent_s, receipt, time.time()))
        return receipt.marks
