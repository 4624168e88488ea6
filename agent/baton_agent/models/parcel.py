"""A model as it is carried: one file or several parts, each a tar archive that stands alone. Pure.

    baton/part-002-ID.json        the description of the whole parcel, the same in every part. ID is from its SHA-256
    NAME/config.json              a file that lies wholly in this part
    NAME/model.safetensors.002    this part's piece of a file that does not
    baton/part-002.sha256         the checksums of the above, for `sha256sum -c`

Every byte of a part follows from the description and the model's files. So a reader parses no tar header but the
first, and takes no path from one: it compares the rest with what they must be.
"""

import hashlib
import json
import re
import shlex
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Self

import pydantic

from baton_agent.errors import BatonError
from baton_agent.models import names
from baton_agent.models.record import Base
from baton_agent.sizes import format_bytes

VERSION = 1
BLOCK_BYTES = tarfile.BLOCKSIZE
MAX_PARTS = 999
MAX_DESCRIPTION_BYTES = 1 << 20
FAT32_LIMIT_BYTES = 2**32 - 1
_OWNER = "baton"
_LABEL = re.compile(r"baton/part-(\d{3})-([0-9a-f]{32})\.json")
_END = bytes(2 * BLOCK_BYTES)
_NO_CHECKSUM = "0" * 64


class Item(pydantic.BaseModel, frozen=True):
    # A plain name, at most one plain folder deep: never hidden, or in need of quoting in a list of checksums.
    name: Annotated[str, pydantic.Field(pattern=r"^(\w[\w.-]*/)?[^./\\\p{Cc}][^/\\\p{Cc}]*$", max_length=240)]
    size_bytes: Annotated[int, pydantic.Field(ge=0, lt=2**50)]
    sha256: Annotated[str, pydantic.Field(pattern="^[0-9a-f]{64}$")]


class Origin(pydantic.BaseModel, frozen=True):
    repository: str
    commit: str
    gguf: str | None


class Description(pydantic.BaseModel, frozen=True):
    version: int = VERSION
    name: str
    entry: str  # What to inspect: "." or an item.
    items: Annotated[tuple[Item, ...], pydantic.Field(max_length=2000)]
    origin: Origin | None  # None if it was written from a store.
    part_bytes: int | None
    base: Base | None = None  # An adapter's, if it was written from a store.

    @pydantic.model_validator(mode="after")
    def _is_one_model(self) -> Self:
        files = {item.name for item in self.items}
        if not (names.is_valid(self.name) and 0 < len(files) == len(self.items) and self.entry in {".", *files}):
            raise ValueError("its names do not make up one model")
        if files & {file.rpartition("/")[0] for file in files}:
            raise ValueError("one name is both a file and a folder")
        return self


@dataclass(frozen=True)
class Piece:
    """Bytes [start, end) of a model's file, as a member of a part."""

    item: Item
    start: int
    end: int
    member: str

    @property
    def size_bytes(self) -> int:
        return self.end - self.start


@dataclass(frozen=True, eq=False)
class Part:
    """It is `segments` in order, and then `ending`."""

    number: int
    label: str
    description: bytes
    pieces: tuple[Piece, ...]

    @property
    def opening(self) -> bytes:
        return _member(self.label, self.description)

    @cached_property
    def segments(self) -> list[bytes | Piece]:
        framed = ((_header(each.member, each.size_bytes), each, _padding(each.size_bytes)) for each in self.pieces)
        return [self.opening, *(segment for three in framed for segment in three if segment != b"")]

    def ending(self, checksums: Sequence[str]) -> bytes:
        """`checksums` are the pieces'."""
        lines = [(hashlib.sha256(self.description).hexdigest(), self.label)]
        lines += zip(checksums, (piece.member for piece in self.pieces), strict=True)
        listing = "".join(f"{checksum}  {member}\n" for checksum, member in lines)
        return _member(f"baton/part-{self.number:03}.sha256", listing.encode()) + _END

    @cached_property
    def body_bytes(self) -> int:
        return sum(map(length, self.segments))

    @cached_property
    def size_bytes(self) -> int:
        return self.body_bytes + len(self.ending([_NO_CHECKSUM] * len(self.pieces)))


def length(segment: bytes | Piece) -> int:
    return segment.size_bytes if isinstance(segment, Piece) else len(segment)


