"""Bounds a model's memory, from llama.cpp's own account of what it would allocate."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import llama_cpp

from baton_contract.worker_pb2 import MAX_GUESSED_TOKENS, MAX_STEP_TOKENS, Footprint, QuantisedCache
from baton_worker.engine.backend import ModelError
from baton_worker.engine.footprint import TEMPLATE_BYTES, grammar_bytes
from baton_worker.fast.files import Header, Tensor, layer_of
from baton_worker.fast.library import log, native
from baton_worker.fast.model import POOL_GRAIN_TOKENS, Context, Model
from baton_worker.fast.slicing import EMBEDDING, HEAD, embedding_stand_in, why_not_sliceable
from baton_worker.fast.work import OF_EXPERTS

_MIB = 2**20
# The interpreter, numpy, gRPC, llama.cpp's libraries, and what malloc keeps after the load.
_RUNTIME_BYTES = 130 * _MIB
# Graph nodes and their bookkeeping.
_BYTES_PER_TENSOR = 48 * 1024
# llama.cpp's record of a cell's position and sequences. Some models keep two caches or three.
_BYTES_PER_CELL = 640
# llama.cpp's tables of tokens and merges, over their size in the file.
_TOKENIZER_FACTOR = 12
# Every slice parses the header, and the last has a blank record for each token.
_HEADER_FACTOR = 4
# A step's hidden states, as they pass through gRPC, protobuf, numpy and llama.cpp on the way in and out.
_HIDDEN_COPIES = 12
# llama.cpp rounds a step up to a multiple of the sequences, which can nearly double its compute buffer, and leaves
# out of its account the copy in which it quantises a product's input.
_COMPUTE_FACTOR = 3
# What AMX's layout adds to each block of these types, in any weights but experts' (ggml-cpu/amx/mmq.cpp).
_AMX_BLOCK_BYTES = {
    llama_cpp.GGML_TYPE_Q8_0: 4,
    llama_cpp.GGML_TYPE_Q4_K: 4,
    llama_cpp.GGML_TYPE_Q5_K: 4,
    llama_cpp.GGML_TYPE_IQ4_XS: 2,
}
# CUDA's libraries and pinned buffers on the host, and its context and cuBLAS workspace on each card.
_CUDA_HOST_BYTES = 1024 * _MIB
_CUDA_CARD_BYTES = 768 * _MIB
# Several cards keep this many copies of a step's attention mask.
_CUDA_MASK_COPIES = 4
# The widths of a key and a value for which llama.cpp has fused attention on a card (ggml-cuda/fattn.cu). Some need
# query heads to share each key head in multiples of the number given.
_CUDA_FUSED_WIDTHS = {
    **{(width, width): 1 for width in (40, 64, 72, 80, 96, 112, 128, 256)},
    (192, 128): 8,
    (320, 256): 32,
    (512, 512): 2,
    (576, 512): 2,
}

# So large that attention's share of the compute buffer has overtaken the rest, and grows at its final rate.
_LARGE_POOL_TOKENS = 2**16
_LAYER_CACHE = re.compile(rb"cache_[a-z_]+_l(\d+)")
_UNEVEN_HEAD = re.compile(r"block size (\d+) does not divide n_embd_head_[kv]=(\d+)")
# llama.cpp keeps these on the host.
_INPUTS = ("token_embd.", "per_layer_token_embd.", "position_embd.")


@dataclass(frozen=True)
class _Account:
    weights_bytes: int  # with any copy of a tied embedding that is repacked to serve as the head
    cache_bytes: int
    compute_bytes: int


def cpu_footprint(outline: Model, *, quantised_cache: bool = False) -> Footprint:
    def context(cache_tokens: int, parallel: int = 1) -> Context:
        # A worker reserves logits for every token of a step, but touches only those of one token for each sequence.
        return Context(
            outline, cache_tokens=cache_tokens, sequences=parallel, outputs=parallel, quantised_cache=quantised_cache
        )

    max_parallel = llama_cpp.llama_max_parallel_sequences()
    least = account(context(POOL_GRAIN_TOKENS))
    crowded = account(context(POOL_GRAIN_TOKENS, max_parallel))
    doubled = account(context(2 * _LARGE_POOL_TOKENS))
    large = account(large_context := context(_LARGE_POOL_TOKENS))
    cache_per_token = _rate(large.cache_bytes, doubled.cache_bytes, _LARGE_POOL_TOKENS)
    compute_per_token = _rate(large.compute_bytes, doubled.compute_bytes, _LARGE_POOL_TOKENS)
    # Recurrent layers keep a state for each sequence, whatever its length.
    state_per_sequence = _rate(least.cache_bytes, crowded.cache_bytes, max_parallel - 1)
    logits_bytes = 4 * outline.token_count
    compute_per_sequence = max(logits_bytes, _rate(least.compute_bytes, crowded.compute_bytes, max_parallel - 1))

    # llama.cpp clears a row of logits for every sequence that it can hold, kept ones too.
    spare_logits_bytes = outline.kept_sequences * logits_bytes + MAX_GUESSED_TOKENS * compute_per_sequence

    tensor_bytes = _tensor_bytes(outline)
    layer_bytes = [0] * outline.layer_count
    for name, size in tensor_bytes.items():
        if (layer := layer_of(name)) is not None and layer < outline.layer_count:
            layer_bytes[layer] += size
    embedding_bytes = sum(size for name, size in tensor_bytes.items() if name.startswith(_INPUTS))
    footprint = Footprint(
        layer_bytes=layer_bytes,
        cache_bytes_per_token=_divide(cache_per_token, _cache_by_layer(large_context)),
        embedding_bytes=embedding_bytes,
        head_bytes=max(0, least.weights_bytes - sum(layer_bytes) - embedding_bytes) + spare_logits_bytes,
        # The least cache stands for the padding of the pool.
        scratch_bytes=_COMPUTE_FACTOR * least.compute_bytes + least.cache_bytes,
        scratch_bytes_per_cache_token=_COMPUTE_FACTOR * compute_per_token + _BYTES_PER_CELL,
        logits_bytes_per_sequence=logits_bytes + compute_per_sequence + state_per_sequence,
        runtime_bytes=host_bytes(outline.header),
        tokenizer_bytes=tokenizer_bytes(outline.header),
        template_bytes=TEMPLATE_BYTES,
        grammar_bytes=grammar_bytes(outline.token_count),
    )
    _allow_for_any_cpu(footprint, outline.header, spare_logits_bytes)
    if not why_not_sliceable(outline.header):
        _allow_for_slices(footprint, outline)
    return footprint


def host_bytes(header: Header) -> int:
    return _RUNTIME_BYTES + _BYTES_PER_TENSOR * len(header.tensors)


def tokenizer_bytes(header: Header) -> int:
    return _TOKENIZER_FACTOR * header.size_bytes


def _allow_for_any_cpu(footprint: Footprint, header: Header, spare_logits_bytes: int) -> None:
    """llama.cpp's account is for this processor, and the model may run on another, whole or in slices."""
    head = header.tensors.get(HEAD) or header.tensors[EMBEDDING]
    width, token_count = head.shape[:2]
    # With the final norm, and a bias.
    own_head_bytes = head.size_bytes + 4 * (width + token_count) + spare_logits_bytes
    whole_bytes = footprint.head_bytes
    if not why_not_sliceable(header):
        whole_bytes = min(whole_bytes, own_head_bytes)  # any more is what AMX added to the layers here
        footprint.head_bytes = own_head_bytes + embedding_stand_in(header).size_bytes
    footprint.head_bytes = max(footprint.head_bytes, own_head_bytes)
    footprint.tied_bytes = footprint.head_bytes - whole_bytes
    # A weight that is repacked passes through a buffer of its own size, and with AMX even a 16-bit one does. Those are
    # loaded before any other, the largest first.
    footprint.head_loading_bytes = 2 * head.size_bytes + _amx_bytes(head)
    footprint.amx_bytes.extend([0] * len(footprint.layer_bytes))
    footprint.amx_bytes[-1] += _amx_bytes(head)
    for name, tensor in header.tensors.items():
        if (layer := layer_of(name)) is not None and layer < len(footprint.layer_bytes):
            footprint.amx_bytes[layer] += _amx_bytes(tensor) * (not name.endswith(OF_EXPERTS))


