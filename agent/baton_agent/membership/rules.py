"""The precedence rule and the timeouts, as formulas."""

import math
import statistics
from typing import NamedTuple

from baton_agent.membership.effects import State

ROUND_S = 0.5
GOSSIP_INTERVAL_S = 0.2
FANOUT = 3
PROBE_ATTEMPTS = 3
MAX_AWARENESS = 7
CONFIRMATIONS = 2
# The mesh drops everything for up to this long while it reroutes or reopens a session.
OUTAGE_S = 4.0
# How long a member of the roster has to make itself heard.
UNHEARD_S = 10.0

RANKS = {state: rank for rank, state in enumerate(State)}

_SAMPLES = 5
_LONGEST_SAMPLE_S = 10.0
# Hosts that are saturated by inference deschedule their agents for about this long.
_SHORTEST_TIMEOUT_S = 0.3


def supersedes(incarnation: int, state: State, known_incarnation: int, known_state: State) -> bool:
    """The precedence rule. Only a member raises its own incarnation, so only it can clear an accusation."""
    if incarnation != known_incarnation:
        return incarnation > known_incarnation
    return RANKS[state] > RANKS[known_state]


def retransmissions(cluster_size: int) -> int:
    return 4 * math.ceil(math.log10(cluster_size + 1))


def suspicion_s(timeout_s: float, confirmations: int, witnesses: int, condemned: bool) -> float:
    """How long a suspect may leave our probes unanswered. Every result outlasts an outage of the mesh.

    `confirmations` counts accusers besides the first, `witnesses` the other members that could accuse, and
    `condemned` says that another member has already declared it dead.
    """
    if condemned:
        return OUTAGE_S + 2 * timeout_s
    expected = min(CONFIRMATIONS, witnesses)
    doubt = 1 - math.log(confirmations + 1) / math.log(expected + 1) if confirmations < expected else 0.0
    return OUTAGE_S + (5 + 7 * doubt) * timeout_s


class RoundTrip(NamedTuple):
    """The median of the last few round trips, which follows a slower path but ignores a stray sample."""

    samples_s: tuple[float, ...] = ()
    sampled_at_s: float = -math.inf
    smoothed_s: float | None = None
    timeout_s: float = 1.0

    def after(self, sent_s: float, now_s: float) -> "RoundTrip":
        # Replies that were in flight together make one sample, the shortest. So a whole backlog counts once.
        if sent_s < self.sampled_at_s:
            samples_s = (*self.samples_s[:-1], min(now_s - sent_s, self.samples_s[-1]))
            sampled_at_s = self.sampled_at_s
        else:
            samples_s = (*self.samples_s[1 - _SAMPLES :], min(now_s - sent_s, _LONGEST_SAMPLE_S))
            sampled_at_s = now_s
        smoothed_s = statistics.median_low(samples_s)
        return RoundTrip(samples_s, sampled_at_s, smoothed_s, max(_SHORTEST_TIMEOUT_S, 1.5 * smoothed_s))
