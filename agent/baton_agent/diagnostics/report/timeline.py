"""Merges the nodes' records into one timeline, holding one record of each at a time."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

from pydantic import TypeAdapter

from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import KINDS
from baton_agent.diagnostics.report.clocks import Clocks

type Entry = tuple[float, Record, bytes]  # the corrected time, the record, and its line

_KIND_START = len(b'{"kind":"')


def merged(nodes: Iterable[Iterable[bytes]], clocks: Clocks) -> Iterator[Entry]:
    """Each node's lines come in its own order, which the timeline keeps."""
    return heapq.merge(*(_corrected(lines, clocks) for lines in nodes), key=itemgetter(0))


def _corrected(lines: Iterable[bytes], clocks: Clocks) -> Iterator[Entry]:
    process, time_s = "", -math.inf
    for line in lines:
        try:
            record = _reader(line[_KIND_START : line.index(b'"', _KIND_START)])(line)
        except (ValueError, KeyError):
            try:
                record = Record.parse(line)  # as during an upgrade, from another release
            except ValueError:
                continue  # it counts among the events that were lost
        # A better sample of the clock must not put an event before the last of the same process.
        if (corrected_s := clocks.time_s(record)) > time_s or record.process != process:
            process, time_s = record.process, corrected_s
        yield time_s, record, line


@functools.cache
def _reader(kind: bytes) -> Callable[[bytes], Record]:
    """`Record.parse` for one kind. It runs no Python, which saves a large bundle seconds."""
    typed = dataclasses.make_dataclass(
        "Typed", [("event", KINDS[kind.decode()])], bases=(Record,), frozen=True, slots=True
    )
    return TypeAdapter(typed).validator.validate_json
