"""What the store knows of one model, as it is kept on disk."""

import hashlib
import json
from pathlib import Path

import pydantic
from google.protobuf.message import DecodeError

from baton_agent.durable import replace_file
from baton_agent.errors import BatonError
from baton_agent.models.catalogue import Catalogue
from baton_contract.worker_pb2 import Manifest

VERSION = 1
RECORD = "record.json"


class UnreadableRecord(BatonError):
    """The record is missing or damaged, so nothing is lost by replacing it."""


class FileRecord(pydantic.BaseModel, frozen=True):
    size_bytes: int
    mtime_ns: int
    sha256: str


class Base(pydantic.BaseModel, frozen=True):
    """The model that an adapter changes. Its content identifies it, and its name is for the operator."""

    name: str
    content: str


class Record(pydantic.BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    version: int = VERSION
    created: int
    # Tells an unchanged source without reading it: a digest of its files' metadata, or how the files were made.
    source: str
    # What to inspect, relative to the stored files: "." or a file.
    entry: str
    files: dict[str, FileRecord]
    catalogue: Catalogue
    # The build whose runtime made the manifest. Its estimates hold for no other, older or newer.
    release: str
    serialised_manifest: bytes
    base: Base | None = None  # An adapter's.

    @property
    def manifest(self) -> Manifest:
        return Manifest.FromString(self.serialised_manifest)

    @property
    def digest(self) -> str:
        return self.catalogue.digest

    @property
    def checksums(self) -> dict[str, str]:
        return {name: file.sha256 for name, file in self.files.items()}

    @property
    def content(self) -> str:
        return hashlib.sha256(json.dumps(self.checksums, sort_keys=True).encode()).hexdigest()

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files.values())


def without_parts(manifest: Manifest) -> bytes:
    """Serialises what a record keeps. The parts can be large, and the catalogue says the same."""
    brief = Manifest()
    brief.CopyFrom(manifest)
    brief.ClearField("common_part")
    brief.ClearField("layer_parts")
    return brief.SerializeToString()


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    try:
        text = path.read_bytes()
        version = json.loads(text)["version"]
        if version > VERSION:
            raise BatonError(
                f"The model {folder.name} was stored by a newer Baton (format {version}; this one reads {VERSION}). "
                "Upgrade Baton, or import the model under another --name."
            )
        record = Record.model_validate_json(text)
        Manifest.FromString(record.serialised_manifest)
    except (FileNotFoundError, ValueError, KeyError, TypeError, DecodeError) as error:
        raise UnreadableRecord(f"{path} is missing or damaged. Import or pull {folder.name} again.") from error
    return record


def write_record(folder: Path, record: Record) -> None:
    """Replaces the record whole. The caller holds the model's lock."""
    replace_file(folder / RECORD, f"{record.model_dump_json()}\n".encode())
