"""The file that gives a state folder's format, and the way to change many of the folder's files as one.

Each new file is first written beside its place. One write of the stamp then commits to the change, and what remains
is renames, which need no space. If those are cut short, the next command of any release finishes them. So no later
format may change how this file is read.
"""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from baton_agent.durable import DRAFT_PREFIX, replace_file, sync
from baton_agent.errors import BatonError

STAMP = "baton-state.json"


@dataclass(frozen=True)
class Stamp:
    format: int
    # Where that format keeps a node, so that a release which does not know it can still set it aside.
    files: list[str] = field(default_factory=list)
    # Folders with names that Baton uses, which were there before it was. What they hold may be anybody's.
    shared: list[str] = field(default_factory=list)
    # The paths of a change that is committed and not yet finished.
    arriving: list[str] = field(default_factory=list)
    leaving: list[str] = field(default_factory=list)

    @property
    def is_settled(self) -> bool:
        return not self.arriving and not self.leaving

    def encode(self) -> bytes:
        return f"{json.dumps(asdict(self))}\n".encode()


def read_stamp(root: Path) -> Stamp | None:
    path = root / STAMP
    try:
        fields = json.loads(path.read_bytes())
        lists = {name: list(fields.get(name, ())) for name in ("files", "shared", "arriving", "leaving")}
        return Stamp(int(fields["format"]), **lists)
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise BatonError(
            f"{path} is damaged. If the node last ran this release of Baton, delete that file, and it is made again."
        ) from error


@contextlib.contextmanager
def taking_turns(root: Path) -> Iterator[None]:
    """Waits to be the only one to change the stamp. The folder itself is the lock, so this writes nothing."""
    folder = os.open(root, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def change(root: Path, stamp: Stamp, arriving: Mapping[str, Path], leaving: Iterable[str]) -> None:
    """`arriving` gives a small file to copy to each path. The caller has its turn, and has claimed the folder."""
    try:
        for name, source in arriving.items():
            replace_file(_waiting(root / name), source.read_bytes())
        replace_file(_waiting(root / STAMP), stamp.encode())
        committed = replace(stamp, arriving=[*arriving, STAMP], leaving=sorted({*leaving} - {*arriving}))
        replace_file(root / STAMP, committed.encode())
    finally:
        if (found := read_stamp(root)) is None or found.is_settled:
            for name in (*arriving, STAMP):
                _waiting(root / name).unlink(missing_ok=True)
    settle(root)


def settle(root: Path) -> Stamp | None:
    """Finishes a committed change, if there is one. The caller has its turn."""
    stamp = read_stamp(root)
    if stamp is None or stamp.is_settled:
        return stamp
    for name in stamp.leaving:
        with contextlib.suppress(FileNotFoundError):
            (root / name).unlink()
            sync((root / name).parent)
    for name in stamp.arriving:  # the stamp is the last
        with contextlib.suppress(FileNotFoundError):
            _waiting(root / name).replace(root / name)
            sync((root / name).parent)
    return read_stamp(root)


def _waiting(path: Path) -> Path:
    """Beside it, since `models` may be a link to another disk."""
    return path.with_name(DRAFT_PREFIX + path.name)
