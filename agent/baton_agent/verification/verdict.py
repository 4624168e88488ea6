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


# Each is well above the rounding that right deployments have shown, and below what swapped layers cause.
_TOLERANCES = {
    Arithmetic.FLOAT32: Errors(median=5e-4, largest=5e-3),
    Arithmetic.HALF: Errors(median=0.04, largest=0.3),
    Arithmetic.QUANTISED: Errors(median=0.12, largest=1.0),
}
# Where two experts nearly tie, rounding alone chooses between them. That token moves far, and later ones a little.
_TOLERANCES_WITH_EXPERTS = {
    Arithmetic.FLOAT32: Errors(median=0.02, largest=1.5),
    Arithmetic.HALF: Errors(median=0.1, largest=2.0),
    Arithmetic.QUANTISED: Errors(median=0.2, largest=3.0),
}


# Quantised rounding differs threefold between models. These multiply what the oracle found for the one at hand.
_MARGINS = Errors(median=3.0, largest=4.0)
# Two swapped layers move the median little more than this, so to be within a looser tolerance proves nothing.
LOOSEST_MEDIAN = 1.0


def tolerance(scores: Scores) -> Errors:
    least = (_TOLERANCES_WITH_EXPERTS if scores.has_experts else _TOLERANCES)[scores.arithmetic]
    if scores.rounded_otherwise is None:
        return least
    answers = [list(map(_distance, *pair)) for pair in zip(scores.logprobs, scores.rounded_otherwise, strict=True)]
    median, largest = max(map(statistics.median, answers)), max(map(max, answers))
    if largest == math.inf:  # an oracle that gives no number must not excuse anything
        return least
    return Errors(max(least.median, _MARGINS.median * median), max(least.largest, _MARGINS.largest * largest))


def is_within(errors: Errors, allowed: Errors) -> bool:
    return errors.median <= allowed.median and errors.largest <= allowed.largest


def measure(cases: Sequence[Case], scores: Scores) -> list[Errors]:
    """One for each case. The scores are for all their replies, in order."""
    expected = iter(scores.logprobs)
    by_case = [[error for reply in case.replies for error in _by_token(reply, next(expected))] for case in cases]
    return [Errors(statistics.median(errors), max(errors)) for errors in by_case]


def _by_token(reply: Reply, expected: Sequence[Sequence[float]]) -> list[float]:
    # For another token to overtake the best, each of the two has to move half the way.
    return [
        max(_distance(served, right), (right[1] - right[0]) / 2 if reply.is_greedy else 0)
        for served, right in zip(reply.logprobs, expected, strict=True)
    ]


def _distance(one: Sequence[float], other: Sequence[float]) -> float:
    """The largest logprobs are compared by rank, so a near-tie that falls the other way is no error."""
    distance = statistics.fmean(abs(a - b) for a, b in zip(one, other, strict=True))
    return distance if math.isfinite(distance) else math.inf
