"""The envelope in which an event is stored and sent, as a line of JSON."""

import functools
import json
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json

from baton_agent.diagnostics.events import KINDS, Event, Unknown

_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=vars)


@dataclass(frozen=True, slots=True)
class Record:
    """An event in its envelope. `process` and `sequence` identify it."""

    run: str  # as the operator gave it, or else the id of the cluster's first node
    node: str  # the id, which a node has before it joins
    name: str
    process: str  # random, for one life of one agent
    sequence: int  # from 1, within the process. A gap means that events were dropped
    wall_s: float  # by that node's clock
    monotonic_s: float
    event: Event

    def line(self) -> bytes:
        envelope = {"kind": self.event.kind} | {name: getattr(self, name) for name in self.__slots__}
        return _ENCODER.encode(envelope).encode(errors="replace") + b"\n"  # a path may hold a lone surrogate

    @staticmethod
    def parse(line: bytes) -> "Record":
        """Raises ValueError for anything but a whole record. Fields that another release has added are left out."""
        try:
            fields = from_json(line, allow_inf_nan=False)
            fields["event"] = _event(fields["kind"], fields["event"])
            return Record(*_FIELDS(fields))
        except (KeyError, TypeError) as error:
            raise ValueError("not a record") from error


_FIELDS = itemgetter(*Record.__match_args__)


def _event(kind: str, fields: object) -> Event:
    try:
        event: Event = _adapter(kind).validate_python(fields)
    except (KeyError, ValueError):
        event = _adapter(Unknown.kind).validate_python({"sent_as": kind, "fields": fields})
    return event


@functools.cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(KINDS[kind])
