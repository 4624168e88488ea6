"""Gives part of a file back to its file system. Python has no call for that."""

import ctypes
import os

_KEEP_SIZE, _PUNCH_HOLE = 1, 2


def free_range(descriptor: int, start: int, end: int) -> None:
    """Bytes [start, end) then read as zeros, and the blocks that lie wholly within them are free."""
    fallocate = ctypes.CDLL(None, use_errno=True).fallocate
    if fallocate(descriptor, _KEEP_SIZE | _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(end - start)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
