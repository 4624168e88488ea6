"""Paths as operators type them."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """A shell leaves the tilde in `--prefix=~/baton` alone. One that names no user is a part of the name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)
