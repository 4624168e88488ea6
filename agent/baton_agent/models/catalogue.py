"""A model's files as pieces: where each lies, which slices need it, and its checksum. Pure.

A catalogue's digest names the model throughout a cluster, so a node that knows the digest can take the catalogue, and
then each piece, from a peer that it does not trust.
"""

import functools
import hashlib
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Buffer, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pydantic

from baton_agent.errors import BatonError
from baton_contract.worker_pb2 import Manifest

VERSION = 1
PIECE_BYTES = 16 << 20
"""Part of the format: a catalogue lists spans, and each node cuts them into pieces for itself."""
EVERY_SLICE = -1
"""Stands among layers for what a slice needs whatever its layers are."""
ADAPTER_LAYERS = range(1)
"""The one slice of an adapter, which is copied whole."""
_CHECKSUM_DIGITS = 64

# A run of a file's bytes, from where the last one ended: its end, and the layers that need it, which may be none.
type Span = tuple[int, tuple[int, ...]]


class Listing(pydantic.BaseModel, frozen=True):
    spans: tuple[Span, ...]
    checksums: str  # Each piece's SHA-256, run together.


class Catalogue(pydantic.BaseModel, frozen=True):
    version: int = VERSION
    layer_count: int
    files: dict[str, Listing]

    def serialise(self) -> bytes:
        return json.dumps(self.model_dump(), sort_keys=True, separators=(",", ":")).encode()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.serialise()).hexdigest()


def count_layers(manifest: Manifest) -> int:
    return len(ADAPTER_LAYERS if manifest.HasField("adapter") else manifest.cpu.layer_bytes)


def divide(manifest: Manifest, sizes: Mapping[str, int]) -> dict[str, tuple[Span, ...]]:
    """Covers each file with the fewest spans that the manifest's parts allow."""
    if not manifest.layer_parts:
        return {file: ((size_bytes, (EVERY_SLICE,)),) for file, size_bytes in sizes.items()}
    changes = {file: defaultdict[int, Counter[int]](Counter, {size: Counter()}) for file, size in sizes.items()}
    for layer, part in [(EVERY_SLICE, manifest.common_part), *enumerate(manifest.layer_parts)]:
        for extent in part.extents:
            if not extent.start <= extent.end <= sizes.get(extent.file, -1):
                raise BatonError(f"{extent.file} changed after it was inspected. Import the model again.")
            changes[extent.file][extent.start][layer] += 1
            changes[extent.file][extent.end][layer] -= 1
    return {file: _sweep(changes[file]) for file in sizes}


def _sweep(changes: Mapping[int, Counter[int]]) -> tuple[Span, ...]:
    spans: list[Span] = []
    needing = Counter[int]()
    for offset in sorted(changes):
        layers = tuple(sorted(needing))
        if spans and spans[-1][1] == layers:
            spans.pop()
        if offset:
            spans.append((offset, layers))
        needing += changes[offset]
    return tuple(spans)


def _cut(spans: Iterable[Span]) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    position = 0
    for end, layers in spans:
        for start in range(position, end, PIECE_BYTES):
            yield start, min(start + PIECE_BYTES, end), layers
        position = end


class Hasher:
    """Takes a file from start to end, in chunks of any size, and hashes both the whole and each piece."""

    def __init__(self, spans: tuple[Span, ...]) -> None:
        self.whole = hashlib.sha256()
        self._spans = spans
        self._sizes = (end - start for start, end, _ in _cut(spans))
        self._left_bytes = next(self._sizes, 0)
        self._piece = hashlib.sha256()
        self._checksums: list[str] = []

    def update(self, chunk: bytes) -> None:
        self.whole.update(chunk)
        rest = memoryview(chunk)
        while rest and self._left_bytes:
            taken, rest = rest[: self._left_bytes], rest[self._left_bytes :]
            self._piece.update(taken)
            self._left_bytes -= len(taken)
            if not self._left_bytes:
                self._checksums.append(self._piece.hexdigest())
                self._piece, self._left_bytes = hashlib.sha256(), next(self._sizes, 0)

    @property
    def listing(self) -> Listing:
        return Listing(spans=self._spans, checksums="".join(self._checksums))


