"""Keeps the converter's memory small.

It computes a tensor only when it writes it, but then whole and in float32: 6 to 8 GB for a 70B model's embedding, or
for one layer's experts. Large tensors are written in chunks instead, through the converter's own type for that. One
whose rows it shuffles, such as a Llama's queries, is shuffled in its stored type, and then widened in chunks.
"""

import importlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from types import EllipsisType
from typing import Any

import torch

from baton_worker.engine.backend import Floats

gguf: Any = importlib.import_module("gguf")

CHUNK_ELEMENTS = 1 << 22
_REARRANGING = {"__getitem__", "contiguous", "permute", "reshape", "squeeze", "swapaxes", "transpose", "view"}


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
            chunks = _chunks(tensor, widened, original)
            yield new_name, gguf.LazyChunkedTensor(chunks, tensor.shape, "float32") if chunks else tensor

    model.get_tensors, model.modify_tensors = getting, modifying


def _chunks(tensor: Any, widened: Any, original: Any) -> list[Callable[[], Floats]]:
    """`original` is a tensor as it is stored, and `widened` is that in float32, from which `tensor` may be made."""
    is_pending = isinstance(tensor, gguf.LazyBase) and tensor._data is None
    if not is_pending or len(tensor.shape) < 2 or tensor.shape.numel() <= CHUNK_ELEMENTS:
        return []
    if original is not None and _only_rearranges(tensor, widened):
        narrow = cache(partial(_rearranged, tensor, widened, original))
        step = max(1, CHUNK_ELEMENTS // tensor.shape[1:].numel())
        return [partial(_rows, narrow, start, start + step) for start in range(0, tensor.shape[0], step)]
    if tensor._func is torch.stack and len(tensor._args) == 1 and not tensor._kwargs.get("dim") and tensor.ndim > 2:
        return [partial(_once, [expert]) for expert in tensor._args[0]]
    return []


def _only_rearranges(tensor: Any, widened: Any) -> bool:
    """Whether each of its numbers is one of `widened`, so that it is the same to widen them afterwards."""
    if tensor is widened:
        return True
    if not isinstance(tensor, gguf.LazyBase) or tensor._data is not None:
        return False
    operation = tensor._func
    # A lazy tensor's method is a lambda, which closes over the method's name.
    name = inspect.getclosurevars(operation).nonlocals.get("name") if inspect.isfunction(operation) else None
    first, others = tensor._args[0], [*tensor._args[1:], *tensor._kwargs.values()]
    return (name or operation.__name__) in _REARRANGING and _are_plain(others) and _only_rearranges(first, widened)


def _are_plain(values: Iterable[object]) -> bool:
    """Sizes and indices, with no tensor or type among them."""
    return all(
        _are_plain(value) if isinstance(value, tuple | list) else isinstance(value, int | slice | EllipsisType | None)
        for value in values
    )


def _rearranged(tensor: Any, widened: Any, original: Any) -> Any:
    """Made eager, a stored tensor is only a mapping of its file, and so is any view of it."""
    if tensor is widened:
        return gguf.LazyBase.to_eager(original)
    first, *others = tensor._args
    return tensor._func(_rearranged(first, widened, original), *others, **tensor._kwargs)


def _rows(narrow: Callable[[], torch.Tensor], start: int, end: int) -> Floats:
    return _floats(narrow()[start:end])


def _once(holder: list[Any]) -> Floats:
    """A lazy tensor keeps its value once it has been computed, so it is let go."""
    return _floats(gguf.LazyBase.to_eager(holder.pop()))


def _floats(tensor: torch.Tensor) -> Floats:
    return tensor.float().contiguous().numpy()