class Parcel:
    def __init__(self, text: bytes) -> None:
        """`text` is a description as it is written."""
        self._text = text
        self.id = _identify(text)
        self.description = _parse(text)
        self.name, self.items, self.origin = self.description.name, self.description.items, self.description.origin
        self.parts = self._lay_out()

    def parts_with(self, item: Item) -> list[Part]:
        return [part for part in self.parts if any(piece.item == item for piece in part.pieces)]

    def command(self, numbers: Sequence[int]) -> str:
        """Writes these parts again, byte for byte, on the other side."""
        words = ["baton", "export", self.name]
        if origin := self.origin:
            words = ["baton", "pull", origin.repository, "--revision", origin.commit, "--name", self.name]
            words += ["--file", origin.gguf] if origin.gguf else []
        words += ["-o", "FILE" if origin or self.description.part_bytes else "FILE.tar"]
        if part_bytes := self.description.part_bytes:
            words += ["--part-size", f"{part_bytes}B"]
        if len(numbers) < len(self.parts):
            words += ["--part", ",".join(map(str, numbers))]
        return shlex.join(words)

    def _lay_out(self) -> list[Part]:
        """Fills each part in turn."""
        limit_bytes = self.description.part_bytes
        parts: list[Part] = []
        pieces: list[Piece] = []
        # Besides its pieces a part has its label, and the checksums' header, first line and padding, and its end.
        fixed_bytes = len(_member(self._label(1), self._text)) + 3 * BLOCK_BYTES + len(_END)
        used_bytes = fixed_bytes
        for item in self.items:
            start, finished = 0, False
            while not finished:
                number, whole = len(parts) + 1, f"{self.name}/{item.name}"
                cut = f"{whole}.{number:03}"
                used_bytes += len(_header(cut, 0)) + len(f"{_NO_CHECKSUM}  {cut}\n".encode())
                room_bytes = 2**60 if limit_bytes is None else (limit_bytes - used_bytes) // BLOCK_BYTES * BLOCK_BYTES
                if room_bytes > 0:
                    end = min(item.size_bytes, start + room_bytes)
                    pieces.append(Piece(item, start, end, whole if end - start == item.size_bytes else cut))
                    used_bytes += end - start + len(_padding(end - start))
                    start, finished = end, end == item.size_bytes
                if not finished:
                    if not pieces or number == MAX_PARTS:
                        raise BatonError(
                            f"Parts of {format_bytes(max(0, limit_bytes or 0))} are too small for {self.name}, which "
                            f"must fit in {MAX_PARTS} of them. Give a larger --part-size, such as 4GB."
                        )
                    parts.append(Part(number, self._label(number), self._text, tuple(pieces)))
                    pieces, used_bytes = [], fixed_bytes
        return [*parts, Part(len(parts) + 1, self._label(len(parts) + 1), self._text, tuple(pieces))]

    def _label(self, number: int) -> str:
        return f"baton/part-{number:03}-{self.id}.json"


def make_parcel(
    name: str,
    entry: str,
    items: Sequence[Item],
    origin: Origin | None,
    part_bytes: int | None,
    base: Base | None = None,
) -> Parcel:
    description = Description(
        name=name, entry=entry, items=tuple(items), origin=origin, part_bytes=part_bytes, base=base
    )
    return Parcel(f"{description.model_dump_json(indent=1, exclude=None if base else {'base'})}\n".encode())


def make_item(name: str, size_bytes: int, sha256: str) -> Item:
    try:
        return Item(name=name, size_bytes=size_bytes, sha256=sha256)
    except pydantic.ValidationError as error:
        raise BatonError(f"A file named {name!r} cannot be carried. Copy the model's own files instead.") from error


@dataclass(frozen=True)
class Label:
    """What the first block of a part says."""

    number: int
    parcel_id: str
    description_bytes: int

    def describes(self, text: bytes) -> bool:
        return _identify(text) == self.parcel_id


def looks_like_part(block: bytes) -> bool:
    """By either of two marks, so that a part whose first block is damaged is still known for one."""
    return block.startswith(b"baton/part-") or block[257:271] == tarfile.GNU_MAGIC + f"{_OWNER}\0".encode()


def read_label(block: bytes) -> Label | None:
    try:
        header = tarfile.TarInfo.frombuf(block, "ascii", "replace")
    except tarfile.HeaderError:
        return None
    match = _LABEL.fullmatch(header.name)
    return Label(int(match[1]), match[2], header.size) if match and 0 < header.size <= MAX_DESCRIPTION_BYTES else None


def _identify(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:32]


def _parse(text: bytes) -> Description:
    try:
        if (version := json.loads(text)["version"]) > VERSION:
            raise BatonError(
                f"The file was written by a newer Baton (format {version}; this one reads {VERSION}). Upgrade Baton "
                "here, or write the file with this version."
            )
        return Description.model_validate_json(text)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BatonError(
            "The file's description of its model is not one that Baton writes. Do not trust the file: make it again "
            "with `baton pull REPO -o FILE`."
        ) from error


def _header(name: str, size_bytes: int) -> bytes:
    """In GNU's format, where a header is as long for 100 GB as for nothing."""
    header = tarfile.TarInfo(name)
    header.size, header.mode, header.uname = size_bytes, 0o644, _OWNER
    header.mtime = 946_684_800  # Fixed, and late enough for FAT and for tar's warnings.
    return header.tobuf(tarfile.GNU_FORMAT, "utf-8")


def _padding(size_bytes: int) -> bytes:
    return bytes(-size_bytes % BLOCK_BYTES)


def _member(name: str, content: bytes) -> bytes:
    return _header(name, len(content)) + content + _padding(len(content))
