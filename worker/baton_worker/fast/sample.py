"""A model of nothing but zeros, for timing llama.cpp's kernels on one type of weights and one core."""

import math
from pathlib import Path

import llama_cpp
import numpy as np

from baton_contract.worker_pb2 import LoadRequest, Row
from baton_worker.engine.backend import Progress
from baton_worker.fast.files import F32, Header, Numbers
from baton_worker.fast.library import start
from baton_worker.fast.model import POOL_GRAIN_TOKENS, Context, load_model
from baton_worker.fast.offload import Offload
from baton_worker.fast.slicing import EMBEDDING, FINAL_NORM, zeros
from baton_worker.fast.steps import Batch, Decoder
from baton_worker.fast.virtual import VirtualFile

BATCH_TOKENS = 64
_WIDTH, _HEADS = 2048, 16
_MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


class Sample:
    def __init__(self, kind: int, size_bytes: int) -> None:
        """As many layers as fit in `size_bytes`, and at least one."""
        start()
        matrix, row = zeros(kind, _WIDTH, _WIDTH), zeros(F32, _WIDTH, 1)
        layers = max(1, size_bytes // (len(_MATRICES) * matrix.size_bytes))
        self.values = layers * len(_MATRICES) * math.prod(matrix.shape)
        layer = dict.fromkeys(_MATRICES, matrix) | {"attn_norm": row, "ffn_norm": row}
        tensors = {f"blk.{index}.{name}.weight": each for index in range(layers) for name, each in layer.items()}
        counts = {
            "block_count": layers,
            "context_length": POOL_GRAIN_TOKENS,
            "embedding_length": _WIDTH,
            "feed_forward_length": _WIDTH,
            "attention.head_count": _HEADS,
            "vocab_size": 1,
        }
        numbers: dict[str, Numbers] = {f"llama.{key}": np.array(count, np.uint32) for key, count in counts.items()}
        numbers["llama.attention.layer_norm_rms_epsilon"] = np.array(1e-5, np.float32)
        texts = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
        file = VirtualFile({**texts, **numbers}, tensors | {EMBEDDING: row, FINAL_NORM: row})
        header = Header((Path("a sample model"),), texts, numbers, (), file.tensors, 0)
        model = load_model(header, file, Offload(), LoadRequest(), Progress())
        self._context = Context(model, cache_tokens=POOL_GRAIN_TOKENS)
        self._decoder = Decoder(self._context, Progress())

    def step(self, tokens: int) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context.handle), False)
        batch = Batch(_WIDTH, takes_tokens=True)
        # llama.cpp finishes the last layer only for the tokens whose logits are wanted.
        batch.add(Row(tokens=[0] * tokens, outputs=tokens), 0)
        self._decoder.decode(batch)
