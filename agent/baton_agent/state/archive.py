"""A backup's file: a plain tar of `backup.json`, the state's files, and last their `SHA256SUMS`."""

import contextlib
import hashlib
import io
import json
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import pydantic

from baton_agent.errors import BatonError
from baton_agent.models.files import CHUNK_BYTES, Meter
from baton_agent.state import formats

FORMAT = 1
HEADER = "backup.json"
_SUMS = "SHA256SUMS"
_LARGEST_TEXT_BYTES = 64 << 20


class Header(pydantic.BaseModel, frozen=True):
    format: int = FORMAT
    state_format: int
    release: str
    node_id: str
    made_s: float
    # The names in the node's store, and whether their files are in the backup.
    models: list[str]
    has_models: bool


class Damaged(Exception):
    """Says how."""


class Writer:
    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self._sums: list[str] = []

    def add_bytes(self, name: str, content: bytes) -> None:
        self._add(name, io.BytesIO(content), len(content), lambda _: None)

    def add_file(self, name: str, path: Path, meter: Meter) -> str:
        """Returns its SHA-256."""
        with path.open("rb") as file:
            return self._add(name, file, path.stat().st_size, meter.advance)

    def finish(self) -> None:
        self.add_bytes(_SUMS, "".join(self._sums).encode())

    def _add(self, name: str, source: IO[bytes], size_bytes: int, advance: Callable[[int], None]) -> str:
        member, hashing = tarfile.TarInfo(name), _Hashing(source, advance)
        member.size, member.mode, member.mtime = size_bytes, 0o600, int(time.time())
        self._archive.addfile(member, hashing)
        self._sums.append(hashing.line(name))
        return hashing.digest.hexdigest()


@contextlib.contextmanager
def writing(output: IO[bytes], header: Header) -> Iterator[Writer]:
    with tarfile.TarFile(fileobj=output, mode="w", copybufsize=CHUNK_BYTES) as archive:
        writer = Writer(archive)
        writer.add_bytes(HEADER, header.model_dump_json(indent=2).encode())
        yield writer
        writer.finish()


class Reader:
    def __init__(self, path: Path, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self._members = iter(archive)
        first = next(self._members, None)
        if first is None or first.name != HEADER:
            raise Damaged(f"it does not begin with {HEADER}")
        hashing = self._open(first, lambda _: None)
        text = hashing.read(_LARGEST_TEXT_BYTES)
        self._sums = [hashing.line(HEADER)]
        try:
            fields = json.loads(text)
            if fields["format"] > FORMAT or fields["state_format"] > formats.FORMAT:
                raise BatonError(f"{path} was made by a newer Baton than this one. Upgrade Baton, and restore it then.")
            self.header = Header.model_validate_json(text)
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"its {HEADER} cannot be read") from error

    def unpack(self, place: Callable[[str], Path | None], meter: Meter) -> None:
        """Writes each file where `place` says, or only checks it. Returns only if all are whole."""
        for member in self._members:
            hashing = self._open(member, meter.advance)
            if member.name == _SUMS:
                if hashing.read(_LARGEST_TEXT_BYTES) != "".join(self._sums).encode():
                    raise Damaged("its files do not match their checksums")
                return
            target = place(member.name)
            if target:
                target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") if target else contextlib.nullcontext() as file:
                while chunk := hashing.read(CHUNK_BYTES):
                    if file:
                        file.write(chunk)
            self._sums.append(hashing.line(member.name))
        raise Damaged("it is cut short")

    def _open(self, member: tarfile.TarInfo, advance: Callable[[int], None]) -> "_Hashing":
        source = self._archive.extractfile(member) if member.isfile() else None
        if source is None or {"", ".", ".."} & {*member.name.split("/")}:
            raise Damaged(f"it holds {member.name!r}")
        return _Hashing(source, advance)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Reader]:
    try:
        with tarfile.TarFile(path) as archive:
            yield Reader(path, archive)
    except (tarfile.TarError, Damaged) as error:
        raise BatonError(
            f"{path} is damaged, or is not from `baton backup`: {error}. Nothing was changed. Use another copy."
        ) from error


class _Hashing:
    def __init__(self, source: IO[bytes], advance: Callable[[int], None]) -> None:
        self._source, self._advance = source, advance
        self.digest = hashlib.sha256()

    def read(self, size: int = -1, /) -> bytes:
        chunk = self._source.read(size)
        self.digest.update(chunk)
        self._advance(len(chunk))
        return chunk

    def line(self, name: str) -> str:
        return f"{self.digest.hexdigest()}  {name}\n"
