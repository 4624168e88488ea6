"""What the protocol asks of its driver, and what it reports."""

from dataclasses import dataclass
from enum import StrEnum

from baton_agent.membership.names import Entry


class State(StrEnum):
    """In order of precedence: at equal incarnations, a later state overrides an earlier one."""

    ALIVE = "alive"
    SUSPECT = "suspect"
    DEAD = "dead"
    LEFT = "left"


@dataclass(frozen=True, slots=True)
class Send:
    """Either class may be lost, late, repeated or reordered. Unless `bulk`, it fits one datagram and is urgent."""

    node: str
    payload: bytes
    bulk: bool


@dataclass(frozen=True, slots=True)
class MemberChanged:
    node: str
    previous: State
    state: State
    incarnation: int
    reason: str
    probes_succeeding: bool


@dataclass(frozen=True, slots=True)
class NameChanged:
    entry: Entry


@dataclass(frozen=True, slots=True)
class LateAnswer:
    node: str
    delay_s: float


type Effect = Send | MemberChanged | NameChanged | LateAnswer


@dataclass(frozen=True, slots=True)
class Member:
    node: str
    state: State
    incarnation: int  # 0 until it has been heard of
    round_trip_s: float | None
    probes_succeeding: bool


@dataclass(slots=True)
class Counters:
    """Since this node started."""

    probes: int = 0
    failed_probes: int = 0
    refutations: int = 0
    pauses: int = 0
    largest_probe_bytes: int = 0
    malformed_messages: int = 0
    messages_from_strangers: int = 0
    rejected_entries: int = 0
