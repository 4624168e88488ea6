"""Fetches a model from Hugging Face: into the store, or into a file to carry to another host."""

import dataclasses
import hashlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from baton_agent.errors import BatonError
from baton_agent.models import names
from baton_agent.models.bases import base_named
from baton_agent.models.files import Meter, Progress, quietly, require_space, sha256_of, size_of, writing_to
from baton_agent.models.hub import Remote, Snapshot, Wanted
from baton_agent.models.importing import Arrival
from baton_agent.models.inspection import ModelRefused
from baton_agent.models.packing import Output, pack
from baton_agent.models.parcel import Origin, make_item, make_parcel
from baton_agent.models.store import FILES, Store, StoredModel

# Is told what is to be fetched, before any weights are.
type Announce = Callable[[str], object]


def pull_model(
    store: Store,
    wanted: Wanted,
    name: str | None = None,
    progress: Progress = quietly,
    announce: Announce = str,
    base: str | None = None,
) -> StoredModel:
    """Blocks until the model is in the store. One that was pulled before and is intact needs no network."""
    name = wanted.default_name if name is None else names.checked(name)
    origin = f"huggingface {wanted.repository}@{wanted.revision or ''} {wanted.gguf or ''}".strip()
    with store.changing(name, progress) as staging:
        arrival = Arrival(store, store.find(name) or name, staging, progress, base_named(store, base, progress))
        if not arrival.already_has(origin):
            snapshot = Snapshot(wanted, progress)
            announce(str(snapshot))
            _pull(arrival, snapshot, origin)
        shutil.rmtree(store.downloads(name), ignore_errors=True)
    return store.get(name, progress)


def pull_to_file(
    output: Output, wanted: Wanted, name: str | None = None, progress: Progress = quietly, announce: Announce = str
) -> list[Path]:
    """Gives the files that it wrote. It touches no store, and holds no second copy of anything."""
    name = wanted.default_name if name is None else names.checked(name)
    begun = output.begun()
    if not wanted.revision and begun and begun.origin and begun.origin.repository == wanted.repository:
        # The branch may have moved since.
        announce(f"{output.path} was begun at commit {begun.origin.commit}, and stays at it.")
        wanted = dataclasses.replace(wanted, revision=begun.origin.commit)
    snapshot = Snapshot(wanted, progress)
    announce(str(snapshot))
    folder = PurePosixPath(snapshot.entry).parent
    remotes = {str(PurePosixPath(remote.file).relative_to(folder)): remote for remote in snapshot.remotes}
    parcel = make_parcel(
        name=name,
        entry=PurePosixPath(snapshot.entry).name or ".",
        items=[make_item(file, each.size_bytes, snapshot.sha256(each)) for file, each in remotes.items()],
        origin=Origin(
            repository=wanted.repository, commit=snapshot.commit, gguf=None if snapshot.entry == "." else snapshot.entry
        ),
        part_bytes=output.part_bytes,
    )
    return pack(parcel, output, lambda file, start, end: snapshot.read(remotes[file], start, end), progress)


def _pull(arrival: Arrival, snapshot: Snapshot, origin: str) -> None:
    repository, downloads = snapshot.wanted.repository, arrival.store.downloads(arrival.name)
    # Parts of two revisions must never be joined.
    folder = downloads / hashlib.sha256(f"{repository} {snapshot.commit}".encode()).hexdigest()[:16]
    with writing_to(arrival.store.folder):
        for stale in set(downloads.glob("*")) - {folder}:
            shutil.rmtree(stale)
        _link_local_copies(arrival, snapshot.remotes, folder)
        if missing := [remote for remote in snapshot.remotes if not (folder / remote.file).exists()]:
            _download(arrival, snapshot, missing, folder)
    try:
        arrival.take(folder / snapshot.entry, origin=origin)
    except ModelRefused as refusal:
        shutil.rmtree(downloads)
        raise ModelRefused(str(refusal).replace(str(folder), repository)) from refusal


def _link_local_copies(arrival: Arrival, remotes: Sequence[Remote], folder: Path) -> None:
    """Links to what the cache has, or the stored model of that name. Another model is refused before its download."""
    held = arrival.held()
    stored = {sha256: file for file, sha256 in held.checksums.items()} if held else {}
    for remote in remotes:
        path = folder / remote.file
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            path.unlink()
        if path.exists():
            continue
        if remote.cached:
            path.symlink_to(remote.cached)
        elif remote.sha256 in stored and (file := stored[remote.sha256]) not in arrival.damage:
            path.symlink_to(arrival.folder / FILES / file)
        elif held and remote.sha256 and remote.sha256 not in stored and path.suffix in (".safetensors", ".gguf"):
            raise arrival.conflict(f"{path.name} differs")


def _download(arrival: Arrival, snapshot: Snapshot, remotes: Sequence[Remote], folder: Path) -> None:
    partials = {remote: folder / f"{remote.file}.partial" for remote in remotes}
    total_bytes, fetched_bytes = sum(remote.size_bytes for remote in remotes), sum(map(size_of, partials.values()))
    require_space(arrival.store.folder, total_bytes - fetched_bytes)
    meter = Meter(arrival.progress, f"Downloading {arrival.name}", total_bytes)
    meter.advance(fetched_bytes)
    for remote, partial in partials.items():
        with partial.open("ab") as file:
            for chunk in snapshot.read(remote, file.tell(), remote.size_bytes):
                meter.advance(file.write(chunk))
    meter = Meter(arrival.progress, f"Checking {arrival.name}", sum(r.size_bytes for r in remotes if r.sha256))
    for remote, partial in partials.items():
        if size_of(partial) != remote.size_bytes or (remote.sha256 and sha256_of(partial, meter) != remote.sha256):
            partial.unlink()
            raise BatonError(f"{remote.file} arrived damaged, and was deleted. Pull again to fetch it afresh.")
        partial.rename(folder / remote.file)
