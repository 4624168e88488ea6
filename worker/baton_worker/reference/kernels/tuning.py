"""Prepares the kernels for this machine."""

from collections.abc import Iterable

import torch

# The most that one product allocates beside its result and one copy of its input.
SCRATCH_BYTES = 16 << 20


def set_threads(count: int) -> None:
    """Set how many threads torch and the kernels use. Call it from the thread that computes."""
    torch.set_num_threads(count)


def warm_up(dtypes: Iterable[torch.dtype]) -> None:
    """Compile or load every CPU kernel that weights of these types could need, so that no request compiles."""


def describe() -> str:
    """What computes on this CPU, for the operator."""
    return "torch"
