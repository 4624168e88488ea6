"""One end of a stream, as a pure state machine: frames and the time go in, frames come out.

Chunks are dealt in turn to `stripes` queues below us, and each queue keeps its order. So a receipt shows that every
earlier chunk of that stripe without one is lost. If the order is broken after all, the cost is a needless copy.
"""

import heapq
import math
from collections import deque

from baton_agent.mesh.frames import Ack, Chunk, Frame, Gone, Part, Reset
from baton_agent.mesh.window import Window

LARGEST_MESSAGE_BYTES = 256 << 20
BUFFER_BYTES = 8 << 20
"""How far a sender may run ahead of its reader, besides the one message being put together."""
SILENCE_S = 120.0
CLOSED = "closed the stream"
_KEEPALIVE_S = 5.0
_LONGEST_RETRY_S = 2.0
_ACK_DELAY_S = 0.005
_ACK_AFTER_BYTES = 200 << 10
_ACK_AFTER_CHUNKS = 32
_LONGEST_REASON = 4000


def _cost(payload: bytes | memoryview) -> int:
    """Empty messages take memory too."""
    return len(payload) + 128


class Sender:
    def __init__(self, window: Window, stripes: int) -> None:
        self._window = window
        self._queue: deque[memoryview | None] = deque()
        self._unconfirmed: dict[int, tuple[Part, memoryview]] = {}
        self._flying: list[dict[int, float]] = [{} for _ in range(stripes)]
        self._lost: list[int] = []
        self._next = self._confirmed = self._messages_end = self._spent = 0
        self.credit = BUFFER_BYTES
        self.backlog_bytes = 0
        self.ended = False

    @property
    def is_flying(self) -> bool:
        return any(self._flying)

    @property
    def is_starved(self) -> bool:
        return bool(self._queue) and self._spent + _cost(b"") + self._window.chunk_bytes > self.credit

    @property
    def is_ready(self) -> bool:
        return bool(self._lost) or (bool(self._queue) and not self.is_starved)

    @property
    def has_delivered(self) -> bool:
        return not self.backlog_bytes and self._confirmed >= self._messages_end

    @property
    def is_done(self) -> bool:
        return self.ended and not self._queue and self._confirmed == self._next

    def write(self, message: bytes) -> None:
        self._queue.append(memoryview(message))
        self.backlog_bytes += _cost(message)

    def end(self) -> None:
        if not self.ended:
            self.ended = True
            self._queue.append(None)

    def confirm(self, received: int, receipts: tuple[tuple[int, float], ...], now_s: float) -> bool:
        """Whether anything was newly confirmed."""
        before = len(self._unconfirmed)
        for sequence, sent_s in receipts:
            self._window.record(self._settle(sequence), sent_s, now_s)
            stripe = self._stripe(sequence)
            while stripe and (stripe[oldest := next(iter(stripe))], oldest) < (sent_s, sequence):
                self._lose(oldest)
        while self._confirmed < min(received, self._next):
            self._settle(self._confirmed)
            self._confirmed += 1
        return len(self._unconfirmed) < before

    def lose_all(self) -> None:
        for sequence in [sequence for stripe in self._flying for sequence in stripe]:
            self._lose(sequence)

    def stop(self) -> None:
        self.lose_all()
        self._lost.clear()
        self._queue.clear()
        self._unconfirmed.clear()

    def probe(self, now_s: float) -> list[Frame]:
        """Repeats each stripe's oldest chunk, whose receipt will tell the fate of the rest."""
        oldest = [next(iter(stripe)) for stripe in self._flying if stripe]
        for sequence in oldest:
            self._land(sequence)
        return [self._launch(sequence, now_s) for sequence in oldest]

    def poll(self, now_s: float) -> list[Frame]:
        chunks: list[Frame] = []
        while self.is_ready and self._window.has_room():
            sequence = heapq.heappop(self._lost) if self._lost else self._cut()
            if sequence in self._unconfirmed:
                chunks.append(self._launch(sequence, now_s))
        return chunks

    def _cut(self) -> int:
        message, size = self._queue.popleft(), self._window.chunk_bytes
        if message is None:
            part, payload = Part.END, memoryview(b"")
        else:
            part, payload = Part.MORE if len(message) > size else Part.LAST, message[:size]
            if part is Part.MORE:
                self._queue.appendleft(message[size:])
            self.backlog_bytes -= size if part is Part.MORE else _cost(payload)
            self._messages_end = self._next + 1
        self._unconfirmed[self._next] = (part, payload)
        self._spent += _cost(payload)
        self._next += 1
        return self._next - 1

    def _stripe(self, sequence: int) -> dict[int, float]:
        return self._flying[sequence % len(self._flying)]

    def _launch(self, sequence: int, now_s: float) -> Chunk:
        part, payload = self._unconfirmed[sequence]
        self._stripe(sequence)[sequence] = now_s
        self._window.take(_cost(payload), now_s)
        return Chunk(sequence, now_s, part, payload)

    def _land(self, sequence: int) -> None:
        if self._stripe(sequence).pop(sequence, None) is not None:
            self._window.release(_cost(self._unconfirmed[sequence][1]))

    def _lose(self, sequence: int) -> None:
        self._land(sequence)
        heapq.heappush(self._lost, sequence)

    def _settle(self, sequence: int) -> int:
        self._land(sequence)
        chunk = self._unconfirmed.pop(sequence, None)
        return _cost(chunk[1]) if chunk else 0


