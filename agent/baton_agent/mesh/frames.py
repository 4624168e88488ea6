"""What the two ends of a stream say to each other, and its bytes."""

import struct
from dataclasses import dataclass
from enum import IntEnum


class Part(IntEnum):
    MORE = 0
    LAST = 1
    """Completes a message."""
    END = 2
    """Follows the sender's last message."""


@dataclass(frozen=True, slots=True)
class Chunk:
    sequence: int
    sent_s: float
    part: Part
    payload: bytes | memoryview


@dataclass(frozen=True, slots=True)
class Ack:
    received: int
    """Every chunk below this has arrived."""
    credit: int
    """The total cost of the chunks that may be sent, counted from the stream's start."""
    asks: bool
    receipts: tuple[tuple[int, float], ...]
    """The `sequence` and `sent_s` of each chunk since the last ack."""


@dataclass(frozen=True, slots=True)
class Reset:
    """The last word on a stream, repeated until it is answered with `Gone`."""

    received: int
    reason: str


@dataclass(frozen=True, slots=True)
class Gone:
    """No such stream is left here."""


type Frame = Chunk | Ack | Reset | Gone

_CHUNK = struct.Struct("!cQdB")
_ACK = struct.Struct("!cQQ?")
_RECEIPT = struct.Struct("!Qd")
_RESET = struct.Struct("!cQ")


def encode(prefix: bytes, frame: Frame) -> bytes:
    match frame:
        case Chunk():
            return b"".join((prefix, _CHUNK.pack(b"C", frame.sequence, frame.sent_s, frame.part), frame.payload))
        case Ack():
            receipts = (_RECEIPT.pack(*receipt) for receipt in frame.receipts)
            return b"".join((prefix, _ACK.pack(b"A", frame.received, frame.credit, frame.asks), *receipts))
        case Reset():
            return prefix + _RESET.pack(b"R", frame.received) + frame.reason.encode(errors="replace")
        case Gone():
            return prefix + b"G"


def decode(data: memoryview) -> Frame:
    """Raises `ValueError` or `struct.error`."""
    match bytes(data[:1]):
        case b"C":
            _, sequence, sent_s, part = _CHUNK.unpack_from(data)
            return Chunk(sequence, sent_s, Part(part), data[_CHUNK.size :])
        case b"A":
            _, received, credit, asks = _ACK.unpack_from(data)
            return Ack(received, credit, asks, tuple(_RECEIPT.iter_unpack(data[_ACK.size :])))
        case b"R":
            return Reset(_RESET.unpack_from(data)[1], str(data[_RESET.size :], "utf-8", "replace"))
        case b"G":
            return Gone()
    raise ValueError("unknown frame")
