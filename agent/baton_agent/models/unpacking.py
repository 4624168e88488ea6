"""Brings a carried model into the store, or says exactly which parts must be carried again.

Good parts are unpacked among the model's downloads and stay there, so the parts may come on several trips:

    ID/files/   the model's files, with holes where pieces are yet to come
    ID/002      is there once part 2 has been checked, and is safely in them
"""

import collections
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from baton_agent.durable import sync
from baton_agent.errors import BatonError
from baton_agent.models import names
from baton_agent.models.bases import base_named
from baton_agent.models.files import Meter, Progress, occupied_bytes, quietly, require_space, sha256_of, writing_to
from baton_agent.models.importing import Arrival, absolute, import_model
from baton_agent.models.inspection import ModelRefused
from baton_agent.models.packing import ARCHIVE_ENDINGS, UNFINISHED, series_of
from baton_agent.models.parcel import Parcel, Part, Piece, looks_like_part
from baton_agent.models.parts import DamagedPart, Take, check_part, first_block, label_of, parcel_of
from baton_agent.models.store import FILES, Store, StoredModel

_MODEL_ENDINGS = (".gguf", ".safetensors")


def import_path(
    store: Store, path: Path, name: str | None = None, progress: Progress = quietly, base: str | None = None
) -> StoredModel:
    """Takes all that `import_model` does, and also a carried file, any of its parts, or a folder that holds them."""
    given = _carried_file(absolute(path))
    if given is None:
        return import_model(store, path, name, progress, base)
    neighbours = [given, *sorted(set(given.parent.glob("*")) - {given})]
    parcel = _describe(given, neighbours)
    name = parcel.name if name is None else names.checked(name)
    own_base = base_named(store, base, progress) or parcel.description.base
    with store.changing(name, progress) as staging:
        arrival = Arrival(store, store.find(name) or name, staging, progress, own_base)
        _Unpacker(arrival, parcel, given, neighbours).run()
        shutil.rmtree(store.downloads(name), ignore_errors=True)
    return store.get(name, progress)


def _carried_file(path: Path) -> Path | None:
    if path.is_dir():
        files = sorted(path.glob("*"))
        if any(file.suffix.lower() in _MODEL_ENDINGS and not looks_like_part(first_block(file)) for file in files):
            return None
        firsts = {label.parcel_id: file for file in reversed(files) if (label := label_of(file))}
        if len(firsts) > 1:
            choices = ", ".join(sorted(file.name for file in firsts.values()))
            raise BatonError(f"{path} holds parts of several pulls: {choices}. Give the path of one of them.")
        return next(iter(firsts.values()), None)
    if looks_like_part(first_block(path)):
        return path
    if path.exists() and not series_of(path)[1]:
        return path if path.suffix.lower() in ARCHIVE_ENDINGS else None
    # By its name, it may be a part that has lost its start, or what the parts were named after.
    series = [file for file in sorted(path.parent.glob("*")) if series_of(file)[0] == series_of(path)[0]]
    return next((file for file in series if looks_like_part(first_block(file))), path if path.exists() else None)


def _describe(given: Path, neighbours: Sequence[Path]) -> Parcel:
    """Every part has the description, so one that is damaged there can be named like any other."""
    label = label_of(given)
    for path in neighbours:
        other = label_of(path)
        is_kin = other and (other.parcel_id == label.parcel_id if label else series_of(path)[0] == series_of(given)[0])
        if is_kin and (parcel := parcel_of(path)):
            return parcel
    if not os.access(given, os.R_OK):
        raise BatonError(f"Cannot read {given}. Check its permissions.")
    if looks_like_part(first_block(given)):
        raise BatonError(f"{given} is damaged at its start, where it describes its model. Carry it again.")
    raise BatonError(
        f"{given} ({given.stat().st_size:,} bytes) does not start as a file from `baton pull -o` does. If it was one, "
        "it is damaged: carry it again. If it is another kind of archive, unpack it and import the folder."
    )


