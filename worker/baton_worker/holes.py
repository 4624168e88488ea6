"""Keeps a load off the bytes that a partial copy lacks. They read as zeros, which would give fluent wrong answers."""

import bisect
from collections.abc import Iterable
from pathlib import Path

from baton_contract import HOLES_FILE
from baton_contract.worker_pb2 import Extent, Part
from baton_worker.engine.backend import ModelError


def refuse_holes(folder: Path, reads: Iterable[Extent] | None = None) -> None:
    """`reads` is all that the load will read. None stands for every file whole."""
    if not (folder / HOLES_FILE).exists():
        return
    holes = sorted(Part.FromString((folder / HOLES_FILE).read_bytes()).extents, key=_end)
    for read in holes if reads is None else reads:
        # Holes do not overlap, so only the first that ends after the read starts need be looked at.
        place = bisect.bisect_right(holes, (read.file, read.start), key=_end)
        if place < len(holes) and (hole := holes[place]).file == read.file and hole.start < read.end:
            start, end = max(hole.start, read.start), min(hole.end, read.end)
            raise ModelError(
                f"This slice needs bytes {start:,} to {end:,} of {hole.file}, which were never copied to {folder}. "
                "Check that every node runs the same release, and deploy again."
            )


def joined(bounds: Iterable[tuple[str, int, int]]) -> Part:
    """A layer's tensors mostly lie side by side, so even a thousand experts make an extent or two."""
    extents: list[Extent] = []
    for file, start, end in sorted(bounds):
        if extents and (extents[-1].file, extents[-1].end) == (file, start):
            extents[-1].end = end
        else:
            extents.append(Extent(file=file, start=start, end=end))
    return Part(extents=extents)


def _end(extent: Extent) -> tuple[str, int]:
    return extent.file, extent.end
