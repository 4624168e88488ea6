"""Keeps the converter's memory small.

It computes a tensor only when it writes it, but then whole and in float32: 6 to 8 GB for a 70B model's embedding, or
for one layer's experts. Those two kinds are written in chunks instead, through the converter's own type for that.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from baton_worker.engine.backend import Floats

gguf: Any = importlib.import_module("gguf")

CHUNK_ELEMENTS = 1 << 22


def stream_large_tensors(model: Any) -> None:
    """`model` is one of the converter's. Each tensor goes from its `get_tensors` through its `modify_tensors`."""
    get_tensors, modify_tensors = model.get_tensors, model.modify_tensors
    stored: dict[str, Any] = {}

    def getting() -> Iterator[tuple[str, Any]]:
        for name, tensor in get_tensors():
            stored.clear()
            stored[name] = tensor
            yield name, tensor

    def modifying(widened: Any, name: str, layer: int | None) -> Iterator[tuple[str, Any]]:
        original = stored.pop(name, None)
        for new_name, tensor in modify_tensors(widened, name, layer):
            chunks = _chunks(tensor, original if _is_start_of(tensor, widened) else None)
            yield new_name, gguf.LazyChunkedTensor(chunks, tensor.shape, "float32") if chunks else tensor

    model.get_tensors, model.modify_tensors = getting, modifying


def _is_start_of(tensor: Any, widened: Any) -> bool:
    """The whole of it, or its first rows: Gemma's embedding is cut to the size of the tokenizer."""
    arguments: tuple[Any, ...] = getattr(tensor, "_args", ())
    return tensor is widened or (
        len(arguments) == 2
        and arguments[0] is widened
        and isinstance(rows := arguments[1], slice)
        and (rows.start, rows.step) == (None, None)
    )


def _chunks(tensor: Any, original: Any) -> list[Callable[[], Floats]]:
    """`original` is the tensor as it is stored, if all that was done to it was to widen it and drop its last rows."""
    is_pending = isinstance(tensor, gguf.LazyBase) and tensor._data is None
    if not is_pending or len(tensor.shape) < 2 or tensor.shape.numel() <= CHUNK_ELEMENTS:
        return []
    if original is not None:
        count, step = tensor.shape[0], max(1, CHUNK_ELEMENTS // tensor.shape[1:].numel())
        return [partial(_rows, original, start, min(count, start + step)) for start in range(0, count, step)]
    if tensor._func is torch.stack and len(tensor._args) == 1 and not tensor._kwargs.get("dim") and tensor.ndim > 2:
        return [partial(_once, [expert]) for expert in tensor._args[0]]
    return []


def _rows(original: Any, start: int, end: int) -> Floats:
    """Made eager, a stored tensor is only a mapping of its file."""
    return _floats(gguf.LazyBase.to_eager(original)[start:end])


def _once(holder: list[Any]) -> Floats:
    """A lazy tensor keeps its value once it has been computed, so it is let go."""
    return _floats(gguf.LazyBase.to_eager(holder.pop()))


def _floats(tensor: torch.Tensor) -> Floats:
    return tensor.float().numpy()
