"""Writes a parcel, straight from wherever its model is. Doing it again writes only what is missing or damaged."""

import contextlib
import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from baton_agent.durable import sync
from baton_agent.errors import BatonError
from baton_agent.models.files import Meter, Progress, quietly, read_chunks, size_of
from baton_agent.models.parcel import (
    FAT32_LIMIT_BYTES,
    Item,
    Parcel,
    Part,
    Piece,
    length,
    looks_like_part,
    make_item,
    make_parcel,
)
from baton_agent.models.parts import DamagedPart, check_part, first_block, label_of, parcel_of, read_body
from baton_agent.models.record import read_record
from baton_agent.models.store import Store
from baton_agent.service.account import as_operator
from baton_agent.sizes import format_bytes

UNFINISHED = ".partial"
ARCHIVE_ENDINGS = (".tar", ".baton")
_FAT32 = "FAT32 holds no file of 4 GiB or more. Add --part-size 4GB."

# Bytes [start, end) of the model's file of that name.
type Read = Callable[[str, int, int], Iterable[bytes]]


@dataclass(frozen=True)
class Output:
    path: Path
    part_bytes: int | None = None
    only: Collection[int] = ()  # The numbers of the parts to write, if not all.

    def path_of(self, parcel: Parcel, part: Part) -> Path:
        return self.path if len(parcel.parts) == 1 else Path(f"{self.path}.{part.number:03}")

    def begun(self) -> Parcel | None:
        """What an earlier run wrote under this name."""
        paths = (path for path in sorted(self.path.parent.glob("*")) if series_of(path)[0] == self.path.name.lower())
        return next(filter(None, map(parcel_of, paths)), None)


def series_of(path: Path) -> tuple[str, int | None]:
    """What a name shares with those of the other parts, whatever has become of its letter case, and its number."""
    name = path.name.lower().removesuffix(UNFINISHED)
    stem, _, number = name.rpartition(".")
    return (stem, int(number)) if len(number) == 3 and number.isdecimal() else (name, None)


def export_model(store: Store, name: str, output: Output, progress: Progress = quietly) -> list[Path]:
    model = store.get(name, progress)
    record = read_record(model.path.parent)
    items = [make_item(file, facts.size_bytes, facts.sha256) for file, facts in sorted(record.files.items())]
    parcel = make_parcel(model.name, record.entry, items, None, output.part_bytes, record.base)
    with as_operator():
        return pack(parcel, output, lambda file, start, end: read_chunks(model.path / file, start, end), progress)


def pack(parcel: Parcel, output: Output, read: Read, progress: Progress) -> list[Path]:
    """Gives the finished files. Each has been read back, and each model file that is all there has been checked."""
    if beyond := [number for number in output.only if not 1 <= number <= len(parcel.parts)]:
        raise BatonError(f"There is no part {beyond[0]}: at this --part-size the last is {len(parcel.parts)}.")
    paths = {
        part: output.path_of(parcel, part) for part in parcel.parts if part.number in (output.only or [part.number])
    }
    folder = output.path.parent
    with writing_outside(folder):
        for part, path in paths.items():
            _refuse_to_overwrite(parcel, path)
            _refuse_to_overwrite(parcel, _unfinished(path))
            if part.size_bytes > FAT32_LIMIT_BYTES and _file_system(folder) in ("vfat", "msdos"):
                raise BatonError(f"{path} would have {format_bytes(part.size_bytes)}, and {_FAT32}")
        _require_space(folder, paths)
        packer = _Packer(parcel, read, progress, paths)
        for part, path in paths.items():
            packer.provide(part, path)
    return list(paths.values())


