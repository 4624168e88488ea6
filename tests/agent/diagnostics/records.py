"""Records made to order, stored and read back."""

from itertools import batched

from baton_agent.diagnostics.envelope import Record
from baton_agent.diagnostics.events import Logged
from baton_agent.diagnostics.query import Query
from baton_agent.diagnostics.shelf import Shelf, parsed
from baton_agent.diagnostics.store import OWN_LIMITS

NODE, OTHER = "a" * 16, "b" * 16


def record(sequence, process=1, node=NODE, text="", event=None):
    event = event or Logged("agent", "info", text)
    return Record("run", node, f"node-{node[0]}", f"{process:016x}", sequence, 1e9 + sequence, float(sequence), event)


def line(*arguments, **fields):
    return record(*arguments, **fields).line()


def own_records(folder):
    """What a node's own journal holds."""
    return parsed(Shelf(folder, OWN_LIMITS).read({}, Query())[1])


def add_records(store, node, records):
    for batch in batched(records, 1000):
        store.append(node, [each.line() for each in batch])


def is_whole(records):
    """Whether each process's records are there from its first, in order, and once."""
    counts = {}
    for each in records:
        counts[each.process] = counts.get(each.process, 0) + 1
        if each.sequence != counts[each.process]:
            return False
    return bool(counts)
