"""The parts of models that this node has fetched from others. Everything here blocks, and any thread may call it.

    DIGEST/catalogue.json   which hashes to DIGEST
    DIGEST/ledger.json      the pieces that are safely on disk, and how each file looked once they were
    DIGEST/label.json       on a member: which model this is, so that it can be deployed when no store has it
    DIGEST/files/           the model's files at their full sizes, sparse, and the list of their holes for workers

A piece is written in place, and only ever with its right bytes, so a worker that has the file mapped is not disturbed.
A file that no longer looks as it was left, after a crash or a stranger's write, has its pieces hashed before any use.
"""

import contextlib
import errno
import hashlib
import mmap
import os
import re
import shutil
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import pydantic

from baton_agent.durable import replace_file, sync
from baton_agent.errors import BatonError
from baton_agent.models.catalogue import Contents, runs_of
from baton_agent.models.checking import Checker
from baton_agent.models.files import occupied_bytes, read_range, require_space, stamp, writing_to
from baton_agent.models.sparse import free_range
from baton_agent.models.store import FILES, LABEL
from baton_contract import HOLES_FILE
from baton_contract.worker_pb2 import Extent, Part

_CATALOGUE = "catalogue.json"
_LEDGER = "ledger.json"


class _Ledger(pydantic.BaseModel, frozen=True):
    """The catalogue beside it gives the format's version."""

    held: list[tuple[int, int]] = []  # Half-open runs of piece numbers.
    # A file with pieces that are still in doubt has no stamp.
    stamps: dict[str, tuple[int, ...]] = {}


class Copy:
    def __init__(self, folder: Path, contents: Contents) -> None:
        self.contents = contents
        self.files = folder / FILES
        self._folder = folder
        # The first guards the fields and the files' stamps. The second is taken before it, and held while syncing.
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        ledger = _Ledger()
        with contextlib.suppress(OSError, ValueError):
            ledger = _Ledger.model_validate_json((folder / _LEDGER).read_bytes())
        numbers = range(len(contents.pieces))
        self._held = {number for start, end in ledger.held for number in numbers[start:end]}
        self._doubted: set[int] = set()  # These two are among the held.
        self._unsynced: set[int] = set()
        self._stamps = dict(ledger.stamps)
        self._is_deleted = False
        self._checker = Checker()
        self._lost_s: dict[int, float] = {}  # When each piece was last given up.

    def survey(self) -> tuple[set[int], set[int]]:
        """The pieces that are held, and those among them that are in doubt. It reads no file."""
        with self._lock:
            for file in self.contents.sizes:
                self._notice(file)
            return set(self._held), set(self._doubted)

    def held(self) -> set[int]:
        return self.survey()[0]

    def unsound(self) -> set[int]:
        return set(range(len(self.contents.pieces))) - self.held()

    def lost_since(self, since_s: float) -> set[int]:
        """Even those that have been fetched again, since a worker may have the wrong bytes in its own memory."""
        with self._lock:
            return {number for number, lost_s in self._lost_s.items() if lost_s > since_s}

    def check(self, number: int) -> bool:
        """Hashes a piece. False if it is wrong, which one that has been freed, or cannot be read for now, is not."""
        piece = self.contents.pieces[number]
        with self._lock:
            if number not in self._held:
                return True
            self._notice(piece.file)
            is_right = number in self._held and self._checker.is_right(self.files, piece)
            if is_right is None:
                self._doubted.add(number)
            elif is_right:
                self._doubted.discard(number)
            else:
                self._give_up([number])
            return is_right is not False

    def read(self, number: int) -> mmap.mmap | None:
        """A held piece. One that was in doubt is now either trusted or given up."""
        piece = self.contents.pieces[number]
        with self._lock:
            self._notice(piece.file)
            if number not in self._held:
                return None
            content = read_range(self.files / piece.file, piece.start, piece.end)
            if content is None or (number in self._doubted and not piece.matches(content)):
                self._give_up([number])
                return None
            self._doubted.discard(number)
            return content

    def prepare(self, missing: Iterable[int]) -> None:
        """Makes the files ready to be written, if the disk has room for these pieces."""
        with self._changing():
            self.files.mkdir(parents=True, exist_ok=True)
            # A piece that was cut short, never recorded or found wrong has its room already.
            files = filter(Path.exists, map(self.files.joinpath, self.contents.sizes))
            reserved_bytes = max(0, occupied_bytes(files) - self.contents.size_bytes(self._held))
            require_space(self._folder.parent, max(0, self.contents.size_bytes(missing) - reserved_bytes))
        # The holes are declared before they exist.
        self.publish()
        with self._changing():
            for file, size_bytes in self.contents.sizes.items():
                self._notice(file)
                if self._stamps[file][:1] != (size_bytes,):
                    (self.files / file).parent.mkdir(parents=True, exist_ok=True)
                    with self._opened(file, os.O_CREAT) as descriptor:
                        os.ftruncate(descriptor, size_bytes)

    def write(self, number: int, content: mmap.mmap) -> bool:
        """Whether the content was right, and so was written. It lasts once `save` has been called."""
        piece = self.contents.pieces[number]
        if not piece.matches(content):
            return False
        with self._changing():
            self._notice(piece.file)
            with self._opened(piece.file) as descriptor:
                done_bytes = 0
                while done_bytes < len(content):
                    done_bytes += os.pwrite(descriptor, memoryview(content)[done_bytes:], piece.start + done_bytes)
            self._held.add(number)
            self._unsynced.add(number)
        return True

    def freeable_bytes(self, layers: Collection[int]) -> int:
        return self.contents.size_bytes(self.held() & self.contents.only_for(layers))

    def drop(self, layers: Collection[int]) -> None:
        """Frees what only these layers need. No worker may be using them, since it would go on to read zeros.

        The space goes first, so that this works on a full disk. After a crash halfway, the files are in doubt.
        """
        numbers = self.contents.only_for(layers)
        with self._changing():
            for extent in _extents(self.contents, numbers):
                self._notice(extent.file)
                going = numbers.intersection(self.contents.numbers[extent.file])
                if self._stamps[extent.file]:
                    with self._opened(extent.file) as descriptor:
                        try:
                            free_range(descriptor, extent.start, extent.end)
                        except OSError as error:
                            if error.errno != errno.EOPNOTSUPP:  # a part of the range may be zeros by now
                                self._give_up(going)
                            raise
                self._give_up(going)
        self.publish()

    def label(self) -> bytes | None:
        with contextlib.suppress(OSError):
            return (self._folder / LABEL).read_bytes()
        return None

    def write_label(self, label: bytes) -> None:
        with self._changing():
            replace_file(self._folder / LABEL, label)

    def save(self) -> None:
        with self._saving:
            self._save()

    def publish(self) -> set[int]:
        """Saves, and tells workers which pieces they may read. Returns those."""
        with self._saving:
            self.survey()
            trusted = self._save()
            holes = _extents(self.contents, set(range(len(self.contents.pieces))) - trusted)
            with writing_to(self._folder):
                replace_file(self._folder / _CATALOGUE, self.contents.serialised)
                replace_file(self.files / HOLES_FILE, Part(extents=holes).SerializeToString())
            return trusted

    def close(self) -> None:
        """Returns once nothing more will be written."""
        with self._saving, self._lock:
            self._is_deleted = True

    def _save(self) -> set[int]:
        with self._changing():
            self.files.mkdir(parents=True, exist_ok=True)
            held, doubted, unsynced = set(self._held), set(self._doubted), set(self._unsynced)
            in_doubt = {self.contents.pieces[number].file for number in doubted}
            stamps = {file: found for file, found in self._stamps.items() if file not in in_doubt}
        with writing_to(self._folder):
            try:
                for file in {self.contents.pieces[number].file for number in unsynced}:
                    sync(self.files / file)
            except OSError:
                # The kernel reports a failed write once, and may go on showing the bytes that it never stored.
                with self._lock:
                    self._give_up(set(self._unsynced))
                raise
            with self._lock:
                self._unsynced -= unsynced
            ledger = _Ledger(held=[(run.start, run.stop) for run in runs_of(held)], stamps=stamps)
            replace_file(self._folder / _LEDGER, ledger.model_dump_json().encode())
        return held - doubted

    def _notice(self, file: str) -> None:
        """Doubts the pieces of a file that has changed, and gives up those that it is now too short to hold."""
        found = stamp(self.files / file)
        if found != self._stamps.get(file):
            held = self._held.intersection(self.contents.numbers[file])
            self._doubted |= held
            self._give_up([number for number in held if not found or self.contents.pieces[number].end > found[0]])
            self._stamps[file] = found

    def _give_up(self, numbers: Collection[int]) -> None:
        self._lost_s |= dict.fromkeys(self._held.intersection(numbers), time.monotonic())
        for pieces in (self._held, self._doubted, self._unsynced):
            pieces.difference_update(numbers)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock, writing_to(self._folder):
            if self._is_deleted:
                raise BatonError(f"The copy in {self._folder} was discarded while it was being made. Deploy again.")
            yield

    @contextlib.contextmanager
    def _opened(self, file: str, flags: int = 0) -> Iterator[int]:
        descriptor = os.open(self.files / file, os.O_WRONLY | flags, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)
            self._stamps[file] = stamp(self.files / file)