class _Packer:
    def __init__(self, parcel: Parcel, read: Read, progress: Progress, paths: dict[Part, Path]) -> None:
        self._parcel, self._read, self._progress, self._paths = parcel, read, progress, paths
        # Of each file that is all within these parts, as far as they have been read back.
        whole = (item for item in parcel.items if set(parcel.parts_with(item)) <= paths.keys())
        self._digests = {item: hashlib.sha256() for item in whole}

    def provide(self, part: Part, path: Path) -> None:
        if not (path.exists() and self._is_sound(part, path)):
            path.unlink(missing_ok=True)
            self._write(part, path)

    def _is_sound(self, part: Part, path: Path) -> bool:
        before = {item: digest.copy() for item, digest in self._digests.items()}
        try:
            check_part(path, part, self._meter("Checking", part), self._hash)
        except DamagedPart:
            self._digests = before
            return False
        self._check_files(part)
        return True

    def _write(self, part: Part, path: Path) -> None:
        draft = _unfinished(path)
        with draft.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BatonError(f"Another command is writing {draft}. Wait for it to finish.") from None
            file.truncate(written_bytes := min(size_of(draft), part.body_bytes))
            meter = self._meter("Writing", part)
            meter.advance(written_bytes)
            for chunk in self._body(part, written_bytes):
                meter.advance(file.write(chunk))
            file.flush()
            os.fsync(file.fileno())
            # What is read back must come from the disk, which may be a failing stick.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            try:
                checksums = read_body(draft, part, self._meter("Checking", part), self._hash)
            except DamagedPart as damage:
                draft.unlink()
                raise BatonError(f"{draft} {damage}, and was deleted. Check its disk, and run this again.") from damage
            self._check_files(part)
            file.write(part.ending(checksums))
            file.flush()
            os.fsync(file.fileno())
            draft.rename(path)
        sync(path.parent)

    def _body(self, part: Part, skipped_bytes: int) -> Iterator[bytes]:
        for segment in part.segments:
            if skipped_bytes < length(segment):
                if isinstance(segment, Piece):
                    yield from self._read(segment.item.name, segment.start + skipped_bytes, segment.end)
                else:
                    yield segment[skipped_bytes:]
            skipped_bytes = max(0, skipped_bytes - length(segment))

    def _hash(self, piece: Piece, chunks: Iterable[bytes]) -> None:
        digest = self._digests.get(piece.item)
        for chunk in chunks:
            if digest:
                digest.update(chunk)

    def _check_files(self, part: Part) -> None:
        """Those that end in this part."""
        for item in (piece.item for piece in part.pieces if piece.end == piece.item.size_bytes):
            if item in self._digests and self._digests[item].hexdigest() != item.sha256:
                raise self._discard(item)

    def _discard(self, item: Item) -> BatonError:
        for part in self._parcel.parts_with(item):
            self._paths[part].unlink(missing_ok=True)
            _unfinished(self._paths[part]).unlink(missing_ok=True)
        return BatonError(
            f"{item.name} arrived damaged, and what held it was deleted. Run this again. If it fails again, check "
            "the disk, and any copy of the model in the store or the Hugging Face cache."
        )

    def _meter(self, verb: str, part: Part) -> Meter:
        count = len(self._parcel.parts)
        which = f", part {part.number} of {count}" if count > 1 else ""
        return Meter(self._progress, f"{verb} {self._parcel.name}{which}", part.size_bytes)


def _unfinished(path: Path) -> Path:
    return Path(f"{path}{UNFINISHED}")


def _refuse_to_overwrite(parcel: Parcel, path: Path) -> None:
    """Only this parcel's own parts are ever replaced, and what is left of a part that has lost its label."""
    if not path.exists():
        return
    if label := label_of(path):
        if label.parcel_id != parcel.id:
            raise BatonError(
                f"{path} is from another pull: of another model, commit, --name or --part-size. Delete it, or choose "
                "another name for the output."
            )
    elif not path.is_file() or (size_of(path) and path.suffix != UNFINISHED and not looks_like_part(first_block(path))):
        raise BatonError(f"{path} already exists. Delete it, or give -o the name of a new file.")


def _require_space(folder: Path, paths: dict[Part, Path]) -> None:
    lacking = [part.size_bytes - size_of(path) - size_of(_unfinished(path)) for part, path in paths.items()]
    needed_bytes, free_bytes = sum(lacking), shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise BatonError(
            f"Not enough disk space in {folder}: {format_bytes(needed_bytes, round_up=True)} more must be written, and "
            f"{format_bytes(free_bytes)} is free. Free some, or write a few parts at a time: see --part."
        )


def _file_system(folder: Path) -> str:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((mounts[each] for each in (folder, *folder.parents) if each in mounts), "")


@contextlib.contextmanager
def writing_outside(folder: Path) -> Iterator[None]:
    """Puts into words what goes wrong in a folder of the operator's."""
    try:
        if not folder.is_dir():
            raise BatonError(f"There is no folder {folder}. Make it, or mount its disk.")
        yield
    except OSError as error:
        remedies = dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "Free some space and run this again, which resumes.")
        remedy = (remedies | {errno.EFBIG: _FAT32}).get(error.errno or 0, "Check its disk and its permissions.")
        raise BatonError(f"Cannot write to {folder}: {error.strerror}. {remedy}") from error
