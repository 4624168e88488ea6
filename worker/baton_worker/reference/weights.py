"""Brings stored tensors into memory: as views of the mapped file, or as copies that leave no page of it resident."""

import mmap
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from baton_worker.engine.backend import ModelError, Progress
from baton_worker.reference.checkpoint import StoredTensor
from baton_worker.reference.files import COPY_AGAIN, opened

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# Small enough that a slow disk still shows progress every second or so.
CHUNK_BYTES = 8 << 20


class WeightReader:
    def __init__(self, total_bytes: int, progress: Progress) -> None:
        self._mappings: dict[Path, mmap.mmap] = {}
        self._total_bytes = total_bytes
        self._done_bytes = 0
        self._progress = progress

    def map(self, stored: StoredTensor) -> Tensor:
        """A read-only view, with its pages already resident."""
        if stored.path not in self._mappings:
            with stored.path.open("rb") as file:
                self._mappings[stored.path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping = self._mappings[stored.path]
        begin, end = stored.offset - stored.offset % mmap.PAGESIZE, stored.offset + stored.size_bytes
        # A fault also maps nearby cached pages, up to megabytes of them, but never past the edge of its memory area.
        # Any advice that the kernel must remember makes such an edge, and so keeps other slices' tensors out.
        mapping.madvise(mmap.MADV_DONTDUMP, begin, end - begin)
        for first in range(begin, end, CHUNK_BYTES):
            last = min(first + CHUNK_BYTES, end)
            np.frombuffer(mapping, np.uint8, last - first, first)[:: mmap.PAGESIZE].max()
            self._advance(last - max(first, stored.offset))
        dtype = DTYPES[stored.dtype]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            flat = torch.frombuffer(
                mapping, dtype=dtype, offset=stored.offset, count=stored.size_bytes // dtype.itemsize
            )
        return flat.view(stored.shape)

    def copy(self, stored: StoredTensor, target: Tensor) -> Tensor:
        """Fill `target`, which is flat and may be of a wider type or on a card, and return it in the stored shape."""
        stored_dtype = DTYPES[stored.dtype]
        with opened(stored.path) as file:
            file.seek(stored.offset)
            for part in torch.split(target, CHUNK_BYTES // stored_dtype.itemsize):
                size_bytes = len(part) * stored_dtype.itemsize
                chunk = bytearray(file.read(size_bytes))
                if len(chunk) != size_bytes:
                    raise ModelError(f"{stored.path.name} was cut short while it was being read. {COPY_AGAIN}")
                part.copy_(torch.frombuffer(chunk, dtype=stored_dtype))
                self._advance(size_bytes)
        return target.view(stored.shape)

    def _advance(self, size_bytes: int) -> None:
        self._done_bytes += size_bytes
        self._progress.loaded_fraction = self._done_bytes / self._total_bytes
        self._progress.tick()
