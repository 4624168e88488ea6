"""Decides how many tokens to guess ahead in each step.

A row checks its guesses by drawing each token as it would have anyway, so guessing changes speed and nothing else.
Guesses are sent only where their chances and the measured cost of a longer step promise more tokens a second. In case
those promises are false, an account is kept of the time won and lost, and guessing stops while it is overdrawn.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from baton_contract.worker_pb2 import MAX_GUESSED_TOKENS, Step
from baton_worker.engine.costs import StepCosts
from baton_worker.engine.draft import Drafter
from baton_worker.engine.guesses import Guess, Lookup, Record, chances, learn
from baton_worker.engine.pool import Sequence

type Seconds = NDArray[np.float64]  # what a step takes, by its number of tokens
type Chains = dict[Sequence, list[Guess]]

# The account is in steps of one token. It gains this share of all the time that steps take.
_ALLOWANCE = 0.01
_OPENING_STEPS = 10.0
_MOST_STEPS = 200.0
_LEAST_GAIN = 1.02
# A lookup that promises this many tokens is better than the draft, which takes time.
_GOOD_LOOKUP_TOKENS = 2.0
_ASSUMED_DRAFT_CHANCE = 0.7


@dataclass
class _Stream:
    lookup: Lookup = field(default_factory=Lookup)
    # What the draft took to compute its prompt, which the answer has until its end to pay back.
    lent_steps: float = 0.0
    # Since its last step: every chain that was made, sent or not.
    looked_up: list[Guess] = field(default_factory=list)
    drafted: list[Guess] = field(default_factory=list)


def worth_checking(chains: Mapping[Sequence, list[Guess]], seconds: Seconds) -> dict[int, list[int]]:
    """The likeliest guesses, as many as give the most tokens a second, by sequence id."""
    streams = len(chains)
    offers = [
        (chance, sequence.id, guess.token)
        for sequence, chain in chains.items()
        for chance, guess in zip(chances(chain), chain, strict=True)
    ]
    offers.sort(key=lambda offer: -offer[0])  # stable, so a chain stays in order
    best_rate, best_count, expected = _LEAST_GAIN * streams / seconds[streams], 0, float(streams)
    for count, (chance, _, _) in enumerate(offers[: min(MAX_GUESSED_TOKENS, len(seconds) - 1 - streams)], 1):
        expected += chance
        if expected / seconds[streams + count] > best_rate:
            best_rate, best_count = expected / seconds[streams + count], count
    chosen: dict[int, list[int]] = {}
    for _, sequence_id, token in offers[:best_count]:
        chosen.setdefault(sequence_id, []).append(token)
    return chosen


class Speculator:
    """Lasts for one epoch."""

    def __init__(self, drafter: Drafter | None, clock: Callable[[], float] = time.perf_counter) -> None:
        self._drafter = drafter
        self._clock = clock
        self._costs = StepCosts()
        self._streams: dict[int, _Stream] = {}
        self._account = _OPENING_STEPS
        self._draft_record = Record(_ASSUMED_DRAFT_CHANCE)
        self._draft_step_s = 0.0
        # Loans that answers ended without repaying. They stop only the draft, since lookups did not run them up.
        self._draft_debt = 0.0

    def forget(self, sequence: Sequence) -> None:
        if stream := self._streams.pop(sequence.id, None):
            unpaid = min(stream.lent_steps, max(0.0, _OPENING_STEPS - self._account))
            self._account += unpaid
            self._draft_debt += unpaid

    async def guess(self, sequences: list[Sequence]) -> dict[int, list[int]]:
        """Tokens to follow each of the next step's streams, by sequence id."""
        is_overdrawn = self._account + sum(stream.lent_steps for stream in self._streams.values()) <= 0
        if not sequences or is_overdrawn or (seconds := self._costs.seconds()) is None:
            return {}
        streams = {sequence: self._streams.setdefault(sequence.id, _Stream()) for sequence in sequences}
        for sequence, stream in streams.items():
            stream.looked_up, stream.drafted = stream.lookup.guess(sequence.tokens, _room(sequence)), []
        if self._drafter and self._draft_debt < _OPENING_STEPS:
            await self._draft(self._drafter, streams, seconds)
        chains = {
            sequence: max(stream.drafted, stream.looked_up, key=lambda chain: sum(chances(chain)))
            for sequence, stream in streams.items()
        }
        return worth_checking(chains, seconds)

    def returned(self, step: Step, drawn: Mapping[int, list[int]], elapsed_s: float) -> None:
        """`drawn` has the step's tokens, by sequence id."""
        for sequence_id, tokens in drawn.items():
            if stream := self._streams.get(sequence_id):
                learn(stream.looked_up, tokens)
                learn(stream.drafted, tokens)
                learn([Guess(guess.token, self._draft_record) for guess in stream.drafted], tokens)
                stream.looked_up, stream.drafted = [], []
        streams, checked = len(step.rows), sum(len(row.tokens) for row in step.rows)
        has_only_streams = streams and checked == sum(row.outputs for row in step.rows if not row.scored)
        if has_only_streams:
            self._costs.record(checked, elapsed_s)
        if (seconds := self._costs.seconds()) is None:
            return
        won_s = _ALLOWANCE * elapsed_s
        if has_only_streams:
            unaided_s = elapsed_s * seconds[streams] / seconds[checked] * sum(map(len, drawn.values())) / streams
            won_s += unaided_s - elapsed_s
        self._account += won_s / seconds[1]
        repaid = min(self._draft_debt, max(0.0, self._account - _OPENING_STEPS))
        self._account, self._draft_debt = min(_MOST_STEPS, self._account - repaid), self._draft_debt - repaid

    async def _draft(self, drafter: Drafter, streams: Mapping[Sequence, _Stream], seconds: Seconds) -> None:
        """Adds a guess to each chain, again and again, while that promises to raise the rate."""
        drafter.keep_only(self._streams)
        growing: Chains = {
            sequence: stream.drafted
            for sequence, stream in streams.items()
            if _room(sequence) and sum(chances(stream.looked_up)) < _GOOD_LOOKUP_TOKENS
        }
        seconds = seconds[: len(streams) + MAX_GUESSED_TOKENS + 1]
        tokens, expected, spent_s = len(streams), float(len(streams)), 0.0
        while growing:
            # By the number of further rounds. Looking past the next one gets over a size that costs more than its due.
            checking_s = seconds[tokens :: len(growing)]
            rounds = np.arange(len(checking_s))
            unbroken = sum([1.0, *chances(chain)][-1] for chain in growing.values())
            gains = unbroken * (np.cumsum(self._draft_record.chance**rounds) - 1)
            rates = (expected + gains) / (checking_s + spent_s + rounds * self._draft_step_s)
            if rates.max() < _LEAST_GAIN * rates[0]:
                break
            started_s = self._clock()
            guesses, caught_up = await drafter.extend(growing)
            spent_s += (elapsed_s := self._clock() - started_s)
            if caught_up:
                for sequence in growing:
                    streams[sequence].lent_steps += elapsed_s / seconds[1] / len(growing)
            else:
                self._draft_step_s += 0.2 * (elapsed_s - self._draft_step_s)
            growing = {sequence: chain for sequence, chain in growing.items() if sequence.id in guesses}
            for sequence, chain in growing.items():
                chain.append(guesses[sequence.id])
                tokens, expected = tokens + 1, expected + chances(chain)[-1]
            growing = {sequence: chain for sequence, chain in growing.items() if len(chain) < _room(sequence)}
        self._account -= spent_s / seconds[1]
        if not spent_s:
            # What is known of the draft grows stale while it is not used, so that it is tried again.
            self._draft_record.fade()
            self._draft_step_s *= 0.99


def _room(sequence: Sequence) -> int:
    """A step draws one token more than it has guesses."""
    return min(MAX_GUESSED_TOKENS, sequence.max_tokens - len(sequence.tokens) - 1)
