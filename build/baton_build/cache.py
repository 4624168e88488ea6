"""Results of slow stages, kept outside the checkout under a digest of their inputs."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

KEPT_PER_STAGE = 4


def cache_root() -> Path:
    if chosen := os.environ.get("BATON_BUILD_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton-build"


def digest(*inputs: object) -> str:
    """Name a set of inputs. Each must have a stable `repr`: strings, bytes, and tuples or dataclasses of them."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def file_sha256(path: Path) -> str:
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def tree_digest(folder: Path) -> str:
    files = sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return digest([(str(path.relative_to(folder)), file_sha256(path)) for path in files])


def code_digest(*modules: str) -> str:
    """A stage's own code is one of its inputs."""
    return digest([file_sha256(Path(__file__).with_name(f"{module}.py")) for module in modules])


def cached(stage: str, key: str, fill: Callable[[Path], None]) -> Path:
    """Return the folder that `fill` made for this key, making it first if need be.

    It is filled in place, since an environment cannot be renamed. A marker, written last, tells a whole one from one
    that was interrupted, and a lock makes a second build wait for the first.
    """
    folder = cache_root() / stage / key
    complete = folder.with_suffix(".complete")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (complete.exists() and folder.is_dir()):
            complete.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
        complete.touch()
    _evict(folder.parent)
    return folder


def _evict(stage: Path) -> None:
    for complete in sorted(stage.glob("*.complete"), key=os.path.getmtime)[:-KEPT_PER_STAGE]:
        complete.unlink()
        shutil.rmtree(complete.with_suffix(""), ignore_errors=True)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder beside the cache: /tmp is often too small for a runtime, and files can be linked from the cache."""
    cache_root().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=cache_root()) as folder:
        yield Path(folder)
