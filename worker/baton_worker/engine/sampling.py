"""Turns logits into tokens, on the last slice, knowing only what the rows say.

A draw is a race: each token's weight is divided by exponential noise that depends only on the seed and the position,
and the largest wins. So a rounding error in the logits changes a draw only when two racers nearly tie. (A walk along
the cumulative distribution would be thrown by the sum of the errors of every token before it.) Groups of tokens race
first and then the winner's members, which is as exact and needs a hundredth of the noise.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from baton_contract.worker_pb2 import Row, Sample, Sampling
from baton_worker.engine.backend import Floats
from baton_worker.engine.grammar.guide import Alphabet, Guide, Stuck

# Tokens this many nats below the best are never drawn. A quarter of a million of them weigh under 4e-6.
_NEGLIGIBLE_NATS = np.float32(25)
# A lower temperature would overflow float32, and this one already leaves only the best token.
_COLDEST = 1e-12
_GROUPS = 512

NOT_FINITE = (
    "The model computed logits that are not finite numbers, so no token was drawn. "
    "Its weights are probably damaged: fetch it and import it again."
)


@dataclass
class _History:
    settings: Sampling = field(default_factory=Sampling)
    prompt_tokens: int = 0
    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    guide: Guide | None = None


class Sampler:
    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}
        self.alphabet: Alphabet | None = None  # it comes with an epoch's first grammar

    def fork(self, source: int, sequence: int, tokens: int) -> None:
        self._histories[sequence] = _History(tokens=self._histories[source].tokens[:tokens])

    def keep(self, sequence: int) -> None:
        self._histories[sequence].guide = None

    def free(self, sequence: int) -> None:
        del self._histories[sequence]

    def sample(self, rows: Sequence[Row], logits: Floats) -> list[Sample]:
        """`logits` is [outputs of all rows, vocabulary], and is overwritten."""
        samples: list[Sample] = []
        for row in rows:
            if row.HasField("sampling"):
                history = self._histories.setdefault(row.sequence, _History())
                history.settings.CopyFrom(row.sampling)  # a reference would keep the whole step alive
                history.prompt_tokens = row.prompt_tokens
                if row.grammar:
                    assert self.alphabet
                    history.guide = Guide(row.grammar, self.alphabet)
            history = self._histories[row.sequence]
            history.tokens[row.start :] = array("I", row.tokens)
            own, logits = logits[: row.outputs], logits[row.outputs :]
            if row.failure:
                samples += [Sample(sequence=row.sequence, failure=row.failure)] if row.outputs else []
                continue
            if row.scored:
                samples += (_score(scores, token, row, history) for scores, token in zip(own, row.scored, strict=True))
                continue
            for position, scores in enumerate(own, len(history.tokens) - row.outputs + 1):
                before = np.frombuffer(history.tokens[:position], np.uint32)
                samples.append(sample := choose(scores, history.settings, before, history.prompt_tokens, history.guide))
                sample.sequence = row.sequence
                if sample.failure or [sample.token] != history.tokens[position : position + 1].tolist():
                    break  # the row's next token was a wrong guess, and what follows it means nothing
        return samples


def choose(
    logits: Floats, settings: Sampling, before: NDArray[np.uint32], prompt_tokens: int, guide: Guide | None = None
) -> Sample:
    """Choose the token that follows `before`."""
    best = logits.max()
    if not np.isfinite(best):
        return Sample(failure=NOT_FINITE)
    logprobs = _logprobs(logits, best) if settings.HasField("top_logprobs") else None

    _penalise(logits, settings, before, prompt_tokens)
    token = _draw(logits, settings, [settings.seed, len(before)])
    try:
        if guide:
            guide.follow(before[prompt_tokens:])
        # Most draws are allowed anyway. A second, with new noise, gives each allowed token its share of the rest.
        if guide and not guide.allows(token):
            allowed = guide.allowed()
            if not np.isfinite(logits[allowed].max()):
                return Sample(failure=NOT_FINITE)
            token = int(allowed[_draw(logits[allowed], settings, [settings.seed, len(before), 1])])
    except Stuck as reason:
        return Sample(failure=f"The answer could not be kept to its schema: {reason}. Simplify the schema.")
    return Sample(token=token) if logprobs is None else _with_logprobs(token, logprobs, settings)


def _score(logits: Floats, token: int, row: Row, history: _History) -> Sample:
    best = logits.max()
    if np.isfinite(best):
        sample = _with_logprobs(token, _logprobs(logits, best), history.settings)
    else:
        sample = Sample(failure=NOT_FINITE)
    sample.sequence = row.sequence
    return sample


def _logprobs(logits: Floats, best: np.float32) -> Floats:
    logprobs = logits - best
    logprobs -= np.log(np.exp(logprobs).sum())
    return logprobs


def _with_logprobs(token: int, logprobs: Floats, settings: Sampling) -> Sample:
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
    if biases := settings.logit_bias:
        tokens = np.fromiter(biases, np.uint32)
        logits[tokens] += [biases[token] for token in tokens.tolist()]


def _draw(logits: Floats, settings: Sampling, entropy: list[int]) -> int:
    """From the tokens that pass top-k, top-p and min-p, in that order as in transformers.

    Sorting a vocabulary for top-p takes milliseconds. So a token is drawn first, and if those heavier than it already
    weigh `top_p` it is drawn again from among them.
    """
    if settings.temperature == 0:
        return int(logits.argmax())
    weights = _weights(logits, settings)
    table = weights.reshape(-1, _GROUPS)  # a column is a group
    masses = table.sum(axis=0)
    nucleus = settings.top_p * masses.sum(dtype=np.float64) if settings.HasField("top_p") else np.inf
    if settings.min_p:
        weights *= weights >= settings.min_p
        masses = table.sum(axis=0)
    if nucleus <= 1:
        return int(weights.argmax())
    noise = np.random.default_rng(entropy)
    while True:
        group = int((masses / noise.standard_exponential(_GROUPS)).argmax())
        token = int((table[:, group] / noise.standard_exponential(len(table))).argmax()) * _GROUPS + group
        if not settings.HasField("top_p") or settings.top_p >= 1 or weights[token] == 1:
            return token
        weights *= weights > weights[token]
        masses = table.sum(axis=0)
        if masses.sum(dtype=np.float64) < nucleus:
            return token


def _weights(logits: Floats, settings: Sampling) -> Floats:
    """The best token's is 1, and those outside top-k have none. Zeros pad them to a multiple of `_GROUPS`."""
    weights = np.zeros(len(logits) + -len(logits) % _GROUPS, np.float32)
    scores = np.subtract(logits, logits.max(), out=weights[: len(logits)])
    scores *= np.float32(1 / max(settings.temperature, _COLDEST))
    floor = -_NEGLIGIBLE_NATS
    if 0 < settings.top_k < len(logits):
        floor = max(floor, np.partition(scores, -settings.top_k)[-settings.top_k])
    allowed = scores >= floor
    np.exp(np.maximum(scores, floor, out=scores), out=scores)
    scores *= allowed
    return weights


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    count = min(count, len(values))
    if count == 0:
        return np.empty(0, np.intp)
    chosen = np.argpartition(values, -count)[-count:]
    return chosen[np.lexsort((chosen, -values[chosen]))]
