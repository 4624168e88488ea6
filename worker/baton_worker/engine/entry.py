"""The first slice's loop: takes requests, sends steps round the ring, and hands each request its events."""

import asyncio
import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NoReturn

from baton_contract.worker_pb2 import Accepted, GenerateEvent, GenerateRequest, LoadRequest, Sample, Step, StepResult
from baton_worker.engine.answer import Answer
from baton_worker.engine.prompts import Prompts, Refused
from baton_worker.engine.scheduler import Scheduler, Sequence

type Ring = Callable[[Step], Awaitable[StepResult]]

# One prompt is tokenised at a time, which bounds the memory for it and keeps requests in their order of arrival.
_TOKENISING = ThreadPoolExecutor(max_workers=1, thread_name_prefix="tokenise")
_EPOCH_OVER = "The pipeline was unlinked."


@dataclass
class _Request:
    sequence: Sequence
    answer: Answer
    # Bounded by the context, so a slow reader holds up nobody. None says that the epoch is over.
    events: asyncio.Queue[GenerateEvent | None] = field(default_factory=asyncio.Queue)


class Entry:
    """Lasts for one epoch."""

    def __init__(self, prompts: Prompts, settings: LoadRequest) -> None:
        self._prompts = prompts
        self._context_tokens = settings.context_tokens
        self._scheduler = Scheduler(parallel=settings.parallel, cache_tokens=settings.cache_tokens)
        self._requests: dict[int, _Request] = {}
        self._ids = itertools.count()
        self._changed = asyncio.Event()
        self._over = False

    async def run(self, ring: Ring) -> NoReturn:
        """Run steps until cancelled.

        One is in flight at a time: slices on one host share its cores and its memory bus, so a second step would only
        split the batch and read the weights twice.
        """
        try:
            while True:
                self._changed.clear()
                if (step := self._scheduler.next_step()) is None:
                    await self._changed.wait()
                    continue
                started_s = time.perf_counter()
                result = await ring(step)
                self._scheduler.record_time(step, time.perf_counter() - started_s)
                for sample in result.samples:
                    self._deliver(sample)
        finally:
            self._over = True
            for request in self._requests.values():
                request.events.put_nowait(None)

    async def generate(self, wanted: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
        """Raises ConnectionError if the epoch ends first."""
        try:
            tokens = await asyncio.get_running_loop().run_in_executor(_TOKENISING, self._prompts.encode, wanted)
        except Refused as refused:
            yield GenerateEvent(refusal=refused.refusal)
            return
        if self._over:
            raise ConnectionError(_EPOCH_OVER)

        sequence = Sequence(next(self._ids), [*tokens, *wanted.replay.answer], len(tokens), wanted.sampling)
        request = _Request(sequence, Answer(wanted, self._prompts.tokenizer, self._context_tokens - len(tokens)))
        for ending in request.answer.replay(wanted.replay.answer):
            request.events.put_nowait(ending)
        if not request.answer.done:
            self._requests[sequence.id] = request
            self._scheduler.add(sequence)
            self._changed.set()
        try:
            yield GenerateEvent(accepted=Accepted(prompt=tokens))
            while not (request.answer.done and request.events.empty()):
                if (event := await request.events.get()) is None:
                    raise ConnectionError(_EPOCH_OVER)
                yield event
        finally:
            self._retire(sequence)

    def _deliver(self, sample: Sample) -> None:
        if (request := self._requests.get(sample.sequence)) is None:
            return  # its client left during the step
        request.sequence.tokens.append(sample.token)
        for event in request.answer.take(sample):
            request.events.put_nowait(event)
        if request.answer.done:
            self._retire(request.sequence)

    def _retire(self, sequence: Sequence) -> None:
        if self._requests.pop(sequence.id, None):
            self._scheduler.remove(sequence)
            self._changed.set()
