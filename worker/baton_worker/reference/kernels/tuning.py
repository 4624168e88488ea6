"""Prepares the kernels for this machine."""

from collections.abc import Iterable

import torch

from baton_worker.reference.kernels import machine, paged, products
from baton_worker.reference.kernels.compiling import Kernel
from baton_worker.reference.kernels.llvm import WEIGHT_TYPES

# The most that the kernels need beside a product's result, one copy of its input, and `attention_scratch_bytes`: a
# widened block of 16 MiB and the buffers of BLAS, or 240 KiB of stack for each of up to 128 threads.
SCRATCH_BYTES = 32 << 20


def set_threads(count: int) -> None:
    """Size the one team of threads that torch and the kernels share. Call it from the thread that computes."""
    torch.set_num_threads(count)


def warm_up(dtypes: Iterable[torch.dtype]) -> list[Kernel]:
    """Compile or load every CPU kernel that weights of these types could need, so that no request compiles."""
    if machine.TARGET is None:
        return []
    kernels = list(paged.kernels(machine.TARGET))
    for dtype in WEIGHT_TYPES.intersection(dtypes):
        kernels += [products.pack_kernel(machine.TARGET, dtype), products.product_kernel(machine.TARGET, dtype)]
    return kernels


def describe() -> str:
    """What computes on this CPU, for the operator."""
    return f"{machine.TARGET.name} kernels" if machine.TARGET else "plain torch: this CPU has no AVX2"
