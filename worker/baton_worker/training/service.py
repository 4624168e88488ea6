"""A training slice's side of the contract. The first slice leads each Train, and the others do as its frames say."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import NoReturn

from baton_contract import worker_pb2 as pb
from baton_worker.engine.computing import Compute
from baton_worker.engine.refusal import Refused
from baton_worker.training import batches
from baton_worker.training.learner import Learner

MAX_GRADIENT_NORM = 1.0
# A tied matrix can pass protobuf's 2 GiB, so it travels in pieces, a few at a time.
TIED_PIECE_VALUES = 1 << 19
_TIED_PIECES_IN_FLIGHT = 4

type _Reply = asyncio.Future[pb.GenerateEvent]


class TrainingService:
    def __init__(self, learner: Learner, settings: pb.LoadRequest, compute: Compute) -> None:
        self._steps, self._steps_s = 0, 0.0
        self._learner, self._settings, self._compute = learner, settings, compute
        self._trains: asyncio.Queue[tuple[pb.Train, _Reply]] | None = None  # while it is a linked first slice
        self._turn = asyncio.Lock()  # a Train whose client has left may still be ending

    def counts(self) -> pb.PulseReply:
        return pb.PulseReply(steps=self._steps, steps_s=self._steps_s)

    async def run_epoch(
        self, opening: pb.Frame, inbox: asyncio.Queue[bytes], write: Callable[[pb.Frame], Awaitable[None]]
    ) -> NoReturn:
        """`inbox` has the payloads from both neighbours."""

        async def send(step: pb.TrainingStep) -> None:
            backward = step.HasField("gradient")
            await write(pb.Frame(epoch=opening.epoch, payload=step.SerializeToString(), backward=backward))

        await self._compute(self._learner.reset)
        if self._settings.first_layer == 0:
            ring = _Ring(self._learner, self._settings, max(1, opening.lanes), self._timed, inbox, send)
            await self._lead(ring, lambda: write(pb.Frame(epoch=opening.epoch)))
        await write(pb.Frame(epoch=opening.epoch))
        while True:
            await send(await self._timed(self._learner.run, pb.TrainingStep.FromString(await inbox.get())))

    async def answer(self, request: pb.GenerateRequest, send: Callable[[pb.GenerateEvent], Awaitable[None]]) -> None:
        try:
            if not request.question.HasField("train"):
                raise Refused("This model is being trained, and answers nothing else.", param="model")
            await send(pb.GenerateEvent(accepted=pb.Accepted()))
            batches.check(request.question.train, self._settings.context_tokens, self._learner.vocabulary_size)
        except Refused as refused:
            await send(pb.GenerateEvent(refusal=refused.refusal))
            return
        if self._trains is None:
            raise ConnectionError("This worker is not a linked first slice.")
        reply: _Reply = asyncio.get_running_loop().create_future()
        self._trains.put_nowait((request.question.train, reply))
        await send(await reply)

    async def save(self, path: str) -> None:
        async with self._turn:
            await self._compute(self._learner.save, Path(path))

    async def restore(self, path: str) -> None:
        async with self._turn:
            await self._compute(self._learner.restore, Path(path) if path else None)

    async def _lead(self, ring: "_Ring", greet: Callable[[], Awaitable[None]]) -> NoReturn:
        """A Train runs here, and not in its call, so that one whose client leaves still empties the ring."""
        trains = self._trains = asyncio.Queue()
        replies: list[_Reply] = []
        try:
            await greet()
            while True:
                train, reply = await trains.get()
                replies = [reply]
                async with self._turn:
                    event = await ring.train(train, reply.cancelled)
                if not reply.cancelled():
                    reply.set_result(event)
        finally:
            if self._trains is trains:
                self._trains = None
            for reply in replies + [trains.get_nowait()[1] for _ in range(trains.qsize())]:
                if not reply.done():
                    reply.set_exception(ConnectionError("The link to the other slices has ended."))

    async def _timed[*Arguments, Result](self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        started_s = time.monotonic()
        result = await self._compute(work, *arguments)
        self._steps += 1
        self._steps_s += time.monotonic() - started_s
        return result


class _Ring:
    """The first slice's view of one epoch."""

    def __init__(
        self,
        learner: Learner,
        settings: pb.LoadRequest,
        lanes: int,
        compute: Compute,
        inbox: asyncio.Queue[bytes],
        send: Callable[[pb.TrainingStep], Awaitable[None]],
    ) -> None:
        self._learner, self._settings, self._lanes = learner, settings, lanes
        self._compute, self._inbox, self._send = compute, inbox, send

    async def train(self, train: pb.Train, abandoned: Callable[[], bool]) -> pb.GenerateEvent:
        if not train.examples:
            await self._round(pb.TrainingStep(tally=pb.Tally()))
            return _trained(pb.Trained())
        counted = batches.counted_tokens(train.examples)
        await self._round(pb.TrainingStep(begin=True))
        await self._run_batches(train, 0.0 if train.evaluate else 1 / counted, abandoned)
        if not train.evaluate:
            await self._stream(pb.TrainingStep(tied_gradient=piece) for piece in self._tied_pieces())
        tally = (await self._round(pb.TrainingStep(tally=pb.Tally()))).tally
        if len(set(tally.steps)) > 1:
            steps = ", ".join(map(str, tally.steps))
            return pb.GenerateEvent(failure=f"The slices are at different steps ({steps}). Restore all of them.")
        loss, norm = tally.loss_sum / counted, math.sqrt(tally.squared_gradient_sum)
        if math.isfinite(loss) and math.isfinite(norm) and not train.evaluate and not abandoned():
            scale = min(1.0, MAX_GRADIENT_NORM / (norm + 1e-6))  # as torch clips
            await self._round(pb.TrainingStep(update=pb.Update(learning_rate=train.learning_rate, scale=scale)))
            await self._stream(pb.TrainingStep(tied_weights=piece) for piece in self._tied_pieces())
        return _trained(pb.Trained(loss=loss, counted_tokens=counted, gradient_norm=norm))

    async def _run_batches(self, train: pb.Train, loss_weight: float, abandoned: Callable[[], bool]) -> None:
        flying: deque[int] = deque()
        for examples in batches.micro_batches(train.examples, self._lanes):
            tokens = batches.batch_tokens(examples)
            while not batches.may_start(tokens, flying, self._lanes, self._settings.context_tokens):
                await self._collect()
                flying.popleft()
            if abandoned():
                break
            await self._start(pb.TrainingStep(micro_batch=pb.MicroBatch(examples=examples, loss_weight=loss_weight)))
            flying.append(tokens)
        for _ in flying:
            await self._collect()

    def _tied_pieces(self) -> Iterable[pb.TiedValues]:
        return (pb.TiedValues(start=start) for start in range(0, self._learner.tied_values, TIED_PIECE_VALUES))

    async def _stream(self, steps: Iterable[pb.TrainingStep]) -> None:
        flying = 0
        for step in steps:
            if flying == _TIED_PIECES_IN_FLIGHT:
                await self._collect()
                flying -= 1
            await self._start(step)
            flying += 1
        for _ in range(flying):
            await self._collect()

    async def _round(self, step: pb.TrainingStep) -> pb.TrainingStep:
        await self._start(step)
        return await self._collect()

    async def _start(self, step: pb.TrainingStep) -> None:
        step = await self._compute(self._learner.run, step)
        if self._settings.end_layer == self._settings.layer_count:
            self._inbox.put_nowait(step.SerializeToString())
        else:
            await self._send(step)

    async def _collect(self) -> pb.TrainingStep:
        step = pb.TrainingStep.FromString(await self._inbox.get())
        await self._compute(self._learner.take_back, step)
        return step


def _trained(trained: pb.Trained) -> pb.GenerateEvent:
    return pb.GenerateEvent(response=pb.Response(trained=trained))
