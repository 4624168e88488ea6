"""Messages and their bytes. Each starts with the protocol's version and its kind."""

import struct
from enum import IntEnum
from typing import NamedTuple

from baton_agent.membership import names
from baton_agent.membership.effects import State
from baton_agent.membership.rules import RANKS

VERSION = 1
# The mesh adds up to 100 bytes, and the whole must fit in 1,200.
MAX_PROBE_BYTES = 1100
MAX_INCARNATION = 2**32 - 1

_PREFIX = struct.Struct("!BB")
_SIGNAL = struct.Struct("!BBId8s")
_RUMOUR = struct.Struct("!8sBI8s")
_DIGEST = struct.Struct("!BBQQ")
_STATES = tuple(State)

MAX_RUMOURS = (MAX_PROBE_BYTES - _SIGNAL.size) // _RUMOUR.size


class Kind(IntEnum):
    # Signals. `about` is the prober in a ping or an ack, and the member being probed in the next three.
    PING = 0
    ACK = 1
    PING_REQUEST = 2
    NACK = 3
    RELAYED_ACK = 4
    GOSSIP = 5
    PUSH_PULL = 6  # every member's state, asking for the same in return
    PUSH = 7

    DIGEST = 8

    INDEX = 9  # a summary of every entry
    OFFER = 10
    WANT = 11

    ENTRIES = 12


_KINDS = tuple(Kind)


class Rumour(NamedTuple):
    node: str
    state: State
    incarnation: int
    accuser: str  # the member itself, unless it is suspect or dead


class Signal(NamedTuple):
    """Replies echo `sequence` and `sent_s`, so relays keep no state and even a late reply measures the path."""

    kind: Kind
    sequence: int
    sent_s: float
    about: str
    rumours: list[Rumour]


class Digest(NamedTuple):
    members: int  # 0 while the sender has gossip to spread, as views are then expected to differ
    names: int


class Summaries(NamedTuple):
    kind: Kind
    summaries: list[names.Summary]


class Entries(NamedTuple):
    entries: list[names.Entry]


type Message = Signal | Digest | Summaries | Entries


def encode(message: Message) -> bytes:
    if isinstance(message, Signal):
        kind, sequence, sent_s, about, rumours = message
        return _SIGNAL.pack(VERSION, kind, sequence, sent_s, bytes.fromhex(about)) + b"".join(
            [
                _RUMOUR.pack(bytes.fromhex(node), RANKS[state], incarnation, bytes.fromhex(accuser))
                for node, state, incarnation, accuser in rumours
            ]
        )
    if isinstance(message, Digest):
        return _DIGEST.pack(VERSION, Kind.DIGEST, *message)
    if isinstance(message, Summaries):
        return _PREFIX.pack(VERSION, message.kind) + names.encode_summaries(message.summaries)
    return _PREFIX.pack(VERSION, Kind.ENTRIES) + names.encode_entries(message.entries)


def decode(payload: bytes) -> Message | None:
    """None if the bytes are malformed, or of another version."""
    try:
        if payload[0] != VERSION:
            return None
        kind = _KINDS[payload[1]]
        if kind < Kind.DIGEST:
            _, _, sequence, sent_s, about = _SIGNAL.unpack_from(payload)
            rumours = [
                Rumour(node.hex(), _STATES[rank], incarnation, accuser.hex())
                for node, rank, incarnation, accuser in _RUMOUR.iter_unpack(payload[_SIGNAL.size :])
            ]
            return Signal(kind, sequence, sent_s, about.hex(), rumours)
        if kind is Kind.DIGEST:
            return Digest(*_DIGEST.unpack(payload)[2:])
        if kind is Kind.ENTRIES:
            return Entries(names.decode_entries(payload[_PREFIX.size :]))
        return Summaries(kind, names.decode_summaries(payload[_PREFIX.size :]))
    except (IndexError, ValueError, struct.error):
        return None
