"""Carries frames from each slice to the next, without reading them."""

import asyncio
import contextlib
from typing import Protocol, Self

import grpc

from baton_agent.node.worker import EXIT_NEWS_S, Worker
from baton_contract.worker_pb2 import Frame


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

    async def open(self) -> None:
        """Returns once the worker has emptied its cache for this epoch. Raises `WorkerEnded`."""
        await self._worker.ask("join the ring", self._greet())

    async def send(self, frame: Frame) -> None:
        if frame.epoch == self._epoch:
            # Whatever fails a write fails the next read too, and is explained there.
            with contextlib.suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
                await self._call.write(frame)

    async def carry(self, neighbour: Neighbour) -> None:
        """Passes on all that the worker sends, until it raises `WorkerEnded`."""
        await self._worker.attend("keep its link", self._forward(neighbour))

    async def _greet(self) -> None:
        await self.send(Frame(epoch=self._epoch))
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
