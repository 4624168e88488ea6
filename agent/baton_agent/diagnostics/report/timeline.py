"""Merges the nodes' records into one timeline, holding one record of each at a time."""

import heapq
import math
from collections.abc import Iterable, Iterator
from operator import itemgetter

from baton_agent.diagnostics.events import Record
from baton_agent.diagnostics.report.clocks import Clocks

type Entry = tuple[float, Record, bytes]  # the corrected time, the record, and its line


def merged(nodes: Iterable[Iterable[bytes]], clocks: Clocks) -> Iterator[Entry]:
    """Each node's lines come in its own order, which the timeline keeps."""
    return heapq.merge(*(_corrected(lines, clocks) for lines in nodes), key=itemgetter(0))


def _corrected(lines: Iterable[bytes], clocks: Clocks) -> Iterator[Entry]:
    process, time_s = "", -math.inf
    for line in lines:
        try:
            record = Record.parse(line)
        except ValueError:
            continue  # it counts among the events that were lost
        # A better sample of the clock must not put an event before the last of the same process.
        time_s = max(clocks.time_s(record), time_s if record.process == process else -math.inf)
        process = record.process
        yield time_s, record, line
