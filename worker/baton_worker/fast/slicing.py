"""Presents some of a model's layers to llama.cpp as a model of their own, which computes just what they did.

llama.cpp numbers that model's layers from 0, and infers some settings from a layer's number or from their count. An
architecture is listed here once its source has been read for those, and tests/parity/test_fast_slices.py proves it.
"""

import math
from dataclasses import replace

import numpy as np

from baton_worker.fast.files import F32, Header, Numbers, Tensor, TensorReader, layer_of
from baton_worker.fast.library import native
from baton_worker.fast.virtual import VirtualFile

ARCHITECTURES = ("gemma3", "granite", "granitemoe", "llama", "qwen2", "qwen3", "qwen3moe")

EMBEDDING, HEAD, FINAL_NORM = "token_embd.weight", "output.weight", "output_norm.weight"
_HEAD_TENSORS = (FINAL_NORM, HEAD, "output.bias")
_SHARED_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# These list tensors by name.
_UNPROVEN_KEYS = ("general.tensor_extra.", "prism.")
# Built-in draft layers, and sizes for sliding layers, which llama.cpp gives to all if the first layer is one.
_UNPROVEN_COUNTS = (
    "nextn_predict_layers",
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count_swa",
)
_PATTERN = "attention.sliding_window_pattern"
# A file may give these for each layer, but for these architectures llama.cpp mostly goes by the first layer's.
_LAYER_SIZES = (
    "attention.head_count",
    "attention.head_count_kv",
    "expert_feed_forward_length",
    "expert_used_count",
    "feed_forward_length",
)
# Gemma 3 has one global layer in so many, unless its file says otherwise. llama.cpp knows the 27B by its layer count.
_GEMMA_PERIOD = 6
_GEMMA_27B_LAYERS = 62
_QUERY_NORM = "attn_q_norm.weight"
# ggml's Q1_0, Q2_0 and Q4_0: the fewest bits for each size of block.
_THIN_KINDS = (41, 42, 2)


def why_not_sliceable(header: Header) -> str:
    if header.architecture not in ARCHITECTURES:
        reason = f"Baton slices a GGUF of {', '.join(ARCHITECTURES)}, and this one is {header.architecture}"
    elif unproven := _unproven(header):
        reason = f"This GGUF has {unproven[0]}, which has not been proven in slices"
    else:
        return ""
    return f"{reason}. Use one slice, or import the model's safetensors version."


def _unproven(header: Header) -> list[str]:
    prefix = f"{header.architecture}."
    found = [key for key in (*header.numbers, *header.texts, *header.text_lists) if key.startswith(_UNPROVEN_KEYS)]
    found += [key for key in header.text_lists if key.startswith(prefix)]
    for key, value in _own_numbers(header).items():
        if key in _LAYER_SIZES:
            is_proven = len(np.unique(value)) == 1
        elif key in _UNPROVEN_COUNTS:
            is_proven = not value.any()
        else:
            is_proven = not value.ndim or key == _PATTERN
        if not is_proven:
            found.append(prefix + key)
    for name, tensor in header.tensors.items():
        is_known = layer_of(name) is not None or name in (EMBEDDING, *_HEAD_TENSORS, *_SHARED_TENSORS)
        if not is_known:
            found.append(f"the tensor {name}")
        elif name.endswith(_QUERY_NORM) and tensor.kind != F32:
            found.append(f"a {name} that is not float32")
    return found


def own_tensors(header: Header, layers: range) -> dict[str, Tensor]:
    """All that a slice reads after the headers, by the names that it has there."""
    tensors = {name: header.tensors[name] for name in _SHARED_TENSORS if name in header.tensors}
    for name, tensor in header.tensors.items():
        if (layer := layer_of(name)) is not None and layer in layers:
            tensors[f"blk.{layer - layers.start}.{name.split('.', 2)[2]}"] = tensor
    if layers.start == 0:
        tensors[EMBEDDING] = header.tensors[EMBEDDING]
    if layers.stop == header.layer_count:
        tensors[HEAD] = header.tensors[EMBEDDING]
        tensors |= {name: header.tensors[name] for name in _HEAD_TENSORS if name in header.tensors}
    return tensors


