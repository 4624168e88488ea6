"""The catalogues that a stored model has had. Another build may cut the same files into other pieces.

What was deployed goes on under its old digest through an upgrade or a rollback, so the store answers to them all.
They are kept beside the record, where a rollback leaves them, and go with the model.
"""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from baton_agent.durable import replace_file
from baton_agent.models.catalogue import Catalogue

_FOLDER = "catalogues"


def keep_editions(model: Path, before: Catalogue, after: Catalogue) -> None:
    if before != after:
        for catalogue in (before, after):
            replace_file(model / _FOLDER / f"{catalogue.digest}.json", catalogue.serialise())


def editions(model: Path) -> Iterator[bytes]:
    """Serialised."""
    for path in (model / _FOLDER).glob("*.json"):
        if hashlib.sha256(serialised := path.read_bytes()).hexdigest() == path.stem:
            yield serialised
