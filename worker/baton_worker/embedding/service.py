"""An embedding model's side of the contract. It is a ring of one that sends no frames, and answers only Questions."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from baton_contract import worker_pb2 as pb
from baton_worker.embedding.embedder import Embedder, Tokens, unit_length
from baton_worker.embedding.inputs import Inputs, turns
from baton_worker.embedding.passes import Passes
from baton_worker.engine.backend import Floats
from baton_worker.engine.computing import Compute
from baton_worker.engine.prompts import Prompts, in_turn
from baton_worker.engine.questions import reply_to
from baton_worker.engine.refusal import Refused


@dataclass(eq=False)
class _Request:
    inputs: list[Tokens]
    vectors: Floats
    left: int
    done: asyncio.Event = field(default_factory=asyncio.Event)


class EmbeddingService:
    def __init__(self, embedder: Embedder, settings: pb.LoadRequest, compute: Compute) -> None:
        self.sequences = self.steps = 0
        self._embedder = embedder
        self._compute = compute
        self._prompts = Prompts(embedder.tokenizer, settings.context_tokens)
        self._inputs = Inputs(embedder, self._prompts)
        self._places = asyncio.Semaphore(settings.parallel)  # memory was planned for this many
        self._passes: Passes[_Request] = Passes()
        self._running: asyncio.Task[None] | None = None

    def counts(self) -> pb.PulseReply:
        return pb.PulseReply(sequences=self.sequences, steps=self.steps)

    async def run_epoch(
        self, opening: pb.Frame, inbox: asyncio.Queue[bytes], write: Callable[[pb.Frame], Awaitable[None]]
    ) -> NoReturn:
        """An epoch has nothing to empty, and no frame is meant for it."""
        await write(pb.Frame(epoch=opening.epoch))
        while True:
            await inbox.get()

    async def answer(self, request: pb.GenerateRequest, send: Callable[[pb.GenerateEvent], Awaitable[None]]) -> None:
        try:
            if not request.HasField("question"):
                raise Refused("This model makes embeddings, not text. Use it with /v1/embeddings.", param="model")
            await send(pb.GenerateEvent(accepted=pb.Accepted()))
            if request.question.HasField("embed"):
                event = await self._embed(request.question.embed)
            else:
                event = await reply_to(request.question, self._prompts)
        except Refused as refused:
            event = pb.GenerateEvent(refusal=refused.refusal)
        await send(event)

    async def _embed(self, wanted: pb.Embed) -> pb.GenerateEvent:
        self._inputs.check(wanted)
        async with self._places:
            inputs = [tokens for turn in turns(wanted) for tokens in await in_turn(self._inputs.encode, wanted, turn)]
            vectors = await self._vectors(inputs)
        if not (finite := np.isfinite(vectors).all(axis=1)).all():
            return pb.GenerateEvent(
                failure=f"The model's vector for input[{finite.argmin()}] is not finite. Its weights are damaged, or "
                "too narrow a type: import it again, or use its safetensors."
            )
        if 0 < wanted.dimensions < self._embedder.width:
            vectors = unit_length(vectors[:, : wanted.dimensions])
        event = pb.GenerateEvent()
        event.response.embeddings.prompt_tokens = sum(map(len, inputs))
        event.response.embeddings.vectors.extend(vector.tobytes() for vector in vectors)
        return event

    async def _vectors(self, inputs: list[Tokens]) -> Floats:
        request = _Request(inputs, np.empty((len(inputs), self._embedder.width), np.float32), len(inputs))
        self._passes.add(request, [len(tokens) for tokens in inputs])
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run_passes())
        self.sequences += 1
        try:
            await request.done.wait()
        finally:
            self.sequences -= 1
            self._passes.remove(request)  # its client may have left
        return request.vectors

    async def _run_passes(self) -> None:
        while taken := self._passes.next_pass():
            vectors = await self._compute(self._embedder.embed, [request.inputs[index] for request, index in taken])
            self.steps += 1
            for (request, index), vector in zip(taken, vectors, strict=True):
                request.vectors[index] = vector
                request.left -= 1
                if not request.left:
                    request.done.set()