class Piece(NamedTuple):
    file: str
    start: int
    end: int
    layers: tuple[int, ...]
    sha256: str

    @property
    def size_bytes(self) -> int:
        return self.end - self.start

    def matches(self, content: Buffer) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


@dataclass(frozen=True)
class Holding:
    """The slices of one model that a node could give to another."""

    whole: bool = False
    layers: tuple[int, ...] = ()  # Listed only if it is not whole.


class Contents:
    """A catalogue spread out for use. A piece is known, on disk and between nodes, by its place in `pieces`."""

    def __init__(self, serialised: bytes) -> None:
        if (version := json.loads(serialised)["version"]) != VERSION:
            raise BatonError(
                f"The model was imported by another release of Baton (format {version}; this one reads {VERSION}). "
                "Install the same release on every node."
            )
        catalogue = Catalogue.model_validate_json(serialised)
        self.serialised = serialised
        self.digest = hashlib.sha256(serialised).hexdigest()
        self.layer_count = catalogue.layer_count
        self.pieces: list[Piece] = []
        self.sizes: dict[str, int] = {}
        self.numbers: dict[str, range] = {}
        for file, listing in catalogue.files.items():
            first = len(self.pieces)
            for place, bounds in enumerate(_cut(listing.spans)):
                checksum = listing.checksums[place * _CHECKSUM_DIGITS : (place + 1) * _CHECKSUM_DIGITS]
                self.pieces.append(Piece(file, *bounds, checksum))
            self.sizes[file] = listing.spans[-1][0] if listing.spans else 0
            self.numbers[file] = range(first, len(self.pieces))

    def needed(self, slices: Iterable[range] | None) -> set[int]:
        """None is the whole model, with the bytes that no slice reads."""
        if slices is None:
            return set(range(len(self.pieces)))
        wanted = {layer for layers in slices for layer in (EVERY_SLICE, *layers)}
        return {number for number, piece in enumerate(self.pieces) if not wanted.isdisjoint(piece.layers)}

    def size_bytes(self, numbers: Iterable[int]) -> int:
        return sum(self.pieces[number].size_bytes for number in numbers)

    @functools.cached_property
    def division(self) -> tuple[int, tuple[int, ...]]:
        """The bytes that every slice needs, and those of each layer. What layers share counts for each."""
        sizes = Counter[int]()
        for piece in self.pieces:
            for layer in (EVERY_SLICE,) if EVERY_SLICE in piece.layers else piece.layers:
                sizes[layer] += piece.size_bytes
        return sizes[EVERY_SLICE], tuple(sizes[layer] for layer in range(self.layer_count))

    def only_for(self, layers: Collection[int]) -> set[int]:
        """The pieces that no other layer needs."""
        others = (range(layer, layer + 1) for layer in range(self.layer_count) if layer not in layers)
        return set(range(len(self.pieces))) - self.needed(others)

    def lacking(self, numbers: Iterable[int]) -> set[int]:
        """The layers that cannot be loaded without these pieces."""
        layers = {layer for number in numbers for layer in self.pieces[number].layers}
        return set(range(self.layer_count)) if EVERY_SLICE in layers else layers

    def holding(self, held: Collection[int]) -> Holding:
        lacking = self.lacking(number for number in range(len(self.pieces)) if number not in held)
        return Holding(layers=tuple(sorted(set(range(self.layer_count)) - lacking))) if lacking else Holding(whole=True)


def unobtainable(holdings: Iterable[Holding], layers: range, layer_count: int) -> str | None:
    """What a slice needs and none of these holdings has, in words: "layers 10-19"."""
    held = {layer for holding in holdings for layer in (range(layer_count) if holding.whole else holding.layers)}
    return layers_in_words(lacking) if (lacking := set(layers) - held) else None


def layers_in_words(layers: Collection[int]) -> str:
    runs = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs_of(layers)]
    return f"{'layers' if len(layers) > 1 else 'layer'} {', '.join(runs)}"


def runs_of(numbers: Iterable[int]) -> Sequence[range]:
    groups = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    return [range(run[0][1], run[-1][1] + 1) for run in (list(group) for _, group in groups)]
