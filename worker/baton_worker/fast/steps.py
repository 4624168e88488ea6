"""Runs the step contract: the rows of a step are one call of llama_decode."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, Row
from baton_worker.engine.backend import Floats, ModelError, Progress
from baton_worker.fast.cache import Cache
from baton_worker.fast.ends import Embedding
from baton_worker.fast.library import log
from baton_worker.fast.model import Context

# A step of this many multiplications takes about a tenth of a second on two cores. From there up, a call into Python
# after each operation is too small a part to measure.
_LONG_STEP_PRODUCTS = 10**10
_NO_CALLBACK = ctypes.cast(0, llama_cpp.ggml_abort_callback)
_NO_DATA = ctypes.c_void_p()
_POOL_FULL = 1


class Batch:
    """llama_batch over numpy arrays, each with an entry for every token of a step."""

    def __init__(self, width: int, *, takes_tokens: bool, capacity: int = MAX_STEP_TOKENS) -> None:
        self.hidden = np.zeros((0 if takes_tokens else capacity, width), np.float32)
        self.tokens = np.zeros(capacity, np.int32)
        self.positions = np.zeros(capacity, np.int32)
        self.slots = np.zeros(capacity, np.int32)
        self.wanted = np.zeros(capacity, np.int8)
        # llama.cpp takes a list of sequences for each token. Each of ours has one entry, in `slots`.
        self._list_lengths = np.ones(capacity, np.int32)
        self._lists = self.slots.ctypes.data + self.slots.itemsize * np.arange(capacity, dtype=np.uintp)
        integers = ctypes.POINTER(ctypes.c_int32)
        self.native = llama_cpp.llama_batch(
            token=self.tokens.ctypes.data_as(integers) if takes_tokens else None,
            embd=None if takes_tokens else self.hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float)),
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


class GgufSlice:
    def __init__(
        self, context: Context, progress: Progress, *, takes_tokens: bool, embedding: Embedding | None
    ) -> None:
        """llama.cpp takes tokens only for a whole model. The first of several slices has an `embedding` instead."""
        self._context = context
        self._model = context.model
        self._decoder = Decoder(context, progress)
        # Tokens that the file says must never be drawn, such as those that stand for images.
        listed = self._model.header.numbers.get("tokenizer.ggml.suppress_tokens", np.empty(0, np.int32))
        self._suppressed = listed[(listed >= 0) & (listed < self._model.token_count)]
        self._embedding = embedding
        self._batch = Batch(self._model.width, takes_tokens=takes_tokens)
        self._cache = Cache(context)

    def hold(self, adapter: str, folder: Path) -> None:
        raise ModelError("A GGUF takes no adapters. Serve the safetensors model, or `baton convert` the adapter.")

    def drop(self, adapter: str) -> None:
        raise KeyError(adapter)

    def forward(self, rows: Sequence[Row], hidden: Floats | None) -> Floats:
        self._batch.native.n_tokens = 0
        for row in rows:
            self._batch.add(row, self._cache.seek(row))
        count, tap = self._batch.native.n_tokens, self._context.tap
        if self._embedding:
            self._embedding.look_up(self._batch.tokens[:count], self._batch.hidden[:count])
        elif hidden is not None:
            self._batch.hidden[:count] = hidden.reshape(count, self._model.width)
        if tap:
            # llama.cpp finishes the last layer only for the tokens whose logits are wanted.
            self._batch.wanted[:count] = 1
        if count:
            self._decoder.decode(self._batch)
        for row in rows:
            self._cache.extend(row)
        if tap:
            return tap.take(count)
        shape = (sum(row.outputs for row in rows), self._model.token_count)
        if not shape[0]:
            return np.empty(shape, np.float32)
        address = ctypes.addressof(llama_cpp.llama_get_logits(self._context.handle).contents)
        buffer: Any = (ctypes.c_float * (shape[0] * shape[1])).from_address(address)
        buffer.owner = self._context  # which would take the memory with it
        logits = np.frombuffer(buffer, np.float32).reshape(shape)
        logits[:, self._suppressed] = -np.inf
        return logits

    def fork(self, source: int, sequence: int, tokens: int) -> None:
        self._cache.fork(source, sequence, tokens)

    def free(self, sequence: int) -> None:
        self._cache.free(sequence)


class Decoder:
    """Calls llama_decode, and shows progress during a long step."""

    def __init__(self, context: Context, progress: Progress) -> None:
        def tick(_: object) -> bool:
            progress.tick()
            return False  # True would abandon the step

        self._context = context
        self._progress = progress
        self._tick = llama_cpp.ggml_abort_callback(tick)
        self._long_step_tokens = _LONG_STEP_PRODUCTS / llama_cpp.llama_model_n_params(context.model.handle)

    def decode(self, step: Batch) -> None:
        context, batch = self._context.handle, step.native
        is_long = batch.n_tokens >= self._long_step_tokens
        llama_cpp.llama_set_abort_callback(context, self._tick if is_long else _NO_CALLBACK, _NO_DATA)
        if status := llama_cpp.llama_decode(context, batch):
            reason = "the cache pool is full" if status == _POOL_FULL else log.reasons()
            raise RuntimeError(f"llama.cpp failed a step of {batch.n_tokens} tokens with status {status}: {reason}.")
        self._progress.tick()
