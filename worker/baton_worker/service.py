"""The gRPC face of a worker. The event loop only moves messages; one other thread does all the computing."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any, NoReturn

import grpc

from baton_contract import CHANNEL_OPTIONS, SOCKET_NAME, tracebacks, worker_pb2_grpc
from baton_contract import worker_pb2 as pb
from baton_worker import backends
from baton_worker.embedding.embedder import Embedder
from baton_worker.embedding.service import EmbeddingService
from baton_worker.engine.backend import Loaded, ModelError, OutOfMemory, Progress
from baton_worker.engine.draft import Drafter, shared_tokens
from baton_worker.engine.entry import Entry
from baton_worker.engine.pool import Pool
from baton_worker.engine.prompts import Prompts, in_turn
from baton_worker.engine.questions import respond
from baton_worker.engine.refusal import Refused
from baton_worker.engine.speculation import Speculator
from baton_worker.engine.stage import Stage
from baton_worker.training.learner import Learner
from baton_worker.training.service import TrainingService

type Context = grpc.aio.ServicerContext[Any, Any]


class Worker(worker_pb2_grpc.WorkerServicer):
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="compute")
        self._progress = Progress()
        self._busy = False
        # Whose messages a crash in computing may show. Until the first link, the worker has seen no request.
        self._harmless: tracebacks.Kinds = (Exception,)
        self._settings = pb.LoadRequest()
        self._stage: Stage | None = None
        self._embedding: EmbeddingService | None = None  # in place of a stage, and of all that follows
        self._training: TrainingService | None = None  # likewise
        self._keeps_history = True
        self._prompts: Prompts | None = None  # the first slice's
        self._draft: tuple[Stage, int] | None = None  # with the number of ids that it shares with the model
        self._entry: Entry | None = None  # the first slice's, for as long as an epoch lasts
        self._epoch_task: asyncio.Task[None] | None = None

    async def Hello(self, request: pb.HelloRequest, context: Context) -> pb.HelloReply:
        return pb.HelloReply(contract_version=pb.CONTRACT_VERSION)

    async def Pulse(self, request: pb.PulseRequest, context: Context) -> pb.PulseReply:
        timed = self._stage or self._training
        counts = timed or self._embedding
        return pb.PulseReply(
            busy=self._busy,
            progress=self._progress.ticks,
            loaded_fraction=self._progress.loaded_fraction,
            sequences=counts.sequences if counts else 0,
            steps=counts.steps if counts else 0,
            steps_s=timed.steps_s if timed else 0,
        )

    async def Load(self, request: pb.LoadRequest, context: Context) -> pb.LoadReply:
        try:
            loaded = await self._compute(backends.load, request, self._progress)
            if isinstance(loaded, Embedder):
                self._embedding = EmbeddingService(loaded, request, self._compute)
                return pb.LoadReply(compute=loaded.compute)
            if isinstance(loaded, Learner):
                self._training = TrainingService(loaded, request, self._compute)
                return pb.LoadReply(compute=loaded.compute)
            if request.HasField("draft"):
                self._draft = await self._compute(_load_draft, request.draft, loaded, self._progress)
        except ModelError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, _within_metadata_limit(str(error)))
        except OutOfMemory as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, _within_metadata_limit(str(error)))
        self._settings, self._keeps_history = request, loaded.keeps_history
        self._stage = Stage(loaded.slice, is_last=request.end_layer == request.layer_count)
        if loaded.tokenizer:
            self._prompts = Prompts(loaded.tokenizer, request.context_tokens)
        return pb.LoadReply(compute=loaded.compute)

    async def Save(self, request: pb.Checkpoint, context: Context) -> pb.CheckpointReply:
        return await self._checkpoint(TrainingService.save, request, context, grpc.StatusCode.RESOURCE_EXHAUSTED)

    async def Restore(self, request: pb.Checkpoint, context: Context) -> pb.CheckpointReply:
        return await self._checkpoint(TrainingService.restore, request, context, grpc.StatusCode.INVALID_ARGUMENT)

    async def _checkpoint(
        self,
        work: Callable[[TrainingService, str], Awaitable[None]],
        request: pb.Checkpoint,
        context: Context,
        failure: grpc.StatusCode,
    ) -> pb.CheckpointReply:
        if self._training is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This worker does not train.")
        try:
            await work(self._training, request.path)
        except ModelError as error:
            await context.abort(failure, _within_metadata_limit(str(error)))
        return pb.CheckpointReply()

    async def Adapt(self, request: pb.AdaptRequest, context: Context) -> pb.AdaptReply:
        if self._stage is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This worker serves no slice that writes text.")
        try:
            await self._compute(backends.adapt, self._stage, request.paths)
        except ModelError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, _within_metadata_limit(str(error)))
        except OutOfMemory as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, _within_metadata_limit(str(error)))
        return pb.AdaptReply()

    # The two streams use gRPC's writing style, which its stubs leave out: a generator would not be closed promptly.

    async def Link(self, frames: AsyncIterator[pb.Frame], context: Context) -> None:  # type: ignore[override]
        self._harmless = (*tracebacks.HARMLESS, RuntimeError)  # torch's and llama.cpp's, which are given no text
        if self._embedding:
            await self._embedding.link(frames, context.write)
            return
        if self._stage is None and self._training is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This worker has not loaded a slice.")
        opening = await anext(frames)
        inbox: asyncio.Queue[bytes] = asyncio.Queue()  # bounded by the steps in flight

        async def receive() -> None:
            async for frame in frames:
                if frame.epoch == opening.epoch:
                    inbox.put_nowait(frame.payload)

        if self._epoch_task:
            self._epoch_task.cancel()
        self._epoch_task = asyncio.create_task(self._run_epoch(opening, inbox, context))
        tasks = [self._epoch_task, asyncio.create_task(receive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        if self._embedding:
            await self._embedding.answer(request, context.write)
            return
        if self._training:
            try:
                await self._training.answer(request, context.write)
            except ConnectionError as error:
                await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
            return
        if self._entry is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This worker is not a linked first slice.")
        if request.HasField("question"):
            await context.write(pb.GenerateEvent(accepted=pb.Accepted()))
            await context.write(await self._respond(request.question))
            return
        async with aclosing(self._entry.generate(request)) as events:
            try:
                async for event in events:
                    await context.write(event)
            except ConnectionError as error:
                await context.abort(grpc.StatusCode.UNAVAILABLE, str(error))

    async def _respond(self, question: pb.Question) -> pb.GenerateEvent:
        assert self._prompts
        try:
            return pb.GenerateEvent(response=await in_turn(respond, question, self._prompts))
        except Refused as refused:
            return pb.GenerateEvent(refusal=refused.refusal)

    async def _run_epoch(self, opening: pb.Frame, inbox: asyncio.Queue[bytes], context: Context) -> None:
        async def send(payload: bytes) -> None:
            await context.write(pb.Frame(epoch=opening.epoch, payload=payload))

        try:
            if self._training:
                await self._training.run_epoch(opening, inbox, context.write)
            stage = self._stage
            assert stage
            await self._compute(stage.reset)
            if self._prompts:
                pool = Pool(self._settings, keeps_history=self._keeps_history)
                speculator = await self._speculator()
                self._entry = Entry(self._prompts, self._settings, pool, speculator, max(1, opening.lanes))
                await send(b"")
                await self._lead(self._entry, stage, inbox, send)
            await send(b"")
            while True:
                output = await self._compute(stage.run, pb.Step.FromString(await inbox.get()))
                await send(output.SerializeToString())
        except (grpc.aio.BaseError, asyncio.InvalidStateError):
            pass  # the agent closed the link while a frame was being written
        except Exception as error:
            _crash(error)

    async def _speculator(self) -> Speculator | None:
        if not (self._settings.speculation and self._keeps_history):
            return None
        if self._draft is None:
            return Speculator(None)
        stage, token_count = self._draft
        await self._compute(stage.reset)

        async def run(step: pb.Step) -> pb.StepResult:
            result = await self._compute(stage.run, step)
            assert isinstance(result, pb.StepResult)
            return result

        return Speculator(Drafter(self._settings.draft, token_count, run))

    async def _lead(
        self, entry: Entry, stage: Stage, inbox: asyncio.Queue[bytes], send: Callable[[bytes], Awaitable[None]]
    ) -> NoReturn:
        async def start(step: pb.Step) -> None:
            output = await self._compute(stage.run, step)
            if isinstance(output, pb.StepResult):
                entry.take(output)
            else:
                await send(output.SerializeToString())

        async def collect() -> None:
            try:
                while True:
                    entry.take(pb.StepResult.FromString(await inbox.get()))
            except Exception as error:
                _crash(error)

        collecting = asyncio.create_task(collect())
        try:
            await entry.run(start)
        finally:
            collecting.cancel()

    async def _compute[*Arguments, Result](
        self, work: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        def guarded() -> Result:
            self._busy = True
            try:
                return work(*arguments)
            except (ModelError, OutOfMemory):
                raise
            except Exception as error:
                _crash(error, self._harmless)
            finally:
                self._progress.tick()
                self._busy = False

        return await asyncio.get_running_loop().run_in_executor(self._thread, guarded)


def _load_draft(request: pb.LoadRequest, model: Loaded, progress: Progress) -> tuple[Stage, int]:
    try:
        draft = backends.load(request, progress)
    except ModelError as error:
        raise ModelError(f"The draft cannot be loaded. {error}") from error
    assert isinstance(draft, Loaded)  # no embedding model is planned as a draft
    return Stage(draft.slice, is_last=True), shared_tokens(model, draft)


def _crash(error: Exception, harmless: tracebacks.Kinds = tracebacks.HARMLESS) -> NoReturn:
    """Nothing computed after an unforeseen error can be trusted. The agent reports these lines and starts afresh."""
    print(tracebacks.describe(error, harmless), file=sys.stderr, flush=True)
    os._exit(1)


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