class Copies:
    """Gives everyone the same `Copy` of a model. Only one process may use the folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._open: dict[str, Copy] = {}

    def find(self, digest: str) -> Copy | None:
        with self._lock:
            if digest not in self._open:
                with contextlib.suppress(OSError):
                    serialised = (self._place(digest) / _CATALOGUE).read_bytes()
                    if hashlib.sha256(serialised).hexdigest() == digest:
                        self._open[digest] = Copy(self._place(digest), Contents(serialised))
            return self._open.get(digest)

    def all(self) -> dict[str, Copy]:
        """By digest. One that a later release wrote is left out."""
        found = {}
        for path in self._folder.glob("*/"):
            with contextlib.suppress(BatonError):
                if copy := self.find(path.name):
                    found[path.name] = copy
        return found

    def begin(self, contents: Contents) -> Copy:
        with self._lock:
            return self._open.setdefault(contents.digest, Copy(self._place(contents.digest), contents))

    def discard(self, digest: str) -> None:
        with self._lock, writing_to(self._folder), contextlib.suppress(FileNotFoundError):
            if copy := self._open.pop(digest, None):
                copy.close()
            # The catalogue goes last, so that what a crash leaves is still found, and deleted in its turn.
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self._place(digest) / FILES)
            shutil.rmtree(self._place(digest))

    def _place(self, digest: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise BatonError(f"{digest[:100]!r} is not a model's digest.")
        return self._folder / digest


def _extents(contents: Contents, numbers: set[int]) -> Iterator[Extent]:
    for file, own in contents.numbers.items():
        for run in runs_of(numbers.intersection(own)):
            yield Extent(file=file, start=contents.pieces[run[0]].start, end=contents.pieces[run[-1]].end)
