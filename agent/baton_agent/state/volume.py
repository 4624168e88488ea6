"""Where a node's large files live: in its state folder, or in a folder on another volume.

In the second case the state folder has a link for each of FOLDERS, so every path is as before. While the volume is not
mounted the links lead nowhere, and nothing can be written through them. RECORD in the state folder and MARK on the
volume hold one random id, by which a node knows its own store from a bare mount point and from another node's.
"""

import contextlib
import fcntl
import json
import os
import secrets
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from baton_agent.durable import delete, read_versioned, replace_file, sync
from baton_agent.errors import BatonError
from baton_agent.state.stamp import taking_turns

FORMAT = 1
FOLDERS = ("models", "copies", "training", "uploads")
RECORD, MARK = "store.json", "baton-store.json"
# Beside their new places, the copies that a move has made.
ARRIVING = ".baton-arriving"
_LEAVING = ".baton-leaving-"
_FORGET = "If it is gone for good, `baton store --forget` starts an empty one."


class StoreMissing(BatonError):
    """The store cannot be used now, which says nothing of what it holds."""


@dataclass(frozen=True)
class Record:
    place: str | None  # None only at the end of a move back into the state folder
    id: str
    # A move is committed, and any command finishes it.
    is_moving: bool = False
    former_place: str | None = None
    format: int = FORMAT


@dataclass(frozen=True)
class Mark:
    id: str
    state: str
    host: str
    format: int = FORMAT


def read_record(root: Path) -> Record | None:
    return _read(root / RECORD, Record)


def read_mark(place: Path) -> Mark | None:
    return _read(place / MARK, Mark)


def write_record(root: Path, record: Record) -> None:
    replace_file(root / RECORD, json.dumps(asdict(record)).encode())


def write_mark(place: Path, root: Path, store_id: str) -> None:
    replace_file(place / MARK, json.dumps(asdict(Mark(store_id, str(root.resolve()), socket.gethostname()))).encode())


def place_of(root: Path) -> Path:
    """The folder that really holds FOLDERS, whether or not it is there now."""
    record = read_record(root)
    return Path(record.place) if record and record.place else root


def require(root: Path) -> None:
    """Comes before anything is concluded from what the store holds."""
    if record := read_record(root):
        _require_own(root, record)
        if record.is_moving:
            raise StoreMissing(f"The store is being moved to {place_of(root)}. Try again.")


@contextlib.contextmanager
def pinned(root: Path, *, alone: bool = False) -> Iterator[None]:
    """Keeps the store where it is while a command changes it. A move is `alone`. This writes nothing."""
    folder = os.open(root / FOLDERS[0], os.O_RDONLY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_NB | (fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
        except BlockingIOError:
            doing = "changing" if alone else "moving"
            raise BatonError(f"Another command is {doing} the store. Try again when it has finished.") from None
        yield
    finally:
        os.close(folder)


def mend(root: Path) -> None:
    """Finishes a move that was cut short, and follows a state folder that has moved. It needs no volume."""
    with contextlib.suppress(StoreMissing):
        if (record := read_record(root)) and record.is_moving:
            with taking_turns(root):
                finish_move(root)
        elif record:
            _require_own(root, record)
            with contextlib.suppress(OSError):  # a volume that has turned read-only can still be served from
                write_mark(place_of(root), root, record.id)
                _link(root, place_of(root))


def finish_move(root: Path) -> None:
    """Each step may be taken again after a kill. The caller has its turn."""
    if not ((record := read_record(root)) and record.is_moving):
        return
    _require_own(root, record)
    place = place_of(root)
    for name in FOLDERS:
        link, arrived = root / name, place / ARRIVING / name
        is_former = not (link.is_symlink() and link.readlink() == place / name) if record.place else arrived.exists()
        if is_former and os.path.lexists(link):
            link.rename(root / f"{_LEAVING}{secrets.token_hex(8)}")  # an earlier move may have left one behind
        if arrived.exists():
            arrived.rename(place / name)
    if record.place:
        _link(root, place)
    sync(place)
    sync(root)
    # The old disk may be failing, and that may be why the store has left it.
    for path in (place / ARRIVING, *root.glob(f"{_LEAVING}*")):
        with contextlib.suppress(OSError):
            delete(path)
    if record.former_place:
        with contextlib.suppress(OSError, StoreMissing):
            _clear(Path(record.former_place), root)
    if record.place:
        write_record(root, replace(record, is_moving=False, former_place=None))
    else:
        (root / RECORD).unlink()


def forget(root: Path) -> None:
    """Leaves the node an empty store in its state folder, and touches nothing on the volume."""
    for link in (root / name for name in FOLDERS):
        if link.is_symlink():
            link.unlink()
    (root / RECORD).unlink(missing_ok=True)
    sync(root)


def dissolve(root: Path) -> None:
    """The end of a purge. Whatever is still on the volume is not Baton's, and stays."""
    if (place := place_of(root)) != root:
        forget(root)
        (place / MARK).unlink(missing_ok=True)
        for folder in (*(place / name for name in FOLDERS), place):
            with contextlib.suppress(OSError):
                folder.rmdir()


def _require_own(root: Path, record: Record) -> None:
    if record.place is None:
        return
    if (mark := read_mark(place := Path(record.place))) is None:
        raise StoreMissing(
            f"The store is in {place}, and is not there now. Mount its volume. If that is mounted elsewhere now, give "
            f"the store's new path to `baton store`. {_FORGET}"
        )
    if mark.id != record.id:
        raise StoreMissing(
            f"This node's store was in {place}, which now holds that of the node in {mark.state} on {mark.host}. "
            f"Mount this node's own volume. {_FORGET}"
        )
    if (other := Path(mark.state)) != root.resolve() and _has_id(other, record.id) and not other.samefile(root):
        raise StoreMissing(
            f"{root} is a copy of the state folder {other}, whose store is in {place}, and two nodes cannot share "
            "one. Delete the folder that is not in use, or give this one an empty store with `baton store --forget`."
        )


def _has_id(root: Path, store_id: str) -> bool:
    with contextlib.suppress(StoreMissing):
        return (record := read_record(root)) is not None and record.id == store_id
    return False


def _link(root: Path, place: Path) -> None:
    for name in FOLDERS:
        (place / name).mkdir(0o700, exist_ok=True)
        if not os.path.lexists(root / name):
            (root / name).symlink_to(place / name)


def _clear(former: Path, root: Path) -> None:
    """Only if it is still this node's: another volume may have been mounted there since the move was committed."""
    if (mark := read_mark(former)) and mark.state == str(root.resolve()):
        for name in (*FOLDERS, MARK):
            delete(former / name)


def _read[Kind](path: Path, kind: type[Kind]) -> Kind | None:
    try:
        return kind(**json.loads(read_versioned(path, FORMAT)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise StoreMissing(f"Cannot read {path}: {error.strerror}. Check the store's volume and its owner.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise StoreMissing(
            f"{path} is damaged. Run `baton store --forget`, and then `baton store DIR --take-over` with the store's "
            "folder."
        ) from error
