"""Writes a stored model as a folder that other programs read: as it is, or an adapter merged into its base."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from baton_agent.durable import sync
from baton_agent.errors import BatonError
from baton_agent.models.bases import find_base
from baton_agent.models.files import Meter, Progress, copy, quietly
from baton_agent.models.packing import writing_outside
from baton_agent.models.record import read_record
from baton_agent.models.store import Store, StoredModel
from baton_agent.node.folder import StateFolder
from baton_agent.node.jobs import Job, run_job
from baton_agent.service.account import as_operator
from baton_agent.sizes import format_bytes

_UNFINISHED = ".baton-partial"
# Without these no program takes the folder for a model, so they arrive last.
_CONFIGS = ("config.json", "adapter_config.json")
# The job holds a block of one tensor at a time, and reports after each.
_MERGE_MEMORY_BYTES, _MERGE_STALL_S = 4_000_000_000, 600.0


def export_folder(store: Store, name: str, folder: Path, progress: Progress = quietly) -> None:
    model = store.get(name, progress)
    meter = Meter(progress, f"Writing {model.name}", model.size_bytes)
    checksums = read_record(model.path.parent).checksums
    with as_operator(), _filling(folder, model.size_bytes) as draft:
        for file, sha256 in checksums.items():
            digest = hashlib.sha256()
            (draft / file).parent.mkdir(exist_ok=True)
            copy(model.path / file, draft / file, meter, digest.update)
            if digest.hexdigest() != sha256:
                raise BatonError(f"{model.path / file} has changed since it was stored. Check its disk.")


def export_merged(store: Store, name: str, folder: Path, progress: Progress = quietly) -> None:
    adapter = store.get(name, progress)
    base = base_to_merge(store, adapter, progress)
    with as_operator(), _filling(folder, base.size_bytes) as draft:
        merge(store, adapter, base, draft, progress)


def base_to_merge(store: Store, adapter: StoredModel, progress: Progress) -> StoredModel:
    if adapter.base is None:
        raise BatonError(f"{adapter.name} is a whole model, so there is nothing to merge. Leave out --merged.")
    if base := find_base(store, adapter.base, progress):
        return base
    name = adapter.name
    raise BatonError(
        f"Merging {name} needs the {adapter.base.name} that it was trained on, which this host does not store. Import "
        f"or pull that here. Or run `baton export {name} -o {name}.tar`, import that file on a node that stores "
        f"{adapter.base.name} (see `baton models`), and merge there."
    )


def merge(store: Store, adapter: StoredModel, base: StoredModel, folder: Path, progress: Progress) -> None:
    """Fills an empty folder with the base's files, the adapter added into their weights."""
    job = Job(
        ["merge", *(str(path.absolute()) for path in (adapter.path, base.path, folder))],
        f"merges {adapter.name} into {base.name}",
        _MERGE_MEMORY_BYTES,
        _MERGE_STALL_S,
        request=json.dumps(list(base.manifest.files)).encode(),
        remedy="Nothing was kept.",
    )
    run_job(StateFolder(store.folder.parent), job, lambda _, *counts: progress(f"Merging {adapter.name}", *counts))


@contextlib.contextmanager
def _filling(folder: Path, needed_bytes: int) -> Iterator[Path]:
    """Gives a place for files, which move into the folder once all are whole. The folder may be a mount point."""
    draft, is_new = folder / _UNFINISHED, not folder.exists()
    with writing_outside(folder.parent):
        if not is_new and (not folder.is_dir() or set(folder.iterdir()) - {draft}):
            raise BatonError(
                f"{folder} already exists, and is not an empty folder. Give -o a new folder, or for a file to carry, "
                "a name that ends in .tar."
            )
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            if needed_bytes > (free_bytes := shutil.disk_usage(draft).free):
                raise BatonError(
                    f"Not enough disk space in {folder}: {format_bytes(needed_bytes, round_up=True)} must be written, "
                    f"and {format_bytes(free_bytes)} is free. Free some, or give -o another folder."
                )
            yield draft
            for path in draft.rglob("*"):
                sync(path)
            for path in sorted(draft.iterdir(), key=lambda path: path.name in _CONFIGS):
                path.rename(folder / path.name)
            sync(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            if is_new and not any(folder.iterdir()):
                folder.rmdir()
