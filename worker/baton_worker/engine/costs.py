"""How long a decoding step takes, by its number of tokens, learnt from the steps themselves. Pure."""

import math

import numpy as np
from numpy.typing import NDArray

_KNOT_TOKENS = np.array([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256])
# Until it is measured: each further token adds a twelfth of a lone one's time.
_ASSUMED = np.log1p((_KNOT_TOKENS - 1) / 12)
# [tokens, knots]: how much each knot counts at each size.
_BLENDS = np.stack([np.interp(range(_KNOT_TOKENS[-1] + 1), _KNOT_TOKENS, knot) for knot in np.eye(len(_KNOT_TOKENS))]).T
_LEARNING_RATE = 0.3
# So that a size that once looked slow is tried again.
_FORGETTING_RATE = 0.001
# A step that something else delayed counts as no more than this much slower, in nats.
_LARGEST_SURPRISE = 0.4


class StepCosts:
    """The time also drifts with the context and the host's load, so sizes are compared only in consecutive steps."""

    def __init__(self) -> None:
        self._shape: NDArray[np.float64] = _ASSUMED.copy()  # log of the time at each knot, less a constant
        self._last: tuple[int, float] | None = None  # tokens, and log of the time
        self._level: float | None = None

    def seconds(self) -> NDArray[np.float64] | None:
        """By number of tokens. None until a step has been timed."""
        return None if self._level is None else np.exp(np.maximum.accumulate(_BLENDS @ self._shape) + self._level)

    def record(self, tokens: int, elapsed_s: float) -> None:
        if elapsed_s <= 0:
            return
        log_s = math.log(elapsed_s)
        if self._last and self._last[0] != tokens:
            change = _BLENDS[tokens] - _BLENDS[self._last[0]]
            surprise = np.clip(log_s - self._last[1] - change @ self._shape, -_LARGEST_SURPRISE, _LARGEST_SURPRISE)
            self._shape += _LEARNING_RATE * surprise * change / (change @ change + 0.5)
        self._shape += _FORGETTING_RATE * (_ASSUMED - self._shape)
        level = log_s - float(_BLENDS[tokens] @ self._shape)
        self._level = level if self._level is None else self._level + _LEARNING_RATE * (level - self._level)
        self._last = (tokens, log_s)
