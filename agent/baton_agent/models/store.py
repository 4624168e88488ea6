"""The models that this host holds. Any number of commands and a node may use it at once.

    NAME/record.json   the manifest, each file's size and SHA-256, and the catalogue of their pieces
    NAME/catalogues/   those that other builds made, if they differ
    NAME/files/        exactly the manifest's files
    .locks/name        held by whoever changes that model
    .staging/name/     a model on its way in or out, which means nothing once its lock is free
    .downloads/name/   what an unfinished pull has fetched, or the good parts of a carried file

A model appears and disappears by one rename. Names keep their letter case, but no two differ only in it.
"""

import asyncio
import contextlib
import fcntl
import json
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from baton_agent.durable import sync
from baton_agent.errors import BatonError
from baton_agent.models.catalogue import Catalogue, Hasher, count_layers, divide
from baton_agent.models.editions import keep_editions
from baton_agent.models.files import (
    Meter,
    Progress,
    UnreadableFile,
    mark_as_changed,
    quietly,
    scan,
    sha256_of,
    writing_to,
)
from baton_agent.models.inspection import inspect_model
from baton_agent.models.names import is_valid
from baton_agent.models.record import Base, Record, UnreadableRecord, read_record, without_parts, write_record
from baton_agent.node.folder import StateFolder
from baton_agent.release import build_name
from baton_agent.state import volume
from baton_contract.worker_pb2 import Manifest

FILES = "files"
LABEL = "label.json"  # of a copy
CHANGED = "has changed since it was stored"


class DamagedModel(BatonError):
    def __init__(self, folder: Path, damage: dict[str, str]) -> None:
        """`damage` is what is wrong with each file."""
        faults = "; ".join(f"{file} {fault}" for file, fault in damage.items())
        super().__init__(f"The model in {folder} is damaged: {faults}. Import or pull it again to repair it.")


@dataclass(frozen=True)
class StoredModel:
    name: str  # As stored, whatever letter case it was asked for in.
    path: Path  # Holds the manifest's files.
    manifest: Manifest
    created: int  # Seconds since the epoch.
    size_bytes: int
    digest: str  # Names the content and its pieces. It is equal on every node that imported the same files.
    content: str  # Names the files alone, so it stays the same when another build cuts them into other pieces.
    base: Base | None = None  # An adapter's.


