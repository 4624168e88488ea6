"""Sends frames of a large model's size round a ring of stubs, and says where one was lost or changed."""

import asyncio
import contextlib
import hashlib
import os
import secrets
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence

from baton_agent.diagnostics.checks import stubs
from baton_agent.diagnostics.checks.outcome import Level, Outcome
from baton_agent.diagnostics.checks.stubs import Forwarder, Inbox, News, Place, Stubs, StubSeat
from baton_agent.errors import BatonError
from baton_agent.mesh.roster import Node
from baton_agent.mesh.streams import Stream, StreamError
from baton_agent.node.folder import StateFolder
from baton_agent.node.worker import WorkerEnded
from baton_agent.sizes import format_bytes
from baton_agent.waiting import race
from baton_contract.worker_pb2 import MAX_STEP_TOKENS, Frame

# One token's hidden state in a 70B model.
TOKEN_BYTES = 8192 * 4
_TOKEN_LAPS = 10
# As the scheduler does, a slow ring is given a smaller chunk of a prompt.
_LEAST_CHUNK_TOKENS, _CHUNK_HOP_S = 32, 3.0
# A hop may take this many times as long as its link's measured speed foretells.
_SLACK = 4
_STAMP_BYTES = 32
_FAREWELL_S = 5.0

_RUNTIME_REMEDY = "No model can run there either. Run `baton verify` on that host, and check its memory and `dmesg`."
_NETWORK_REMEDY = "The fault is in the network, and not in a model. Check that link, and any relay or tunnel on it."
_DAMAGE_REMEDY = "Links are authenticated, so suspect a host's memory. Test it, and trust no answer until then."


class _Broken(Exception):
    def __init__(self, cause: str, remedy: str, *nodes: str) -> None:
        self.outcome = Outcome("pipeline", nodes, Level.FAULT, cause, remedy)


def first_damaged(sent: bytes, returned: bytes, stub_count: int) -> int | None:
    """The first stub that did not get what it should have. `stub_count` stands for the way back from the last."""
    digest, stamps = hashlib.sha256(sent), b""
    found = returned[-stub_count * _STAMP_BYTES :]
    for index in range(stub_count):
        digest.update(stamp := digest.digest())
        if not found.startswith(stamps := stamps + stamp):
            return index
    return None if returned == sent + stamps else stub_count


class _Trial:
    """The laps of one ring."""

    def __init__(self, names: Sequence[str], bytes_per_s: float | None, patience_s: float) -> None:
        self.names = names
        self.returned: asyncio.Queue[bytes] = asyncio.Queue()
        # Stub i has heard of 2 * lap + 1 things when that lap's frame has arrived, and of one more when it has left.
        self.heard = [0] * len(names)
        self._bytes_per_s = bytes_per_s or float("inf")
        self._patience_s = patience_s
        self._laps = 0

    async def run(self, send: Inbox) -> Outcome:
        token_s = statistics.median([await self._lap(send, TOKEN_BYTES) for _ in range(_TOKEN_LAPS)])
        tokens = int(max(_LEAST_CHUNK_TOKENS, min(MAX_STEP_TOKENS, self._bytes_per_s * _CHUNK_HOP_S / TOKEN_BYTES)))
        chunk_s = await self._lap(send, tokens * TOKEN_BYTES)
        words = (
            f"A token's frame ({format_bytes(TOKEN_BYTES)}) went round in {1000 * token_s:,.1f} ms, and a prompt's "
            f"({format_bytes(tokens * TOKEN_BYTES)}) in {chunk_s:,.2f} s. All came back unchanged."
        )
        figures = {"token_lap_s": token_s, "chunk_lap_s": chunk_s, "chunk_bytes": tokens * TOKEN_BYTES}
        return Outcome("pipeline", tuple(self.names), Level.OK, words, figures={**figures})

    def hop(self, index: int) -> tuple[str, str]:
        """The way into a stub. The first gets its frames from its own node."""
        return self.names[max(0, index - 1)], self.names[index % len(self.names)]

    async def _lap(self, send: Inbox, size_bytes: int) -> float:
        sent, hop_s = os.urandom(size_bytes), self._patience_s + _SLACK * size_bytes / self._bytes_per_s
        began_s = time.monotonic()
        returned = await race(self._go_round(send, sent), self._until_stalled(hop_s, size_bytes))
        elapsed_s, self._laps = time.monotonic() - began_s, self._laps + 1
        if (index := await asyncio.to_thread(first_damaged, sent, returned, len(self.names))) is not None:
            nodes = tuple(dict.fromkeys(self.hop(index)))
            raise _Broken(f"A frame was changed on {' or on '.join(nodes)}.", _DAMAGE_REMEDY, *nodes)
        return elapsed_s

    async def _go_round(self, send: Inbox, payload: bytes) -> bytes:
        await send(payload)
        return await self.returned.get()

    async def _until_stalled(self, hop_s: float, size_bytes: int) -> bytes:
        before = None
        while before != self.heard:
            before = list(self.heard)
            await asyncio.sleep(hop_s)
        frame = f"frame of {format_bytes(size_bytes)}"
        last = max((index for index, count in enumerate(self.heard) if count > 2 * self._laps), default=0)
        if self.heard[last] < 2 * self._laps + 2:
            cause = f"The stub worker on {self.names[last]} did not pass on a {frame} within {hop_s:.0f} s."
            raise _Broken(cause, _RUNTIME_REMEDY, self.names[last])
        sender, receiver = self.hop(last + 1)
        cause = f"A {frame} left {sender}, and did not reach {receiver} within {hop_s:.0f} s."
        raise _Broken(cause, _NETWORK_REMEDY, sender, receiver)


