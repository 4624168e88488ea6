"""Process-wide settings that must be in place before the numerical libraries load."""

import ctypes
import os

_ENVIRONMENT = {
    # MKL shares torch's OpenMP pool, and the package leaves its other threading layers out.
    "MKL_THREADING_LAYER": "GNU",
    # Slices on one host take turns on its cores, so an idle thread may spin only for a moment.
    "KMP_BLOCKTIME": "200us",
    "GOMP_SPINCOUNT": "20000",
}

# Left alone, glibc raises these as large blocks are freed, and the heap then keeps memory that no estimate counts.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HEAP_LIMITS_BYTES = {_M_TRIM_THRESHOLD: 8 << 20, _M_MMAP_THRESHOLD: 1 << 20}


def apply() -> None:
    os.environ.update(_ENVIRONMENT)
    for parameter, limit_bytes in _HEAP_LIMITS_BYTES.items():
        ctypes.CDLL(None).mallopt(parameter, limit_bytes)
