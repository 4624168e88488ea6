"""Opens the files of a model's folder, turning each way that one can be unusable into words."""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from baton_worker.engine.backend import ModelError

COPY_AGAIN = "Download or copy the model again."
_LFS_POINTER = b"version https://git-lfs"


def is_there(path: Path) -> bool:
    """A broken link counts, so that it is reported. A twin in other letter case is refused, not passed over."""
    if os.path.lexists(path):
        return True
    if twin := next(path.parent.glob(glob.escape(path.name), case_sensitive=False), None):
        raise ModelError(f"{twin.name} in {path.parent} has the wrong letter case. Rename it to {path.name}.")
    return False


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if not (is_there(path) and path.is_file()):
            raise ModelError(f"{path.name} is missing from {path.parent}. {COPY_AGAIN}")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(
                    f"{path.name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in {path.parent}."
                )
            file.seek(0)
            yield file
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}. Check its permissions and its disk.") from error


def read_json(path: Path) -> dict[str, Any]:
    with opened(path) as file:
        try:
            content = json.load(file)
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{path.name} is not valid JSON: {error}. Correct it, or copy it again.") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path.name} does not hold a JSON object. {COPY_AGAIN}")
    return content


def one_line(error: BaseException) -> str:
    """A library's message, fit to be quoted inside one of ours."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"
