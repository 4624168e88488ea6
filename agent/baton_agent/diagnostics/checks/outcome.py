"""What one check found. Scripts depend on these names."""

from dataclasses import dataclass, field
from enum import StrEnum

# How long a node, a link or a stub may be silent before that is a fault.
PATIENCE_S = 10.0


class Level(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"  # Baton works, but slowly or not for long
    FAULT = "fault"


@dataclass(frozen=True)
class Outcome:
    check: str
    nodes: tuple[str, ...]  # by name: a host, or a link's sender and receiver, or a ring
    level: Level
    cause: str  # if all is well, what was measured
    remedy: str | None = None
    figures: dict[str, int | float | str] = field(default_factory=dict)
