"""How hidden states enter the first slice, and how they leave any but the last."""

import ctypes
from ctypes import c_void_p

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from baton_contract.worker_pb2 import MAX_STEP_TOKENS
from baton_worker.engine.backend import Floats, ModelError, Progress
from baton_worker.fast.files import F32, Header, TensorReader
from baton_worker.fast.library import native
from baton_worker.fast.slicing import EMBEDDING, token_scale

_READ_BYTES = 2**24


class Embedding:
    """Held outside llama.cpp, which would also want a head and logits for a vocabulary that it knew of."""

    def __init__(self, header: Header, progress: Progress) -> None:
        tensor = header.tensors[EMBEDDING]
        _, token_count = tensor.shape
        self._scale = token_scale(header)
        self._to_float = None if tensor.kind == F32 else native.ggml_get_type_traits(tensor.kind).contents.to_float
        table = np.empty(tensor.size_bytes, np.uint8)
        with TensorReader() as files:
            for start in range(0, len(table), _READ_BYTES):
                files.read_into(table[start : start + _READ_BYTES].data, tensor.stored, start)
                progress.tick()
        if not native.ggml_validate_row_data(tensor.kind, table.ctypes.data, len(table)):
            raise ModelError(f"{tensor.stored.path} has invalid data in {EMBEDDING}. Download the model again.")
        self._rows = table.reshape(token_count, -1)

    def look_up(self, tokens: NDArray[np.int32], hidden: Floats) -> None:
        """Fills `hidden`, which is [tokens, width]."""
        rows = self._rows[tokens]
        if self._to_float:
            self._to_float(rows.ctypes.data, hidden.ctypes.data, hidden.size)
        else:
            hidden[:] = rows.view(np.float32)
        hidden *= self._scale


class Tap:
    """Copies out the last layer's result as soon as llama.cpp has it, and ends the step there."""

    def __init__(self, layer_count: int, width: int) -> None:
        wanted = f"l_out-{layer_count - 1}".encode()
        # Called for every node of every step. It keeps the interpreter's lock, which could be slow to get back.
        name_of = ctypes.cast(native.ggml_get_name, ctypes.PYFUNCTYPE(ctypes.c_char_p, c_void_p))

        def on_node(tensor: int, is_question: bool, _: object) -> bool:
            if is_question:
                return bool(name_of(tensor) == wanted)
            self._size_bytes = native.ggml_nbytes(tensor)
            native.ggml_backend_tensor_get(tensor, self._hidden.ctypes.data, 0, self._size_bytes)
            return False

        self._hidden = np.empty((MAX_STEP_TOKENS, width), np.float32)
        self._size_bytes = 0
        self.callback = llama_cpp.ggml_backend_sched_eval_callback(on_node)

    def take(self, tokens: int) -> Floats:
        hidden, size_bytes, self._size_bytes = self._hidden[:tokens], self._size_bytes, 0
        if size_bytes != hidden.nbytes:
            raise RuntimeError(f"llama.cpp gave {size_bytes} bytes of hidden states, and not {hidden.nbytes}.")
        return hidden
