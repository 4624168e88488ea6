"""Opens the files of a model's folder, turning each way that one can be unusable into words."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from baton_worker.engine.backend import ModelError

COPY_AGAIN = "Download or copy the model again."
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    try:
        if not path.is_file():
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
