"""Runs the step contract on a whole model: the rows of a step are one call of llama_decode."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import llama_cpp
import numpy as np

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, Row
from baton_worker.engine.backend import Floats, ModelError, Progress
from baton_worker.fast.library import log
from baton_worker.fast.model import Context

# A step of this many multiplications takes about a tenth of a second on two cores. From there up, a call into Python
# after each operation is too small a part to measure.
_LONG_STEP_PRODUCTS = 10**10
_NO_CALLBACK = ctypes.cast(0, llama_cpp.ggml_abort_callback)
_NO_DATA = ctypes.c_void_p()
_POOL_FULL = 1


@dataclass
class _Sequence:
    slot: int  # llama.cpp's sequence id
    length: int = 0


class _Batch:
    """llama_batch over numpy arrays, each with an entry for every token of a step."""

    def __init__(self) -> None:
        self.tokens = np.zeros(MAX_STEP_TOKENS, np.int32)
        self.positions = np.zeros(MAX_STEP_TOKENS, np.int32)
        self.slots = np.zeros(MAX_STEP_TOKENS, np.int32)
        self.wanted = np.zeros(MAX_STEP_TOKENS, np.int8)
        # llama.cpp takes a list of sequences for each token. Each of ours has one entry, in `slots`.
        self._list_lengths = np.ones(MAX_STEP_TOKENS, np.int32)
        self._lists = self.slots.ctypes.data + self.slots.itemsize * np.arange(MAX_STEP_TOKENS, dtype=np.uintp)
        integers = ctypes.POINTER(ctypes.c_int32)
        self.native = llama_cpp.llama_batch(
            token=self.tokens.ctypes.data_as(integers),
            pos=self.positions.ctypes.data_as(integers),
            n_seq_id=self._list_lengths.ctypes.data_as(integers),
            seq_id=self._lists.ctypes.data_as(ctypes.POINTER(integers)),
            logits=self.wanted.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def add(self, row: Row, slot: int) -> None:
        first = self.native.n_tokens
        end = first + len(row.tokens)
        if end > MAX_STEP_TOKENS or row.outputs > len(row.tokens):
            raise ValueError(f"A step holds at most {MAX_STEP_TOKENS} tokens, and one output for each.")
        self.tokens[first:end] = row.tokens[:]
        self.positions[first:end] = range(row.start, row.start + end - first)
        self.slots[first:end] = slot
        self.wanted[first:end] = 0
        self.wanted[end - row.outputs : end] = 1
        self.native.n_tokens = end


class WholeModel:
    """A slice that is both first and last."""

    def __init__(self, context: Context, progress: Progress) -> None:
        def tick(_: object) -> bool:
            progress.tick()
            return False  # True would abandon the step

        self._context = context
        self._model = context.model
        self._progress = progress
        self._tick = llama_cpp.ggml_abort_callback(tick)
        self._long_step_tokens = _LONG_STEP_PRODUCTS / llama_cpp.llama_model_n_params(self._model.handle)
        memory = llama_cpp.llama_get_memory(context.handle)
        assert memory
        self._memory = memory
        # Tokens that the file says must never be drawn, such as those that stand for images.
        count = ctypes.c_int32()
        listed = llama_cpp.llama_vocab_get_suppress_tokens(self._model.vocabulary, ctypes.pointer(count))
        self._suppressed = [listed[index] for index in range(count.value)] if listed else []
        self._batch = _Batch()
        self._sequences: dict[int, _Sequence] = {}
        self._free_slots = set(range(llama_cpp.llama_n_seq_max(context.handle)))

    def forward(self, rows: Sequence[Row], hidden: Floats | None) -> Floats:
        self._batch.native.n_tokens = 0
        for row in rows:
            self._batch.add(row, self._seek(row).slot)
        if self._batch.native.n_tokens:
            self._decode()
        for row in rows:
            self._sequences[row.sequence].length += len(row.tokens)
        shape = (sum(row.outputs for row in rows), self._model.token_count)
        if not shape[0]:
            return np.empty(shape, np.float32)
        logits: Floats = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context.handle), shape)
        logits[:, self._suppressed] = -np.inf
        return logits

    def free(self, sequence: int) -> None:
        if held := self._sequences.pop(sequence, None):
            llama_cpp.llama_memory_seq_rm(self._memory, held.slot, -1, -1)
            self._free_slots.add(held.slot)

    def _seek(self, row: Row) -> _Sequence:
        """The row's sequence, with its cache ending where the row starts."""
        held = self._sequences.get(row.sequence)
        if held is None:
            if not self._free_slots:
                raise ValueError(f"The model was loaded for {len(self._sequences)} sequences at once, and no more.")
            held = self._sequences[row.sequence] = _Sequence(min(self._free_slots))
            self._free_slots.remove(held.slot)
        if row.start > held.length:
            raise ValueError(f"A row starts at token {row.start}, but its sequence has only {held.length}.")
        if row.start < held.length:
            self._rewind(held, row.start)
        return held

    def _rewind(self, held: _Sequence, length: int) -> None:
        model = self._model.handle
        refusal = f"A sequence of this {self._model.header.architecture} model cannot be rewound to token {length}"
        if length and (llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)):
            raise ModelError(f"{refusal}: its recurrent state keeps no earlier version. Run it again from the start.")
        # llama.cpp reuses cells that have left a sliding window, and would attend to what remains without a word.
        oldest_needed = max(0, length + 1 - llama_cpp.llama_model_n_swa(model))
        if length and llama_cpp.llama_memory_seq_pos_min(self._memory, held.slot) > oldest_needed:
            raise ModelError(f"{refusal}: its sliding window has moved on. Run it again from the start.")
        if not llama_cpp.llama_memory_seq_rm(self._memory, held.slot, length, -1):
            raise ModelError(f"{refusal}: llama.cpp cannot cut its cache. Run it again from the start.")
        held.length = length

    def _decode(self) -> None:
        context, batch = self._context.handle, self._batch.native
        is_long = batch.n_tokens >= self._long_step_tokens
        llama_cpp.llama_set_abort_callback(context, self._tick if is_long else _NO_CALLBACK, _NO_DATA)
        if status := llama_cpp.llama_decode(context, batch):
            reason = "the cache pool is full" if status == _POOL_FULL else log.reasons()
            raise RuntimeError(f"llama.cpp failed a step of {batch.n_tokens} tokens with status {status}: {reason}.")
        self._progress.tick()
