"""An upper bound on a slice's memory, as the terms of a Footprint."""

import mmap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from baton_contract.cards import CUDA_TORCH_BYTES
from baton_contract.worker_pb2 import MAX_GUESSED_TOKENS, MAX_STEP_TOKENS, PAGE_TOKENS, Footprint
from baton_worker.engine.footprint import TEMPLATE_BYTES, grammar_bytes
from baton_worker.reference.anatomy import Unforeseen, read_layer
from baton_worker.reference.architectures import Config
from baton_worker.reference.fused import buffer_floats
from baton_worker.reference.inputs import KEPT_ROTARY_PAGES
from baton_worker.reference.kernels.attention import attention_scratch_bytes
from baton_worker.reference.kernels.tuning import SCRATCH_BYTES
from baton_worker.reference.modules import Experts, TransposedLinear
from baton_worker.reference.skeleton import Place, Skeleton

_MIB = 1 << 20
_FLOAT_BYTES = 4

# Measured, with a margin: the interpreter, gRPC, torch, transformers and numba, at the peak of a first compilation.
_RUNTIME_BYTES = 552 * _MIB
# Every slice builds the whole model's empty modules, and parses every header.
_BYTES_PER_TENSOR = 2560
# The sampler's working arrays, for one row at a time.
_SAMPLER_BYTES_PER_LOGIT = 64
# At the peak of building a tokenizer, when its file is held as text, as Python objects and as tables.
_TOKENIZER_BYTES = 24 * _MIB
_TOKENIZER_BYTES_PER_ENTRY = 560
# Encoding takes up to 540 bytes a token, and the engine encodes up to twice the context before refusing a prompt.
_ENCODING_BYTES_PER_TOKEN = 1200
# Token ids in the scheduler and the sampler, and the page tables.
_BOOKKEEPING_BYTES_PER_TOKEN = 64

# On the host: what opening a card adds.
_CUDA_DRIVER_BYTES = 1536 * _MIB
# On the card: the context, with the kernels and workspace of cuBLAS, and the allocator's rounding of a layer's cache.
_CUDA_CONTEXT_BYTES = 1024 * _MIB
_CUDA_ROUNDING_BYTES_PER_LAYER = 8 * _MIB


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int
    key_width: int
    value_width: int


def estimate(model: Skeleton, tokenizer_entries: int, *, on_card: bool) -> Footprint:
    config = model.settings.config
    heads = [heads_of(layer, config) for layer in model.layers]
    embedded = {place.stored for place in model.embedding_places}
    step_bytes = max(_step_bytes(layer, config) for layer in model.layers)
    if not on_card:
        step_bytes = max(step_bytes, _fused_bytes(model.layers))
    # The product, and a copy of it while it is assembled or moved.
    logits_bytes = 2 * _FLOAT_BYTES * config.vocab_size
    footprint = Footprint(
        layer_bytes=[_weight_bytes(places) + on_card * _CUDA_ROUNDING_BYTES_PER_LAYER for places in model.layer_places],
        cache_bytes_per_token=[_FLOAT_BYTES * each.keys * (each.key_width + each.value_width) for each in heads],
        embedding_bytes=_weight_bytes(model.embedding_places),
        head_bytes=_weight_bytes(model.head_places),
        tied_bytes=_weight_bytes(place for place in model.head_places if place.stored in embedded),
        scratch_bytes=step_bytes + MAX_GUESSED_TOKENS * logits_bytes,
        scratch_bytes_per_cache_token=_BOOKKEEPING_BYTES_PER_TOKEN,
        logits_bytes_per_sequence=logits_bytes,
        runtime_bytes=host_bytes(on_card=on_card)
        + _BYTES_PER_TENSOR * sum(map(len, model.layer_places))
        + _SAMPLER_BYTES_PER_LOGIT * config.vocab_size,
        tokenizer_bytes=tokenizer_bytes(tokenizer_entries),
        template_bytes=TEMPLATE_BYTES,
        grammar_bytes=grammar_bytes(config.vocab_size),
    )
    if on_card:
        # CUDA's allocator keeps freed blocks that later requests may not fit.
        footprint.scratch_bytes += step_bytes + _CUDA_CONTEXT_BYTES
        footprint.runtime_bytes += _CUDA_DRIVER_BYTES
        # No term on the host follows the deployment's context, so the largest is assumed.
        footprint.tokenizer_bytes += _ENCODING_BYTES_PER_TOKEN * min(model.settings.max_context_tokens, 1 << 20)
    else:
        footprint.scratch_bytes_per_context_token = _ENCODING_BYTES_PER_TOKEN
    return footprint


