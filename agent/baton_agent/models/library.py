"""Every model that this node has, whole in its store or in part as a copy, by digest: to load, and to pass on."""

import asyncio
import contextlib
import logging
import math
import mmap
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.mesh.streams import Priority, Stream
from baton_agent.models import transfer
from baton_agent.models.catalogue import Contents, Holding, layers_in_words, unobtainable
from baton_agent.models.copies import Copies, Copy
from baton_agent.models.fetching import Fetch, Peers
from baton_agent.models.files import stamp
from baton_agent.models.gathering import gather
from baton_agent.models.record import RECORD
from baton_agent.models.store import CHANGED, DamagedModel, Store
from baton_agent.models.stored import Stored
from baton_agent.models.transfer import SERVICE
from baton_agent.training.scratch import in_thread
from baton_agent.waiting import Changes, race

__all__ = ["SERVICE", "Holding", "Library", "Share", "unobtainable"]

log = logging.getLogger(__name__)

RETRY_S = 0.5
RECHECK_BYTES_PER_S = 50e6
"""The most, on a node that is idle. One that is at work goes at the pace of a spare."""
# A shorter copy says more of the time that a stream takes to start than of the link.
_MEASURABLE_S = 2.0


@dataclass(frozen=True)
class Share:
    """What a node has of one model."""

    layers: frozenset[int]  # Those that it could load, or pass on.
    common_bytes: int
    layer_bytes: tuple[int, ...]
    is_stored: bool
    is_sure: bool  # No file has been touched since it was last hashed.

    @property
    def is_intact(self) -> bool:
        """Whether a store has all of it, so that it could be copied again."""
        return self.is_stored and self.is_sure and len(self.layers) == len(self.layer_bytes)


@dataclass(frozen=True)
class _Patched:
    """A stored model with a copy beside it, which may have what the store has lost."""

    stored: Stored
    copy: Copy

    @property
    def contents(self) -> Contents:
        return self.stored.contents

    def held(self) -> set[int]:
        return self.stored.held() | self.copy.held()

    def read(self, number: int) -> mmap.mmap | None:
        return self.copy.read(number) or self.stored.read(number)


