"""The account of what the slices' caches hold, and so the prefix cache. Pure: no tensors, no sockets, no clock.

Every slice carries out the same orders and rows, so one account serves them all.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from baton_contract.worker_pb2 import (
    KEPT_SEQUENCES,
    MAX_STEP_TOKENS,
    PAGE_TOKENS,
    CacheOrder,
    Fork,
    LoadRequest,
    Row,
    Sampling,
)


@dataclass(eq=False)
class Sequence:
    """A request's tokens."""

    id: int
    tokens: list[int]  # the prompt, then the answer so far
    prompt_tokens: int
    max_tokens: int  # of both together
    sampling: Sampling
    scope: str = ""  # see GenerateRequest.cache_scope
    grammar: str = ""
    unscored: int = 0  # how many of the prompt's last tokens await a score, which the cache cannot give
    adapter: str = ""

    @property
    def kin(self) -> tuple[str, str]:
        """A prefix is shared only among sequences that are alike in this."""
        return self.scope, self.adapter


class Prefix(NamedTuple):
    tokens: int
    source: int  # the sequence that has them


@dataclass
class _Held:
    tokens: list[int] = field(default_factory=list)  # as the slices have them, wrong guesses and all
    settled: int = 0  # how many of them will never be rewound, and so may be shared
    pages: list[int] = field(default_factory=list)  # only names, to count the shared ones once
    has_rows: bool = False
    kin: tuple[str, str] = ("", "")


def common_length(one: Iterable[int], other: Iterable[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


def _pages(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


class Pool:
    """A sequence that has ended is kept until its room is needed, the least recently used going first."""

    def __init__(self, settings: LoadRequest, *, keeps_history: bool) -> None:
        self._page_count = settings.cache_tokens // PAGE_TOKENS
        self._most_sequences = min(settings.parallel + KEPT_SEQUENCES, MAX_STEP_TOKENS)
        self.keeps_history = keeps_history
        self._open: dict[int, _Held] = {}
        self._kept: dict[int, _Held] = {}  # the least recently used first
        self._users: Counter[int] = Counter()  # by page
        self._page_names = itertools.count()
        self._orders: list[CacheOrder] = []

    def open_sequences(self) -> set[int]:
        return set(self._open)

    def share(self, scope: str) -> float:
        """How much of the pool one scope's open sequences hold."""
        return (
            len({page for held in self._open.values() if held.kin[0] == scope for page in held.pages})
            / self._page_count
        )

    def longest_prefix(self, sequence: Sequence) -> Prefix:
        """How many of its tokens can be had without computing, and from which other. The last is always computed."""
        most = len(sequence.tokens) - 1 - sequence.unscored if self.keeps_history else 0
        matches = (
            (common_length(itertools.islice(sequence.tokens, min(most, held.settled)), held.tokens), source)
            for source, held in (self._kept | self._open).items()
            if held.kin == sequence.kin
        )
        return Prefix(*max(matches, default=(0, 0)))

    def open(self, sequence: Sequence, longest_prefix: Prefix) -> bool:
        """Gives it its longest prefix and pages for all its tokens, unless those that are open leave no room."""
        shared, source = longest_prefix
        origin = (self._kept | self._open)[source] if shared else _Held()
        held = _Held(pages=origin.pages[: shared // PAGE_TOKENS], kin=sequence.kin)
        in_use = {page for each in (*self._open.values(), held) for page in each.pages}
        # A spare page for each of the others keeps a newcomer from being evicted as soon as it is computed.
        if len(in_use) + _pages(len(sequence.tokens)) - len(held.pages) + len(self._open) > self._page_count:
            return False

        if shared and source in self._kept:
            self._kept[source] = self._kept.pop(source)
        if len(self._open) + len(self._kept) == self._most_sequences:
            self.free(next(iter(self._kept)))
            return self.open(sequence, self.longest_prefix(sequence))  # that may have been its source
        # A fork copies its part page while the source still stands.
        if not self._make_room(1, sparing=source):
            shared -= shared % PAGE_TOKENS
        held.tokens, held.settled = sequence.tokens[:shared], shared
        self._open[sequence.id] = held
        self._users.update(held.pages)
        if shared:
            self._orders.append(CacheOrder(sequence=sequence.id, fork=Fork(source=source, tokens=shared)))
            if source in self._kept and shared == origin.settled:
                self.free(source)  # the newcomer has all that it had
        return self.reserve(sequence, len(sequence.tokens))

    def reserve(self, sequence: Sequence, tokens: int) -> bool:
        """Whether it now has pages for this many tokens."""
        held = self._open[sequence.id]
        lacking = _pages(tokens) - len(held.pages)
        if lacking > 0:
            if not self._make_room(lacking):
                return False
            pages = list(itertools.islice(self._page_names, lacking))
            held.pages += pages
            self._users.update(pages)
        return True

    def cached(self, sequence: Sequence) -> int:
        """How many of its tokens the slices hold, or are on their way to holding; but never the last."""
        held = self._open[sequence.id]
        unsettled = held.tokens[held.settled : len(sequence.tokens) - 1]
        return held.settled + common_length(unsettled, sequence.tokens[held.settled : len(held.tokens)])

    def row(self, sequence: Sequence, start: int, tokens: list[int], outputs: int) -> Row:
        """Notes a row, whose pages are reserved. Any tokens beyond the sequence's own are guesses."""
        held = self._open[sequence.id]
        held.tokens[start:] = tokens
        held.settled = min(len(held.tokens), len(sequence.tokens) - 1)
        row = Row(sequence=sequence.id, start=start, tokens=tokens, outputs=outputs, adapter=sequence.adapter)
        if not held.has_rows:
            held.has_rows = True
            row.sampling.CopyFrom(sequence.sampling)
            row.prompt_tokens, row.grammar = sequence.prompt_tokens, sequence.grammar
        return row

    def keep(self, sequence_id: int) -> None:
        held = self._open[sequence_id]
        if not (self.keeps_history and held.has_rows):
            self.free(sequence_id)
            return
        self._kept[sequence_id] = self._open.pop(sequence_id)
        held.settled = len(held.tokens)
        self._orders.append(CacheOrder(sequence=sequence_id, keep=True))

    def free(self, sequence_id: int) -> None:
        held = self._open.pop(sequence_id, None) or self._kept.pop(sequence_id)
        for page in held.pages:
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
        if held.tokens:
            self._orders.append(CacheOrder(sequence=sequence_id, free=True))

    def free_kept(self, kin: tuple[str, str]) -> None:
        for sequence_id in [each for each, held in self._kept.items() if held.kin == kin]:
            self.free(sequence_id)

    def take_orders(self) -> list[CacheOrder]:
        orders, self._orders = self._orders, []
        return orders

    def _make_room(self, pages: int, sparing: int | None = None) -> bool:
        for victim in [each for each in self._kept if each != sparing]:
            if len(self._users) + pages <= self._page_count:
                break
            self.free(victim)
        return len(self._users) + pages <= self._page_count
