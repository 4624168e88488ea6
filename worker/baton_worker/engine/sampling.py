"""Turns logits into tokens, on the last slice, knowing only what the rows say.

A draw is the largest of the scores plus Gumbel noise, and the noise is a hash of the seed, the position and the
token's id. So a rounding error in the logits changes a draw only when two noisy scores nearly tie. (A walk along the
cumulative distribution would be thrown by the sum of the errors of every token before it.)
"""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from baton_contract.worker_pb2 import Row, Sample, Sampling
from baton_worker.engine.backend import Floats

# Tokens this many nats below the best are never drawn. A quarter of a million of them weigh under 4e-6.
_NEGLIGIBLE_NATS = 25.0

NOT_FINITE = (
    "The model computed logits that are not finite numbers, so no token was drawn. "
    "Its weights are probably damaged: fetch it and import it again."
)


@dataclass
class _History:
    settings: Sampling
    prompt_tokens: int
    tokens: "array[int]" = field(default_factory=lambda: array("I"))


class Sampler:
    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}

    def free(self, sequence: int) -> None:
        del self._histories[sequence]

    def sample(self, rows: Sequence[Row], logits: Floats) -> list[Sample]:
        """`logits` is [outputs of all rows, vocabulary], and is overwritten."""
        samples: list[Sample] = []
        for row in rows:
            if row.HasField("sampling"):
                settings = Sampling()
                settings.CopyFrom(row.sampling)  # a reference would keep the whole step alive, hidden states and all
                self._histories[row.sequence] = _History(settings, row.prompt_tokens)
            history = self._histories[row.sequence]
            history.tokens[row.start :] = array("I", row.tokens)
            end = len(history.tokens)
            for position in range(end - row.outputs + 1, end + 1):
                before = np.frombuffer(history.tokens[:position], np.uint32)
                sample = choose(logits[len(samples)], history.settings, before, history.prompt_tokens)
                sample.sequence = row.sequence
                samples.append(sample)
        return samples


def choose(logits: Floats, settings: Sampling, before: NDArray[np.uint32], prompt_tokens: int) -> Sample:
    """Choose the token that follows `before`."""
    best = logits.max()
    if not np.isfinite(best):
        return Sample(failure=NOT_FINITE)
    logprobs = None
    if settings.HasField("top_logprobs"):
        logprobs = logits - best
        logprobs -= np.log(np.exp(logprobs).sum())

    _penalise(logits, settings, before, prompt_tokens)
    if settings.temperature == 0:
        token = int(logits.argmax())
    else:
        tokens, scores = candidates(logits, settings)
        token = int(tokens[(scores + _gumbel(settings.seed, len(before), tokens)).argmax()])

    if logprobs is None:
        return Sample(token=token)
    top = _largest(logprobs, settings.top_logprobs)
    return Sample(token=token, logprob=logprobs[token], top_tokens=top.tolist(), top_logprobs=logprobs[top].tolist())


def _penalise(logits: Floats, settings: Sampling, before: NDArray[np.uint32], prompt_tokens: int) -> None:
    """Repetition counts the prompt too, as in transformers. Presence and frequency count only the answer."""
    if factor := settings.repetition_penalty:
        seen = logits[before]
        logits[before] = np.where(seen > 0, seen / factor, seen * factor)
    if settings.presence_penalty or settings.frequency_penalty:
        tokens, counts = np.unique(before[prompt_tokens:], return_counts=True)
        logits[tokens] -= settings.presence_penalty + settings.frequency_penalty * counts


def candidates(logits: Floats, settings: Sampling) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The tokens that pass top-k, top-p and min-p, in that order as in transformers, with their scores in nats."""
    best = float(logits.max())
    floor = best - _NEGLIGIBLE_NATS * settings.temperature
    if 0 < settings.top_k < len(logits):
        floor = max(floor, float(np.partition(logits, -settings.top_k)[-settings.top_k]))
    tokens = np.flatnonzero(logits >= np.float64(floor))
    scores = (logits[tokens].astype(np.float64) - best) / settings.temperature

    lowest = math.log(settings.min_p) if settings.min_p else -math.inf
    if settings.HasField("top_p") and settings.top_p < 1:
        lowest = max(lowest, _nucleus_edge(scores, settings.top_p))
    kept = scores >= lowest
    return tokens[kept], scores[kept]


def _nucleus_edge(scores: NDArray[np.float64], top_p: float) -> float:
    """The lowest score among the fewest tokens that weigh `top_p` together."""
    total = np.exp(scores).sum()
    # Tokens below this weigh less than 1 - top_p between them, so they need not be sorted.
    too_light = min(0.0, math.log((1 - top_p) * total / len(scores)))
    ranked = np.sort(scores[scores >= too_light])[::-1]
    last = np.searchsorted(np.cumsum(np.exp(ranked)), top_p * total)
    return float(ranked[min(last, len(ranked) - 1)])


def _gumbel(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    """Output number `token` of a SplitMix64 generator that is keyed by the seed and the position."""
    key = np.random.SeedSequence(seed, spawn_key=(position,)).generate_state(1, np.uint64)
    bits = key + tokens.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return -np.log(-np.log(uniform))


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    chosen = np.argpartition(values, -count)[-count:]
    return chosen[np.lexsort((chosen, -values[chosen]))]
