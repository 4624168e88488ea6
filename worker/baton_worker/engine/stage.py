"""A slice as a member of the ring: a step comes in, and the next slice's step or the sampled tokens go out."""

import time
from collections.abc import Mapping

import numpy as np

from baton_contract.worker_pb2 import Step, StepResult
from baton_worker.engine.adapters import Adapters
from baton_worker.engine.backend import Slice
from baton_worker.engine.grammar.guide import unpack_spellings
from baton_worker.engine.sampling import Sampler


class Stage:
    def __init__(self, layers: Slice, *, is_last: bool) -> None:
        self._layers = layers
        self._sampler = Sampler() if is_last else None
        self._lengths: dict[int, int] = {}  # cached tokens, by sequence
        self._kept: set[int] = set()
        self._adapters = Adapters(layers)
        self.steps = 0
        self.steps_s = 0.0

    @property
    def sequences(self) -> int:
        return len(self._lengths) - len(self._kept)

    def reset(self) -> None:
        for sequence in list(self._lengths):
            self._free(sequence)
        self._adapters.drop_unused(self._kept)

    def adapt(self, paths: Mapping[str, str]) -> None:
        """See Adapt in worker.proto. Raises ModelError."""
        try:
            self._adapters.want(paths)
        finally:
            self._adapters.drop_unused(self._kept)

    def run(self, step: Step) -> Step | StepResult:
        started_s = time.perf_counter()
        output = self._run(step)
        if step.rows:
            self.steps += 1
            self.steps_s += time.perf_counter() - started_s
        return output

    def _run(self, step: Step) -> Step | StepResult:
        for order in step.orders:
            if order.HasField("fork"):
                self._fork(order.fork.source, order.sequence, order.fork.tokens)
            elif order.keep:
                self._keep(order.sequence)
            else:
                self._free(order.sequence)
        self._adapters.drop_unused(self._kept)
        rows = list(step.rows)
        if not rows:
            return StepResult() if self._sampler else step

        for row in rows:
            # Attending over a gap would give a fluent wrong answer, so a lost step must stop the worker instead.
            if row.start > (cached := self._lengths.get(row.sequence, 0)):
                raise RuntimeError(f"A row starts at position {row.start}, but this slice has cached {cached} tokens.")
            self._lengths[row.sequence] = row.start + len(row.tokens)
        tokens = sum(len(row.tokens) for row in rows)
        hidden = np.frombuffer(bytearray(step.hidden), "<f4").reshape(tokens, -1) if step.hidden else None
        output = self._layers.forward([self._adapters.admit(row) for row in rows], hidden)
        if self._sampler:
            if step.spellings:
                self._sampler.alphabet = unpack_spellings(step.spellings)
            return StepResult(samples=self._sampler.sample(rows, output))
        return Step(orders=step.orders, rows=rows, hidden=output.tobytes(), spellings=step.spellings)

    def _fork(self, source: int, sequence: int, tokens: int) -> None:
        if tokens > (cached := self._lengths.get(source, 0)):
            raise RuntimeError(f"A fork takes {tokens} tokens, but this slice has cached {cached}.")
        self._lengths[sequence] = tokens
        self._adapters.fork(source, sequence)
        self._layers.fork(source, sequence, tokens)
        if self._sampler:
            self._sampler.fork(source, sequence, tokens)

    def _keep(self, sequence: int) -> None:
        self._kept.add(sequence)
        if self._sampler:
            self._sampler.keep(sequence)

    def _free(self, sequence: int) -> None:
        self._kept.discard(sequence)
        del self._lengths[sequence]
        self._adapters.free(sequence)
        self._layers.free(sequence)
        if self._sampler:
            self._sampler.free(sequence)
