"""Gathers the pieces of one slice from whichever nodes have them."""

import asyncio
import contextlib
import hashlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.mesh.streams import Priority, Stream, StreamError
from baton_agent.models.catalogue import Contents, layers_in_words
from baton_agent.models.copies import Copies, Copy
from baton_agent.models.salvage import salvage
from baton_agent.models.stored import Stored
from baton_agent.models.transfer import SERVICE, Offer, Pace, PeerFailure, Reply, Request, abandon, one_ahead

SAVE_EVERY_S = 1.0
PATIENCE_S = 1.0
"""How long a round waits for another offer. One that comes later counts in a later round."""


@dataclass(frozen=True)
class Peers:
    alive: Callable[[], Sequence[str]]
    open_stream: Callable[[str, str, Priority], Stream]
    pace: Pace

    @contextlib.asynccontextmanager
    async def ask(self, peer: str, request: Request) -> AsyncIterator[Reply]:
        """Whatever is the peer's fault, or the link's, comes out as `PeerFailure`."""
        try:
            # An offer must not queue behind another copy.
            stream = self.open_stream(peer, SERVICE, Priority.NORMAL if request.wants == "offer" else Priority.BULK)
        except BatonError as error:
            raise PeerFailure(str(error)) from error
        try:
            async with stream:
                await stream.send(request.model_dump_json().encode())
                yield Reply(stream, lambda: peer in self.alive())
        except StreamError as error:
            raise PeerFailure(str(error)) from error

    async def catalogue(self, peer: str, digest: str) -> Contents | None:
        """None if it fails its checksum."""
        async with self.ask(peer, Request(wants="catalogue", digest=digest)) as reply:
            serialised = await reply.message()
        is_right = hashlib.sha256(serialised).hexdigest() == digest
        return await asyncio.to_thread(Contents, serialised) if is_right else None


@dataclass
class _Round:
    """What came of asking every peer once."""

    failures: list[str] = field(default_factory=list)
    gained: bool = False


