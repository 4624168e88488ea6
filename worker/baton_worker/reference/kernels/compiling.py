"""Compiles kernels, keeps them on disk, and runs them on torch's threads.

A kernel is a function of a pointer to its job, a NamedTuple of sizes and addresses. Every thread of torch's OpenMP team
calls it, without the GIL, and they share out the work with `claim`. Entering the team directly, in place of numba's
`prange`, means that there can never be a second pool spinning beside torch's, whichever OpenMP library torch has.
"""

import ctypes
import hashlib
import logging
import pickle
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import llvmlite
import numba
import numba.core.ccallback
import torch
from numba.core.caching import NullCache

from baton_worker.reference.kernels.machine import PROCESSOR

logger = logging.getLogger(__name__)
_numba: Any = numba  # its compiler has hardly any annotations

# GNU's and LLVM's OpenMP both export this. A library's handle also finds the symbols of the libraries that it links.
_parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_parallel.restype = None

# Everything that shapes a kernel's machine code, or the form in which it is stored.
_ORIGIN = (
    [source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py"))],
    (PROCESSOR, numba.__version__, llvmlite.__version__, sys.version),
)


class Kernel:
    """`variant` holds whatever `function` closes over, which tells it from others made by the same source."""

    def __init__(self, function: Callable[[Any], None], job_type: type[NamedTuple], *variant: object) -> None:
        # Kernels loaded from disk share one table of symbols, so each needs a name of its own.
        digest = hashlib.sha256(repr((_ORIGIN, function.__qualname__, variant)).encode()).hexdigest()
        function.__qualname__ = f"{function.__name__}_{digest[:32]}"

        fields = get_type_hints(job_type).values()
        record = _numba.types.BaseTuple.from_types([_numba.typeof(field()) for field in fields], job_type)
        signature = (_numba.types.CPointer(record),), _numba.void
        options = {"error_model": "numpy", "_nrt": False}
        self.compiled = _numba.core.ccallback.CFunc(function, signature, {}, options)
        if _numba.config.CACHE_DIR:
            self.compiled._cache = _CacheFile(Path(_numba.config.CACHE_DIR, function.__qualname__))
        self.compiled.compile()

        self.address: int = self.compiled.address
        # The job, then the counter of `claim`.
        self._layout = struct.Struct("".join("d" if field is float else "q" for field in fields) + "q")
        self._buffer_type = ctypes.c_int64 * (len(fields) + 1)

    def pack(self, job: tuple[float, ...]) -> ctypes.Array[ctypes.c_int64]:
        """What the kernel's pointer points to."""
        buffer = self._buffer_type()
        self._layout.pack_into(buffer, 0, *job, 0)
        return buffer

    def run(self, job: tuple[float, ...], threads: int) -> None:
        """The caller keeps alive every tensor whose address is in the job."""
        _parallel(self.address, self.pack(job), threads, 0)


def inlined(function: Callable[..., Any]) -> Any:
    """A part of a kernel. It leaves no symbol for another target's copy to collide with."""
    return numba.njit(inline="always")(function)


class _CacheFile(NullCache):
    """One kernel, after its checksum.

    numba's own files go stale when a module that the kernel calls changes, are loaded unchecked, and make a full disk
    an error. Here the name covers the kernel's whole origin, and any fault only costs a compilation.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError):
            stored = self.path.read_bytes()
            checksum, payload = stored[:32], stored[32:]
            if hashlib.sha256(payload).digest() == checksum:
                context.refresh()
                return _numba.core.compiler.CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        # Written in place: a file that is cut short, or mixed from two writers, fails its checksum.
        payload = _numba.core.serialize.dumps(result._reduce())
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(hashlib.sha256(payload).digest() + payload)
        except OSError as error:
            logger.warning("The next start will compile a kernel again, because it could not be saved: %s", error)
