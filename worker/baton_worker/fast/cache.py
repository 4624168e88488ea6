"""Keeps the engine's sequences in llama.cpp's pool of cells, each of which holds one token for any of them."""

from dataclasses import dataclass

import llama_cpp

from baton_contract.worker_pb2 import Row
from baton_worker.engine.backend import ModelError
from baton_worker.fast.model import Context


@dataclass
class _Sequence:
    slot: int  # llama.cpp's sequence id
    length: int = 0


class Cache:
    """However large the pool, llama.cpp gives away a cell that has left its sequence's sliding window, and after a fork
    or a rewind it would attend to what remains without a word. It spares a cell that two sequences hold, so where
    there is a window, every slot has a twin that holds the same cells and is never run.
    """

    def __init__(self, context: Context) -> None:
        memory = llama_cpp.llama_get_memory(context.handle)
        assert memory
        self._memory = memory
        self._model = context.model
        self._sequences: dict[int, _Sequence] = {}
        self._free_slots = set(range(llama_cpp.llama_n_seq_max(context.handle)))
        # What to add to a slot for each id that holds its cells.
        self._holders = (0, self._model.max_sequences) if self._model.needs_twins else (0,)

    def seek(self, row: Row) -> int:
        """The row's slot, with its cache ending where the row starts."""
        held = self._sequences.get(row.sequence) or self._start(row.sequence)
        if row.start > held.length:
            raise ValueError(f"A row starts at token {row.start}, but its sequence has only {held.length}.")
        if row.start < held.length:
            if row.start:
                self._need_history(f"rewound to token {row.start}")
            self._cut(held, row.start)
        return held.slot

    def extend(self, row: Row) -> None:
        """The row has run."""
        held = self._sequences[row.sequence]
        held.length += len(row.tokens)
        for twin in self._holders[1:]:
            llama_cpp.llama_memory_seq_cp(self._memory, held.slot, held.slot + twin, row.start, -1)

    def fork(self, source: int, sequence: int, tokens: int) -> None:
        self._need_history("forked")
        original = self._sequences.get(source)
        if original is None or original.length < tokens or sequence in self._sequences:
            raise ValueError(f"Sequence {sequence} cannot start with {tokens} tokens of sequence {source}.")
        held = self._start(sequence)
        held.length = tokens
        for holder in self._holders:
            llama_cpp.llama_memory_seq_cp(self._memory, original.slot, held.slot + holder, 0, tokens)

    def free(self, sequence: int) -> None:
        if held := self._sequences.pop(sequence, None):
            self._cut(held, 0)
            self._free_slots.add(held.slot)

    def _start(self, sequence: int) -> _Sequence:
        if not self._free_slots:
            raise ValueError(f"The model was loaded for {len(self._sequences)} sequences at once, and no more.")
        held = self._sequences[sequence] = _Sequence(min(self._free_slots))
        self._free_slots.remove(held.slot)
        return held

    def _cut(self, held: _Sequence, length: int) -> None:
        for holder in self._holders:
            if not llama_cpp.llama_memory_seq_rm(self._memory, held.slot + holder, length, -1):
                raise ModelError(f"llama.cpp cannot cut a sequence of {self._model.path} to {length} tokens.")
        held.length = length

    def _need_history(self, action: str) -> None:
        if not self._model.keeps_history:
            raise ModelError(
                f"A sequence of this {self._model.header.architecture} model cannot be {action}: "
                "its recurrent state keeps no earlier version. Run it again from the start."
            )