def slice_file(header: Header, layers: range) -> VirtualFile:
    """A model that is fed hidden states, even if it is the first slice, and has no tokenizer.

    llama.cpp insists on an embedding and a head. Zeros stand in for them, and unless the slice is last, they are for a
    vocabulary of one token.
    """
    is_last = layers.stop == header.layer_count
    width, token_count = header.tensors[EMBEDDING].shape
    tensors = own_tensors(header, layers)
    tensors[EMBEDDING] = embedding_stand_in(header) if is_last else zeros(F32, width, 1)
    tensors.setdefault(FINAL_NORM, zeros(F32, width, 1))

    numbers = _own_numbers(header)
    numbers |= {key: np.array(value.flat[0], np.uint32) for key, value in numbers.items() if key in _LAYER_SIZES}
    numbers["block_count"] = np.array(len(layers), np.uint32)
    numbers["vocab_size"] = np.array(token_count if is_last else 1, np.uint32)
    if layers.start:
        # Granite scales whatever it is fed.
        numbers.pop("embedding_scale", None)
    if header.architecture == "gemma3":
        numbers[_PATTERN] = sliding_layers(header)[layers.start : layers.stop]
        if not numbers[_PATTERN].any():
            # llama.cpp ends the process for a window that no layer has.
            numbers.pop("attention.sliding_window", None)
        if (factor := _gemma_scale(header, header.layer_count) / _gemma_scale(header, len(layers))) != 1:
            # Nothing but rotation comes between this norm and the scale, so it can make up the difference.
            tensors |= {name: _times(tensor, factor) for name, tensor in tensors.items() if name.endswith(_QUERY_NORM)}

    prefix = f"{header.architecture}."
    settings: dict[str, str | Numbers] = {"general.architecture": header.architecture, "tokenizer.ggml.model": "none"}
    settings |= {key: text for key, text in header.texts.items() if key.startswith(prefix)}
    settings |= {prefix + key: value for key, value in numbers.items()}
    return VirtualFile(settings, tensors)


def embedding_stand_in(header: Header) -> Tensor:
    """For the last slice, where it must have the head's shape."""
    real = header.tensors[EMBEDDING]
    kinds = [kind for kind in (*_THIN_KINDS, real.kind) if real.shape[0] % native.ggml_blck_size(kind) == 0]
    return min((zeros(kind, *real.shape) for kind in kinds), key=lambda tensor: tensor.size_bytes)


def token_scale(header: Header) -> np.float32:
    """What llama.cpp multiplies a token's embedding by, but not the hidden states that it is fed."""
    return np.float32(math.sqrt(header.tensors[EMBEDDING].shape[0]) if header.architecture == "gemma3" else 1)


def _own_numbers(header: Header) -> dict[str, Numbers]:
    prefix = f"{header.architecture}."
    return {key.removeprefix(prefix): value for key, value in header.numbers.items() if key.startswith(prefix)}


def sliding_layers(header: Header) -> Numbers:
    """Which of Gemma's layers have a window, and with it another base for their rotation."""
    pattern = _own_numbers(header).get(_PATTERN, np.array(_GEMMA_PERIOD))
    if pattern.ndim:
        return np.pad(pattern != 0, (0, header.layer_count))
    return np.array([not pattern or (layer + 1) % int(pattern) != 0 for layer in range(header.layer_count)])


def _gemma_scale(header: Header, layer_count: int) -> float:
    """What llama.cpp multiplies the queries by, in a Gemma 3 of so many layers."""
    numbers = _own_numbers(header)
    share = int(numbers["embedding_length"]) // int(numbers["attention.head_count"].flat[0])
    return 1 / math.sqrt(share if layer_count == _GEMMA_27B_LAYERS else numbers.get("attention.key_length", share))


def _times(tensor: Tensor, factor: float) -> Tensor:
    values = np.empty(tensor.size_bytes // 4, np.float32)
    with TensorReader() as files:
        files.read_into(values.data.cast("B"), tensor.stored)
    return replace(tensor, source=(values * factor).tobytes())


def zeros(kind: int, width: int, rows: int) -> Tensor:
    return Tensor(kind, (width, rows), native.ggml_row_size(kind, width) * rows, None)
