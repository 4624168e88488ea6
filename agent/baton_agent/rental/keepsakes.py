"""Saves what a machine can tell, before it is destroyed. Each source has a limit on its time and on its size."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from baton_agent.durable import DRAFT_PREFIX, replace_file, sync
from baton_agent.errors import BatonError
from baton_agent.rental.home import Home
from baton_agent.rental.ledger import Machine
from baton_agent.rental.remote import Remote
from baton_agent.rental.start import FOLDER, STATE
from baton_agent.rental.vast import LARGEST_LOG_BYTES, Instance, Vast, one_line

_OWN, _COLLECTED = "journal.jsonl", "collected.jsonl"
# The node stops first, so that its journal is whole and the cluster sees it leave.
_JOURNAL = (
    f"cd {FOLDER} && kill $(cat pid) && for _ in $(seq 125); do [ -e pid ] && sleep 0.2; done; "
    f"cat {STATE}/journal/*.jsonl | tail -c {LARGEST_LOG_BYTES}"
)
_LOGS = f"tail -v -c {LARGEST_LOG_BYTES // 16} {FOLDER}/output.log {STATE}/logs/*"


def folder_of(rentals: Path, machine: Machine) -> Path:
    return rentals / "logs" / machine.name


def save(rentals: Path, machine: Machine, instance: Instance, vast: Vast, home: Home) -> list[str]:
    """Gives the names of the files that it could not save whole. It raises nothing."""
    folder, remote = folder_of(rentals, machine), Remote(rentals, machine)
    sources: dict[str, Callable[[IO[bytes]], None]] = {
        _OWN: lambda file: remote.copy(_JOURNAL, file),
        "node.log": lambda file: remote.copy(_LOGS, file),
        _COLLECTED: lambda file: file.writelines(home.journal(machine.name)),
        "container.log": lambda file: vast.copy_log(instance.id, file, of_host=False),
    }
    if instance.status != "running":
        sources["host.log"] = lambda file: vast.copy_log(instance.id, file, of_host=True)
    notes = [
        f"{machine.name}: instance {instance.id}, {machine.gpu}, labelled {machine.label}.",
        f"It is being destroyed because {machine.reason}.",
        f"vast.ai last called it {instance.status}. {one_line(instance.status_msg or '', 2000)}",
    ]
    missed = []
    for name, source in sources.items():
        try:
            _store(folder / name, source)
        except Exception as error:  # no fault here may leave a machine billing
            missed.append(name)
            notes.append(f"{name} was not saved: {error}")
    with contextlib.suppress(OSError):
        replace_file(folder / "notes.txt", "\n".join([*notes, ""]).encode(errors="replace"))
    return missed


def has_journal(folder: Path) -> bool:
    """From any try. The provider's log is no substitute, since it need not hold a word of the node's."""
    return any(os.path.exists(folder / name) for name in (_OWN, _COLLECTED))  # noqa: PTH110 (this one never raises)


def _store(path: Path, source: Callable[[IO[bytes]], None]) -> None:
    """Part of a log is kept too, but never in place of more that an earlier try saved."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=DRAFT_PREFIX, dir=path.parent, delete_on_close=False) as draft:
        try:
            source(draft)
        finally:
            draft.flush()
            if draft.tell() > (path.stat().st_size if path.exists() else 0):
                sync(Path(draft.name))
                sync(Path(draft.name).replace(path).parent)
    if not path.exists():
        raise BatonError("there was nothing in it")
