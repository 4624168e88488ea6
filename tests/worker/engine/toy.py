"""A backend whose next token is any function of the tokens in its cache, and that objects to a broken contract."""

import itertools

import numpy as np

from baton_contract.worker_pb2 import KEPT_SEQUENCES, MAX_GUESSED_TOKENS, MAX_STEP_TOKENS, PAGE_TOKENS
from baton_worker.engine.backend import Loaded, Vocabulary

SIZE = 500


class Numbers:
    vocabulary = Vocabulary(SIZE, frozenset(), {}, {}, None, strips_leading_space=False)

    def spelling(self, token):
        return b"%d," % token


class Toy:
    def __init__(self, settings, successor):
        self.settings, self.successor = settings, successor
        self.pages = {}  # by sequence; a page is a list of tokens, and the same list if it is shared
        self.computed_tokens = 0

    def forward(self, rows, hidden):
        assert sum(len(row.tokens) for row in rows) <= MAX_STEP_TOKENS
        assert sum(row.outputs for row in rows) <= self.settings.parallel + MAX_GUESSED_TOKENS
        assert len({row.sequence for row in rows}) == len(rows)
        drawn = []
        for row in rows:
            pages = self.pages.setdefault(row.sequence, [])
            own = row.start // PAGE_TOKENS
            others = {id(page) for sequence, each in self.pages.items() if sequence != row.sequence for page in each}
            assert not others & set(map(id, pages[own:])), "a shared page is written"
            tokens = [*self._tokens(row.sequence)[: row.start], *row.tokens]
            assert row.tokens and len(tokens) == row.start + len(row.tokens) <= self.settings.context_tokens
            pages[own:] = map(list, itertools.batched(tokens[own * PAGE_TOKENS :], PAGE_TOKENS))
            drawn += [self.successor(tokens[:end]) for end in range(len(tokens) - row.outputs + 1, len(tokens) + 1)]
            self.computed_tokens += len(row.tokens)
        self._check_room()
        logits = np.zeros((len(drawn), SIZE), np.float32)
        logits[range(len(drawn)), drawn] = 9
        return logits

    def fork(self, source, sequence, tokens):
        assert sequence not in self.pages
        whole = tokens // PAGE_TOKENS
        part = self._tokens(source)[whole * PAGE_TOKENS : tokens]
        self.pages[sequence] = self.pages[source][:whole] + [part] * bool(part)
        self._check_room()

    def free(self, sequence):
        del self.pages[sequence]

    def _tokens(self, sequence):
        return list(itertools.chain.from_iterable(self.pages[sequence]))

    def _check_room(self):
        assert len(self.pages) <= min(self.settings.parallel + KEPT_SEQUENCES, MAX_STEP_TOKENS)
        pages = {id(page) for each in self.pages.values() for page in each}
        assert len(pages) * PAGE_TOKENS <= self.settings.cache_tokens


def toy(settings, successor):
    return Loaded(Toy(settings, successor), Numbers(), "toy")


def continued(successor, prompt, count):
    """The text of the right answer."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(successor(tokens))
    return "".join(f"{token}," for token in tokens[len(prompt) :])


def novel(tokens):
    """It depends on every token, and repeats only by chance."""
    return hash(tuple(tokens)) % SIZE


def mostly_repeating(tokens):
    return tokens[-7] if len(tokens) >= 7 and novel(tokens) % 6 else novel(tokens)