class Receiver:
    def __init__(self) -> None:
        self._early: dict[int, Chunk] = {}
        self._parts: list[bytes | memoryview] = []
        self._accepted = self._in_order = 0
        self.partial_bytes = 0
        self.messages: deque[tuple[bytes, int]] = deque()
        """Each with the cost of the stream up to its end."""
        self.received = 0
        self.credit = BUFFER_BYTES
        self.ended = False

    def accept(self, chunk: Chunk) -> bool:
        """False if the sender has overrun its credit."""
        if chunk.sequence >= self.received and chunk.sequence not in self._early:
            if self._accepted + _cost(chunk.payload) > self.credit:
                return False
            self._accepted += _cost(chunk.payload)
            self._early[chunk.sequence] = chunk
            while self.received in self._early:
                self._assemble(self._early.pop(self.received))
                self.received += 1
        return True

    def read(self) -> bytes:
        message, position = self.messages.popleft()
        self.credit = max(self.credit, (position if self.messages else self._in_order) + BUFFER_BYTES)
        return message

    def _assemble(self, chunk: Chunk) -> None:
        self._in_order += _cost(chunk.payload)
        if not self.messages:
            # The reader can take nothing yet, so a message larger than the buffer must be let in.
            self.credit = self._in_order + BUFFER_BYTES
        self._parts.append(chunk.payload)
        self.partial_bytes += len(chunk.payload)
        if chunk.part is Part.LAST:
            self.messages.append((b"".join(self._parts), self._in_order))
            self._parts, self.partial_bytes = [], 0
        self.ended |= chunk.part is Part.END