def _amx_bytes(tensor: Tensor) -> int:
    added_bytes = _AMX_BLOCK_BYTES.get(tensor.kind, 0)
    return added_bytes * math.prod(tensor.shape) // int(native.ggml_blck_size(tensor.kind))


def _allow_for_slices(footprint: Footprint, outline: Model) -> None:
    """In a whole model, a weight's buffer is gone before the rest have arrived, but a slice may have little else."""
    tensor_bytes = _tensor_bytes(outline)
    largest_bytes = max(size for name, size in tensor_bytes.items() if layer_of(name) is not None)
    # The head's buffer is kept for any weight of half its size or more.
    head_bytes = tensor_bytes.get(HEAD, tensor_bytes[EMBEDDING])
    buffer_bytes = max(largest_bytes, head_bytes if head_bytes <= 2 * largest_bytes else 0)
    hidden_bytes = _HIDDEN_COPIES * 4 * MAX_STEP_TOKENS * outline.width
    footprint.scratch_bytes = max(footprint.scratch_bytes + hidden_bytes, buffer_bytes)
    footprint.runtime_bytes += _HEADER_FACTOR * outline.header.size_bytes


def cuda_footprint(outline: Model, cpu: Footprint) -> Footprint:
    """Derived from the CPU's, whose graph is the same, because an inspection is given no card."""
    tensor_bytes = _tensor_bytes(outline)
    cuda = Footprint()
    cuda.CopyFrom(cpu)
    # The embedding, or what stands in for it, stays on the host, so a tied head is a copy of it.
    cuda.head_bytes -= cpu.tied_bytes
    cuda.embedding_bytes = cuda.tied_bytes = cuda.head_loading_bytes = 0
    cuda.ClearField("amx_bytes")
    if HEAD not in tensor_bytes:
        cuda.head_bytes += tensor_bytes.get(EMBEDDING, 0)
    # A long step borrows the card for the CPU's layers too, one at a time.
    cuda.scratch_bytes += _CUDA_CARD_BYTES + max(cpu.layer_bytes)
    # On a card, logits cost memory once they are reserved.
    cuda.scratch_bytes += 4 * outline.token_count * MAX_STEP_TOKENS
    cuda.scratch_bytes_per_cache_token *= _CUDA_MASK_COPIES
    cuda.scratch_bytes_per_cache_token += _unfused_bytes_per_token(outline, max(cpu.cache_bytes_per_token))
    # Each tensor passes through the host on its way to the card.
    cuda.runtime_bytes += _CUDA_HOST_BYTES + cpu.embedding_bytes + max(tensor_bytes.values())
    cuda.runtime_bytes += 4 * outline.token_count * outline.kept_sequences
    return cuda


