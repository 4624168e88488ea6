"""The tar that rented machines install."""

import hashlib
import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

from baton_agent.errors import BatonError
from baton_contract import RELEASE

_DESCRIPTION = "baton-node-agent/package.json"


@dataclass(frozen=True)
class Package:
    path: Path
    flavour: str
    sha256: str
    size_bytes: int
    installed_bytes: int


def read_package(path: Path) -> Package:
    """Whatever can be found wrong here costs nothing."""
    with path.open("rb") as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                description = archive.extractfile(_DESCRIPTION)
                fields = json.load(description) if description else {}
            version, flavour, installed_bytes = (
                fields["version"],
                str(fields["flavour"]),
                int(fields["installed_bytes"]),
            )
        except (tarfile.TarError, KeyError, ValueError, TypeError):
            raise BatonError(
                f"{path} is not a whole package. Give the baton-node-agent tar that `make package` writes."
            ) from None
        if version != RELEASE:
            raise BatonError(f"{path} is Baton {version}, and this is {RELEASE}. Give the package of this version.")
        file.seek(0)
        return Package(path, flavour, hashlib.file_digest(file, "sha256").hexdigest(), file.tell(), installed_bytes)
