"""Whether a deployment's logprobs are near enough to the oracle's. Pure."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from baton_agent.verification.trial import Case, Reply
from baton_contract.comparison import Arithmetic, Scores


@dataclass(frozen=True)
class Errors:
    """In nats, over the tokens of some answers."""

    median: float
    largest: float


_TOLERANCES = {
    Arithmetic.FLOAT32: Errors(median=1e-3, largest=5e-3),
    Arithmetic.HALF: Errors(median=0.05, largest=0.3),
    Arithmetic.QUANTISED: Errors(median=0.3, largest=1.5),
}
# Where two experts nearly tie, rounding alone chooses between them. That token moves far, and later ones a little.
_TOLERANCES_WITH_EXPERTS = {
    Arithmetic.FLOAT32: Errors(median=0.02, largest=1.5),
    Arithmetic.HALF: Errors(median=0.15, largest=3.0),
    Arithmetic.QUANTISED: Errors(median=0.4, largest=4.0),
}


def tolerance(scores: Scores) -> Errors:
    return (_TOLERANCES_WITH_EXPERTS if scores.has_experts else _TOLERANCES)[scores.arithmetic]


def is_within(errors: Errors, allowed: Errors) -> bool:
    return errors.median <= allowed.median and errors.largest <= allowed.largest


def measure(cases: Sequence[Case], scores: Scores) -> list[Errors]:
    """One for each case. The scores are for all their replies, in order."""
    expected = iter(scores.logprobs)
    by_case = [[error for reply in case.replies for error in _by_token(reply, next(expected))] for case in cases]
    return [Errors(statistics.median(errors), max(errors)) for errors in by_case]


def _by_token(reply: Reply, expected: Sequence[Sequence[float]]) -> list[float]:
    """The likeliest tokens are compared by rank, so a near-tie that falls the other way is no error."""
    errors = []
    for served, right in zip(reply.logprobs, expected, strict=True):
        gaps = [abs(one - other) for one, other in zip(served, right, strict=True)]
        if reply.is_greedy:  # to overtake the best token, each of the two has to move half the way
            gaps.append((right[1] - right[0]) / 2)
        errors.append(max(gaps) if all(map(math.isfinite, gaps)) else math.inf)
    return errors
