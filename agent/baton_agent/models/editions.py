"""The catalogues that a stored model has had. Another build may cut the same files into other pieces.

What was deployed goes on under its old digest through an upgrade or a rollback, so the store answers to them all.
They are kept beside the record, where a rollback leaves them, and go with the model.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from baton_agent.durable import replace_file
from baton_agent.models.catalogue import VERSION, Catalogue

_FOLDER = "catalogues"


def keep_editions(model: Path, before: Catalogue, after: Catalogue) -> None:
    if before != after:
        for catalogue in (before, after):
            replace_file(model / _FOLDER / f"{catalogue.digest}.json", catalogue.serialise())


def editions(model: Path) -> Iterator[bytes]:
    """Serialised. One in a later release's format is left out."""
    for path in (model / _FOLDER).glob("*.json"):
        is_whole = hashlib.sha256(serialised := path.read_bytes()).hexdigest() == path.stem
        if is_whole and json.loads(serialised)["version"] == VERSION:
            yield serialised
