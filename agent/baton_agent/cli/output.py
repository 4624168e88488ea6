"""Writes the file that an operator named."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from baton_agent.durable import DRAFT_PREFIX, sync
from baton_agent.errors import BatonError
from baton_agent.service.account import as_operator


@contextlib.contextmanager
def replacing(path: Path, task: str) -> Iterator[IO[bytes]]:
    """A file for its owner alone, which takes the name once it is whole. `task` follows "Could not"."""
    try:
        with as_operator():
            descriptor, draft = tempfile.mkstemp(prefix=DRAFT_PREFIX, dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                yield file
                file.flush()
                os.fsync(descriptor)
            with as_operator():
                Path(draft).replace(path)
        finally:
            with as_operator():
                Path(draft).unlink(missing_ok=True)
        sync(path.parent)
    except OSError as error:
        raise BatonError(f"Could not {task} to {path}: {error}. Check its folder, and the space there.") from error
