"""How long a node that has gone is waited for, in case it is only rebooting. Pure.

Nobody can tell a reboot from a loss. So the wait lasts as long as the copying that it would save, and no longer than
a reboot: a node that returns meanwhile was the quicker way, and one that does not has at most doubled the outage.
"""

from collections.abc import Iterable, Mapping

from baton_agent.coordinator.plan import Plan
from baton_agent.models.catalogue import Holding

REBOOT_S = 300.0
"""A server's firmware can take three or four minutes to test its memory and its cards."""
RESTART_S = 10.0
"""Not even the service alone is back sooner, so a copy this short is made at once."""
USUAL_BYTES_PER_S = 100e6
"""Gigabit Ethernet. It stands in until some node has timed a copy."""


def wait_s(copy_s: float) -> float:
    return min(copy_s, REBOOT_S) if copy_s > RESTART_S else 0.0


def bytes_per_s(own: float | None, others: Iterable[float | None] = ()) -> float:
    """A node that has timed no copy is presumed as slow as the slowest that has."""
    return own or min(filter(None, others), default=USUAL_BYTES_PER_S)


def copy_s(old: Plan, new: Plan, holdings: Mapping[str, Holding], rates: Mapping[str, float | None]) -> float:
    """The time to fetch the layers that `new` moves to nodes which lack them. All nodes fetch at once."""
    times_s = [0.0]
    for node in (node for node in new.nodes if not holdings[node].whole):
        has = {*holdings[node].layers, *(layer for part in old.on(node) for layer in part.layers)}
        shares = (part.total.weights_bytes * len({*part.layers} - has) / len(part.layers) for part in new.on(node))
        times_s.append(sum(shares) / bytes_per_s(rates[node], rates.values()))
    return max(times_s)
