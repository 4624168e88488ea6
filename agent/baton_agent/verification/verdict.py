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


# Each is well above the rounding that right deployments have shown, and below what two swapped layers cause.
_TOLERANCES = {
    Arithmetic.FLOAT32: Errors(median=5e-4, largest=5e-3),
    Arithmetic.HALF: Errors(median=0.04, largest=0.3),
    Arithmetic.QUANTISED: Errors(median=0.2, largest=1.5),
}
# Where two experts nearly tie, rounding alone chooses between them. That token moves far, and later ones a little.
_TOLERANCES_WITH_EXPERTS = {
    Arithmetic.FLOAT32: Errors(median=0.02, largest=1.5),
    Arithmetic.HALF: Errors(median=0.1, largest=2.0),
    Arithmetic.QUANTISED: Errors(median=0.3, largest=3.0),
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
    """A token's error is the mean over its own logprob and the largest ones.

    Those are compared by rank, so a near-tie that falls the other way is no error.
    """
    errors = []
    for served, right in zip(reply.logprobs, expected, strict=True):
        error = statistics.fmean(abs(one - other) for one, other in zip(served, right, strict=True))
        # To overtake the best token, another has to move half the way, and so has the best.
        overtaking = (right[1] - right[0]) / 2 if reply.is_greedy else 0
        errors.append(max(error, overtaking) if math.isfinite(error) else math.inf)
    return errors
