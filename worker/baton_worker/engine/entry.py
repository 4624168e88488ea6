"""The first slice's loop: takes requests, sends steps round the ring, and hands each request its events."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import NoReturn

from baton_contract.worker_pb2 import (
    Accepted,
    Finished,
    GenerateEvent,
    GenerateRequest,
    LoadRequest,
    Row,
    Sample,
    Step,
    StepResult,
)
from baton_worker.engine.answer import Answer
from baton_worker.engine.pool import Pool, Sequence
from baton_worker.engine.prompts import Prompts, in_turn
from baton_worker.engine.refusal import Refused
from baton_worker.engine.scheduler import Scheduler
from baton_worker.engine.speculation import Speculator

_EPOCH_OVER = "The pipeline was unlinked."


@dataclass
class _Request:
    sequence: Sequence
    answer: Answer
    tally: Finished = field(default_factory=Finished)  # of its guesses
    # Bounded by the context, so a slow reader holds up nobody. None says that the epoch is over.
    events: asyncio.Queue[GenerateEvent | None] = field(default_factory=asyncio.Queue)


class Entry:
    """Lasts for one epoch."""

    def __init__(
        self,
        prompts: Prompts,
        settings: LoadRequest,
        pool: Pool,
        speculator: Speculator | None,
        lanes: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._prompts = prompts
        self._context_tokens = settings.context_tokens
        self._scheduler = Scheduler(pool, parallel=settings.parallel, lanes=lanes)
        self._lanes = lanes
        self._speculator = speculator
        self._clock = clock
        self._in_flight: deque[tuple[Step, float]] = deque()  # with when each was sent
        self._requests: dict[int, _Request] = {}
        self._ids = itertools.count()
        self._changed = asyncio.Event()
        self._over = False
        self._sent_spellings = False

    async def run(self, send: Callable[[Step], Awaitable[None]]) -> NoReturn:
        """Send steps until cancelled. `send` returns when the first slice is free again, and results go to `take`."""
        try:
            while True:
                self._changed.clear()
                if self._free_lanes and (step := await self._next_step()):
                    self._in_flight.append((step, self._clock()))
                    await send(step)
                else:
                    await self._changed.wait()
        finally:
            self._over = True
            for request in self._requests.values():
                request.events.put_nowait(None)

    def take(self, result: StepResult) -> None:
        """The result of the oldest step in flight."""
        step, sent_s = self._in_flight.popleft()
        elapsed_s = self._clock() - sent_s
        samples: dict[int, list[Sample]] = {row.sequence: [] for row in step.rows if row.outputs}
        for sample in result.samples:
            samples[sample.sequence].append(sample)
        self._scheduler.returned(step, elapsed_s)
        if self._speculator:
            drawn = {sequence: [sample.token for sample in own] for sequence, own in samples.items()}
            self._speculator.returned(step, drawn, elapsed_s)
        for row in step.rows:
            # Its client may have left during the step.
            if row.outputs and (request := self._requests.get(row.sequence)):
                (self._score if row.scored else self._deliver)(request, row, samples[row.sequence])
        self._changed.set()

    async def generate(self, wanted: GenerateRequest) -> AsyncGenerator[GenerateEvent]:
        """Raises ConnectionError if the epoch ends first."""
        try:
            prepared = await in_turn(self._prompts.prepare, wanted)
        except Refused as refused:
            yield GenerateEvent(refusal=refused.refusal)
            return
        if self._over:
            raise ConnectionError(_EPOCH_OVER)

        tokens = prepared.tokens
        answer = Answer(wanted, self._prompts.tokenizer, prepared, self._context_tokens - len(tokens))
        so_far, max_tokens = [*tokens, *wanted.replay.answer], len(tokens) + max(1, answer.max_tokens)
        sequence = Sequence(next(self._ids), so_far, len(tokens), max_tokens, wanted.sampling, wanted.cache_scope)
        sequence.grammar, sequence.unscored, sequence.adapter = prepared.grammar, answer.unscored, wanted.adapter
        request = _Request(sequence, answer)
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

    @property
    def _free_lanes(self) -> int:
        return self._lanes - len(self._in_flight)

    async def _next_step(self) -> Step | None:
        guesses: dict[int, list[int]] = {}
        if self._speculator:
            guesses = await self._speculator.guess(self._scheduler.worth_guessing_for(self._free_lanes))
        step = self._scheduler.next_step(guesses, self._free_lanes)
        if step and not self._sent_spellings and any(row.grammar for row in step.rows):
            step.spellings, self._sent_spellings = self._prompts.spellings, True
        return step

    def _score(self, request: _Request, row: Row, samples: list[Sample]) -> None:
        for event in request.answer.score(row.start + 1, samples):
            request.events.put_nowait(event)
        request.sequence.unscored = request.answer.unscored
        if request.answer.done:
            self._retire(request.sequence, keep=not request.answer.unscored)

    def _deliver(self, request: _Request, row: Row, samples: list[Sample]) -> None:
        sequence = request.sequence
        request.tally.accepted_guesses += len(samples) - 1
        request.tally.rejected_guesses += row.outputs - len(samples)
        for sample in samples:
            sequence.tokens.append(sample.token)
            for event in request.answer.take(sample):
                if event.HasField("finished"):
                    event.finished.MergeFrom(request.tally)
                    event.finished.cached_tokens = min(
                        self._scheduler.found_in_cache[sequence.id], sequence.prompt_tokens
                    )
                request.events.put_nowait(event)
            if request.answer.done:
                self._retire(sequence, keep=not sample.failure)
                return

    def _retire(self, sequence: Sequence, *, keep: bool = True) -> None:
        if self._requests.pop(sequence.id, None):
            self._scheduler.remove(sequence, keep=keep)
            if self._speculator:
                self._speculator.forget(sequence)
            self._changed.set()
