"""How long a decoding step takes, by its number of tokens, learnt from the steps themselves. Pure.

The log of a step's time is a sum of terms: a level, which drifts with the context and the host's load; one for each
doubling of the tokens; and one for each small size, since kernels work on tiles of rows and a step can cost as much as
a longer one. A Kalman filter follows them.
"""

import math

import numpy as np
from numpy.typing import NDArray

from baton_contract.worker_pb2 import MAX_STEP_TOKENS

_DOUBLINGS = np.arange(math.ceil(math.log2(MAX_STEP_TOKENS)))
_SMALL_SIZES = 32
_LOG_SIZES = np.log2(np.arange(MAX_STEP_TOKENS + 1).clip(1))[:, None]
# [tokens, terms]: how much each term counts at each size.
_SHARES = np.hstack(
    [np.ones_like(_LOG_SIZES), (_LOG_SIZES - _DOUBLINGS).clip(0, 1), np.eye(len(_LOG_SIZES), _SMALL_SIZES, -2)]
)
# Until it is measured, each further token adds a twelfth of a lone one's time.
_ASSUMED = np.concatenate([[0], np.diff(np.log(11 + 2.0 ** np.arange(len(_DOUBLINGS) + 1))), np.zeros(_SMALL_SIZES)])
# Variances: of those assumptions, of one step's time, and of the level from one step to the next.
_DOUBTS = np.diag([0.0] + [0.25**2] * len(_DOUBLINGS) + [0.1**2] * _SMALL_SIZES)
_NOISE = 0.08**2
_DRIFT = 0.03**2
# So that a size that once looked slow is tried again.
_FORGETTING_RATE = 0.0005


class StepCosts:
    def __init__(self) -> None:
        self._terms: NDArray[np.float64] = _ASSUMED.copy()
        self._covariance = _DOUBTS.copy()
        self._is_timed = False

    def seconds(self) -> NDArray[np.float64] | None:
        """By number of tokens. None until a step has been timed."""
        return np.exp(_SHARES @ self._terms) if self._is_timed else None

    def record(self, tokens: int, elapsed_s: float) -> None:
        if elapsed_s <= 0:
            return
        self._terms[1:] += _FORGETTING_RATE * (_ASSUMED - self._terms)[1:]
        self._covariance += 2 * _FORGETTING_RATE * (_DOUBTS - self._covariance)
        shares = _SHARES[tokens]
        surprise = math.log(elapsed_s) - shares @ self._terms
        # What is far beyond belief is put down to the level: something else ran, or a long request began.
        is_odd = not self._is_timed or surprise**2 > 9 * (shares @ self._covariance @ shares + _NOISE)
        self._covariance[0, 0] += 100.0 if is_odd else _DRIFT
        spread = self._covariance @ shares
        gain = spread / (shares @ spread + _NOISE)
        self._terms += gain * surprise
        self._covariance -= np.outer(gain, spread)
        self._is_timed = True
