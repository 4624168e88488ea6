"""Checks a release's folder against its manifest.json, which has every other file's hash and every link's target."""

import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from baton_agent.errors import BatonError

MANIFEST = "manifest.json"
MANIFEST_FORMAT = 1
UNLISTED = {MANIFEST, "package.json"}
_INSTALL_AGAIN = "Install the package again."


@dataclass(frozen=True, order=True)
class Difference:
    path: str  # Relative to the release's folder.
    kind: Literal["changed", "missing", "added", "unreadable"]
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.kind}: {self.path}" + (f" ({self.detail})" if self.detail else "")


@dataclass(frozen=True)
class FilesReport:
    manifest_sha256: str  # What ties the manifest itself to the signed SHA256SUMS.
    listed_files: int
    listed_bytes: int
    differences: tuple[Difference, ...]


@dataclass(frozen=True)
class _File:
    sha256: str
    bytes: int
    executable: bool


def check_release(release: Path, progress: Callable[[str, int, int], None] = lambda *_: None) -> FilesReport:
    """Reads every file once, and follows no link. Raises only if there is no manifest to check against."""
    manifest_sha256, listed = _read_manifest(release / MANIFEST)
    differences: list[Difference] = []
    found = set(_walk(release, "", differences)) - UNLISTED
    unlistable = tuple(f"{difference.path}/" for difference in differences)
    differences += [Difference(path, "added") for path in found - listed.keys()]
    differences += [Difference(path, "missing") for path in listed.keys() - found if not path.startswith(unlistable)]

    sizes = {path: entry.bytes for path, entry in listed.items() if isinstance(entry, _File)}
    present = sorted(found & listed.keys())
    done_bytes, listed_bytes = 0, sum(sizes.values())
    # hashlib lets go of the interpreter's lock, so threads use every core.
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as threads:
        outcomes = threads.map(lambda path: _compare(release, path, listed[path]), present)
        for path, difference in zip(present, outcomes, strict=True):
            differences += [difference] if difference else []
            done_bytes += sizes.get(path, 0)
            progress("Checking files", done_bytes, listed_bytes)
    return FilesReport(manifest_sha256, len(listed), listed_bytes, tuple(sorted(differences)))


def _read_manifest(path: Path) -> tuple[str, dict[str, _File | str]]:
    """Its hash, and for each path a file or a link's target."""
    try:
        content = path.read_bytes()
        fields = json.loads(content)
        if fields["format"] != MANIFEST_FORMAT:
            raise BatonError(f"{path} has format {fields['format']}, which this release cannot read. {_INSTALL_AGAIN}")
        listed = {name: _entry(entry) for name, entry in fields["files"].items()}
    except FileNotFoundError as error:
        raise BatonError(f"{path} is missing, so no file can be checked. {_INSTALL_AGAIN}") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BatonError(f"{path} is damaged, so no file can be checked. {_INSTALL_AGAIN}") from error
    return hashlib.sha256(content).hexdigest(), listed


def _entry(fields: dict[str, Any]) -> _File | str:
    if "link" in fields:
        return str(fields["link"])
    return _File(fields["sha256"], int(fields["bytes"]), bool(fields.get("executable")))


def _walk(folder: Path, prefix: str, differences: list[Difference]) -> Iterator[str]:
    """All that is not a folder. One that cannot be listed might hide anything, so it is a difference."""
    try:
        with os.scandir(folder) as listing:
            entries = list(listing)
    except OSError as error:
        differences.append(Difference(prefix.rstrip("/") or ".", "unreadable", error.strerror or ""))
        return
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(Path(entry.path), f"{prefix}{entry.name}/", differences)
        else:
            yield prefix + entry.name


def _compare(release: Path, name: str, expected: _File | str) -> Difference | None:
    try:
        change = _change(release / name, expected)
    except OSError as error:
        return Difference(name, "unreadable", error.strerror or "")
    return Difference(name, "changed", change) if change else None


def _change(path: Path, expected: _File | str) -> str | None:
    status = path.lstat()
    if isinstance(expected, str):
        same = stat.S_ISLNK(status.st_mode) and path.readlink() == Path(expected)
        return None if same else f"it should be a link to {expected}"
    if not stat.S_ISREG(status.st_mode):
        return "it should be a plain file"
    if status.st_size != expected.bytes:
        return f"it has {status.st_size} bytes, and should have {expected.bytes}"
    with path.open("rb", buffering=0) as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
            return "its content differs"
    if bool(status.st_mode & stat.S_IXUSR) != expected.executable:
        return "it should be executable" if expected.executable else "it should not be executable"
    return None
