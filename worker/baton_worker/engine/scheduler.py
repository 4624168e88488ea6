"""Decides what each step holds. Pure: no tensors, no sockets, no clock."""

import itertools
import math
from collections.abc import Mapping

from baton_contract.chunks import MIN_CHUNK_TOKENS, STEP_ALONE_S, chunk_tokens
from baton_contract.worker_pb2 import MAX_GUESSED_TOKENS, MAX_STEP_TOKENS, PAGE_TOKENS, Row, Step
from baton_worker.engine.pool import Pool, Prefix, Sequence, common_length
from baton_worker.engine.turns import Waiting

# How long a step should take while streams are decoding, since they wait for the whole of it.
_STEP_BESIDE_STREAMS_S = 0.5
# Where streams are slow anyway, a step with a chunk may take this many times as long as theirs.
_STREAM_SLOWDOWN = 3

# How many tokens the slices lack of each running sequence, oldest first: none while its next token is in flight.
type _Lacking = dict[Sequence, int]


def _prompts(lacking: _Lacking) -> _Lacking:
    return {sequence: count for sequence, count in lacking.items() if count > 1}


class Scheduler:
    """Keys take turns, and each one's requests go in order, over one pool of cache pages, with up to `lanes` steps in
    flight.

    A sequence takes pages as it grows. When the pool runs out, the youngest of the key that holds most gives its pages
    back and returns to the head of that key's queue, to be computed again later. The pool holds a full context, and
    the sequence that began first is spared, so that one always finishes.
    """

    def __init__(self, pool: Pool, *, parallel: int, lanes: int) -> None:
        self._pool = pool
        self._parallel = parallel
        self._lanes = lanes
        self._waiting = Waiting()
        self._running: list[Sequence] = []  # oldest first
        self._asked: set[int] = set()  # those whose next token is in flight
        self._turns: dict[int, int] = {}  # the number of each one's last step
        self._steps = itertools.count()
        self._tokens_per_s: float | None = None
        self._stream_step_s = 0.0
        self.found_in_cache: dict[int, int] = {}  # tokens, by sequence, when it first ran, and in that order

    def add(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)

    def remove(self, sequence: Sequence, *, keep: bool = True) -> None:
        if sequence in self._running:
            self._running.remove(sequence)
            (self._pool.keep if keep else self._pool.free)(sequence.id)
        else:
            self._waiting.remove(sequence)
        if sequence.adapter and not keep:
            # A slice may have lacked the adapter for them too, and would fail whatever was forked from them.
            self._pool.free_kept(sequence.kin)
        self._turns.pop(sequence.id, None)
        self.found_in_cache.pop(sequence.id, None)

    def worth_guessing_for(self, free_lanes: int) -> list[Sequence]:
        """The streams of the next step; or none if there are prompts, which make better use of its spare room."""
        if self._waiting and len(self._running) < self._parallel:
            return []
        lacking = self._lacking()
        return [] if _prompts(lacking) else self._due(lacking, free_lanes)

    def next_step(self, guesses: Mapping[int, list[int]], free_lanes: int) -> Step | None:
        """For a free lane. None if there is nothing to do until a step returns or a request comes."""
        self._grow()
        lacking = self._lacking()
        self._admit(lacking)
        streams, prompts = self._due(lacking, free_lanes), _prompts(lacking)
        rows, room = [], MAX_STEP_TOKENS - len(streams)
        for sequence in streams:
            rows.append(row := self._decode(sequence, guesses.get(sequence.id, [])[:room]))
            room -= row.outputs - 1
        if prompts:
            waiting_tokens = sum(len(sequence.tokens) for sequence in prompts)
            beside_streams = len(self._running) > len(prompts)
            room = min(room, self._chunk_tokens(waiting_tokens, beside_streams=beside_streams))
            rows += self._chunks(prompts, room, self._parallel + MAX_GUESSED_TOKENS - sum(row.outputs for row in rows))
        turn = next(self._steps)
        for row in rows:
            self._turns[row.sequence] = turn
        self._asked.update(row.sequence for row in rows if row.outputs and not row.scored)
        orders = self._pool.take_orders()
        return Step(orders=orders, rows=rows) if rows or orders else None

    def returned(self, step: Step, elapsed_s: float) -> None:
        """The caller appends the step's tokens to their sequences before it asks for another."""
        self._asked.difference_update(row.sequence for row in step.rows if row.outputs and not row.scored)
        tokens = sum(len(row.tokens) for row in step.rows)
        if tokens == len(step.rows) > 0:
            self._stream_step_s = elapsed_s
        elif tokens >= MIN_CHUNK_TOKENS and elapsed_s > 0:  # a coarse clock may not have moved
            self._tokens_per_s = tokens / elapsed_s

    def _uncached(self, sequence: Sequence) -> int:
        return 0 if sequence.id in self._asked else len(sequence.tokens) - self._pool.cached(sequence)

    def _lacking(self) -> _Lacking:
        return {sequence: self._uncached(sequence) for sequence in self._running}

    def _due(self, lacking: _Lacking, free_lanes: int) -> list[Sequence]:
        """An equal share of the streams for each lane, and of those the ones that have waited longest."""
        ready = [sequence for sequence, count in lacking.items() if count == 1]
        ready.sort(key=lambda sequence: self._turns.get(sequence.id, -1))
        return ready[: math.ceil(min(len(ready) / free_lanes, (len(ready) + len(self._asked)) / self._lanes))]

    def _grow(self) -> None:
        for sequence in list(self._running):
            while sequence in self._running and not self._pool.reserve(sequence, len(sequence.tokens)):
                self._running.remove(evicted := self._next_to_evict())
                self._pool.free(evicted.id)
                self._waiting.put_back(evicted)

    def _next_to_evict(self) -> Sequence:
        youngest = {sequence.scope: sequence for sequence in self._running}
        # Or a long request would be evicted by others' short ones each time that it had been computed again.
        eldest = min(self._running, key=lambda sequence: list(self.found_in_cache).index(sequence.id))
        return max(youngest.values(), key=lambda each: (each is not eldest, self._pool.share(each.scope), each.id))

    def _share(self, scope: str) -> float:
        """A key's share of the places or of the pool, whichever is greater."""
        places = sum(sequence.scope == scope for sequence in self._running)
        return max(places / self._parallel, self._pool.share(scope))

    def _admit(self, lacking: _Lacking) -> None:
        """Adds the newcomers to `lacking` too. None passes one that waits for room, or a long prompt would starve."""
        passed_over: set[Sequence] = set()
        for _ in range(self._parallel):
            if len(self._running) == self._parallel:
                return
            if (sequence := self._waiting.first(self._share, passed_over)) is None or sequence.id in self._asked:
                return
            prefix = self._pool.longest_prefix(sequence)
            if self._gains_by_waiting(sequence, prefix, lacking):
                passed_over.add(sequence)
                continue
            if not self._pool.open(sequence, prefix):
                return
            self._waiting.serve(sequence)
            self._running.append(sequence)
            lacking[sequence] = self._uncached(sequence)
            self.found_in_cache.setdefault(sequence.id, len(sequence.tokens) - lacking[sequence])

    def _gains_by_waiting(self, sequence: Sequence, prefix: Prefix, lacking: _Lacking) -> bool:
        """Whether another is about to compute more of its prompt, as when many arrive with one system prompt."""
        others = [] if sequence.unscored else [other for other in _prompts(lacking) if other.kin == sequence.kin]
        coming = max((common_length(sequence.tokens, other.tokens) for other in others), default=0)
        return self._pool.keeps_history and coming > 2 * PAGE_TOKENS + prefix.tokens

    def _decode(self, sequence: Sequence, guesses: list[int]) -> Row:
        if not self._pool.reserve(sequence, len(sequence.tokens) + len(guesses)):
            guesses = []
        return self._pool.row(sequence, len(sequence.tokens) - 1, [sequence.tokens[-1], *guesses], 1 + len(guesses))

    def _chunks(self, lacking: _Lacking, room: int, most_outputs: int) -> list[Row]:
        """Half of the room is the oldest prompt's, so that it ends. The rest goes to the shortest first."""
        counts = dict.fromkeys(lacking, 0)
        for sequence, most in [
            (next(iter(lacking)), room // 2),
            *((each, room) for each in sorted(lacking, key=lacking.__getitem__)),
        ]:
            count = min(most, room, lacking[sequence] - counts[sequence])
            counts[sequence] += count
            room -= count
        rows = []
        spare_outputs = most_outputs - len(lacking)
        for sequence, count in counts.items():
            start = len(sequence.tokens) - lacking[sequence]
            if count and sequence.unscored:
                # Each token is an output. The last goes as a stream's, and draws the answer's first.
                outputs = min(count, lacking[sequence] - 1, 1 + spare_outputs)
                spare_outputs -= outputs - 1
                rows.append(self._pool.row(sequence, start, sequence.tokens[start : start + outputs], outputs))
                rows[-1].scored[:] = sequence.tokens[start + 1 : start + 1 + outputs]
            elif count:
                outputs = int(count == lacking[sequence])
                rows.append(self._pool.row(sequence, start, sequence.tokens[start : start + count], outputs))
        return rows

    def _chunk_tokens(self, prompt_tokens: int, *, beside_streams: bool) -> int:
        if self._tokens_per_s is None:
            affordable = 0.0 if beside_streams else MAX_STEP_TOKENS
        elif beside_streams:
            affordable = self._tokens_per_s * max(_STEP_BESIDE_STREAMS_S, _STREAM_SLOWDOWN * self._stream_step_s)
        else:
            affordable = self._tokens_per_s * STEP_ALONE_S
        return chunk_tokens(prompt_tokens, affordable, self._lanes)
