"""Process-wide settings that must be in place before the numerical libraries load."""

import contextlib
import ctypes
import gc
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

ENVIRONMENT = {
    # MKL shares torch's OpenMP pool, and the package leaves its other threading layers out.
    "MKL_THREADING_LAYER": "GNU",
    # Slices on one host take turns on its cores, so an idle thread may spin only for a moment.
    "KMP_BLOCKTIME": "200us",
    "GOMP_SPINCOUNT": "20000",
}

# Left alone, glibc raises these as large blocks are freed, and the heap then keeps memory that no estimate counts.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HEAP_LIMITS_BYTES = {_M_TRIM_THRESHOLD: 8 << 20, _M_MMAP_THRESHOLD: 1 << 20}
_LARGE_HEAP_LIMITS_BYTES = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_THRESHOLD: 9 << 20}


def apply() -> None:
    os.environ.update(ENVIRONMENT)
    _limit_heap(_HEAP_LIMITS_BYTES)
    _start_openmp_without_its_file()


def import_heavy(module: str) -> ModuleType:
    """What torch and transformers define is never garbage. Searching it again and again took a ninth of a start."""
    if module not in sys.modules:
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, 1 << 30)
        try:
            importlib.import_module(module)
            gc.freeze()
        finally:
            gc.set_threshold(young, middle, old)
    return sys.modules[module]


def reuse_large_blocks() -> None:
    """For a worker that frees megabytes in every layer, and would spend a tenth of its time faulting them in again."""
    _limit_heap(_LARGE_HEAP_LIMITS_BYTES)


def _limit_heap(limits_bytes: dict[int, int]) -> None:
    for parameter, limit_bytes in limits_bytes.items():
        ctypes.CDLL(None).mallopt(parameter, limit_bytes)


def _start_openmp_without_its_file() -> None:
    """LLVM's OpenMP notes itself in /dev/shm, and has no setting against that. A killed worker would leave the note."""
    if (library := Path(sys.prefix, "lib/libomp.so")).exists():
        ctypes.CDLL(str(library)).kmp_get_stacksize_s()  # reads the settings above, and starts no thread
        with contextlib.suppress(OSError):
            Path(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}").unlink()
