"""Which of a state folder's files matter, and which are Baton's at all. The folder may hold other things too."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from baton_agent.durable import DRAFT_PREFIX, delete
from baton_agent.errors import BatonError
from baton_agent.state import volume
from baton_agent.state.stamp import STAMP, read_stamp

DATABASE = "deployments.sqlite"
JOURNAL = f"{DATABASE}-journal"
CREDENTIALS = "mesh/credentials.json"
SET_ASIDE = "set-aside"
PARITY_LOG = "parity.txt"
# Says when the copy that it lies in was set aside.
NOTE = "kept.json"
# What makes the folder this node and no other. A name stays when a format gives it up, since old backups hold it.
NODE_FILES = ("api-key", "authority.pem", DATABASE, JOURNAL, "key-ledger.json", CREDENTIALS, "mesh/names")
# Their files have no names that mark them as Baton's.
WHOLE_FOLDERS = ("kernels", "mesh", "scratch", SET_ASIDE, "workers")
# The stem of an uploaded file and of its record. A backup leaves them out: they are clients' copies, and can be large.
UPLOAD_STEM = "[0-9a-f]" * 28
# It is no node's file, so neither a restore nor a rollback puts back an older one, which would forget machines.
RENTAL_RECORD = "rentals/record.json"
RENTAL_LOGS = "rentals/logs/vast-" + "[0-9a-f]" * 6
SLICE_LOGS = ("*.layers-*-*.log", "*.layers-*-*.log.old")
_FOLDERS = (
    *("collected", "copies", "journal", "logs", "mesh", "models"),
    *("rentals/logs", "rentals", "training", "uploads", SET_ASIDE),
)
_OTHER_PATTERNS = (
    "control.sock",
    "node.lock",
    "mesh/api.pem",
    "mesh/joining.key",
    "models/.downloads",
    "models/.locks",
    "models/.staging",
    "copies/" + "[0-9a-f]" * 64,
    f"uploads/{UPLOAD_STEM}.*",
    f"uploads/{DRAFT_PREFIX}*",
    "journal/" + "[0-9]" * 10 + ".jsonl",
    "collected/" + "[0-9a-f]" * 16,
    "collected/collector.key",
    "collected/collector.pem",
    "training/ftjob-*",
    "training/scratch-*",
    RENTAL_RECORD,
    "rentals/ssh-key",
    "rentals/known-hosts",
    RENTAL_LOGS,
    f"rentals/{DRAFT_PREFIX}*",
    f"logs/{PARITY_LOG}",
    "logs/stub.log",
    "logs/stub.log.old",
    *(f"logs/{pattern}" for pattern in SLICE_LOGS),
    volume.ARRIVING,
    f"{SET_ASIDE}/{DRAFT_PREFIX}",
    f"{DRAFT_PREFIX}*",
    f"mesh/{DRAFT_PREFIX}*",
)


def node_files(root: Path) -> list[str]:
    names = {*NODE_FILES, *(stamp.files if (stamp := read_stamp(root)) else ())}
    return sorted(name for name in names if (root / name).exists())


def records(root: Path) -> list[str]:
    """The small file that describes each stored model."""
    volume.require(root)
    found = (path for path in root.glob("models/*/record.json") if path.with_name("files").is_dir())
    return sorted(str(path.relative_to(root)) for path in found)


def require_purgeable(root: Path) -> None:
    """A store that is not mounted would outlive the purge, with nothing left to say where it is."""
    volume.mend(root)
    volume.require(root)
    require_nothing_rented(root)


def require_nothing_rented(root: Path) -> None:
    """The record is read as plain JSON, since the unpacked package can purge, and lacks the larger libraries."""
    path = root / RENTAL_RECORD
    try:
        machines = json.loads(path.read_bytes())["machines"]
        billing = ", ".join(each["label"] for each in machines if each["phase"] != "ended")
    except (FileNotFoundError, NotADirectoryError):
        return
    except (ValueError, KeyError, TypeError):
        billing = "labels that Baton cannot read"
    if billing:
        raise BatonError(
            f"Nothing was removed, since rented machines may still be billing ({billing}). Run `baton rent down` "
            f"first. If vast.ai's console shows that they are gone, you may delete {path} instead."
        )


def purge(root: Path) -> list[Path]:
    """Deletes all that is Baton's, and the folder if that empties it. Returns what it left."""
    if not root.is_dir():
        return []
    require_purgeable(root)
    place = volume.place_of(root)
    for path in list(_batons(root)):
        delete(path)
    volume.dissolve(root)
    for folder in (*(root / name for name in _FOLDERS), root):
        with contextlib.suppress(OSError):
            folder.rmdir()
    return sorted(path for folder in {root, place} if folder.exists() for path in folder.iterdir())


def _batons(root: Path) -> Iterator[Path]:
    stamp = read_stamp(root)
    yield from (root / name for name in node_files(root))
    yield from ((root / record).parent for record in records(root))
    yield from (note.parent for note in root.glob(f"{SET_ASIDE}/*/{NOTE}"))
    for pattern in _OTHER_PATTERNS:
        yield from root.glob(pattern)
    if stamp:
        yield from (root / name for name in WHOLE_FOLDERS if name not in stamp.shared)
    yield root / STAMP  # last, so that a purge that was cut short can be run again
