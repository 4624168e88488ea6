"""Brings a model into the store whole, or not at all."""

import contextlib
import functools
import hashlib
import os
import shutil
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from baton_agent.durable import sync
from baton_agent.errors import BatonError
from baton_agent.models import names
from baton_agent.models.bases import base_hinted, base_named, find_base
from baton_agent.models.catalogue import Catalogue, Hasher, count_layers, divide
from baton_agent.models.editions import keep_editions
from baton_agent.models.files import Meter, Progress, copy, quietly, require_space, scan, stamp, writing_to
from baton_agent.models.record import (
    Base,
    FileRecord,
    Record,
    UnreadableRecord,
    read_record,
    without_parts,
    write_record,
)
from baton_agent.models.store import FILES, Store, StoredModel
from baton_agent.paths import expanded
from baton_agent.release import build_name
from baton_contract.worker_pb2 import Manifest

# The source of a model that Baton trained.
TRAINED = "trained"


def absolute(path: Path) -> Path:
    """Links stay unresolved: in a Hugging Face cache, a file's neighbours are those of the link."""
    return Path(os.path.abspath(expanded(path)))  # noqa: PTH100


def import_model(
    store: Store,
    path: Path,
    name: str | None = None,
    progress: Progress = quietly,
    base: str | None = None,
    *,
    trusts_times: bool = False,
) -> StoredModel:
    """Copies the model at `path`, or repairs the stored copy of it. Blocks until it is safely on disk."""
    path = absolute(path)
    if not path.exists():
        raise BatonError(f"{path} does not exist. Give a folder of safetensors files, a GGUF, or a carried file.")
    name = names.default_name(path) if name is None else names.checked(name)
    with store.changing(name, progress) as staging:
        own_base = base_named(store, base, progress)
        arrival = Arrival(store, store.find(name) or name, staging, progress, own_base, trusts_times)
        held = arrival.held()
        if not held or held.source != _fingerprint(path, held.files) or arrival.damage:
            arrival.take(path)
    return store.get(name, progress)


def store_trained(
    store: Store, folder: Path, name: str, *, base: Base | None, progress: Progress = quietly
) -> StoredModel:
    """Takes in an adapter of `base`, or else a whole model. The files are linked, and must never be written again."""
    with store.changing(names.checked(name), progress) as staging:
        Arrival(store, store.find(name) or name, staging, progress, base).take(absolute(folder), origin=TRAINED)
    return store.get(name, progress)