async def check_ring(own: Stubs, ring: Sequence[Node], bytes_per_s: float | None, patience_s: float) -> Outcome:
    """The ring starts on this node. `bytes_per_s` is that of its slowest link."""
    trial, epoch = _Trial([node.name for node in ring], bytes_per_s, patience_s), secrets.randbits(63)
    seats: list[Stream] = []
    ready = [asyncio.Event() for _ in ring]

    async def drive() -> Outcome:
        try:
            async with asyncio.timeout(stubs.START_S + patience_s):
                for each in ready:
                    await each.wait()
        except TimeoutError:
            name = next(node.name for node, each in zip(ring, ready, strict=True) if not each.is_set())
            raise _Broken(f"{name} did not answer the order to start its stub.", _NETWORK_REMEDY, name) from None
        with own.receiving(ring[-1].id, Place(epoch=epoch, index=len(ring)), trial.returned.put):
            async with own.sending(ring[0].id, Place(epoch=epoch, index=0)) as stream:
                return await trial.run(stream.send)

    try:
        for index, node in enumerate(ring):
            previous, following = ring[max(0, index - 1)].id, ring[(index + 1) % len(ring)].id
            seats.append(seat := own.mesh.open(node.id, stubs.SEAT))
            place = Place(epoch=epoch, index=index)
            await seat.send(StubSeat(place=place, previous=previous, following=following).encode())
        return await race(*(_listen(seat, index, trial, ready[index].set) for index, seat in enumerate(seats)), drive())
    except _Broken as broken:
        return broken.outcome
    except BatonError as error:
        return _Broken(f"The ring could not be built. {error}", _NETWORK_REMEDY, *trial.names).outcome
    finally:
        await asyncio.gather(*map(_dismiss, seats))


async def _listen(seat: Stream, index: int, trial: _Trial, note_ready: Callable[[], None]) -> Outcome:
    """Ends only by raising."""
    name, reason = trial.names[index], "it closed the stream"
    try:
        async for message in seat:
            news = News.model_validate_json(message)
            match news.kind:
                case "ready":
                    note_ready()
                case "arrived" | "left":
                    trial.heard[index] += 1
                case "ended":
                    raise _Broken(news.reason, _RUNTIME_REMEDY, name)
                case "cut":
                    sender, receiver = trial.hop(index + 1)
                    cause = f"The link from {sender} to {receiver} broke: {news.reason}."
                    raise _Broken(cause, _NETWORK_REMEDY, sender, receiver)
    except StreamError as error:
        reason = error.reason
    raise _Broken(f"{name} was lost during the check: {reason}.", _NETWORK_REMEDY, name)


async def _dismiss(seat: Stream) -> None:
    """Its node closes the stream once the stub is gone."""
    try:
        seat.end()
        with contextlib.suppress(TimeoutError, StreamError):
            async with asyncio.timeout(_FAREWELL_S):
                async for _ in seat:
                    pass
    finally:
        seat.abort("the check is over")


async def check_alone(node: str, state: StateFolder, program: Sequence[str], patience_s: float) -> Outcome:
    """A ring of one, which needs no running node."""
    trial = _Trial([node], None, patience_s)
    try:
        async with stubs.running_stub(node, state, program, 1) as link:

            def send(payload: bytes) -> Awaitable[None]:
                return link.send(Frame(epoch=1, payload=payload))

            outcome = await race(trial.run(send), link.carry(Forwarder(trial.returned.put)))
            assert outcome  # carrying ends only by raising
            return outcome
    except WorkerEnded as ending:
        return _Broken(str(ending), _RUNTIME_REMEDY, node).outcome
    except _Broken as broken:
        return broken.outcome
