"""The side of the contract of a slice that writes text. The first slice leads, and the others run what it sends."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import NoReturn

from baton_contract import worker_pb2 as pb
from baton_worker.engine.backend import Loaded
from baton_worker.engine.computing import Compute, crash
from baton_worker.engine.draft import Drafter, shared_tokens
from baton_worker.engine.entry import Entry
from baton_worker.engine.pool import Pool
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.questions import reply_to
from baton_worker.engine.speculation import Speculator
from baton_worker.engine.stage import Stage


class TextService:
    def __init__(self, model: Loaded, draft: Loaded | None, settings: pb.LoadRequest, compute: Compute) -> None:
        """Raises ModelError if the draft cannot guess for the model."""
        self.stage = Stage(model.slice, is_last=settings.end_layer == settings.layer_count)
        self._settings, self._compute, self._keeps_history = settings, compute, model.keeps_history
        # These are the first slice's alone. The entry lasts for an epoch.
        self._prompts = Prompts(model.tokenizer, settings.context_tokens) if model.tokenizer else None
        self._draft = (Stage(draft.slice, is_last=True), shared_tokens(model, draft)) if draft else None
        self._entry: Entry | None = None

    def counts(self) -> pb.PulseReply:
        return pb.PulseReply(sequences=self.stage.sequences, steps=self.stage.steps, steps_s=self.stage.steps_s)

    async def run_epoch(
        self, opening: pb.Frame, inbox: asyncio.Queue[bytes], write: Callable[[pb.Frame], Awaitable[None]]
    ) -> NoReturn:
        async def send(payload: bytes) -> None:
            await write(pb.Frame(epoch=opening.epoch, payload=payload))

        await self._compute(self.stage.reset)
        if self._prompts:
            pool = Pool(self._settings, keeps_history=self._keeps_history)
            speculator = await self._speculator()
            self._entry = Entry(self._prompts, self._settings, pool, speculator, max(1, opening.lanes))
            await send(b"")
            await self._lead(self._entry, inbox, send)
        await send(b"")
        while True:
            output = await self._compute(self.stage.run, pb.Step.FromString(await inbox.get()))
            await send(output.SerializeToString())

    async def answer(self, request: pb.GenerateRequest, send: Callable[[pb.GenerateEvent], Awaitable[None]]) -> None:
        if self._entry is None or self._prompts is None:
            raise ConnectionError("This worker is not a linked first slice.")
        if request.HasField("question"):
            await send(pb.GenerateEvent(accepted=pb.Accepted()))
            await send(await reply_to(request.question, self._prompts))
            return
        async with aclosing(self._entry.generate(request)) as events:
            async for event in events:
                await send(event)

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
        self, entry: Entry, inbox: asyncio.Queue[bytes], send: Callable[[bytes], Awaitable[None]]
    ) -> NoReturn:
        async def start(step: pb.Step) -> None:
            output = await self._compute(self.stage.run, step)
            if isinstance(output, pb.StepResult):
                entry.take(output)
            else:
                await send(output.SerializeToString())

        async def collect() -> None:
            try:
                while True:
                    entry.take(pb.StepResult.FromString(await inbox.get()))
            except Exception as error:
                crash(error)

        collecting = asyncio.create_task(collect())
        try:
            await entry.run(start)
        finally:
            collecting.cancel()