class _Unpacker:
    def __init__(self, arrival: Arrival, parcel: Parcel, given: Path, neighbours: Sequence[Path]) -> None:
        self._arrival, self._parcel, self._given = arrival, parcel, given
        self._folder = arrival.store.downloads(arrival.name) / parcel.id
        self._files = self._folder / FILES
        # Parts are known by what they say, since a stick or a gateway may rename them. There may be two of one.
        self._copies: dict[int, list[Path]] = collections.defaultdict(list)
        self._namesakes: dict[int, Path] = {}
        for path in neighbours:
            series, number = series_of(path)
            if (label := label_of(path)) and label.parcel_id == parcel.id:
                self._copies[label.number].append(path)
            elif series == series_of(given)[0] and number:
                self._namesakes[number] = path

    def run(self) -> None:
        arrival, parcel = self._arrival, self._parcel
        if held := arrival.held():
            carried = {item.name: item.sha256 for item in parcel.items}
            if different := [file for file, sha256 in held.checksums.items() if carried.get(file) != sha256]:
                raise arrival.conflict(f"{different[0]} differs")
            if not arrival.damage:
                if faults := self._read_all(parcel.parts, _discard):
                    raise self._report(faults, f"{arrival.name} is already in the store, and is intact there.")
                return
        with writing_to(arrival.store.folder):
            self._files.mkdir(parents=True, exist_ok=True)
            wanted = [part for part in parcel.parts if not self._mark(part).exists()]
            require_space(arrival.store.folder, self._lacking_bytes())
            if faults := self._read_all(wanted, self._write, keep=True):
                if len(faults) == len(parcel.parts):
                    shutil.rmtree(self._folder)
                    raise self._report(faults, "Nothing was imported.")
                raise self._report(
                    faults, f"The other parts are good, and are kept until then, or `baton remove {arrival.name}`."
                )
            self._check_files()
        try:
            arrival.take(self._files / parcel.description.entry, origin=f"carried {parcel.id}")
        except ModelRefused as refusal:
            shutil.rmtree(self._folder)
            raise ModelRefused(str(refusal).replace(str(self._files), str(self._given))) from refusal

    def _lacking_bytes(self) -> int:
        held_bytes = occupied_bytes(filter(Path.is_file, self._files.rglob("*")))
        return max(0, sum(item.size_bytes for item in self._parcel.items) - held_bytes)

    def _read_all(self, parts: Sequence[Part], take: Take, *, keep: bool = False) -> dict[Part, str]:
        """What is wrong with each part that is not good. It goes on past a bad one, to save a further trip."""
        total_bytes = sum(part.size_bytes for part in parts if self._copies[part.number])
        meter = Meter(self._arrival.progress, f"Reading {self._arrival.name}", total_bytes)
        faults = {}
        for part in parts:
            if fault := self._read(part, meter, take):
                faults[part] = fault
            elif keep:
                for piece in part.pieces:
                    sync(self._files / piece.item.name)
                for folder in self._files.glob("**/"):
                    sync(folder)
                self._mark(part).touch()
        return faults

    def _read(self, part: Part, meter: Meter, take: Take) -> str | None:
        fault = None
        for path in self._copies[part.number]:
            try:
                check_part(path, part, meter, take)
            except DamagedPart as damage:
                unfinished = ". The command that wrote it did not finish" if path.suffix.lower() == UNFINISHED else ""
                fault = fault or f"({path.name}) {damage}{unfinished}"
            else:
                return None
        return fault or self._absence(part)

    def _absence(self, part: Part) -> str:
        holds = f"It should hold {', '.join(piece.item.name for piece in part.pieces)}"
        if (path := self._namesakes.get(part.number)) is None:
            return f"is missing from {self._given.parent}. {holds}"
        if not os.access(path, os.R_OK):
            return f"({path.name}) cannot be read: check its permissions. {holds}"
        if not label_of(path):
            return f"({path.name}) is damaged at its start, or empty. {holds}"
        whose = ""
        if other := parcel_of(path):
            whose = f", of {other.name}" + (f" at commit {other.origin.commit[:12]}" if other.origin else "")
        return f"({path.name}) is from another pull than {self._given.name}{whose}. {holds}"

    def _write(self, piece: Piece, chunks: Iterable[bytes]) -> None:
        path = self._files / piece.item.name
        path.parent.mkdir(exist_ok=True)
        path.touch()
        with path.open("r+b") as file:
            file.seek(piece.start)
            file.writelines(chunks)

    def _check_files(self) -> None:
        """Against the checksums of their source: a part may have been written wrongly, or have decayed here since."""
        parcel = self._parcel
        total_bytes = sum(item.size_bytes for item in parcel.items)
        meter, faults = Meter(self._arrival.progress, f"Checking {self._arrival.name}", total_bytes), {}
        for item in parcel.items:
            path = self._files / item.name
            if not path.exists() or sha256_of(path, meter) != item.sha256:
                for part in parcel.parts_with(item):
                    self._mark(part).unlink(missing_ok=True)
                    faults[part] = f"holds {item.name}, which differs from its source"
                path.unlink(missing_ok=True)
        if faults:
            raise self._report(faults, "The damage was done as they were written, or on this host: import again first.")

    def _mark(self, part: Part) -> Path:
        return self._folder / f"{part.number:03}"

    def _report(self, faults: dict[Part, str], outcome: str) -> BatonError:
        parcel, several = self._parcel, len(self._parcel.parts) > 1
        lines = [
            f"  Part {part.number} of {len(parcel.parts)} {fault}." if several else f"  The file {fault}."
            for part, fault in faults.items()
        ]
        them = "them" if len(faults) > 1 else "it"
        command = parcel.command(sorted(part.number for part in faults))
        return BatonError(
            "\n".join([f"The carried copy of {parcel.name} is not whole.", *lines])
            + f"\nCarry {them} again, and import {them}. {outcome}\nOn the other side, this writes {them} again:"
            + f"\n  {command}"
        )


def _discard(piece: Piece, chunks: Iterable[bytes]) -> None:
    collections.deque(chunks, maxlen=0)
