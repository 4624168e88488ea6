"""Stored files: writes that survive a power cut, and reads that check the format."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from baton_agent.errors import BatonError

# Marks a file that is on its way to another name, and so means nothing once its writer has gone.
DRAFT_PREFIX = ".baton-draft-"


def replace_file(path: Path, content: bytes) -> None:
    """Whole or not at all, and for its owner alone. An equal file is left as it is, so a full disk stops no restart."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(prefix=DRAFT_PREFIX, dir=path.parent, delete_on_close=False) as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        Path(draft.name).replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    """Makes a file's content, or a folder's entries, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete(path: Path) -> None:
    """A file, a link or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def read_versioned(path: Path, readable_format: int) -> str:
    """The text of a stored JSON object. A damaged one raises ValueError, KeyError or TypeError."""
    text = path.read_text("utf-8-sig")
    if (found := json.loads(text)["format"]) != readable_format:
        raise BatonError(
            f"{path} is in format {found}, and this Baton reads format {readable_format}. "
            "Run the release that wrote it."
        )
    return text
