"""A .tar.gz whose files grow side by side, and are compressed on another core as they do.

Gzip allows a stream to be in pieces, each compressed alone. So the archive is those pieces, put in order.
"""

import gzip
import shutil
import tarfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import IO

# Higher levels cost a large bundle seconds, and save little of text that repeats so much.
_COMPRESSION = 2


class Packer:
    """It keeps the pieces in a new folder. However many the files, one is open at a time."""

    def __init__(self, folder: Path, thread: Executor) -> None:
        self._folder = folder
        self._thread = thread
        self._sizes: Counter[str] = Counter()
        self._storing: Future[None] = thread.submit(self._store, {})

    def append(self, pieces: Mapping[str, bytes]) -> None:
        """By the name of their file. It waits for the last ones to be stored, and raises if they were not."""
        self._storing.result()
        self._storing = self._thread.submit(self._store, pieces)

    def finish(self) -> None:
        self._storing.result()

    def write(self, output: IO[bytes], first: Sequence[str]) -> None:
        """Once it has finished."""
        for name in (*first, *sorted(self._sizes.keys() - first)):
            member = tarfile.TarInfo(name)
            member.size, member.mtime = self._sizes[name], int(time.time())
            output.write(_compressed(member.tobuf()))
            with (self._folder / name).open("rb") as file:
                shutil.copyfileobj(file, output)
            output.write(_compressed(bytes(-member.size % tarfile.BLOCKSIZE)))
        output.write(_compressed(bytes(tarfile.RECORDSIZE)))

    def _store(self, pieces: Mapping[str, bytes]) -> None:
        for name, data in pieces.items():
            if name not in self._sizes:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._sizes[name] += len(data)
            with (self._folder / name).open("ab") as file:
                file.write(_compressed(data))


def _compressed(data: bytes) -> bytes:
    return gzip.compress(data, _COMPRESSION, mtime=0)
