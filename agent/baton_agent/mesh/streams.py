"""Streams as asyncio sees them: the timers and the waiting around each `Flow`."""

import asyncio
import itertools
import struct
from collections.abc import Callable
from enum import IntEnum
from typing import Self

from baton_agent.errors import BatonError
from baton_agent.mesh import frames
from baton_agent.mesh.channel import Seen
from baton_agent.mesh.flow import CLOSED, LARGEST_MESSAGE_BYTES, Flow
from baton_agent.mesh.frames import Ack, Chunk, Frame, Gone, Reset
from baton_agent.mesh.roster import Node
from baton_agent.mesh.window import Window
from baton_contract import tracebacks

STREAM = b"S"
MOST_STREAMS = 1024
"""That one peer may have open to this node."""
_BACKLOG_BYTES = 1 << 20
_PREFIX = struct.Struct("!cQ?B")  # STREAM, the stream's number, whether the sender opened it, its priority


class Priority(IntEnum):
    INTERACTIVE = 0
    """Decoding steps and tokens."""
    NORMAL = 1
    """Requests, prompts and tables."""
    BULK = 2
    """Files."""


# QUIC lets one lane have 1.25 MB in flight, which is 50 Mbit/s at 200 ms. A long link needs several.
_LANES = {Priority.INTERACTIVE: (1,), Priority.NORMAL: (2, 3), Priority.BULK: (4, 5, 6)}
_ACK_LANE = 1
_LEAST_WINDOW_BYTES = {Priority.INTERACTIVE: 256 << 10, Priority.NORMAL: 64 << 10, Priority.BULK: 16 << 10}


class StreamError(BatonError):
    """A stream failed. `reason` is the bare cause, as whoever aborted it put it."""

    def __init__(self, peer: Node, reason: str, *, there: bool) -> None:
        super().__init__(f"{peer.name}: {reason}" if there else f"The stream with {peer.name} ended: {reason}")
        self.reason = reason


class Stream:
    """Messages both ways, each whole, once and in order. Use it with `async with`.

    Leaving the block waits until the peer's node has all that was sent, and then closes both directions. Leaving it by
    an exception, cancellation included, aborts the stream with that as the reason.
    """

    def __init__(self, owner: "Streams", number: int, ours: bool, priority: Priority, flow: Flow) -> None:
        self._owner = owner
        self._waiters: list[asyncio.Future[None]] = []
        self._failure_is_known = False
        self.awaits_service = not ours
        self.priority = priority
        self.key = (number, ours)
        self.flow = flow
        self.timer: asyncio.TimerHandle | None = None

    @property
    def peer(self) -> Node:
        """Authenticated: nobody else can have written to this stream, or can read it."""
        return self._owner.node

    async def send(self, message: bytes) -> None:
        """Waits while the path or the reader is behind. If it is cancelled, none of the message was sent."""
        if len(message) > LARGEST_MESSAGE_BYTES:
            raise BatonError(f"A message of {len(message):,} bytes is over the limit of {LARGEST_MESSAGE_BYTES:,}.")
        await self._until(lambda: self.flow.failure is None and self.flow.sender.backlog_bytes < _BACKLOG_BYTES)
        if self.flow.sender.ended:
            raise RuntimeError("send() after end()")
        self.flow.sender.write(message)
        self._owner.pump(self)

    async def receive(self) -> bytes | None:
        """None once the peer has ended its side. Messages that arrived before a failure are read before it."""
        receiver = self.flow.receiver
        await self._until(lambda: bool(receiver.messages) or receiver.ended)
        if not receiver.messages:
            return None
        message = receiver.read()
        if self.flow.owes_credit:
            self._owner.pump(self)
        return message

    def end(self) -> None:
        """Says that no more will be sent. The other direction stays open."""
        self.flow.sender.end()
        self._owner.pump(self)

    async def flush(self) -> None:
        """Returns once the peer's node has every message sent so far."""
        await self._until(lambda: self.flow.sender.has_delivered)

    def abort(self, reason: str) -> None:
        """Fails both ends with this reason. Messages still on their way may be lost."""
        self._failure_is_known = True
        self.flow.abort(reason)
        self._owner.pump(self)

    async def broken(self) -> None:
        """Raises `StreamError` once the stream has failed or closed: for work that should stop when its asker goes."""
        await self._until(lambda: False)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if (message := await self.receive()) is None:
            raise StopAsyncIteration
        return message

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.abort(_in_words(error))
        if self._failure_is_known:
            return
        flow = self.flow
        flow.close()
        self._owner.pump(self)
        try:
            await self._until(
                lambda: flow.sender.has_delivered and (flow.failure in (None, CLOSED) or flow.receiver.ended)
            )
        except asyncio.CancelledError as cancellation:
            self.abort(_in_words(cancellation))
            raise

    def wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def _until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if self.flow.failure is not None:
                self._failure_is_known = True
                raise StreamError(self.peer, self.flow.failure, there=self.flow.failed_there)
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            try:
                await waiter
            finally:
                self._waiters.remove(waiter)


