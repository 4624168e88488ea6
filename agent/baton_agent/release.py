"""Which build of Baton this process is."""

import contextlib
import fcntl
import functools
import hashlib
import importlib.util
import os
import sys
from pathlib import Path

_BACKEND_LIBRARIES = ("torch", "transformers", "llama-cpp-python")


def release_folder() -> Path | None:
    """What holds the frozen agent and its runtime. A checkout or a pip install has none."""
    return Path(sys.executable).resolve().parent.parent if getattr(sys, "frozen", False) else None


def hold_release() -> None:
    """Keeps an upgrade from pruning this release until this process ends, since it starts its workers from there."""
    if folder := release_folder():
        with contextlib.suppress(OSError):
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)


@functools.cache
def build_name() -> str:
    """Differs whenever the workers may: between versions, flavours, and builds of one version."""
    # Every command imports this module, and few need what is slow to import.
    from importlib.metadata import distributions

    from baton_contract import RELEASE

    digest = hashlib.sha256()
    if folder := release_folder():
        digest.update((folder / "package.json").read_bytes())
    else:
        worker = importlib.util.find_spec("baton_worker")
        assert worker and worker.origin
        for source in sorted(Path(worker.origin).parent.rglob("*.py")):
            digest.update(source.read_bytes())
        for name in _BACKEND_LIBRARIES:
            digest.update(str([each.version for each in distributions(name=name)]).encode())
    return f"{RELEASE}+{digest.hexdigest()[:16]}"
