"""The version of all that a node stores, and the way from one version to another.

To change how anything is stored, add a function to MIGRATIONS. It is given a copy of the state's small files, laid
out as in the state folder, and edits them. It never sees a model's weights. A model's record may be in the new form
already, if it was imported before a rollback, so go by the record's own version.
"""

import contextlib
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from baton_agent.durable import DRAFT_PREFIX, replace_file, sync
from baton_agent.errors import BatonError
from baton_agent.state.contents import NODE_FILES, NOTE, SET_ASIDE, WHOLE_FOLDERS, node_files, records
from baton_agent.state.stamp import STAMP, Stamp, change, read_stamp, settle, taking_turns

if TYPE_CHECKING:
    from baton_agent.node.folder import StateFolder

# The first turns format 1 into format 2, and so on.
MIGRATIONS: tuple[Callable[[Path], None], ...] = ()
FORMAT = len(MIGRATIONS) + 1
# In a kept copy: the state was put back to it, and the node has yet to hear what it missed.
_RETURNED = "returned.json"


class InUse(BatonError):
    """The state cannot be changed until its node has stopped."""


@dataclass(frozen=True)
class Reversion:
    kept_at: str
    set_aside: Path
    newer_models: list[str]


def bring_up_to_date(state: "StateFolder") -> None:
    """Comes before any other use of the folder."""
    root = state.root
    if (stamp := _readable_stamp(root)) and stamp.format == FORMAT and stamp.is_settled:
        return
    with taking_turns(root):
        _readable_stamp(root)
        if (stamp := settle(root)) is None:
            # A folder that cannot take this file can take no state either, and may still be read.
            with contextlib.suppress(OSError):
                shared = [name for name in WHOLE_FOLDERS if (root / name).exists()]
                replace_file(root / STAMP, Stamp(FORMAT, [*NODE_FILES], shared).encode())
        elif stamp.format < FORMAT:
            with stopped(state, f"Its state has format {stamp.format}, which this Baton must turn into {FORMAT}"):
                _migrate(root, stamp)


def is_newer_than(root: Path, version: int) -> bool:
    return (stamp := read_stamp(root)) is not None and stamp.format > version


def revert(state: "StateFolder", version: int) -> Reversion | None:
    """Makes the state fit for a release that reads `version`. None means that nothing was lost."""
    root = state.root
    with taking_turns(root):
        if (stamp := settle(root)) is None or stamp.format <= version:
            return None
        with stopped(state, f"Its state must go back from format {stamp.format} to {version}"):
            present = [*node_files(root), *records(root)]
            if not present:
                change(root, replace(stamp, format=version), {}, ())
                return None
            kept_version = next((each for each in range(version, 0, -1) if _kept(root, each).exists()), None)
            if kept_version is None:
                raise BatonError(
                    f"The state in {root} began in a format newer than {version}, so there is no earlier copy to "
                    "return to. Nothing was changed. To go back all the same, set BATON_STATE to another folder."
                )
            kept = _kept(root, kept_version)
            note = json.loads((kept / NOTE).read_bytes())
            # A model that was imported since has only its newer record, and one that was removed has no files.
            same = [name for name, mark in _models(root).items() if note["models"].get(name) == mark]
            aside = set_aside(root, "rollback")
            arriving = {name: kept / name for name in (*node_files(kept), *same)}
            arriving[str((kept / _RETURNED).relative_to(root))] = kept / NOTE
            change(root, read_stamp(kept) or Stamp(kept_version), arriving, node_files(root))
            kept_at = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(note["kept_s"]))
            return Reversion(kept_at, aside, [Path(name).parent.name for name in _models(root).keys() - same])


def behind_since_s(root: Path) -> float | None:
    """After a rollback, the time that the state went back to, until `note_caught_up`."""
    return min((json.loads(mark.read_bytes())["kept_s"] for mark in _marks(root)), default=None)


