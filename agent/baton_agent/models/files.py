"""Reads and writes files of any size, a chunk at a time, with progress and with a full disk put into words."""

import contextlib
import errno
import hashlib
import mmap
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.sizes import format_bytes

CHUNK_BYTES = 1 << 20
# Left free for the model's record and for a running node's database.
SPARE_DISK_BYTES = 1 << 20
# Of this process or its host. They say nothing of a file.
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_MAKE_SPACE = "Free some space, or move the store to a larger disk with `baton store DIR`."

# What is being done, the bytes done, and the bytes in all: zero where that is not known.
type Progress = Callable[[str, int, int], None]


def quietly(label: str, done_bytes: int, total_bytes: int) -> None:
    """The `Progress` of a caller that shows none."""


class Meter:
    """Counts the bytes of several files towards one total."""

    def __init__(self, progress: Progress, label: str, total_bytes: int) -> None:
        self._progress, self._label, self._total_bytes = progress, label, total_bytes
        self._done_bytes = 0

    def advance(self, count: int) -> None:
        self._done_bytes += count
        self._progress(self._label, self._done_bytes, self._total_bytes)


class UnreadableFile(BatonError):
    def __init__(self, path: Path, reason: str | None) -> None:
        super().__init__(f"Cannot read {path}: {reason}. Check its permissions and its disk.")
        self.reason = reason


def read_chunks(path: Path, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    """Bytes [start, end), or all that there are."""
    try:
        with path.open("rb", buffering=0) as file:
            position = file.seek(start)
            while chunk := file.read(CHUNK_BYTES if end is None else max(0, min(CHUNK_BYTES, end - position))):
                position += len(chunk)
                yield chunk
    except OSError as error:
        raise UnreadableFile(path, error.strerror) from error
    if end is not None and position < end:
        raise UnreadableFile(path, "it ends too soon")


def _chunks(path: Path, meter: Meter) -> Iterator[bytes]:
    for chunk in read_chunks(path):
        yield chunk
        meter.advance(len(chunk))


def scan(path: Path, meter: Meter, take: Callable[[bytes], None]) -> None:
    for chunk in _chunks(path, meter):
        take(chunk)


def sha256_of(path: Path, meter: Meter) -> str:
    digest = hashlib.sha256()
    scan(path, meter, digest.update)
    return digest.hexdigest()


def copy(source: Path, target: Path, meter: Meter, take: Callable[[bytes], None]) -> None:
    """`take` sees all that is written."""
    with target.open("xb") as file:
        for chunk in _chunks(source, meter):
            take(chunk)
            file.write(chunk)


def buffer(size_bytes: int) -> mmap.mmap:
    """Memory that goes back to the system when it is dropped. malloc would keep tens of megabytes after a copy."""
    return mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)


def read_exactly(path: Path, start: int, end: int) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            file.seek(start)
            if file.readinto(content := buffer(end - start)) == len(content):
                return content
    except OSError as error:
        raise UnreadableFile(path, error.strerror) from error
    raise UnreadableFile(path, "it ends too soon")


def read_range(path: Path, start: int, end: int) -> mmap.mmap | None:
    """None if the file is gone, too short or unreadable."""
    try:
        return read_exactly(path, start, end)
    except UnreadableFile as error:
        if getattr(error.__cause__, "errno", None) in _SHORTAGES:
            raise
        return None


def stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does, even if its mtime is put back. It starts with the size, or is empty."""
    try:
        found = path.stat()
    except OSError:
        return ()
    return (found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def mark_as_changed(path: Path) -> None:
    """Decay leaves a file's time alone. With a new one, no command or node trusts it again without hashing it."""
    with contextlib.suppress(OSError):  # a failing disk may have become read-only
        os.utime(path)


def size_of(path: Path) -> int:
    """Zero for a file that is not there."""
    return path.stat().st_size if path.exists() else 0


def occupied_bytes(files: Iterable[Path]) -> int:
    """What they take on their disk, which for a sparse file is less than its size."""
    return sum(min(facts.st_size, 512 * facts.st_blocks) for facts in map(os.lstat, files))


def require_space(folder: Path, needed_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes and free_bytes < needed_bytes + SPARE_DISK_BYTES:
        raise too_little_space(folder, needed_bytes, free_bytes)


def too_little_space(folder: Path, needed_bytes: int, free_bytes: int) -> BatonError:
    return BatonError(
        f"Not enough disk space in {folder.resolve()}: the model needs "
        f"{format_bytes(needed_bytes + SPARE_DISK_BYTES, round_up=True)}, and {format_bytes(free_bytes)} is free. "
        + _MAKE_SPACE
    )


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if link := next((path for path in (folder, *folder.parents) if path.is_symlink() and not path.exists()), None):
            raise BatonError(f"Cannot write to {link.readlink()}, which is not there. Mount its volume.") from error
        folder = folder.resolve()
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise BatonError(f"The disk that holds {folder} is full ({error.strerror}). {_MAKE_SPACE}") from error
        raise BatonError(
            f"Cannot write to {folder}: {error.strerror or error}. Check its disk, permissions and limits."
        ) from error
