"""Names that an earlier coordinator signed. Pure.

They leave the table, so they spread no further, and a coordinator that was cut off cannot outbid its successor with
high versions. But each node goes on acting on those that it had until the successor replaces them, so nothing stops.
"""

import json
from collections.abc import Iterable, Mapping

from baton_agent.membership.names import Entry

CARRIED = "carried/1"
"""The key under which a promoted coordinator lists the names that it has signed afresh."""
_VERSIONS_PER_TERM = 1_000_000


def awaited(earlier: Iterable[Entry], table: Mapping[str, Entry], term: int) -> dict[str, Entry]:
    """Those of the earlier names that the present coordinator may yet sign."""
    left = {entry.key: entry for entry in earlier if entry.value and entry.key not in table and entry.key != CARRIED}
    if term > 1 and CARRIED not in table:
        return left
    carried = json.loads(table[CARRIED].value or b"[]") if CARRIED in table else []
    return {key: left[key] for key in carried if key in left}


def listed(keys: Iterable[str]) -> bytes:
    return json.dumps(sorted(keys)).encode()


def next_version(known: Entry | None, term: int) -> int:
    """Each term starts high, so that a journal's reader finds a name's newest version across terms too."""
    return max(known.version if known else 0, (term - 1) * _VERSIONS_PER_TERM) + 1
