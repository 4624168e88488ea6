"""Guesses with a small model, which has a cache and a pool of its own."""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import replace

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, LoadRequest, Sampling, Step, StepResult
from baton_worker.engine.backend import Loaded, ModelError
from baton_worker.engine.guesses import Guess, Records
from baton_worker.engine.pool import Pool, Sequence

# The chance that the model draws the draft's token, by the draft's own probability for it, until experience says.
_CHANCES = {0.0: 0.3, 0.15: 0.4, 0.3: 0.55, 0.5: 0.7, 0.7: 0.85, 0.9: 0.95}
_COMPARED_TOKENS = 1000
# Models of one family differ in a few control tokens.
_MOST_DIFFERING = 0.05


def shared_tokens(model: Loaded, draft: Loaded) -> int:
    """How many ids both have. Raises ModelError if the draft cannot guess for the model."""
    assert model.tokenizer and draft.tokenizer
    if not (model.keeps_history and draft.keeps_history):
        raise ModelError(
            "A model whose cache cannot be rewound can neither have a draft nor be one. Leave out --draft."
        )
    size = min(model.tokenizer.vocabulary.size, draft.tokenizer.vocabulary.size)
    tokens = range(0, size, 1 + size // _COMPARED_TOKENS)
    differing = sum(model.tokenizer.spelling(token) != draft.tokenizer.spelling(token) for token in tokens)
    if differing > _MOST_DIFFERING * len(tokens):
        raise ModelError(
            "The draft has another vocabulary than the model, so it could never guess right. "
            "Give --draft a small model of the same family."
        )
    return size


class Drafter:
    """Lasts for one epoch. It draws with a request's own seed and settings, so it often meets the model's draw."""

    def __init__(self, settings: LoadRequest, token_count: int, run: Callable[[Step], Awaitable[StepResult]]) -> None:
        self._pool = Pool(settings, keeps_history=True)
        self._context_tokens = settings.context_tokens
        self._parallel = settings.parallel
        self._token_count = token_count
        self._run = run
        self._records = Records(_CHANCES)

    def keep_only(self, sequence_ids: Collection[int]) -> None:
        for ended in self._pool.open_sequences().difference(sequence_ids):
            self._pool.keep(ended)

    async def extend(self, chains: Mapping[Sequence, list[Guess]]) -> tuple[dict[int, Guess], bool]:
        """One step: a further guess by sequence id, and whether it also had to catch up with a prompt."""
        opened = [sequence for sequence, chain in chains.items() if self._make_room(sequence, len(chain))]
        rows, room = [], int(MAX_STEP_TOKENS)
        for sequence in opened:
            if chain := chains[sequence]:
                start, lacking = len(sequence.tokens) + len(chain) - 1, [chain[-1].token]
            else:
                start = self._pool.cached(sequence)
                lacking = sequence.tokens[start : start + room + 1]
            if room and max(lacking) < self._token_count:
                rows.append(
                    self._pool.row(self._as_drafted(sequence), start, lacking[:room], int(len(lacking) <= room))
                )
                room -= len(rows[-1].tokens)
        result = await self._run(Step(orders=self._pool.take_orders(), rows=rows))
        guesses = {
            sample.sequence: Guess(sample.token, self._records.at(math.exp(sample.logprob)))
            for sample in result.samples
            if not sample.failure and sample.token < self._token_count
        }
        # After a chain that was all right, the draft lacks its last guess and the model's own token.
        return guesses, any(len(row.tokens) > 2 for row in rows)

    def _make_room(self, sequence: Sequence, guessed: int) -> bool:
        tokens, opened = len(sequence.tokens) + guessed, self._pool.open_sequences()
        if tokens > self._context_tokens:
            return False
        is_open = sequence.id in opened or (
            len(opened) < self._parallel and self._pool.open(sequence, self._pool.longest_prefix(sequence))
        )
        return is_open and self._pool.reserve(sequence, tokens)

    def _as_drafted(self, sequence: Sequence) -> Sequence:
        """With no grammar: that would be compiled twice, and a guess that breaks it is only a wrong guess.

        With no adapter either, since that is the model's.
        """
        sampling = Sampling()
        sampling.CopyFrom(sequence.sampling)
        sampling.top_logprobs = 0
        for token in [token for token in sampling.logit_bias if token >= self._token_count]:
            del sampling.logit_bias[token]
        return replace(sequence, sampling=sampling, grammar="", adapter="")
