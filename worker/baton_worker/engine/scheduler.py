"""Decides what each step holds. Pure: no tensors, no sockets, no clock."""

from collections import deque
from dataclasses import dataclass

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, PAGE_TOKENS, Row, Sampling, Step

# How long a step should take. Streams that are decoding wait for a whole step; a cancellation waits for two.
_STEP_BESIDE_STREAMS_S = 2.0
_STEP_ALONE_S = 10.0
# Below this a step is bound by reading the weights, so a smaller chunk would be no quicker.
_MIN_CHUNK_TOKENS = 32


@dataclass(eq=False)
class Sequence:
    id: int
    tokens: list[int]  # the prompt, then the answer so far, which the caller appends to
    prompt_tokens: int
    sampling: Sampling
    cached: int = 0  # how many of them the slices hold

    @property
    def pages(self) -> int:
        return -(-len(self.tokens) // PAGE_TOKENS)

    @property
    def uncached(self) -> int:
        return len(self.tokens) - self.cached


class Scheduler:
    """First come, first served, over one pool of cache pages.

    A sequence takes pages as it grows. When the pool runs out, the youngest gives its pages back and returns to the
    head of the queue, to be computed again later. The pool holds a full context, so the oldest always finishes.
    """

    def __init__(self, *, parallel: int, cache_tokens: int) -> None:
        self._parallel = parallel
        self._pool_pages = cache_tokens // PAGE_TOKENS
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # oldest first
        self._to_free: list[int] = []
        self._tokens_per_s = float("inf")

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._evict(sequence)
        else:
            self._waiting.remove(sequence)

    def next_step(self) -> Step | None:
        """The next step, once the last one's tokens have been appended; or None if there is nothing to do."""
        while self._free_pages() < 0:
            youngest = self._running[-1]
            self._evict(youngest)
            self._waiting.appendleft(youngest)
        while self._waiting and self._has_room_for(self._waiting[0]):
            self._running.append(self._waiting.popleft())

        rows = [_advance(sequence, 1) for sequence in self._running if sequence.uncached == 1]
        room = min(MAX_STEP_TOKENS - len(rows), self._chunk_tokens(beside_streams=bool(rows)))
        for sequence in self._running:
            if count := min(room, sequence.uncached):
                rows.append(_advance(sequence, count))
                room -= count

        free, self._to_free = self._to_free, []
        return Step(free=free, rows=rows) if rows or free else None

    def record_time(self, step: Step, elapsed_s: float) -> None:
        """Size later chunks by how long this step took."""
        tokens = sum(len(row.tokens) for row in step.rows)
        if tokens >= _MIN_CHUNK_TOKENS and elapsed_s > 0:  # a coarse clock may not have moved
            self._tokens_per_s = tokens / elapsed_s

    def _chunk_tokens(self, *, beside_streams: bool) -> int:
        affordable = self._tokens_per_s * (_STEP_BESIDE_STREAMS_S if beside_streams else _STEP_ALONE_S)
        return int(min(MAX_STEP_TOKENS, max(_MIN_CHUNK_TOKENS, affordable)))

    def _free_pages(self) -> int:
        return self._pool_pages - sum(sequence.pages for sequence in self._running)

    def _has_room_for(self, sequence: Sequence) -> bool:
        # A spare page for each running sequence keeps a newcomer from being evicted as soon as it is computed.
        return len(self._running) < self._parallel and sequence.pages + len(self._running) <= self._free_pages()

    def _evict(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        if sequence.cached:
            self._to_free.append(sequence.id)
        sequence.cached = 0


def _advance(sequence: Sequence, count: int) -> Row:
    start = sequence.cached
    sequence.cached += count
    row = Row(
        sequence=sequence.id,
        start=start,
        tokens=sequence.tokens[start : sequence.cached],
        outputs=0 if sequence.uncached else 1,
    )
    if start == 0:
        row.sampling.CopyFrom(sequence.sampling)
        row.prompt_tokens = sequence.prompt_tokens
    return row