class Store:
    def __init__(self, folder: Path) -> None:
        """`folder` is a state folder's `models`."""
        self.folder = folder

    def names(self) -> list[str]:
        """Raises `StoreMissing` while the store's volume is not mounted, as does every change."""
        volume.require(self.folder.parent)
        return sorted((path.name for path in self.folder.glob("*/") if is_valid(path.name)), key=str.lower)

    def find(self, name: str) -> str | None:
        """The stored spelling of a name."""
        return next((stored for stored in self.names() if stored.lower() == name.lower()), None)

    def get(self, name: str, progress: Progress = quietly) -> StoredModel:
        """A model that is fit to load. Blocks if a file has to be hashed again, or the model inspected again."""
        name = self._known(name)
        folder = self.folder / name
        before = read_record(folder)
        record, damage = self.examine(name, before, progress)
        if damage:
            raise DamagedModel(folder, damage)
        if record.release != build_name():
            record = self._brought_up_to_date(name, record, progress)
        if record != before:
            # Saving only spares the next caller the same work, so a busy lock or a full disk is no reason to fail.
            with contextlib.suppress(OSError), self.lock(name, wait=False):
                if read_record(folder) == before:
                    keep_editions(folder, before.catalogue, record.catalogue)
                    write_record(folder, record)
        facts = record.created, record.size_bytes, record.digest, record.content, record.base
        return StoredModel(name, folder / FILES, record.manifest, *facts)

    async def get_in_thread(self, name: str, progress: Progress = quietly) -> StoredModel:
        """`get` for a node. It calls `progress` in the loop, and stops hashing once it is cancelled."""
        loop, abandoned = asyncio.get_running_loop(), threading.Event()

        def pass_on(label: str, done_bytes: int, total_bytes: int) -> None:
            if not abandoned.is_set():
                progress(label, done_bytes, total_bytes)

        def heed(label: str, done_bytes: int, total_bytes: int) -> None:
            if abandoned.is_set():  # nothing else can stop a thread
                raise BatonError("The check was cancelled.")
            loop.call_soon_threadsafe(pass_on, label, done_bytes, total_bytes)

        try:
            return await asyncio.to_thread(self.get, name, heed)
        finally:
            abandoned.set()

    def has_any_of(self, name: str) -> bool:
        """Whether `remove` has anything to delete."""
        return bool(self.find(name)) or (is_valid(name) and self.downloads(name).exists())

    def remove(self, name: str, progress: Progress = quietly) -> None:
        """Deletes a model, and any unfinished download of it."""
        if not self.has_any_of(name):
            if self._is_copied(name):
                raise BatonError(f"This node has only copied layers of {name}. Start it, and then remove the model.")
            name = self._known(name)
        with self.changing(name, progress) as staging:
            if stored := self.find(name):
                with contextlib.suppress(UnreadableRecord):
                    read_record(self.folder / stored)  # Refuses a newer Baton's model.
                # Making no new folder, this works on a full disk.
                (self.folder / stored).rename(staging)
                sync(self.folder)
            shutil.rmtree(self.downloads(name), ignore_errors=True)

    def inspect(self, path: Path, name: str, progress: Progress) -> Manifest:
        progress(f"Inspecting {name}", 0, 0)
        return inspect_model(StateFolder(self.folder.parent), path)

    def check_adapter(self, path: Path, name: str, base: StoredModel, progress: Progress) -> None:
        progress(f"Checking {name} against {base.name}", 0, 0)
        inspect_model(StateFolder(self.folder.parent), path, base.path)

    def examine(
        self, name: str, record: Record, progress: Progress, *, trusts_times: bool = True
    ) -> tuple[Record, dict[str, str]]:
        """The record with the times of files that were only touched, and what is wrong with each damaged file."""
        folder = self.folder / name / FILES
        files, damage = dict(record.files), _missing_or_resized(folder, record)
        times = {file: (folder / file).stat().st_mtime_ns for file in files if file not in damage}
        doubted = [file for file in times if not trusts_times or times[file] != files[file].mtime_ns]
        meter = Meter(progress, f"Checking {name}", sum(files[file].size_bytes for file in doubted))
        for file in doubted:
            try:
                if sha256_of(folder / file, meter) != files[file].sha256:
                    damage[file] = CHANGED
            except UnreadableFile as error:
                damage[file] = f"cannot be read ({error.reason})"
            if file not in damage:
                files[file] = files[file].model_copy(update={"mtime_ns": times[file]})
            elif times[file] == files[file].mtime_ns:
                mark_as_changed(folder / file)
        return record.model_copy(update={"files": files}), damage

    def evident_damage(self, name: str, record: Record) -> str | None:
        """What can be seen to be wrong without reading a file."""
        damage = _missing_or_resized(self.folder / name / FILES, record)
        return str(DamagedModel(self.folder / name, damage)) if damage else None

    def downloads(self, name: str) -> Path:
        return self.folder / ".downloads" / name.lower()

    def unfinished(self) -> list[Path]:
        """Each staging folder and each download. It is named after the lock of the command that may be using it."""
        return [*self.folder.glob(".staging/*"), *self.folder.glob(".downloads/*")]

    @contextlib.contextmanager
    def changing(self, name: str, progress: Progress) -> Iterator[Path]:
        """Waits to be the only one to change a model. Gives a path for staging, which is deleted afterwards."""
        staging = self.folder / ".staging" / name.lower()
        volume.require(self.folder.parent)
        with contextlib.ExitStack() as stack:
            with writing_to(self.folder):
                staging.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(volume.pinned(self.folder.parent))
                try:
                    stack.enter_context(self.lock(name, wait=False))
                except BlockingIOError:
                    progress(f"Waiting for another command to finish with {name}", 0, 0)
                    stack.enter_context(self.lock(name))
                shutil.rmtree(staging, ignore_errors=True)
                self._sweep(staging.parent)
            stack.callback(shutil.rmtree, staging, ignore_errors=True)
            yield staging

    def _brought_up_to_date(self, name: str, record: Record, progress: Progress) -> Record:
        """This build's workers may need other memory, and may read other bytes, than those that made the record."""
        folder = self.folder / name / FILES
        manifest = self.inspect(folder / record.entry, name, progress)
        spans = divide(manifest, {file: facts.size_bytes for file, facts in record.files.items()})
        listings = dict(record.catalogue.files)
        stale = [file for file in spans if spans[file] != listings[file].spans]
        meter = Meter(progress, f"Checking {name}", sum(record.files[file].size_bytes for file in stale))
        for file in stale:
            hasher = Hasher(spans[file])
            scan(folder / file, meter, hasher.update)
            if hasher.whole.hexdigest() != record.files[file].sha256:
                raise DamagedModel(folder.parent, {file: CHANGED})
            listings[file] = hasher.listing
        catalogue = Catalogue(layer_count=count_layers(manifest), files=listings)
        return record.model_copy(
            update={"release": build_name(), "serialised_manifest": without_parts(manifest), "catalogue": catalogue}
        )

    def _sweep(self, staging_root: Path) -> None:
        """Deletes what killed commands left. The kernel has released their locks, and a live command holds its own."""
        for staging in list(staging_root.iterdir()):
            with contextlib.suppress(BlockingIOError), self.lock(staging.name, wait=False):
                shutil.rmtree(staging, ignore_errors=True)

    @contextlib.contextmanager
    def lock(self, name: str, *, wait: bool = True) -> Iterator[None]:
        path = self.folder / ".locks" / name.lower()
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield

    def _is_copied(self, name: str) -> bool:
        for label in StateFolder(self.folder.parent).copies.glob(f"*/{LABEL}"):
            with contextlib.suppress(OSError, ValueError):
                if json.loads(label.read_bytes())["name"].lower() == name.lower():
                    return True
        return False

    def _known(self, name: str) -> str:
        if stored := self.find(name):
            return stored
        if self._is_copied(name):
            raise BatonError(
                f"This node has only copied layers of {name}, and this needs the whole model in its store. "
                f"`baton import {name} --from-cluster` brings it there."
            )
        held = f"It has {', '.join(names)}." if (names := self.names()) else "It is empty."
        raise BatonError(
            f"The store has no model named {name!r}. {held} Add one with `baton import PATH` or `baton pull REPO`."
        )


def _missing_or_resized(folder: Path, record: Record) -> dict[str, str]:
    damage = {}
    for file, expected in record.files.items():
        if not (folder / file).is_file():
            damage[file] = "is missing"
        elif (size_bytes := (folder / file).stat().st_size) != expected.size_bytes:
            damage[file] = f"has {size_bytes:,} bytes where it had {expected.size_bytes:,}"
    return damage
