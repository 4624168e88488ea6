"""One fault, with its cause and its remedy in plain text, and the words that all findings share."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum

from baton_agent.wording import in_series

# No clock reads more than this. The durations in events are a node's own word, and may be anything.
LATEST_S = 2e11


class Kind(StrEnum):
    SEGMENTATION_FAULT = "segmentation_fault"
    OUT_OF_MEMORY = "out_of_memory"
    IMPORT_ERROR = "import_error"
    WORKER_FAILED = "worker_failed"  # in any other way
    NODE_KILLED = "node_killed"
    NODE_SILENT = "node_silent"  # killed or cut off: the evidence does not say
    NODE_FROZEN = "node_frozen"
    NODE_FAILED = "node_failed"  # it gave its own reason
    PARTITION = "partition"
    RELAY = "relay"
    SLOW_LINK = "slow_link"
    UNRESOLVED_HOST = "unresolved_host"
    MISSING_NAME = "missing_name"
    DISK_FULL = "disk_full"
    DEPLOYMENT_FAILED = "deployment_failed"
    DEFECT = "defect"


@dataclass(frozen=True)
class Finding:
    """Its texts quote nodes and workers, so whoever shows them must escape them."""

    kind: Kind
    node: str  # the name
    time_s: float  # corrected, as are all these times
    headline: str  # a sentence that names the cause and the node
    remedy: str
    mended_s: float | None = None
    doubt: str = ""  # what else would leave the same evidence
    evidence: tuple[str, ...] = ()
    last_lines: tuple[str, ...] = ()
    consequences: tuple[str, ...] = ()
    count: int = 1
    repeated_s: float | None = None  # the latest time that it was seen again
    lasting: bool = False  # it is a condition, which does harm until it is mended, and not a single event
    deployment: str | None = None  # the only one that it can harm
    involves: frozenset[str] = frozenset()  # ids
    via_relay: bool = False  # every path that it broke led through another node

    @property
    def last_s(self) -> float:
        return self.repeated_s or self.time_s

    @property
    def stands(self) -> bool:
        return self.lasting and self.mended_s is None


def stamp(time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(min(max(time_s, 0), LATEST_S)))


def hour(time_s: float) -> str:
    return stamp(time_s)[-8:]


def duration(seconds: float) -> str:
    for unit, unit_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def listed(names: Iterable[str], most: int = 6) -> str:
    return in_series(sorted(set(names)), most)


def relay_named(name: str) -> str:
    """To follow "the". A relay that was given no name is called relay."""
    return "relay" if name == "relay" else f"relay {name}"


def sentence(text: str) -> str:
    """The first line of a node's own words, which may go on to quote a worker."""
    line = text.strip().partition("\n")[0].removesuffix(" Its last lines:")
    return f"{line[:600].rstrip('.:')}."


def episodes[T](items: Iterable[T], span: Callable[[T], tuple[float, float]], gap_s: float) -> list[list[T]]:
    """Groups the items whose spans overlap, or lie within `gap_s` of each other. All come oldest first."""
    groups: list[list[T]] = []
    end_s = 0.0
    for item in sorted(items, key=span):
        from_s, until_s = span(item)
        if not groups or from_s > end_s + gap_s:
            groups.append([])
            end_s = until_s
        groups[-1].append(item)
        end_s = max(end_s, until_s)
    return groups


def earliest(*times_s: float | None) -> float | None:
    return min((time_s for time_s in times_s if time_s is not None), default=None)


def once_all(times_s: Iterable[float | None]) -> float | None:
    """When the last of several things ended, if they all have."""
    ends_s = list(times_s)
    return None if None in ends_s else max(filter(None, ends_s))
