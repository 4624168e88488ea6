"""The gRPC face of a worker. `Load` chooses the service that then does its work: text, embeddings or training."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn, Protocol

import grpc

from baton_contract import CHANNEL_OPTIONS, SOCKET_NAME, tracebacks, worker_pb2_grpc
from baton_contract import worker_pb2 as pb
from baton_worker import backends
from baton_worker.embedding.embedder import Embedder
from baton_worker.embedding.service import EmbeddingService
from baton_worker.engine.backend import Loaded, ModelError, OutOfMemory, Progress
from baton_worker.engine.computing import Computer, crash
from baton_worker.engine.service import TextService
from baton_worker.training.learner import Learner
from baton_worker.training.service import TrainingService

type Context = grpc.aio.ServicerContext[Any, Any]


class Service(Protocol):
    def counts(self) -> pb.PulseReply:
        """The fields that count sequences and steps."""

    async def run_epoch(
        self, opening: pb.Frame, inbox: asyncio.Queue[bytes], write: Callable[[pb.Frame], Awaitable[None]]
    ) -> NoReturn:
        """Writes an empty frame when it is ready, and runs until it is cancelled. `inbox` has the payloads."""

    async def answer(self, request: pb.GenerateRequest, send: Callable[[pb.GenerateEvent], Awaitable[None]]) -> None:
        """Raises ConnectionError if it needs an epoch and there is none, or that ends."""


class Worker(worker_pb2_grpc.WorkerServicer):
    def __init__(self) -> None:
        self._computer = Computer()
        self._service: Service | None = None
        self._epoch_task: asyncio.Task[None] | None = None

    async def Hello(self, request: pb.HelloRequest, context: Context) -> pb.HelloReply:
        return pb.HelloReply(contract_version=pb.CONTRACT_VERSION)

    async def Pulse(self, request: pb.PulseRequest, context: Context) -> pb.PulseReply:
        reply = self._service.counts() if self._service else pb.PulseReply()
        reply.busy = self._computer.busy
        reply.progress = self._computer.progress.ticks
        reply.loaded_fraction = self._computer.progress.loaded_fraction
        return reply

    async def Load(self, request: pb.LoadRequest, context: Context) -> pb.LoadReply:
        compute, progress = self._computer.run, self._computer.progress
        async with _refusing(context):
            match loaded := await compute(backends.load, request, progress):
                case Embedder():
                    self._service = EmbeddingService(loaded, request, compute)
                case Learner():
                    self._service = TrainingService(loaded, request, compute)
                case Loaded():
                    draft = await compute(_load_draft, request.draft, progress) if request.HasField("draft") else None
                    self._service = await compute(TextService, loaded, draft, request, compute)
        return pb.LoadReply(compute=loaded.compute)

    async def Adapt(self, request: pb.AdaptRequest, context: Context) -> pb.AdaptReply:
        if not isinstance(self._service, TextService):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This worker serves no slice that writes text.")
        async with _refusing(context):
            await self._computer.run(backends.adapt, self._service.stage, request.paths)
        return pb.AdaptReply()

    async def Save(self, request: pb.Checkpoint, context: Context) -> pb.CheckpointReply:
        async with _refusing(context, grpc.StatusCode.RESOURCE_EXHAUSTED):
            await (await self._training(context)).save(request.path)
        return pb.CheckpointReply()

    async def Restore(self, request: pb.Checkpoint, context: Context) -> pb.CheckpointReply:
        async with _refusing(context):
            await (await self._training(context)).restore(request.path)
        return pb.CheckpointReply()

    # The two streams use gRPC's writing style, which its stubs leave out: a generator would not be closed promptly.

    async def Link(self, frames: AsyncIterator[pb.Frame], context: Context) -> None:  # type: ignore[override]
        self._computer.expect_requests()
        service, opening = await self._loaded(context), await anext(frames)
        inbox: asyncio.Queue[bytes] = asyncio.Queue()  # bounded by the steps in flight

        async def run_epoch() -> None:
            try:
                await service.run_epoch(opening, inbox, context.write)
            except (grpc.aio.BaseError, asyncio.InvalidStateError):
                pass  # the agent closed the link while a frame was being written
            except Exception as error:
                crash(error)

        async def receive() -> None:
            async for frame in frames:
                if frame.epoch == opening.epoch:
                    inbox.put_nowait(frame.payload)

        if self._epoch_task:
            self._epoch_task.cancel()
        self._epoch_task = asyncio.create_task(run_epoch())
        tasks = [self._epoch_task, asyncio.create_task(receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        service = await self._loaded(context)
        try:
            await service.answer(request, context.write)
        except ConnectionError as error:
            await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    async def _loaded(self, context: Context) -> Service:
        if self._service is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This worker has not loaded a slice.")
        return self._service

    async def _training(self, context: Context) -> TrainingService:
        if not isinstance(self._service, TrainingService):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This worker does not train.")
        return self._service


def _load_draft(request: pb.LoadRequest, progress: Progress) -> Loaded:
    try:
        draft = backends.load(request, progress)
    except ModelError as error:
        raise ModelError(f"The draft cannot be loaded. {error}") from error
    assert isinstance(draft, Loaded)  # no embedding model is planned as a draft
    return draft


@contextlib.asynccontextmanager
async def _refusing(context: Context, code: grpc.StatusCode = grpc.StatusCode.INVALID_ARGUMENT) -> AsyncIterator[None]:
    """Ends the call with `code` and the words of a ModelError. A lack of memory has a code of its own."""
    try:
        yield
    except ModelError as error:
        await context.abort(code, _within_metadata_limit(str(error)))
    except OutOfMemory as error:
        await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, _within_metadata_limit(str(error)))


def _within_metadata_limit(details: str) -> str:
    """gRPC drops a status whose percent-encoded details pass 8 KiB."""
    return details.encode(errors="replace")[:2000].decode(errors="ignore")


def serve() -> None:
    async def listen() -> None:
        server = grpc.aio.server(options=CHANNEL_OPTIONS)
        worker_pb2_grpc.add_WorkerServicer_to_server(Worker(), server)
        server.add_insecure_port(f"unix:{SOCKET_NAME}")  # relative, since a socket's path holds only 107 bytes
        await server.start()
        await server.wait_for_termination()

    # gRPC and asyncio log the exceptions that reach them.
    (handler := logging.StreamHandler()).setFormatter(tracebacks.DiscreetFormatter())
    logging.basicConfig(handlers=[handler])
    asyncio.run(listen())
