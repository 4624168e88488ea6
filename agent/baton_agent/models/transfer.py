"""Both ends of a stream that carries pieces of a model. The asker sends one `Request`, and the reply depends on it.

offer       one message: an `Offer` of the pieces that this asker may have
catalogue   one message
pieces      for each in turn, its bytes in one or more messages, or an empty message if it is no longer there
"""

import asyncio
import contextlib
import math
import mmap
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Sequence
from typing import Literal, Protocol

import pydantic

from baton_agent.errors import BatonError
from baton_agent.mesh.streams import Stream
from baton_agent.models.catalogue import Contents, runs_of
from baton_agent.models.files import buffer

SERVICE = "copy"
MESSAGE_BYTES = 512 << 10
STALL_S = 60.0
"""For a peer that is alive but sends nothing, as when its disk hangs."""
BESIDE_WORK_BYTES_PER_S = 4e6
"""For a spare copy on a node that is at work. Copying takes a core for about 150 MB/s, so this is 3% of one."""
_URGENT_FOR_S = 1.0
_GLANCE_S = 0.5


class Request(pydantic.BaseModel, frozen=True):
    wants: Literal["offer", "catalogue", "pieces"]
    digest: str
    pieces: list[int] = []
    is_spare: bool = False  # Nothing waits for it.


class Pace:
    """Keeps spare copies out of the way of a node's answers and of the copies that slices wait for, at either end."""

    def __init__(self, is_computing: Callable[[], bool] = lambda: False) -> None:
        self._is_computing = is_computing
        self._urgent_s = -math.inf

    @property
    def is_copying_for_a_slice(self) -> bool:
        return time.monotonic() - self._urgent_s < _URGENT_FOR_S

    async def passed(self, size_bytes: int, *, is_spare: bool) -> None:
        """After each message of a piece."""
        if not is_spare:
            self._urgent_s = time.monotonic()
        elif self.is_copying_for_a_slice or self._is_computing():
            await asyncio.sleep(size_bytes / BESIDE_WORK_BYTES_PER_S)


class Offer(pydantic.BaseModel, frozen=True):
    runs: list[tuple[int, int]]  # Half-open, of piece numbers.

    def among(self, numbers: set[int]) -> set[int]:
        limit = range(max(numbers, default=-1) + 1)
        return {number for start, end in self.runs for number in limit[start:end]} & numbers


class Source(Protocol):
    """A stored model or a copy. Its methods block."""

    @property
    def contents(self) -> Contents: ...

    def held(self) -> set[int]: ...

    def read(self, number: int) -> mmap.mmap | None: ...


class PeerFailure(BatonError):
    """One peer cannot help for now. The message names it."""


async def answer(
    stream: Stream,
    find: Callable[[str], Source | None],
    permitted: Callable[[str, str], Sequence[range] | None],
    pace: Pace,
) -> None:
    try:
        request = Request.model_validate_json(await stream.receive() or b"")
    except ValueError as error:
        raise BatonError(
            "the request for a model was not understood. Install the same release on every node"
        ) from error
    source = await asyncio.to_thread(find, request.digest)
    if source is None and request.wants == "offer":
        return await stream.send(Offer(runs=[]).model_dump_json().encode())
    if source is None:
        raise BatonError("the model is no longer there")
    slices = permitted(stream.peer.id, request.digest)
    allowed = await asyncio.to_thread(source.contents.needed, slices)
    if not allowed or not allowed.issuperset(request.pieces):
        raise BatonError(f"{stream.peer.name} has not been given those layers to run, so it may not copy them")
    if request.wants == "offer":
        await stream.send(await asyncio.to_thread(_offer, source, allowed))
    elif request.wants == "catalogue":
        await stream.send(source.contents.serialised)
    else:
        await _send_pieces(stream, source, request, pace)
    return None


def _offer(source: Source, allowed: set[int]) -> bytes:
    return Offer(runs=[(run.start, run.stop) for run in runs_of(source.held() & allowed)]).model_dump_json().encode()


async def _send_pieces(stream: Stream, source: Source, request: Request, pace: Pace) -> None:
    numbers = request.pieces
    async with contextlib.aclosing(one_ahead(asyncio.to_thread(source.read, number) for number in numbers)) as reads:
        async for content in reads:
            if content is None:
                await stream.send(b"")
                continue
            for start in range(0, len(content), MESSAGE_BYTES):
                await stream.send(message := content[start : start + MESSAGE_BYTES])
                await pace.passed(len(message), is_spare=request.is_spare)


async def one_ahead[T](jobs: Iterable[Coroutine[None, None, T]]) -> AsyncGenerator[T]:
    """Runs each job while the result of the one before is in use, so that the disk and the link work at once."""
    tasks = map(asyncio.create_task, jobs)
    ahead = next(tasks, None)
    try:
        while ahead:
            result = await ahead
            ahead = next(tasks, None)
            yield result
    finally:
        if ahead:
            abandon(ahead)


def abandon(task: asyncio.Task[object]) -> None:
    if not task.cancel() and not task.cancelled():
        task.exception()  # Or asyncio would log it as lost.


class Reply:
    """What a peer sends back. Waiting for it ends with `PeerFailure` if the peer dies or stalls."""

    def __init__(self, stream: Stream, is_alive: Callable[[], bool]) -> None:
        self.name = stream.peer.name
        self._stream = stream
        self._is_alive = is_alive

    async def message(self) -> bytes:
        deadline_s = time.monotonic() + STALL_S
        while self._is_alive():
            try:
                async with asyncio.timeout(_GLANCE_S):
                    message = await self._stream.receive()
            except TimeoutError:
                if time.monotonic() > deadline_s:
                    raise PeerFailure(f"{self.name} sent nothing for {STALL_S:g} s") from None
            else:
                if message is None:
                    raise PeerFailure(f"{self.name} ended its reply early")
                return message
        raise PeerFailure(f"{self.name} stopped answering")

    def decline(self, reason: str) -> None:
        self._stream.abort(reason)

    async def offer(self) -> Offer:
        try:
            return Offer.model_validate_json(await self.message())
        except ValueError as error:
            raise PeerFailure(f"{self.name} gave a reply that this release does not understand") from error

    async def piece(self, size_bytes: int, arrived: Callable[[int], Awaitable[None]]) -> mmap.mmap | None:
        content = buffer(size_bytes)
        while content.tell() < size_bytes:
            if not (message := await self.message()):
                return None
            # What would overflow is dropped. The checksum judges the rest.
            await arrived(content.write(message[: size_bytes - content.tell()]))
        return content
