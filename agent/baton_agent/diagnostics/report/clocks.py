"""Puts every node's events on one clock, from the samples in their heartbeats."""

import bisect
import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import STANDALONE, Heartbeat
from baton_agent.diagnostics.report.finding import LATEST_S

# Two samples that differ by less than this, beyond their own errors, are of the same offset.
_TOLERANCE_S = 0.02


@dataclass(frozen=True)
class Offset:
    """Holds for one process, from `monotonic_s` until its next offset."""

    monotonic_s: float
    wall_s: float
    ahead_s: float  # of the reference
    error_s: float

    @functools.cached_property
    def shift_s(self) -> float:
        """From the process's monotonic clock to the reference's. It survives a step of the node's own wall clock."""
        return self.wall_s - self.ahead_s - self.monotonic_s


class Clocks:
    """The reference is the standalone collector's clock if any node sampled it, and else the coordinator's."""

    def __init__(self, heartbeats: Iterable[Record]) -> None:
        """Each process's heartbeats come in their order."""
        sampled: dict[tuple[str, str, str], list[Offset]] = {}
        for record in heartbeats:
            beat = record.event
            if (
                isinstance(beat, Heartbeat)
                and beat.reference
                and beat.ahead_s is not None
                and abs(beat.ahead_s) < LATEST_S
            ):
                sample = Offset(record.monotonic_s, record.wall_s, beat.ahead_s, (beat.round_trip_s or 0.0) / 2)
                _take(sampled.setdefault((beat.reference, record.node, record.process), []), sample)
        self.references = {reference for reference, _, _ in sampled}
        self._by_process: dict[str, list[Offset]] = {}
        self._by_node: dict[str, list[Offset]] = {}
        # Those that sampled the collector come first, so that they can be the reference of the rest.
        for reference, node, process in sorted(sampled, key=lambda key: key[0] != STANDALONE):
            if reference != node:
                offsets = [self._through(reference, each) for each in sampled[reference, node, process]]
                # If nothing ties the coordinator's clock to the collector's, the cluster goes by the coordinator's.
                earlier = self._by_process.get(process, []) if reference in self._by_node else []
                self._by_process[process] = sorted(earlier + offsets, key=attrgetter("monotonic_s"))
                self._by_node[node] = sorted(self._by_node.get(node, []) + offsets, key=attrgetter("wall_s"))

    def time_s(self, record: Record) -> float:
        if offsets := self._by_process.get(record.process):
            return record.monotonic_s + _in_force(offsets, "monotonic_s", record.monotonic_s).shift_s
        return self.corrected_s(record.node, record.wall_s)

    def corrected_s(self, node: str, wall_s: float) -> float:
        """A reading of that node's wall clock, on the reference's."""
        offset = self.offset(node, wall_s)
        return wall_s - offset.ahead_s if offset else wall_s

    def offset(self, node: str, wall_s: float = float("inf")) -> Offset | None:
        """None for the reference itself, and for a node that never reached it."""
        offsets = self._by_node.get(node)
        return _in_force(offsets, "wall_s", wall_s) if offsets else None

    def _through(self, reference: str, offset: Offset) -> Offset:
        further = self.offset(reference, offset.wall_s - offset.ahead_s)
        if further is None:
            return offset
        return replace(offset, ahead_s=offset.ahead_s + further.ahead_s, error_s=offset.error_s + further.error_s)


def _take(offsets: list[Offset], sample: Offset) -> None:
    """The sample with the quickest round trip stands for all that agree with it. One that cannot starts afresh."""
    last = offsets[-1] if offsets else None
    slack_s = sample.error_s + (last.error_s if last else 0.0) + _TOLERANCE_S
    if last is None or max(abs(sample.shift_s - last.shift_s), abs(sample.ahead_s - last.ahead_s)) > slack_s:
        offsets.append(sample)
    elif sample.error_s < last.error_s:
        offsets[-1] = replace(last, ahead_s=last.ahead_s + last.shift_s - sample.shift_s, error_s=sample.error_s)


def _in_force(offsets: list[Offset], clock: str, reading_s: float) -> Offset:
    if len(offsets) == 1:
        return offsets[0]
    return offsets[max(0, bisect.bisect(offsets, reading_s, key=attrgetter(clock)) - 1)]
