"""How fast this host moves memory, which is what bounds decoding. Placement ranks hosts by it.

Every node needs this figure, so it takes no job and little memory. It counts writes too, and so predicts no speed:
`gauge` measures for that, when a plan asks.
"""

import ctypes
import functools
import mmap
import time
from concurrent.futures import ThreadPoolExecutor

# Larger than the caches of most processors.
BUFFER_BYTES = 64 * 2**20
# More threads than this add little bandwidth, and starting them would outlast the copy.
MOST_THREADS = 16
ROUND_S = 0.01
ROUNDS = 3


@functools.cache
def memory_bytes_per_s(cores: int) -> float:
    """Bytes read and written a second by `cores` threads: the best of a few rounds, since noise only slows one."""
    threads = min(cores, MOST_THREADS)
    share_bytes = BUFFER_BYTES // threads
    # A mapping goes back to the kernel when it is closed, which memory from malloc may not.
    flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
    with mmap.mmap(-1, BUFFER_BYTES, flags=flags) as buffer, ThreadPoolExecutor(threads) as pool:
        first = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        shares = [first + index * share_bytes for index in range(threads)]

        def one_round() -> float:
            until_s = time.perf_counter() + ROUND_S
            return sum(pool.map(lambda share: _rate(share, share_bytes // 2, until_s), shares))

        return max(one_round() for _ in range(ROUNDS))


def _rate(address: int, half_bytes: int, until_s: float) -> float:
    """Copies one half over the other, at least once. ctypes lets other threads run meanwhile.

    It counts the thread's own time, so that a node that starts on a busy host is not thought slow for good.
    """
    moved_bytes, start_s = 0, time.thread_time()
    while time.perf_counter() < until_s or not moved_bytes or time.thread_time() == start_s:
        ctypes.memmove(address + half_bytes, address, half_bytes)
        moved_bytes += 2 * half_bytes
    return moved_bytes / (time.thread_time() - start_s)
