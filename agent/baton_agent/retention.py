"""Keeps the latest of some files or folders, and deletes the rest."""

import contextlib
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from baton_agent.durable import delete


@dataclass(frozen=True)
class Bound:
    """The latest entries stay, as far as they are within all three."""

    count: float = math.inf
    size_bytes: float = math.inf
    age_s: float = math.inf


def keep_within(bound: Bound, paths: Iterable[Path], now_s: float) -> None:
    total_bytes = 0
    for place, (changed_s, size_bytes, path) in enumerate(sorted(map(_measured, paths), reverse=True)):
        total_bytes += size_bytes
        if place >= bound.count or total_bytes > bound.size_bytes or now_s - changed_s > bound.age_s:
            delete(path)


def _measured(path: Path) -> tuple[float, int, Path]:
    """When anything in it last changed, and its size."""
    inside = () if path.is_symlink() else (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    changed_s, size_bytes = 0.0, 0
    for each in (path, *inside):
        with contextlib.suppress(FileNotFoundError):
            facts = each.lstat()
            changed_s, size_bytes = max(changed_s, facts.st_mtime), size_bytes + facts.st_size
    return changed_s, size_bytes, path
