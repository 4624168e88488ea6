"""A GGUF file that exists only as a C stream: a header in memory, and tensors that stay in the files that have them.

llama.cpp wants a file's tensors back to back, so a header cannot simply point into another file. Its other way in, a
callback for each tensor, turns off the repacking that makes quantised weights fast on a CPU.
"""

import bisect
import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator, Mapping
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_ssize_t, c_void_p
from dataclasses import dataclass

import numpy as np

from baton_worker.fast.files import ARRAY, MAGIC, NUMBER_TYPES, STRING, Numbers, Stored, Tensor, TensorReader

_VERSION = 3
_ALIGNMENT_BYTES = 32
_BUFFER_BYTES = 2**19
_TYPE_CODES = {np.dtype(number): code for code, number in NUMBER_TYPES.items()}

_Read = CFUNCTYPE(c_ssize_t, c_void_p, c_void_p, c_size_t)
_Seek = CFUNCTYPE(c_int, c_void_p, POINTER(c_int64), c_int)


class _Functions(ctypes.Structure):
    _fields_ = (("read", _Read), ("write", c_void_p), ("seek", _Seek), ("close", c_void_p))


_libc = ctypes.CDLL(None)
_libc.fopencookie.restype, _libc.fopencookie.argtypes = c_void_p, (c_void_p, c_char_p, _Functions)
_libc.setvbuf.argtypes = (c_void_p, c_void_p, c_int, c_size_t)
_libc.fclose.argtypes = (c_void_p,)


@dataclass(frozen=True)
class VirtualFile:
    settings: Mapping[str, str | Numbers]
    tensors: Mapping[str, Tensor]

    @contextlib.contextmanager
    def opened(self) -> Iterator[int]:
        """A FILE pointer. A failure to read is raised on leaving, since it cannot pass through C."""
        files = TensorReader()
        reader = _Reader(self._header(), list(self.tensors.values()), files)
        functions = _Functions(read=_Read(reader.read), seek=_Seek(reader.seek))
        buffer = ctypes.create_string_buffer(_BUFFER_BYTES)
        stream = _libc.fopencookie(None, b"r", functions)
        if not stream:
            raise MemoryError
        _libc.setvbuf(stream, buffer, 0, _BUFFER_BYTES)
        try:
            yield stream
        finally:
            _libc.fclose(stream)
            files.close()
        if reader.failure:
            raise reader.failure

    def _header(self) -> bytes:
        header = MAGIC + struct.pack("<IQQ", _VERSION, len(self.tensors), len(self.settings))
        header += b"".join(spelled(key) + _value(value) for key, value in self.settings.items())
        offset = 0
        for name, tensor in self.tensors.items():
            rank = len(tensor.shape)
            header += spelled(name) + struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.kind, offset)
            offset += padded(tensor.size_bytes)
        return header.ljust(padded(len(header)), b"\0")


class _Reader:
    def __init__(self, header: bytes, tensors: list[Tensor], files: TensorReader) -> None:
        self._files = files
        self.failure: Exception | None = None
        self._position = 0
        # Each piece has its size and its source. Zeros follow it, up to the next one's start.
        self._pieces = [(len(header), header), *((tensor.size_bytes, tensor.source) for tensor in tensors)]
        self._starts = [0]
        for size_bytes, _ in self._pieces:
            self._starts.append(self._starts[-1] + padded(size_bytes))

    def seek(self, _: object, offset: "ctypes._Pointer[c_int64]", whence: int) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._starts[-1]}[whence]
        self._position = offset[0] = origin + offset[0]
        return 0

    def read(self, _: object, address: int, room_bytes: int) -> int:
        """At most to the end of a piece. The C library asks again for the rest."""
        index = bisect.bisect_right(self._starts, self._position) - 1
        if index == len(self._pieces):
            return 0
        size_bytes, source = self._pieces[index]
        offset = self._position - self._starts[index]
        is_padding = offset >= size_bytes
        count = min(room_bytes, (padded(size_bytes) if is_padding else size_bytes) - offset)
        try:
            if is_padding or source is None:
                ctypes.memset(address, 0, count)
            elif isinstance(source, Stored):
                self._files.read_into(memoryview((ctypes.c_char * count).from_address(address)), source, offset)
            else:
                ctypes.memmove(address, source[offset : offset + count], count)
        except Exception as error:
            self.failure = error
            return -1
        self._position += count
        return count


def padded(size_bytes: int) -> int:
    return size_bytes + -size_bytes % _ALIGNMENT_BYTES


def spelled(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _value(value: str | Numbers) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + spelled(value)
    code = _TYPE_CODES[value.dtype]
    return (struct.pack("<IIQ", ARRAY, code, len(value)) if value.ndim else struct.pack("<I", code)) + value.tobytes()