class Flow:
    """After any call that changes it, and at `deadline_s`, send what `poll` returns."""

    def __init__(self, window: Window, stripes: int, now_s: float) -> None:
        self._window = window
        self.sender = Sender(window, stripes)
        self.receiver = Receiver()
        self.failure: str | None = None
        """Why nothing more will pass, once that is so."""
        self.failed_there = False
        """The failure is in the other end's words."""
        self.is_finished = False
        """Nothing more will be sent, so the flow can be forgotten."""
        self._closing = False
        self._heard_s = self._asked_s = self._progress_s = now_s
        self._retries = 0
        self._receipts: list[tuple[int, float]] = []
        self._unacked_bytes = 0
        self._promised = BUFFER_BYTES
        self._ack_s = self._reset_s = math.inf

    def close(self) -> None:
        """Delivers what was written, then finishes without waiting for the other end's messages."""
        self.sender.end()
        self._closing = True

    def abort(self, reason: str) -> None:
        if self.failure is None:
            self.failure = reason[:_LONGEST_REASON]
            self.sender.stop()
            self._reset_s, self._retries = -math.inf, 0

    def abandon(self, reason: str) -> None:
        """Aborts when nobody is left to tell."""
        self.abort(reason)
        self.is_finished = True

    def receive(self, frame: Frame, now_s: float) -> None:
        self._heard_s = now_s
        match frame:
            case Chunk() if self.failure is None:
                self._accept(frame, now_s)
            case Ack() if self.failure is None:
                self.sender.credit = max(self.sender.credit, frame.credit)
                if self.sender.confirm(frame.received, frame.receipts, now_s):
                    self._progress_s, self._retries = now_s, 0
                if frame.asks:
                    self._ack_s = now_s
            case Reset():
                self.sender.confirm(frame.received, (), now_s)
                self.failed_there |= self.failure is None
                self.abandon(frame.reason)
            case Gone():
                self.failed_there |= self.failure is None
                self.abandon("gave the stream up after a long silence")

    def poll(self, now_s: float) -> list[Frame]:
        if now_s >= self._heard_s + SILENCE_S:
            self.abandon(f"nothing was heard for {SILENCE_S:.0f} s")
        if self._closing and self.sender.is_done:
            self.abort(CLOSED)
        if self.is_finished:
            return []
        if self.failure is None:
            return self._chunks(now_s) + self._acks(now_s)
        if now_s < self._reset_s:
            return []
        self._reset_s = now_s + self._patience_s
        self._retries += 1
        return [Reset(self.receiver.received, self.failure)]

    @property
    def owes_credit(self) -> bool:
        return self.receiver.credit - self._promised >= BUFFER_BYTES // 8

    @property
    def deadline_s(self) -> float:
        due_s = min(self._ack_s, self._retry_s, self._ask_s) if self.failure is None else self._reset_s
        return min(due_s, self._heard_s + SILENCE_S)

    @property
    def _patience_s(self) -> float:
        timeout_s = self._window.timeout_s
        return max(timeout_s, min(timeout_s * (1 << min(self._retries, 4)), _LONGEST_RETRY_S))

    @property
    def _retry_s(self) -> float:
        return self._progress_s + self._patience_s if self.sender.is_flying else math.inf

    @property
    def _ask_s(self) -> float:
        """The ack that brings new credit may be lost, and so may the one that confirms the last chunks."""
        waiting = self.sender.is_starved or not self.sender.has_delivered
        return max(self._heard_s, self._asked_s) + (_LONGEST_RETRY_S if waiting else _KEEPALIVE_S)

    def _accept(self, chunk: Chunk, now_s: float) -> None:
        if not self.receiver.accept(chunk) or self.receiver.partial_bytes > LARGEST_MESSAGE_BYTES:
            self.abort("more was sent than the stream allows")
            return
        self._receipts.append((chunk.sequence, chunk.sent_s))
        self._unacked_bytes += len(chunk.payload)
        urgent = self._unacked_bytes >= _ACK_AFTER_BYTES or len(self._receipts) >= _ACK_AFTER_CHUNKS
        self._ack_s = min(self._ack_s, now_s if urgent else now_s + _ACK_DELAY_S)

    def _chunks(self, now_s: float) -> list[Frame]:
        probes: list[Frame] = []
        if not self.sender.is_flying:
            self._progress_s = now_s
        elif now_s >= self._retry_s:
            self._progress_s = now_s
            self._retries += 1
            if self._retries == 3:
                self._window.forget_path()
            probes = self.sender.probe(now_s)
        return probes + self.sender.poll(now_s)

    def _acks(self, now_s: float) -> list[Frame]:
        asks = now_s >= self._ask_s
        if not (asks or now_s >= self._ack_s or self.owes_credit):
            return []
        ack = Ack(self.receiver.received, self.receiver.credit, asks, tuple(self._receipts))
        self._receipts, self._unacked_bytes, self._ack_s, self._promised = [], 0, math.inf, ack.credit
        if asks:
            self._asked_s = now_s
        return [ack]