def note_caught_up(root: Path) -> None:
    for mark in _marks(root):
        mark.unlink()
        sync(mark.parent)


@contextlib.contextmanager
def stopped(state: "StateFolder", why: str) -> Iterator[None]:
    """For a change to the whole state, which no node may be using."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(state.claim())
        except BatonError:
            raise InUse(f"A node is running in {state.root}. {why}. Stop the node, and try again.") from None
        try:
            yield
        except OSError as error:
            raise BatonError(
                f"Cannot change the state in {state.root}: {error.strerror or error}. {why}. "
                "Check its permissions and the space on its disk, and try again."
            ) from error


def set_aside(root: Path, occasion: str) -> Path:
    """Copies the small files to a folder that Baton never uses again. Housekeeping deletes the oldest rollbacks'."""
    name = f"before-{occasion}-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
    folder = root / SET_ASIDE / f"{name}-{len(list(root.glob(f'{SET_ASIDE}/before-*'))) + 1}"
    _keep(root, folder)
    return folder


def kept_copies(root: Path) -> list[Path]:
    return list(root.glob(f"{SET_ASIDE}/format-*"))


def _kept(root: Path, version: int) -> Path:
    return root / SET_ASIDE / f"format-{version}"


def _marks(root: Path) -> list[Path]:
    return [kept / _RETURNED for kept in kept_copies(root) if (kept / _RETURNED).exists()]


def _readable_stamp(root: Path) -> Stamp | None:
    stamp = read_stamp(root)
    if stamp and stamp.format > FORMAT:
        can_return = any(_kept(root, each).exists() for each in range(1, FORMAT + 1))
        remedy = (
            "run `baton rollback --state-only` to return to the copy that it kept"
            if can_return
            else "set BATON_STATE to another folder"
        )
        raise BatonError(
            f"The state in {root} was written by a newer Baton (format {stamp.format}; this one reads {FORMAT}), and "
            f"is left as it is. Install that release again, or {remedy}."
        )
    return stamp


def _migrate(root: Path, stamp: Stamp) -> None:
    kept = _kept(root, stamp.format)
    _keep(root, kept)
    with _copy_of(root) as copy:
        before = [*node_files(root), *records(root)]
        for migration in MIGRATIONS[stamp.format - 1 :]:
            migration(copy)
        after = {str(path.relative_to(copy)): path for path in copy.rglob("*") if path.is_file()}
        change(root, replace(stamp, format=FORMAT, files=[*NODE_FILES]), after, before)
    with contextlib.suppress(OSError):
        print(f"The state now has format {FORMAT}. A copy of the old is kept for `baton rollback`.", file=sys.stderr)


def _keep(root: Path, folder: Path) -> None:
    with _copy_of(root) as copy:
        replace_file(copy / NOTE, json.dumps({"kept_s": time.time(), "models": _models(root)}).encode())
        if (folder / _RETURNED).exists():  # upgraded again before the node ever ran
            replace_file(copy / _RETURNED, (folder / _RETURNED).read_bytes())
        replace_file(copy / STAMP, (root / STAMP).read_bytes())
        shutil.rmtree(folder, ignore_errors=True)
        copy.rename(folder)
        sync(folder.parent)
        sync(root)


@contextlib.contextmanager
def _copy_of(root: Path) -> Iterator[Path]:
    copy = root / SET_ASIDE / DRAFT_PREFIX
    shutil.rmtree(copy, ignore_errors=True)
    try:
        copy.parent.mkdir(0o700, exist_ok=True)
        copy.mkdir(0o700)
        for name in (*node_files(root), *records(root)):
            replace_file(copy / name, (root / name).read_bytes())
        yield copy
    finally:
        shutil.rmtree(copy, ignore_errors=True)


def _models(root: Path) -> dict[str, int]:
    """By each record's path, a mark that changes if the model is replaced: when its folder of files was filled."""
    return {record: (root / record).with_name("files").stat().st_mtime_ns for record in records(root)}