def _in_words(error: BaseException) -> str:
    if isinstance(error, asyncio.CancelledError | GeneratorExit):
        return "the work was cancelled"
    return str(error) if isinstance(error, BatonError) else tracebacks.summary(error)


class Streams:
    """All the streams with one peer."""

    def __init__(self, node: Node, send: Callable[[int, bytes], None], accept: Callable[[Stream, str], None]) -> None:
        self.node = node
        self._send = send
        self._accept = accept
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._streams: dict[tuple[int, bool], Stream] = {}
        self._windows = {priority: Window(_LEAST_WINDOW_BYTES[priority]) for priority in Priority}
        self._queues: dict[Priority, dict[Stream, None]] = {priority: {} for priority in Priority}

    def open(self, service: str, priority: Priority) -> Stream:
        stream = self._add(next(self._numbers), True, priority)
        stream.flow.sender.write(service.encode())
        self.pump(stream)
        return stream

    def receive(self, plain: bytes, opened: Seen) -> None:
        """Raises `ValueError` or `struct.error` for a malformed frame."""
        _, number, theirs, level = _PREFIX.unpack_from(plain)
        key, priority, frame = (number, not theirs), Priority(level), frames.decode(memoryview(plain)[_PREFIX.size :])
        stream = self._streams.get(key)
        if stream is None and theirs and opened.add(number):
            stream = self._add(number, False, priority)
            if len(self._streams) > MOST_STREAMS and sum(not ours for _, ours in self._streams) > MOST_STREAMS:
                stream.flow.abort(f"more than {MOST_STREAMS} streams are open at once")
        if stream:
            stream.flow.receive(frame, self._loop.time())
            # Before any ack goes out, so that a refusal is never preceded by what looks like a delivery.
            if stream.awaits_service and stream.flow.receiver.messages:
                stream.awaits_service = False
                self._accept(stream, stream.flow.receiver.read().decode(errors="replace"))
            self.pump(stream)
        if isinstance(frame, Reset) or not (stream or isinstance(frame, Gone)):
            self._emit(key, priority, Gone())

    def fail(self, reason: str, *, tell: bool) -> None:
        streams = list(self._streams.values())
        for stream in streams:
            (stream.flow.abort if tell else stream.flow.abandon)(reason)
        for stream in streams:
            self.pump(stream)

    def resend(self) -> None:
        """For when it is known that nothing sent so far can have arrived."""
        for stream in list(self._streams.values()):
            stream.flow.sender.lose_all()
            self.pump(stream)

    def pump(self, stream: Stream) -> None:
        """Streams that were waiting for room in the window go first, so that they take turns."""
        queue, window = self._queues[stream.priority], self._windows[stream.priority]
        queue.pop(stream, None)
        while queue and window.has_room():
            self._poll(next(iter(queue)))
        self._poll(stream)
        while queue and window.has_room():
            self._poll(next(iter(queue)))

    def _add(self, number: int, ours: bool, priority: Priority) -> Stream:
        flow = Flow(self._windows[priority], len(_LANES[priority]), self._loop.time())
        stream = self._streams[number, ours] = Stream(self, number, ours, priority, flow)
        return stream

    def _poll(self, stream: Stream) -> None:
        flow, queue = stream.flow, self._queues[stream.priority]
        for frame in flow.poll(self._loop.time()):
            self._emit(stream.key, stream.priority, frame)
        queue.pop(stream, None)
        stream.wake()
        if flow.is_finished:
            self._streams.pop(stream.key, None)
            if stream.timer:
                stream.timer.cancel()
            return
        if flow.failure is None and flow.sender.is_ready:
            queue[stream] = None
        # A timer that fires early costs less than one moved for every message.
        deadline_s = flow.deadline_s
        if stream.timer is None or deadline_s < stream.timer.when():
            if stream.timer:
                stream.timer.cancel()
            stream.timer = self._loop.call_at(deadline_s, self._ring, stream)

    def _ring(self, stream: Stream) -> None:
        stream.timer = None
        self.pump(stream)

    def _emit(self, key: tuple[int, bool], priority: Priority, frame: Frame) -> None:
        lanes = _LANES[priority]
        if isinstance(frame, Chunk):
            lane = lanes[frame.sequence % len(lanes)]
        else:
            # A reset follows the chunks, so that what was said just before it usually arrives.
            lane = _ACK_LANE if isinstance(frame, Ack) else lanes[-1]
        self._send(lane, frames.encode(_PREFIX.pack(STREAM, *key, priority), frame))
