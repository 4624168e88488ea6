"""Which build of Baton this process is."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import sys
from pathlib import Path

from baton_contract import RELEASE

_BACKEND_LIBRARIES = ("torch", "transformers", "llama-cpp-python")


def release_folder() -> Path | None:
    """What holds the frozen agent and its runtime. A checkout or a pip install has none."""
    return Path(sys.executable).resolve().parent.parent if getattr(sys, "frozen", False) else None


@functools.cache
def build_name() -> str:
    """Differs whenever the workers may: between versions, flavours, and builds of one version."""
    digest = hashlib.sha256()
    if folder := release_folder():
        digest.update((folder / "package.json").read_bytes())
    else:
        worker = importlib.util.find_spec("baton_worker")
        assert worker and worker.origin
        for source in sorted(Path(worker.origin).parent.rglob("*.py")):
            digest.update(source.read_bytes())
        for name in _BACKEND_LIBRARIES:
            digest.update(str([each.version for each in importlib.metadata.distributions(name=name)]).encode())
    return f"{RELEASE}+{digest.hexdigest()[:16]}"
