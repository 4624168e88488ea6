"""Guessed tokens, how likely each is to be right, and the cheapest way to guess: from the text so far. Pure."""

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

# The chance that a repeat goes on for one more token, by its length so far, until a request shows otherwise.
_REPEAT_CHANCES = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 6: 0.7, 8: 0.8, 12: 0.9, 24: 0.95}
_ASSUMPTION_TRIES = 4
_MEMORY = 0.97  # what a try counts for after one more


class Record:
    """How often one kind of guess has been right."""

    def __init__(self, assumed: float) -> None:
        self._assumed = assumed
        self._right = self._tries = 0.0

    @property
    def chance(self) -> float:
        return (self._right + _ASSUMPTION_TRIES * self._assumed) / (self._tries + _ASSUMPTION_TRIES)

    def note(self, *, right: bool) -> None:
        self.fade()
        self._right += right
        self._tries += 1

    def fade(self) -> None:
        self._right *= _MEMORY
        self._tries *= _MEMORY


class Records:
    """A record for each band of some evidence. A band is known by its lower end."""

    def __init__(self, assumed: Mapping[float, float] | Mapping[int, float]) -> None:
        self._ends = list(assumed)
        self._records = [Record(chance) for chance in assumed.values()]

    def at(self, evidence: float) -> Record:
        return self._records[max(0, bisect.bisect_right(self._ends, evidence) - 1)]


@dataclass(frozen=True)
class Guess:
    token: int
    record: Record


def chances(chain: list[Guess]) -> list[float]:
    """For each guess, that it and all before it are right."""
    return list(itertools.accumulate((guess.record.chance for guess in chain), lambda one, other: one * other))


def learn(chain: list[Guess], drawn: list[int]) -> None:
    """Guesses that were never sent count too, so that finding out costs nothing."""
    for guess, token in zip(chain, drawn, strict=False):
        guess.record.note(right=guess.token == token)
        if guess.token != token:
            return


class Lookup:
    """Finds where one sequence's last tokens came before, and guesses that the same follows."""

    def __init__(self) -> None:
        self._records = Records(_REPEAT_CHANCES)
        self._text = ""  # a character for each token, so that `rfind` does the search

    def guess(self, tokens: list[int], most: int) -> list[Guess]:
        self._text = text = self._text + "".join(map(chr, tokens[len(self._text) :]))
        matched, follows = 0, len(text) - 1
        for length in _REPEAT_CHANCES:
            # A longer repeat cannot end later than a shorter one.
            if (start := text.rfind(text[-length:], 0, follows)) < 0:
                break
            matched, follows = length, start + length
        # A repeat that reaches the end of the text goes on with itself.
        following = itertools.islice(itertools.cycle(tokens[follows : follows + most]), most if matched else 0)
        return [Guess(token, self._records.at(length)) for length, token in enumerate(following, matched)]