def with_quantised_cache(outline: Model, plain: Footprint) -> QuantisedCache:
    """`plain` is the CPU's footprint with a 16-bit cache."""
    try:
        cpu = cpu_footprint(outline, quantised_cache=True)
    except ModelError:
        if uneven := _UNEVEN_HEAD.search(log.reasons()):
            return QuantisedCache(why_not=f"its attention heads are {uneven[2]} wide, not a multiple of {uneven[1]}")
        return QuantisedCache(why_not=f"llama.cpp refuses it: {log.reasons()}")
    layer_cache_bytes = max(plain.cache_bytes_per_token)
    if _unfused_bytes_per_token(outline, layer_cache_bytes):
        # Only fused attention reads such a cache, so at each step every layer's would cross to the host.
        return QuantisedCache(cpu=cpu)
    cuda = cuda_footprint(outline, cpu)
    # For more than a token or two, a card widens one layer's cache to 16 bits (ggml-cuda/fattn.cu).
    cuda.scratch_bytes_per_cache_token += layer_cache_bytes
    return QuantisedCache(cpu=cpu, cuda=cuda)


def _unfused_bytes_per_token(outline: Model, layer_cache_bytes: int) -> int:
    """What attention adds for each cell of the pool if a card cannot fuse it. A CPU fuses any width."""
    count, prefix = outline.header.count, f"{outline.header.architecture}.attention"
    heads: int = llama_cpp.llama_model_n_head(outline.handle)
    if not heads:
        return 0
    width = outline.width // heads
    widths = (count(f"{prefix}.key_length", width), count(f"{prefix}.value_length", width))
    sharing = heads // (llama_cpp.llama_model_n_head_kv(outline.handle) or heads)
    if widths in _CUDA_FUSED_WIDTHS and sharing % _CUDA_FUSED_WIDTHS[widths] == 0:
        return 0
    # Every head's scores with cuBLAS's copies took under 12 bytes each on an H100. A layer's cache is copied twice.
    return 14 * heads * MAX_STEP_TOKENS + 2 * layer_cache_bytes


def _tensor_bytes(outline: Model) -> dict[str, int]:
    return {name: tensor.size_bytes for name, tensor in outline.header.tensors.items()}


def account(context: Context) -> _Account:
    buffers = list(_entries(native.llama_get_memory_breakdown(context.handle).root))
    return _Account(
        weights_bytes=sum(buffer.weights_bytes for buffer in buffers),
        cache_bytes=sum(buffer.cache_bytes for buffer in buffers),
        compute_bytes=sum(buffer.compute_bytes for buffer in buffers),
    )


def _entries(node: Any) -> Iterator[Any]:
    if node:
        yield node.contents
        yield from _entries(node.contents.left)
        yield from _entries(node.contents.right)


def _cache_by_layer(context: Context) -> list[int]:
    """How the cache is divided: some layers have none, or borrow another's. A step writes to a view of each tensor."""
    outline, graph = context.model, native.llama_graph_reserve(context.handle, 1, 1, 1)
    sizes: dict[tuple[int, bytes], int] = {}
    for index in range(native.ggml_graph_n_nodes(graph) if graph else 0):
        node = native.ggml_graph_node(graph, index)
        if name := _LAYER_CACHE.match(native.ggml_get_name(node)):
            key = (int(name[1]), name[0])
            sizes[key] = max(sizes.get(key, 0), native.ggml_nbytes(node))
    by_layer = [sum(size for key, size in sizes.items() if key[0] == layer) for layer in range(outline.layer_count)]
    return by_layer if any(by_layer) else [1] * outline.layer_count


def _rate(before: int, after: int, units: int) -> int:
    return max(0, -((before - after) // units))


def _divide(total: int, proportions: Sequence[int]) -> list[int]:
    return [_rate(0, total * proportion, sum(proportions)) for proportion in proportions]