def host_bytes(*, on_card: bool) -> int:
    return _RUNTIME_BYTES + (CUDA_TORCH_BYTES if on_card or torch.version.cuda else 0)


def tokenizer_bytes(entries: int) -> int:
    return _TOKENIZER_BYTES + _TOKENIZER_BYTES_PER_ENTRY * entries


def _weight_bytes(places: Iterable[Place]) -> int:
    """A mapped tensor can start and end inside a page."""
    return sum(place.size_bytes + 2 * mmap.PAGESIZE for place in places)


def heads_of(layer: nn.Module, config: Config) -> Heads:
    """Read from the module, since a config can hold settings such as `head_dim` that its architecture ignores."""
    attention: Any = next(child for child in layer.children() if hasattr(child, "scaling"))
    queries = config.num_attention_heads
    if hasattr(attention, "qk_head_dim"):  # DeepSeek expands its latent keys for every head
        return Heads(queries, queries, attention.qk_head_dim, attention.v_head_dim)
    width = getattr(attention, "head_dim", None) or attention.head_size
    return Heads(queries, queries // max(1, getattr(attention, "num_key_value_groups", 1)), width, width)


def _fused_bytes(layers: Iterable[nn.Module]) -> int:
    """The fused program's buffers, and the step's frames. Some layers may be fused where the whole model is not."""
    fusible = []
    for layer in layers:
        with suppress(Unforeseen):
            fusible.append(read_layer(layer))
    if not fusible:
        return 0
    frames = 8 * MAX_STEP_TOKENS * len(fusible[0].before_attention.weight)
    # Cosines and sines, for up to two kinds of layer.
    rotations = 4 * (KEPT_ROTARY_PAGES * PAGE_TOKENS + MAX_STEP_TOKENS) * fusible[0].attention.head_width
    return _FLOAT_BYTES * (sum(buffer_floats(fusible).values()) + frames + rotations) + SCRATCH_BYTES


def _step_bytes(layer: nn.Module, config: Config) -> int:
    """What a layer allocates in the largest step."""
    heads = heads_of(layer, config)
    attention_bytes = attention_scratch_bytes(heads.queries, heads.keys, heads.key_width, heads.value_width)
    return MAX_STEP_TOKENS * layer_floats_per_token(layer, config) * _FLOAT_BYTES + attention_bytes + SCRATCH_BYTES


def layer_floats_per_token(layer: nn.Module, config: Config) -> int:
    """A layer's stages are added up, since malloc may keep what one frees."""
    modules, heads = list(layer.modules()), heads_of(layer, config)
    widest = max(max(each.weight.shape) for each in modules if isinstance(each, nn.Linear | TransposedLinear))
    floats_per_token = (
        # The residual stream, the norms' intermediates, and the frames that carry the step in and out.
        16 * config.hidden_size
        # Queries, keys and values, and the intermediates of rotating them.
        + 6 * heads.queries * heads.key_width
        # The hungriest activations, the GELUs written in Python, hold five results of the widest product at once.
        + 5 * widest
    )
    for experts in modules:
        if isinstance(experts, Experts):
            # Each token is copied for each of its experts, going in and coming out, and one expert may get them all.
            routed = 4 * config.num_experts_per_tok * config.hidden_size
            floats_per_token += routed + 6 * experts.inner_width + 8 * experts.count
    return int(floats_per_token)
