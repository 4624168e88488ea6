"""Puts llama.cpp's weights and cache on huge pages, where the kernel gives them only on request.

Attention reads a little from every page of the cache, and with small pages it mostly waits for their addresses.
llama.cpp does not say where its buffers are, but they are this process's large anonymous mappings. None of this
changes what memory holds, so a refusal by the kernel costs only speed.
"""

import ctypes
import mmap
import re
from pathlib import Path

from baton_worker.engine.backend import Progress

_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_ANONYMOUS = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) rw-p 00000000 00:00 0 *$", re.MULTILINE)
# More than a thread's stack, and a multiple of a huge page.
_LARGE_BYTES = 16 * 2**20
# From Linux 6.1. Before that, the kernel gets round to it in the background.
_MADV_COLLAPSE = 25

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def use_huge_pages(progress: Progress) -> None:
    """Costs least for memory that is allocated but not yet written."""
    if not _POLICY.exists() or "[madvise]" not in _POLICY.read_text():
        return
    for bounds in _ANONYMOUS.findall(Path("/proc/self/maps").read_bytes()):
        start, end = (int(bound, 16) for bound in bounds)
        if end - start < _LARGE_BYTES:
            continue
        _madvise(start, end - start, mmap.MADV_HUGEPAGE)
        # In pieces, because the kernel may give up at the first stretch that was never written.
        for piece in range(start - start % _LARGE_BYTES, end, _LARGE_BYTES):
            first = max(piece, start)
            _madvise(first, min(piece + _LARGE_BYTES, end) - first, _MADV_COLLAPSE)
            progress.tick()
