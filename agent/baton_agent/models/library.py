"""Every model that this node has, whole in its store or in part as a copy, by digest: to load, and to pass on."""

import asyncio
import contextlib
import mmap
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.mesh.streams import Priority, Stream
from baton_agent.models import transfer
from baton_agent.models.catalogue import Contents, Holding, unobtainable
from baton_agent.models.copies import Copies
from baton_agent.models.fetching import Fetch, Peers
from baton_agent.models.files import read_range, stamp
from baton_agent.models.record import RECORD, read_record
from baton_agent.models.store import FILES, Store
from baton_agent.models.transfer import SERVICE

__all__ = ["SERVICE", "Holding", "Library", "unobtainable"]

RETRY_S = 0.5


@dataclass(frozen=True)
class _Stored:
    """A model of the store as a source. Its pieces go out unhashed, since whoever receives them checks each."""

    name: str
    files: Path
    contents: Contents

    def held(self) -> set[int]:
        whole = [file for file, size in self.contents.sizes.items() if stamp(self.files / file)[:1] == (size,)]
        return {number for file in whole for number in self.contents.numbers[file]}

    def read(self, number: int) -> mmap.mmap | None:
        piece = self.contents.pieces[number]
        return read_range(self.files / piece.file, piece.start, piece.end)


class Library:
    def __init__(
        self,
        store: Store,
        folder: Path,
        open_stream: Callable[[str, str, Priority], Stream],
        permitted: Callable[[str, str], Sequence[range] | None],
    ) -> None:
        """`folder` holds the copies. `permitted(peer, digest)` gives the slices that a peer may fetch; None is all."""
        self._store = store
        self._copies = Copies(folder)
        self._open_stream = open_stream
        self._permitted = permitted
        self._fetches: list[Fetch] = []
        self._claimed: dict[str, set[int]] = defaultdict(set)
        # By name and the stamp of its record. Commands change the store at any time.
        self._shelf: dict[tuple[str, tuple[int, ...]], _Stored] = {}

    async def serve(self, stream: Stream) -> None:
        """The handler for SERVICE."""
        await transfer.answer(stream, self._source, self._permitted)

    async def obtain(
        self, digest: str, layers: range, sources: Callable[[], Sequence[str]], progress: Callable[[int, int], None]
    ) -> Path:
        """A folder that a worker can load these layers from. It raises only for what waiting cannot mend.

        `sources` gives the other nodes that are alive now. `progress` takes the bytes done and the bytes in all.
        """
        fetch = Fetch(self._copies, digest, layers, Peers(sources, self._open_stream), self._claimed[digest], progress)
        self._fetches.append(fetch)
        try:
            while not (folder := await self._own_files(digest, progress) or await fetch.attempt()):  # noqa: ASYNC110
                await asyncio.sleep(RETRY_S)
            return folder
        finally:
            self._fetches.remove(fetch)
            fetch.close()

    def waiting_for(self, digest: str, layers: range) -> str | None:
        """Why a call of `obtain` is making no progress, if it is not."""
        return next(
            (each.waiting_for for each in self._fetches if (each.digest, each.layers) == (digest, layers)), None
        )

    async def holding(self, digest: str) -> Holding:
        """Reads no weights, so damage that leaves a file's size alone shows only when the piece is used."""

        def look() -> Holding:
            source = self._source(digest)
            return source.contents.holding(source.held()) if source else Holding()

        return await asyncio.to_thread(look)

    async def discard(self, digest: str) -> None:
        """Deletes a copy. The store is never touched."""
        await asyncio.to_thread(self._copies.discard, digest)

    async def _own_files(self, digest: str, progress: Callable[[int, int], None]) -> Path | None:
        if (stored := await asyncio.to_thread(self._stored, digest)) is None:
            return None
        model = await self._store.get_in_thread(stored.name, lambda _, done, total: progress(done, total))
        return model.path if model.digest == digest else None

    def _source(self, digest: str) -> transfer.Source | None:
        return self._stored(digest) or self._copies.find(digest)

    def _stored(self, digest: str) -> _Stored | None:
        shelf = {}
        for name in self._store.names():
            folder = self._store.folder / name
            key = (name, stamp(folder / RECORD))
            with contextlib.suppress(BatonError, OSError):
                shelf[key] = self._shelf.get(key) or _Stored(
                    name, folder / FILES, Contents(read_record(folder).catalogue.serialise())
                )
        self._shelf = shelf
        # The same files may have been imported under two names, and one of them damaged since.
        matches = [stored for stored in shelf.values() if stored.contents.digest == digest]
        return max(matches, key=lambda stored: len(stored.held()), default=None)