@dataclass(frozen=True)
class Arrival:
    """One model on its way into the store, inside `Store.changing`."""

    store: Store
    name: str
    staging: Path
    progress: Progress
    base: Base | None = None  # An adapter's. Without it, the adapter's own files must tell.
    trusts_times: bool = False  # Whether stored files that look untouched go unhashed.

    @property
    def folder(self) -> Path:
        return self.store.folder / self.name

    @property
    def workspace(self) -> Path:
        """For files that are made here. It goes with the staging folder, and is no part of the model."""
        return self.staging / "work"

    def held(self) -> Record | None:
        """What the store already has under this name."""
        try:
            held = read_record(self.folder)
        except UnreadableRecord:
            return None
        if self.base and not (held.base and held.base.content == self.base.content):
            raise self.conflict(f"it is not an adapter of this {self.base.name}")
        return held

    @functools.cached_property
    def damage(self) -> dict[str, str]:
        """What is wrong with each damaged file that the store already has."""
        held = self.held()
        return self.store.examine(self.name, held, self.progress, trusts_times=self.trusts_times)[1] if held else {}

    def already_has(self, origin: str) -> bool:
        held = self.held()
        return held is not None and held.source == origin and not self.damage

    def conflict(self, difference: str) -> BatonError:
        return BatonError(
            f"The store already has a different model named {self.name} ({difference}). Choose another name with "
            f"--name, or delete that one with `baton remove {self.name}`."
        )

    def take(
        self, path: Path, *, origin: str | None = None, content: str | None = None, created: int | None = None
    ) -> None:
        """Stores the model at `path`. With an `origin`, its plain files are ours, and are linked, not copied.

        `content` is what they must hash to, if that is known. `created` is when they first entered the cluster: an
        old model that passed for a new one would have the copies of a later namesake deleted.
        """
        source = path if path.is_dir() else path.parent
        before = {entry: stamp(entry) for entry in _listing(source)}
        manifest = self.store.inspect(path, self.name, self.progress)
        paths = {file: source / file for file in manifest.files}
        for file in paths.values():
            if not file.is_file():
                raise BatonError(f"{file} is missing, or is not a regular file. Fetch the model again.")
            before.setdefault(file, stamp(file))
        spans = divide(manifest, {file: path.stat().st_size for file, path in paths.items()})
        hashers = {file: Hasher(spans[file]) for file in paths}
        held = self.held()
        base = self._base(manifest, held)
        if base and origin != TRAINED and (model := find_base(self.store, base, self.progress)):
            self.store.check_adapter(path, self.name, model, self.progress)
        kept = self._still_good(held, paths, hashers) if held else {}
        staged = self._stage(
            {file: paths[file] for file in paths if file not in kept}, hashers, link=origin is not None
        )
        fingerprint = _fingerprint(path, paths)
        # Linking a file changes its stamp, and nobody else writes to ours.
        if not origin and (changed := [file for file in paths.values() if stamp(file) != before[file]]):
            raise BatonError(f"{changed[0]} changed during the import. Import it again once it has been written.")
        if held and (different := [file for file in staged if staged[file].sha256 != held.files[file].sha256]):
            raise self.conflict(f"{different[0]} differs")
        record = Record(
            created=held.created if held else created or int(time.time()),
            source=origin or fingerprint,
            entry=str(path.relative_to(source)) if path.name in paths and path != source and not base else ".",
            files=kept | staged,
            catalogue=Catalogue(
                layer_count=count_layers(manifest), files={file: hashers[file].listing for file in paths}
            ),
            release=build_name(),
            serialised_manifest=without_parts(manifest),
            base=base,
        )
        if content and record.content != content:
            raise BatonError(
                f"The files in {source} are not those of {self.name}. Check that disk, delete them, and try again."
            )
        with writing_to(self.store.folder):
            if held:
                keep_editions(self.folder, held.catalogue, record.catalogue)
                self._repair(record, staged)
            else:
                self._publish(record)

    def _base(self, manifest: Manifest, held: Record | None) -> Base | None:
        if manifest.HasField("adapter"):
            return self.base or (held and held.base) or base_hinted(self.store, manifest.adapter.base_hint)
        if self.base:
            raise BatonError(f"{self.name} is a whole model, not an adapter. Leave out --base.")
        return None

    def _still_good(self, held: Record, paths: dict[str, Path], hashers: dict[str, Hasher]) -> dict[str, FileRecord]:
        """The stored files that need no repair. Refuses a source that differs from them."""
        if odd := sorted(held.files.keys() ^ paths.keys()):
            raise self.conflict(f"only one of them has {odd[0]}")
        for file, path in paths.items():
            if path.stat().st_size != held.files[file].size_bytes:
                raise self.conflict(f"{file} differs")
        kept = {file: facts for file, facts in held.files.items() if file not in self.damage}
        meter = Meter(self.progress, f"Comparing {self.name}", sum(facts.size_bytes for facts in kept.values()))
        for file, facts in kept.items():
            scan(paths[file], meter, hashers[file].update)
            if hashers[file].whole.hexdigest() != facts.sha256:
                raise self.conflict(f"{file} differs")
        return kept

    def _stage(self, paths: dict[str, Path], hashers: dict[str, Hasher], *, link: bool) -> dict[str, FileRecord]:
        targets = {file: self.staging / FILES / file for file in paths}
        staged = {}
        with writing_to(self.store.folder):
            for file, path in paths.items():
                targets[file].parent.mkdir(parents=True, exist_ok=True)
                if link and not path.is_symlink():
                    # A file system without hard links gets a copy.
                    with contextlib.suppress(OSError):
                        targets[file].hardlink_to(path)
            sizes = {file: path.stat().st_size for file, path in paths.items()}
            require_space(self.store.folder, sum(sizes[file] for file in paths if not targets[file].exists()))
            meter = Meter(self.progress, f"Storing {self.name}", sum(sizes.values()))
            for file, target in targets.items():
                if target.exists():
                    scan(target, meter, hashers[file].update)
                else:
                    copy(paths[file], target, meter, hashers[file].update)
                sync(target)
                written, sha256 = target.stat(), hashers[file].whole.hexdigest()
                staged[file] = FileRecord(size_bytes=written.st_size, mtime_ns=written.st_mtime_ns, sha256=sha256)
        return staged

    def _publish(self, record: Record) -> None:
        shutil.rmtree(self.workspace, ignore_errors=True)
        for folder in (self.staging / FILES).glob("**/"):
            sync(folder)
        write_record(self.staging, record)
        # Anything here has lost its record, and no command can use it.
        shutil.rmtree(self.folder, ignore_errors=True)
        self.staging.rename(self.folder)
        sync(self.store.folder)

    def _repair(self, record: Record, staged: Iterable[str]) -> None:
        """Each file is replaced by a rename. A node ends any worker that loaded the old one."""
        for file in staged:
            target = self.folder / FILES / file
            target.parent.mkdir(parents=True, exist_ok=True)
            (self.staging / FILES / file).replace(target)
            sync(target.parent)
        write_record(self.folder, record)


def _listing(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        raise BatonError(f"Cannot read {folder}: {error.strerror}. Check its permissions.") from error


def _fingerprint(path: Path, files: Collection[str]) -> str:
    """For a folder it covers every entry, since a new file, such as a chat template, can change the model."""
    if path.is_dir():
        paths = {*(path / file for file in files), *(entry for entry in _listing(path) if os.path.isfile(entry))}  # noqa: PTH113
    else:
        paths = {path, *(path.parent / file for file in files)}
    return hashlib.sha256(ascii([(str(file), stamp(file)) for file in sorted(paths)]).encode()).hexdigest()
