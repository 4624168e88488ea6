"""The `merge` job: writes a model's files again, with an adapter added into its weights.

Its arguments are the folders of the adapter, the model and the result, and its request is a JSON list of the model's
files. Each tensor keeps its file, its place and its type, so the result is laid out exactly as the model is.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch

from baton_contract.jobs import Progress
from baton_worker.adapters.fitting import fit, read_update, skeleton_of
from baton_worker.adapters.reading import Change, read_adapter
from baton_worker.engine.backend import ModelError
from baton_worker.reference.files import COPY_AGAIN, opened
from baton_worker.reference.modules import TransposedLinear
from baton_worker.reference.rounding import Rounder
from baton_worker.reference.skeleton import Place
from baton_worker.reference.weights import CHUNK_BYTES, DTYPES


def run(arguments: list[str], request: bytes, progress: Progress) -> bytes:
    adapter, base, target = map(Path, arguments)
    model = skeleton_of(base)
    by_module = fit(read_adapter(adapter), model)
    places = (place for layer in model.layer_places for place in layer if place.attribute == "weight")
    changes = {place: by_module[place.module] for place in places if place.module in by_module}
    files: list[str] = json.loads(request)
    rounder = Rounder()
    done_bytes, total_bytes = 0, sum((base / file).stat().st_size for file in files)
    try:
        for file in files:
            with (target / file).open("xb") as output:
                for chunk in _rewritten(base / file, changes, rounder):
                    done_bytes += output.write(chunk)
                    progress("Merging", done_bytes, total_bytes)
    except OSError as error:
        raise ModelError(f"Cannot write to {target}: {error.strerror}. Check its disk and its free space.") from error
    return b""


def _rewritten(path: Path, changes: Mapping[Place, Change], rounder: Rounder) -> Iterator[bytes]:
    with opened(path) as file:
        for place in sorted(
            (each for each in changes if each.stored.path == path), key=lambda each: each.stored.offset
        ):
            yield from _chunks(file, place.stored.offset, CHUNK_BYTES)
            yield from _merged(file, place, changes[place], rounder)
        yield from _chunks(file, path.stat().st_size, CHUNK_BYTES)


def _chunks(file: BinaryIO, end: int, most_bytes: int) -> Iterator[bytes]:
    while size_bytes := min(most_bytes, end - file.tell()):
        if len(chunk := file.read(size_bytes)) != size_bytes:
            raise ModelError(f"{file.name} was cut short while it was being read. {COPY_AGAIN}")
        yield chunk


def _merged(file: BinaryIO, place: Place, change: Change, rounder: Rounder) -> Iterator[bytes]:
    """Some rows at a time, summed in float32 and rounded once."""
    stored, dtype, update = place.stored, DTYPES[place.stored.dtype], read_update(change)
    left, right = (update.a.t(), update.b.t()) if isinstance(place.module, TransposedLinear) else (update.b, update.a)
    row_bytes = stored.shape[1] * dtype.itemsize
    rows = max(1, CHUNK_BYTES // row_bytes)
    chunks = _chunks(file, stored.offset + stored.size_bytes, rows * row_bytes)
    for chunk, own in zip(chunks, torch.split(left, rows), strict=True):
        weight = torch.frombuffer(bytearray(chunk), dtype=dtype).view(len(own), -1)
        merged = rounder.round(weight.float().addmm_(own, right), dtype)
        if not merged.isfinite().all():
            raise ModelError(f"With the adapter, {stored.name} does not fit in {stored.dtype}. Serve it unmerged.")
        yield merged.view(torch.uint8).numpy().tobytes()
