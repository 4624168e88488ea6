"""Models of nothing but zeros, for timing llama.cpp's kernels on one core."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Self

import llama_cpp
import numpy as np

from baton_contract.worker_pb2 import LoadRequest, Row
from baton_worker.engine.backend import Progress
from baton_worker.fast.files import F32, Header, Numbers, Tensor
from baton_worker.fast.library import start
from baton_worker.fast.model import Context, load_model
from baton_worker.fast.offload import Offload
from baton_worker.fast.slicing import EMBEDDING, FINAL_NORM, zeros
from baton_worker.fast.steps import Batch, Decoder
from baton_worker.fast.virtual import VirtualFile

CONTEXT_TOKENS = 768
_WIDTH, _HEAD_WIDTH = 2048, 128
# The shortest row that every type can have.
_NARROW = 256
_EXPERTS, _EXPERT_WIDTH = 4, 768
_ATTENTION_HEADS = 8


class Sample:
    """`values` is how many of those that it is meant to time meet a token: in attention, for each earlier token."""

    def __init__(
        self, layer: Mapping[str, Tensor], counts: Mapping[str, int], values: int, *, quantised_cache: bool = False
    ) -> None:
        self.values = values
        layers, row = counts["block_count"], zeros(F32, counts["embedding_length"], 1)
        layer = {**layer, "attn_norm": row, "ffn_norm": row}
        tensors = {f"blk.{index}.{name}.weight": each for index in range(layers) for name, each in layer.items()}
        counts = {**counts, "context_length": CONTEXT_TOKENS, "vocab_size": 1}
        numbers: dict[str, Numbers] = {f"llama.{key}": np.array(count, np.uint32) for key, count in counts.items()}
        numbers["llama.attention.layer_norm_rms_epsilon"] = np.array(1e-5, np.float32)
        texts = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
        file = VirtualFile({**texts, **numbers}, tensors | {EMBEDDING: row, FINAL_NORM: row})
        header = Header((Path("a sample model"),), texts, numbers, (), file.tensors, 0)
        model = load_model(header, file, Offload(), LoadRequest(), Progress())
        self._context = Context(model, cache_tokens=CONTEXT_TOKENS, quantised_cache=quantised_cache)
        self._decoder = Decoder(self._context, Progress())

    @classmethod
    def of_weights(cls, kind: int, size_bytes: int) -> Self:
        """As many layers as fit in `size_bytes`, and at least one."""
        layer, counts = _layer(kind, _WIDTH, _WIDTH // _HEAD_WIDTH, _HEAD_WIDTH, _WIDTH)
        layers = max(1, size_bytes // sum(each.size_bytes for each in layer.values()))
        return cls(layer, counts | {"block_count": layers}, layers * _values(layer))

    @classmethod
    def of_experts(cls, kind: int) -> Self:
        """Every token is sent to each of them."""
        layer, counts = _layer(kind, _WIDTH, _NARROW // _HEAD_WIDTH, _HEAD_WIDTH, _EXPERT_WIDTH)
        for name in ("ffn_gate", "ffn_up", "ffn_down"):
            one = layer.pop(name)
            layer[f"{name}_exps"] = replace(one, shape=(*one.shape, _EXPERTS), size_bytes=_EXPERTS * one.size_bytes)
        layer["ffn_gate_inp"] = zeros(F32, _WIDTH, _EXPERTS)
        return cls(layer, counts | {"expert_count": _EXPERTS, "expert_used_count": _EXPERTS}, _values(layer))

    @classmethod
    def of_attention(cls, head_width: int, *, quantised_cache: bool) -> Self:
        layer, counts = _layer(F32, 32, _ATTENTION_HEADS, head_width, 32)
        return cls(layer, counts, 2 * _ATTENTION_HEADS * head_width, quantised_cache=quantised_cache)

    def step(self, tokens: int, earlier_tokens: int = 0) -> None:
        """The cache must hold the earlier tokens, and forgets any others."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context.handle), 0, earlier_tokens, -1)
        batch = Batch(self._context.model.width, takes_tokens=True)
        # llama.cpp finishes the last layer only for the tokens whose logits are wanted.
        batch.add(Row(start=earlier_tokens, tokens=[0] * tokens, outputs=tokens), 0)
        self._decoder.decode(batch)


def _layer(kind: int, width: int, heads: int, head_width: int, inner: int) -> tuple[dict[str, Tensor], dict[str, int]]:
    start()
    layer = dict.fromkeys(("attn_q", "attn_k", "attn_v"), zeros(kind, width, heads * head_width))
    layer |= dict.fromkeys(("ffn_gate", "ffn_up"), zeros(kind, width, inner))
    layer |= {"attn_output": zeros(kind, heads * head_width, width), "ffn_down": zeros(kind, inner, width)}
    counts = dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), head_width)
    counts |= {"block_count": 1, "embedding_length": width, "feed_forward_length": inner, "attention.head_count": heads}
    return layer, counts


def _values(layer: Mapping[str, Tensor]) -> int:
    return sum(math.prod(each.shape) for each in layer.values())
