"""Reduces an oracle's logits to what a deployment tells of its own."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray


def summarise(logits: Iterable[NDArray[np.float32]], answer: Sequence[int], top_count: int) -> list[list[float]]:
    """`logits` has a row for each token of the answer. The result is as in `Scores.logprobs`."""
    summaries = []
    for row, token in zip(logits, answer, strict=True):
        shifted = row.astype(np.float64) - row.max()
        logprobs = shifted - np.log(np.exp(shifted).sum())
        summaries.append([float(logprobs[token]), *np.sort(logprobs)[::-1][:top_count].tolist()])
    return summaries
