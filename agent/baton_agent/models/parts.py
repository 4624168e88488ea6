"""Reads the parts of a parcel from disk, trusting nothing in them."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from baton_agent.models.files import Meter, UnreadableFile, read_chunks
from baton_agent.models.parcel import BLOCK_BYTES, Label, Parcel, Part, Piece, length, read_label

# Is given each chunk of a piece, in order, before anything is known of its checksum.
type Take = Callable[[Piece, Iterable[bytes]], None]


class DamagedPart(Exception):
    """Its text follows the part's name, as in "is cut short"."""


def first_block(path: Path) -> bytes:
    """Nothing for what is not a regular file, since a pipe would never answer."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                return file.read(BLOCK_BYTES)
    return b""


def label_of(path: Path) -> Label | None:
    return read_label(first_block(path))


def parcel_of(path: Path) -> Parcel | None:
    """None if the file is no part, or if its description is damaged."""
    if label := label_of(path):
        with contextlib.suppress(UnreadableFile):
            if label.describes(text := b"".join(read_chunks(path, BLOCK_BYTES, BLOCK_BYTES + label.description_bytes))):
                return Parcel(text)
    return None


def check_part(path: Path, part: Part, meter: Meter, take: Take) -> None:
    """Reads every byte, and raises DamagedPart unless all are as they were written."""
    size_bytes = path.stat().st_size
    if size_bytes < part.size_bytes:
        lost = _named(piece for piece, end in _ends(part) if end > size_bytes) or "its checksums"
        raise DamagedPart(f"is cut short: it has {size_bytes:,} of its {part.size_bytes:,} bytes, which hits {lost}")
    if size_bytes > part.size_bytes:
        raise DamagedPart(f"has {size_bytes:,} bytes where it had {part.size_bytes:,}: it was not copied as it is")
    checksums = read_body(path, part, meter, take)
    if (ending := _read(path, part.body_bytes, size_bytes)) != part.ending(checksums):
        lines = {piece: f"\n{checksum}  ".encode() for piece, checksum in zip(part.pieces, checksums, strict=True)}
        changed = _named(piece for piece, line in lines.items() if line + piece.member.encode() not in ending)
        raise DamagedPart(f"has a changed byte in {f'{changed}, or in its checksum' if changed else 'its checksums'}")
    meter.advance(len(ending))


def read_body(path: Path, part: Part, meter: Meter, take: Take) -> list[str]:
    """The checksum of each piece as it is on disk. All else before the ending must be as it was written."""
    checksums, position = [], 0
    for segment in part.segments:
        end = position + length(segment)
        if isinstance(segment, Piece):
            digest = hashlib.sha256()
            try:
                take(segment, _watched(read_chunks(path, position, end), digest.update, meter))
            except UnreadableFile as error:
                raise DamagedPart(f"cannot be read ({error.reason}), which hits {segment.item.name}") from error
            checksums.append(digest.hexdigest())
        elif (found := _read(path, position, end)) == segment:
            meter.advance(len(segment))
        else:
            offset = position + next(index for index, byte in enumerate(found) if byte != segment[index])
            raise DamagedPart(f"has a changed byte at offset {offset:,}, outside the model's files")
        position = end
    return checksums


def _watched(chunks: Iterable[bytes], see: Callable[[bytes], None], meter: Meter) -> Iterable[bytes]:
    for chunk in chunks:
        see(chunk)
        yield chunk
        meter.advance(len(chunk))


def _read(path: Path, start: int, end: int) -> bytes:
    try:
        return b"".join(read_chunks(path, start, end))
    except UnreadableFile as error:
        raise DamagedPart(f"cannot be read ({error.reason})") from error


def _ends(part: Part) -> Iterable[tuple[Piece, int]]:
    position = 0
    for segment in part.segments:
        position += length(segment)
        if isinstance(segment, Piece):
            yield segment, position


def _named(pieces: Iterable[Piece]) -> str:
    return ", ".join(piece.item.name for piece in pieces)
