"""Puts changed weights back into the type that their file holds."""

import numpy as np
import torch
from torch import Tensor


class Rounder:
    """Rounds up or down at random, so that each value is right on average. The same calls give the same results.

    Fine-tuning moves many weights by less than half a step of a 16-bit type. Rounding to the nearest would put all of
    those back where they were, and much of what was learnt with them.
    """

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def round(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """`values` are float32. One that `dtype` holds exactly stays as it is."""
        # The bits that will be dropped carry into the last that is kept, with a chance in proportion to their value.
        step = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
        bits = torch.from_numpy(self._generator.integers(step, size=values.shape, dtype=np.int32))
        rounded = bits.add_(values.view(torch.int32)).bitwise_and_(-step).view(torch.float32)
        # A carry could make a number of a NaN.
        return values.where(values.isnan(), rounded).to(dtype)
