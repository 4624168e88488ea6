"""Which records a reader wants."""

import re
from dataclasses import dataclass

from pydantic_core import from_json

from baton_agent.replica_names import deployment_of

# For each of a node's latest processes, the last of its records that is held, or was read. A node's records always
# travel in order, so these stand for all that came before.
type Marks = dict[str, int]

MOST_MARKS = 256

# Every stored line was written by `Record.line`, so its envelope can be read without parsing it.
_PLACE = re.compile(rb'"process":"(\w+)","sequence":(\d+),')
_KIND = slice(len(b'{"kind":"'), 64)


@dataclass(frozen=True)
class Query:
    node: str | None = None  # a name or an id
    kinds: tuple[str, ...] = ()  # none means all
    without: tuple[str, ...] = ()
    source: str | None = None  # of log lines. A deployment's name stands for all of its workers
    run: str | None = None
    latest: int | None = None  # of each node's
    follow: bool = False

    def wants_node(self, identifier: str, name: str) -> bool:
        return self.node is None or self.node.lower() in (identifier, name.lower())

    def wants(self, line: bytes) -> bool:
        if self.kinds or self.without:
            kind = line[_KIND].partition(b'"')[0].decode(errors="replace")
            if kind in self.without or (self.kinds and kind not in self.kinds):
                return False
        if self.run is None and self.source is None:
            return True
        try:
            fields = from_json(line)
        except ValueError:
            return False
        source = fields["event"].get("source", "").lower()
        replica = source.rpartition(".layers-")[0]
        return self.run in (None, fields["run"]) and (
            self.source is None or self.source.lower() in (source, replica, deployment_of(replica))
        )


def place(line: bytes) -> tuple[str, int] | None:
    """A record's process and sequence. None for a line that is no record."""
    found = _PLACE.search(line)
    return (found[1].decode(), int(found[2])) if found else None


def are_sound(marks: Marks) -> bool:
    return len(marks) <= MOST_MARKS and all(len(process) == 16 and 0 <= marks[process] < 1 << 53 for process in marks)


def covers(marks: Marks, line: bytes) -> bool:
    found = place(line)
    return found is not None and found[1] <= marks.get(found[0], 0)


def advance(marks: Marks, process: str, sequence: int) -> bool:
    """Whether the record is new."""
    if sequence <= marks.get(process, 0):
        return False
    marks[process] = sequence
    if len(marks) > MOST_MARKS:
        del marks[next(iter(marks))]
    return True