class Library:
    def __init__(
        self,
        store: Store,
        folder: Path,
        open_stream: Callable[[str, str, Priority], Stream],
        permitted: Callable[[str, str], Sequence[range] | None],
        is_computing: Callable[[], bool] = lambda: False,
    ) -> None:
        """`folder` holds the copies. `permitted(peer, digest)` gives the slices that a peer may fetch; None is all."""
        self.copies = Copies(folder)
        self.pace = transfer.Pace(is_computing)
        self.bytes_per_s: float | None = None  # Of the latest copy that a slice waited for.
        self._store = store
        self._open_stream = open_stream
        self._permitted = permitted
        self._fetches: list[Fetch] = []
        self._fetch_began = Changes()
        self._claimed: dict[str, set[int]] = defaultdict(set)
        # By digest. Other nodes are no longer told of these layers, and no fetch begins while some are being freed.
        self._leaving: dict[str, frozenset[int]] = {}
        self._freeing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # By name and the stamp of its record. Commands change the store at any time.
        self._shelf: dict[tuple[str, tuple[int, ...]], list[Stored]] = {}

    async def serve(self, stream: Stream) -> None:
        """The handler for SERVICE."""
        await transfer.answer(stream, self._source, self._permitted, self.pace)

    async def obtain(
        self, digest: str, layers: range, sources: Callable[[], Sequence[str]], progress: Callable[[int, int], None]
    ) -> Path:
        """A folder that a worker can load these layers from. It raises only for what waiting cannot mend.

        `sources` gives the other nodes that are alive now. `progress` takes the bytes done and the bytes in all.
        """
        fetch = Fetch(self.copies, digest, layers, self._peers(sources), self._claimed[digest], progress)
        self._fetches.append(fetch)
        self._fetch_began.notify()
        try:
            async with self._freeing[digest]:
                pass
            while not (folder := await self._attempt(fetch, sources, progress)):  # noqa: ASYNC110
                await asyncio.sleep(RETRY_S)
            return folder
        finally:
            self._fetches.remove(fetch)
            fetch.close()
            if fetch.receiving_s > _MEASURABLE_S and fetch.received_bytes:
                self.bytes_per_s = fetch.received_bytes / fetch.receiving_s

    async def add_spare(self, digest: str, layers: range, sources: Callable[[], Sequence[str]]) -> bool:
        """Tries once, at the pace of something that nobody waits for. False if it stood aside for `obtain`."""
        peers, claimed = self._peers(sources), self._claimed[digest]
        fetch = Fetch(self.copies, digest, layers, peers, claimed, lambda *_: None, is_spare=True)

        async def attempt() -> bool:
            await fetch.without_waiting()
            return True

        async def stand_aside() -> bool:
            await self._fetch_began.until(lambda: any(each.digest == digest for each in self._fetches))
            return False

        with contextlib.closing(fetch):
            return await race(stand_aside(), attempt())

    async def settle_doubts(self, digest: str) -> None:
        """Hashes the pieces that a crash, or a stranger's write, has put in doubt. It stands aside for `obtain`."""
        for source in await asyncio.to_thread(self._own, digest):
            if doubted := (await asyncio.to_thread(source.survey))[1]:
                for number in sorted(doubted):
                    if any(each.digest == digest for each in self._fetches):
                        return
                    await asyncio.to_thread(source.check, number)
                await asyncio.to_thread(_conclude, source, doubted)

    async def recheck(self, digest: str) -> None:
        """Hashes all that this node has of a model, slowly, for the decay that leaves a file's times alone."""
        for source in await asyncio.to_thread(self._own, digest):
            held = [*await asyncio.to_thread(source.held)]
            random.shuffle(held)  # or a node that restarts often would never reach the end
            for number in held:
                if not await asyncio.to_thread(source.check, number):
                    await asyncio.to_thread(_conclude, source, {number})
                size_bytes = source.contents.pieces[number].size_bytes
                await asyncio.sleep(size_bytes / RECHECK_BYTES_PER_S)
                await self.pace.passed(size_bytes, is_spare=True)

    async def gather(
        self, digest: str, folder: Path, sources: Callable[[], Sequence[str]], progress: Callable[[int, int], None]
    ) -> Path:
        """Every byte of a model, in files of their own under `folder`."""
        own = await asyncio.to_thread(self._own, digest)
        return await gather(digest, Copies(folder), own, self._peers(sources), progress)

    def unsound_layers(self, digest: str, folder: Path, obtained_s: float = math.inf) -> set[int]:
        """Those that no worker may go on running from a folder that `obtain` gave. Blocks, but reads no weights."""
        layers: set[int] = set()
        for source in (each for each in self._own(digest) if each.files == folder):
            layers |= source.contents.lacking(source.unsound())
            if isinstance(source, Copy):
                layers |= source.contents.lacking(source.lost_since(obtained_s))
        return layers

    @contextlib.contextmanager
    def leaving(self, digest: str, layers: frozenset[int]) -> Iterator[None]:
        """Keeps these layers out of `share`. Two nodes that each do so before they ask the other cannot both go."""
        self._leaving[digest] = layers
        try:
            yield
        finally:
            del self._leaving[digest]

    async def free(self, digest: str, layers: Callable[[], Set[int]]) -> int:
        """Gives back the space of these layers of a copy, but for any that are being fetched. Returns the bytes.

        `layers` is called at the last moment. Whatever wants one of them after that has to fetch it again.
        """
        if (copy := await asyncio.to_thread(self.copies.find, digest)) is None:
            return 0
        async with self._freeing[digest]:
            going = layers() - {layer for each in self._fetches if each.digest == digest for layer in each.layers}
            size_bytes = await asyncio.to_thread(copy.freeable_bytes, going)
            if len(going) == copy.contents.layer_count:
                await in_thread(lambda _: self.copies.discard(digest))
            elif size_bytes:
                await in_thread(lambda _: copy.drop(going))
            return size_bytes

    def share(self, digest: str) -> Share | None:
        """Blocks, but reads no weights. A copy does not make up for a damaged store, whose disk it is on."""
        leaving = self._leaving.get(digest, frozenset())  # They may be freed, and forgotten, while this looks.
        if (source := self._stored(digest) or self.copies.find(digest)) is None:
            return None
        contents, is_stored, (held, doubted) = source.contents, isinstance(source, Stored), source.survey()
        holding = contents.holding(held)
        layers = frozenset(range(contents.layer_count) if holding.whole else holding.layers)
        if not is_stored:
            layers -= leaving | self._leaving.get(digest, frozenset())
        return Share(layers, *contents.division, is_stored=is_stored, is_sure=not doubted)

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
        await asyncio.to_thread(self.copies.discard, digest)

    def _peers(self, sources: Callable[[], Sequence[str]]) -> Peers:
        return Peers(sources, self._open_stream, self.pace)

    async def _attempt(
        self, fetch: Fetch, sources: Callable[[], Sequence[str]], progress: Callable[[int, int], None]
    ) -> Path | None:
        """A slice of a damaged store is copied, from what is left there and from the other nodes."""
        if (stored := await asyncio.to_thread(self._stored, fetch.digest)) is None:
            return await fetch.attempt()
        if not any(each is stored for each in fetch.kin):  # it is not hashed again until it has been repaired
            try:
                return await self._own_files(stored, progress) or await fetch.attempt()
            except DamagedModel as damage:
                copy = await asyncio.to_thread(self.copies.find, fetch.digest)
                if copy is None and not sources():
                    raise
                fetch.kin, fetch.remark = [stored], f". {str(damage).rstrip('.')}"
                await asyncio.to_thread(self.copies.begin, stored.contents)
        return await fetch.attempt()

    async def _own_files(self, stored: Stored, progress: Callable[[int, int], None]) -> Path | None:
        digest, pieces = stored.contents.digest, stored.contents.pieces
        if wrong := await asyncio.to_thread(stored.unsound):
            raise DamagedModel(stored.files.parent, {pieces[number].file: CHANGED for number in sorted(wrong)})
        model = await self._store.get_in_thread(stored.name, lambda _, done, total: progress(done, total))
        # That may have given it another digest, and a command may have given its name to another model.
        again = await asyncio.to_thread(self._stored, digest)
        return model.path if again and again.name == model.name else None

    def _source(self, digest: str) -> transfer.Source | None:
        stored, copy = self._stored(digest), self.copies.find(digest)
        return _Patched(stored, copy) if stored and copy else stored or copy

    def _own(self, digest: str) -> list[Stored | Copy]:
        return [each for each in (*self._shelved(digest), self.copies.find(digest)) if each]

    def _stored(self, digest: str) -> Stored | None:
        """The same files may have been imported under two names, and one of them damaged since."""
        return max(self._shelved(digest), key=lambda stored: len(stored.held()), default=None)

    def _shelved(self, digest: str) -> list[Stored]:
        shelf = {}
        for name in self._store.names():
            folder = self._store.folder / name
            key = (name, stamp(folder / RECORD))
            with contextlib.suppress(BatonError, OSError):
                shelf[key] = self._shelf.get(key) or Stored.at(folder)
        self._shelf = shelf
        return [stored for each in shelf.values() for stored in each if stored.contents.digest == digest]


def _conclude(source: Stored | Copy, checked: set[int]) -> None:
    if wrong := checked - source.held():
        layers = source.contents.lacking(wrong)
        loss = f", and no longer count for {layers_in_words(layers)}" if layers else ""
        log.warning("The weights in %s have changed on disk%s.", source.files, loss)
    if isinstance(source, Copy):
        source.publish()