class Fetch:
    """One slice on its way here. `claimed` are the pieces that some fetch of this model is receiving now."""

    def __init__(
        self,
        copies: Copies,
        digest: str,
        layers: range,
        peers: Peers,
        claimed: set[int],
        progress: Callable[[int, int], None],
        *,
        is_spare: bool = False,
        is_whole: bool = False,
    ) -> None:
        """`is_whole` adds the bytes that no slice reads."""
        self.kin: Sequence[Stored | Copy] = ()  # What else this node has of the model, to be used before any peer.
        self.remark = ""  # Follows any reason for waiting.
        self.digest, self.layers = digest, layers
        self.received_bytes, self.receiving_s = 0, 0.0
        self._is_spare, self._is_whole = is_spare, is_whole
        self.waiting_for: str | None = None
        self._copies, self._peers, self._claimed, self._progress = copies, peers, claimed, progress
        self._copy: Copy | None = None
        self._needed: set[int] = set()
        self._missing: set[int] = set()
        self._done_bytes = self._total_bytes = 0
        self._unwritten_bytes = 0  # Received, and shown as progress, but not yet checked.
        # By peer: its awaited offer, its name, and the pieces that it sent wrong, with None for the catalogue.
        self._asking: dict[str, asyncio.Task[Offer]] = {}
        self._names: dict[str, str] = {}
        self._spoilt: dict[str, set[int | None]] = defaultdict(set)

    async def attempt(self) -> Path | None:
        """The folder, once it has the slice. Otherwise `waiting_for` says why not, and a later attempt may do."""
        while True:
            self._copy = self._copy or await asyncio.to_thread(self._copies.find, self.digest)
            if self._copy:
                await self._take_stock(self._copy)
                if not self._missing:
                    await asyncio.to_thread(self._copy.prepare, ())
                    if self._needed <= await asyncio.to_thread(self._copy.publish):
                        return self._copy.files
                    continue
                if self._missing <= self._claimed:
                    self.waiting_for = "another slice on this node is copying the same tensors"
                    return None
            outcome = await self._ask_everyone()
            if not outcome.gained:
                self.waiting_for = self._explain(outcome.failures) + self.remark
                return None

    async def without_waiting(self) -> Path:
        """Raises if the nodes that are alive cannot give it now."""
        while not (folder := await self.attempt()):
            if not self.awaits_offers:
                raise BatonError(self.waiting_for)
        return folder

    @property
    def awaits_offers(self) -> bool:
        """Whether the last attempt ended for want of a peer's answer, which may yet come."""
        return bool(self._asking) and not (self._copy and self._missing <= self._claimed)

    def close(self) -> None:
        for task in self._asking.values():
            abandon(task)

    async def _take_stock(self, copy: Copy) -> None:
        contents = copy.contents
        if is_first := not self._needed:
            if not 0 <= self.layers.start < self.layers.stop <= contents.layer_count:
                raise BatonError(
                    f"A model of {contents.layer_count} layers has no slice {self.layers}. Deploy it again."
                )
            self._needed = await asyncio.to_thread(contents.needed, None if self._is_whole else [self.layers])
            self._total_bytes = contents.size_bytes(self._needed)
        held, doubted = await asyncio.to_thread(copy.survey)
        self._missing = self._needed - held
        self._done_bytes = self._total_bytes - contents.size_bytes(self._missing | (self._needed & doubted))
        self._report()
        for number in sorted(self._needed & doubted):
            if await asyncio.to_thread(copy.read, number) is None:
                self._missing.add(number)
            else:
                self._count(contents, number)
        if is_first and self._missing:
            async for number in salvage(self._copies, copy, self._missing, self.kin):
                self._count(contents, number)

    async def _ask_everyone(self) -> _Round:
        """Peers are used in the order that they answer, so a frozen one delays nothing that another can give."""
        outcome = _Round()
        for peer in set(self._peers.alive()) - self._asking.keys():
            self._asking[peer] = asyncio.create_task(self._offer(peer))
        while self._asking:
            await asyncio.wait(self._asking.values(), timeout=PATIENCE_S, return_when=asyncio.FIRST_COMPLETED)
            answered = next((peer for peer, task in self._asking.items() if task.done()), None)
            if answered is None:
                outcome.failures += [f"{self._names[peer]} has yet to answer" for peer in self._asking]
                break
            try:
                await self._take(answered, self._asking.pop(answered).result(), outcome)
            except PeerFailure as failure:
                outcome.failures.append(str(failure).rstrip("."))
            if self._copy and self._missing <= self._claimed:
                outcome.gained = True
                break
        return outcome

    async def _offer(self, peer: str) -> Offer:
        async with self._peers.ask(peer, Request(wants="offer", digest=self.digest)) as reply:
            self._names[peer] = reply.name
            return await reply.offer()

    async def _take(self, peer: str, offer: Offer, outcome: _Round) -> None:
        if not offer.runs or None in self._spoilt[peer]:
            return
        if self._copy is None:
            if (contents := await self._peers.catalogue(peer, self.digest)) is None:
                self._spoilt[peer].add(None)
                return
            self._copy = await asyncio.to_thread(self._copies.begin, contents)
            await self._take_stock(self._copy)
        # Another fetch may have brought some since stock was taken, and may bring more during this look.
        claimed = set(self._claimed)
        for number in self._missing & await asyncio.to_thread(self._copy.held):
            self._count(self._copy.contents, number)
        if wanted := offer.among(self._missing) - claimed - self._claimed - self._spoilt[peer]:
            self._claimed |= wanted
            began_s = time.monotonic()
            try:
                await asyncio.to_thread(self._copy.prepare, self._missing | self._claimed)
                await self._receive(self._copy, peer, wanted, outcome)
            finally:
                self._claimed -= wanted
                self._unwritten_bytes = 0
                self.receiving_s += time.monotonic() - began_s

    async def _receive(self, copy: Copy, peer: str, wanted: set[int], outcome: _Round) -> None:
        """Stops at the first wrong piece, since the rest are better had from another peer."""
        request = Request(wants="pieces", digest=self.digest, pieces=sorted(wanted), is_spare=self._is_spare)
        pieces = copy.contents.pieces
        async with (
            _saving(copy) as saver,
            self._peers.ask(peer, request) as reply,
            contextlib.aclosing(
                one_ahead(reply.piece(pieces[number].size_bytes, self._arrived) for number in request.pieces)
            ) as arrivals,
        ):
            for number in request.pieces:
                if (content := await anext(arrivals)) is None:
                    outcome.failures.append(f"{reply.name} could not read its {pieces[number].file}")
                    continue
                if not await asyncio.to_thread(copy.write, number, content):
                    self._spoilt[peer].add(number)
                    reply.decline(f"a piece of {pieces[number].file} failed its checksum")
                    return
                outcome.gained = True
                wanted.remove(number)
                self._claimed.remove(number)
                self._unwritten_bytes -= len(content)
                self._count(copy.contents, number)
                if saver.done():
                    saver.result()

    def _explain(self, failures: list[str]) -> str:
        """Why a round brought nothing. Raises if every peer has answered, and those that have a piece have it wrong."""
        wanted: set[int | None] = {*(self._missing - self._claimed)} if self._copy else {None}
        wrong = [
            f"{self._file(number)} on {self._names[peer]}"
            for peer, numbers in self._spoilt.items()
            for number in numbers & wanted
        ]
        damage = f"{', '.join(dict.fromkeys(wrong))} failed its checksum"
        if wrong and not failures:
            raise BatonError(
                f"The model cannot be copied: {damage}, and no other node has that part. Check that node's disk, then "
                "import the model there again."
            )
        lacking = self._copy.contents.lacking(self._missing) & set(self.layers) if self._copy else set()
        lacking = lacking or set(self.layers)
        causes = [*sorted(set(failures)), *([damage] if wrong else [])]
        if causes:
            return f"{layers_in_words(lacking)} cannot be copied yet: {'; '.join(causes)}"
        return f"no node that is alive has {layers_in_words(lacking)}"

    def _file(self, number: int | None) -> str:
        return self._copy.contents.pieces[number].file if self._copy and number is not None else "the list of pieces"

    async def _arrived(self, size_bytes: int) -> None:
        self.waiting_for = None
        self._unwritten_bytes += size_bytes
        self.received_bytes += size_bytes
        self._report()
        await self._peers.pace.passed(size_bytes, is_spare=self._is_spare)

    def _count(self, contents: Contents, number: int) -> None:
        self._missing.discard(number)
        self._done_bytes += contents.pieces[number].size_bytes
        self._report()

    def _report(self) -> None:
        self._progress(self._done_bytes + self._unwritten_bytes, self._total_bytes)


@contextlib.asynccontextmanager
async def _saving(copy: Copy) -> AsyncIterator[asyncio.Task[None]]:
    """Saves the copy in the background, so that the link never waits for a sync. The task ends only by failing."""

    async def keep_saving() -> None:
        while True:
            await asyncio.sleep(SAVE_EVERY_S)
            await asyncio.to_thread(copy.save)

    saver = asyncio.create_task(keep_saving())
    try:
        yield saver
    except BaseException:
        # Not awaited, so that a slow disk cannot hold up a cancellation.
        asyncio.get_running_loop().run_in_executor(None, _save_if_possible, copy)
        raise
    finally:
        abandon(saver)
    await asyncio.to_thread(copy.save)


def _save_if_possible(copy: Copy) -> None:
    with contextlib.suppress(BatonError):
        copy.save()
