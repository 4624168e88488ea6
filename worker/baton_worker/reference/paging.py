"""A slice's cache: which pages each sequence owns, and the attention that transformers' layers call over them."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from baton_contract.worker_pb2 import PAGE_TOKENS, Row
from baton_worker.reference.kernels.attention import PagedCache, PagedRow, StepLayout, attend

ATTENTION = "baton_paged"


@dataclass
class _Held:
    tokens: int = 0
    pages: list[int] = field(default_factory=list)


class PageTables:
    """Hands out the lowest free page, so that resident memory follows the most that was ever in use at once."""

    def __init__(self, pages: int) -> None:
        self._free = list(range(pages))  # a heap
        self._owners = [0] * pages  # how many sequences hold each page
        self._held: dict[int, _Held] = {}

    def place(self, rows: Sequence[Row]) -> list[PagedRow]:
        """Make each sequence end where its row does."""
        for row in rows:
            self._check(row)
        # Pages that a rewind gives up may be needed by an earlier row of the same step.
        for row in rows:
            held = self._held.setdefault(row.sequence, _Held())
            held.tokens = row.start + len(row.tokens)
            while (len(held.pages) - 1) * PAGE_TOKENS >= held.tokens:
                self._release(held.pages.pop())
        for row in rows:
            held = self._held[row.sequence]
            while len(held.pages) * PAGE_TOKENS < held.tokens:
                held.pages.append(self._take(row.sequence))
        return [PagedRow(row.start, len(row.tokens), self._held[row.sequence].pages) for row in rows]

    def fork(self, source: int, sequence: int, tokens: int) -> tuple[int, int] | None:
        """Share the source's whole pages. If a part page is left, returns it and the page to copy it to."""
        held = self._held.get(source, _Held())
        if sequence in self._held:
            raise ValueError(f"sequence {sequence} already exists, so it cannot be forked from {source}")
        if tokens > held.tokens:
            raise ValueError(f"sequence {source} holds {held.tokens} tokens, but a fork takes {tokens}")
        shared = held.pages[: tokens // PAGE_TOKENS]
        own = [self._take(sequence)] if tokens % PAGE_TOKENS else []
        for page in shared:
            self._owners[page] += 1
        self._held[sequence] = _Held(tokens, shared + own)
        return (held.pages[len(shared)], own[0]) if own else None

    def free(self, sequence: int) -> None:
        for page in self._held.pop(sequence, _Held()).pages:
            self._release(page)

    def _check(self, row: Row) -> None:
        held, first = self._held.get(row.sequence, _Held()), row.start // PAGE_TOKENS
        if row.start > held.tokens:
            raise ValueError(f"sequence {row.sequence} holds {held.tokens} tokens, but a row starts at {row.start}")
        # What a sequence shares is a prefix, so the pages after one of its own are its own too.
        if first < len(held.pages) and self._owners[held.pages[first]] > 1:
            raise ValueError(f"a row starts at {row.start}, in a page that sequence {row.sequence} shares")

    def _take(self, sequence: int) -> int:
        if not self._free:
            raise ValueError(f"the cache pool has no page left for sequence {sequence}")
        page = heapq.heappop(self._free)
        self._owners[page] = 1
        return page

    def _release(self, page: int) -> None:
        self._owners[page] -= 1
        if not self._owners[page]:
            heapq.heappush(self._free, page)


@dataclass
class LayerCache:
    pages: int
    window: int | None
    # Made in the first step, from the keys and values that the layer really gives.
    store: PagedCache | None = None


def _paged_attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: tuple[LayerCache, StepLayout],
    *,
    scaling: float,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The cache travels as the mask, the only argument that every architecture's layer hands on untouched.

    The `sliding_window` keyword is ignored: some layers omit it, and some pass one that their model never applies.
    """
    cache, layout = attention_mask
    if cache.store is None:
        if q.shape[1] % k.shape[1]:
            raise ValueError(f"{q.shape[1]} attention heads cannot share {k.shape[1]} key heads evenly")
        cache.store = PagedCache(cache.pages, k.shape[1], k.shape[3], v.shape[3], q.device)
    return attend(cache.store, layout, q, k, v, scale=scaling, window=cache.window, softcap=softcap, sinks=s_aux), None


AttentionInterface.register(ATTENTION, _paged_attention)
