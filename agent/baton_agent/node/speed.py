"""How fast this host reads memory, which is what bounds decoding."""

import ctypes
import functools
import mmap
import time
from concurrent.futures import ThreadPoolExecutor

# Larger than the caches of most processors.
BUFFER_BYTES = 64 * 2**20
# More threads than this add little bandwidth, and starting them would outlast the copy.
MOST_THREADS = 16
ROUND_S = 0.015
ROUNDS = 3


@functools.cache
def memory_bytes_per_s(cores: int) -> float:
    """Bytes read and written a second by `cores` threads: the best of a few rounds, since noise only slows one."""
    threads = min(cores, MOST_THREADS)
    share_bytes = BUFFER_BYTES // threads
    # A mapping goes back to the kernel when it is closed, which memory from malloc may not.
    with mmap.mmap(-1, BUFFER_BYTES, flags=mmap.MAP_PRIVATE) as buffer, ThreadPoolExecutor(threads) as pool:
        first = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        shares = [first + index * share_bytes for index in range(threads)]
        # An untouched page has no memory behind it.
        list(pool.map(lambda share: ctypes.memset(share, 1, share_bytes), shares))

        def one_round() -> float:
            start_s = time.perf_counter()
            moved_bytes = sum(pool.map(lambda share: _copy(share, share_bytes // 2, start_s + ROUND_S), shares))
            return moved_bytes / (time.perf_counter() - start_s)

        return max(one_round() for _ in range(ROUNDS))


def _copy(address: int, half_bytes: int, until_s: float) -> int:
    """Copies one half over the other, at least once. ctypes lets other threads run meanwhile."""
    moved_bytes = 0
    while not moved_bytes or time.perf_counter() < until_s:
        ctypes.memmove(address + half_bytes, address, half_bytes)
        moved_bytes += 2 * half_bytes
    return moved_bytes
