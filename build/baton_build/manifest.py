"""The manifest: every file of an installed release, by its path in the release's folder. `baton verify` reads it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from baton_build.cache import file_sha256

FORMAT = 1
# The installer copies these into the release. One holds the list, and the other names the build after it.
UNLISTED = ("manifest.json", "package.json")

Files = Mapping[str, Mapping[str, Any]]


def describe_tree(tree: Path, under: str = "") -> dict[str, Mapping[str, Any]]:
    """Its files and links, as they are listed when the tree is installed at `under`."""
    return {
        str(under / path.relative_to(tree)): _describe(path)
        for path in sorted(tree.rglob("*"))
        if path.is_symlink() or not path.is_dir()
    }


def _describe(path: Path) -> dict[str, Any]:
    if path.is_symlink():
        # Extraction filters normalise a link's target.
        return {"link": os.path.normpath(path.readlink())}
    status = path.stat()
    return {"sha256": file_sha256(path), "bytes": status.st_size, "executable": bool(status.st_mode & 0o100)}


def write_manifest(path: Path, files: Files) -> None:
    """A line for each file, so that `grep` and `diff` are of use."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(files[name])}" for name in sorted(files))
    path.write_text(f'{{"format": {FORMAT}, "files": {{\n{lines}\n}}}}\n')


def read_manifest(path: Path) -> Files:
    files: Files = json.loads(path.read_bytes())["files"]
    return files


def differences(listed: Files, found: Files) -> list[str]:
    return [
        f"{name} is {'missing' if name not in found else 'not listed' if name not in listed else 'different'}"
        for name in sorted({*listed, *found} - set(UNLISTED))
        if listed.get(name) != found.get(name)
    ]
