"""Records made to order."""

from baton_agent.diagnostics.events import Logged, Record

NODE, OTHER = "a" * 16, "b" * 16


def record(sequence, process=1, node=NODE, text="", event=None):
    event = event or Logged("agent", "info", text)
    return Record("run", node, f"node-{node[0]}", f"{process:016x}", sequence, 1e9 + sequence, float(sequence), event)


def line(*arguments, **fields):
    return record(*arguments, **fields).line()


def is_whole(records):
    """Whether each process's records are there from its first, in order, and once."""
    counts = {}
    for each in records:
        counts[each.process] = counts.get(each.process, 0) + 1
        if each.sequence != counts[each.process]:
            return False
    return bool(counts)
