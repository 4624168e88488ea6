"""Adapters for a slice that runs the fused program, as the low-rank kernels read them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from baton_worker.adapters.fitting import Updates
from baton_worker.reference.kernels.lowrank import COLUMNS, ENTRY_INTEGERS
from baton_worker.reference.kernels.team import address_of


class AdapterTables:
    def __init__(self) -> None:
        self._entries: dict[nn.Module, int] = {}
        # Each table, with the tensors that it points to.
        self._held: dict[str, tuple[NDArray[np.int64], list[Tensor]]] = {}

    def enter(self, modules: Sequence[nn.Module]) -> int:
        """Gives a product's parts consecutive entries in every table that is yet to be made, and returns the first."""
        first = len(self._entries)
        self._entries |= {module: entry for entry, module in enumerate(modules, first)}
        return first

    def hold(self, adapter: str, updates: Updates) -> None:
        table, tensors = np.zeros((len(self._entries), ENTRY_INTEGERS), np.int64), []
        for module, update in updates:
            rank = len(update.a)
            blocks = update.b.view(-1, COLUMNS, rank).transpose(1, 2).contiguous()
            table[self._entries[module]] = update.a.data_ptr(), blocks.data_ptr(), rank
            tensors += [update.a, blocks]
        self._held[adapter] = table, tensors

    def drop(self, adapter: str) -> None:
        del self._held[adapter]

    def addresses(self, owners: Sequence[str]) -> list[int]:
        """For each token, given its adapter or an empty id."""
        known = {adapter: address_of(self._held[adapter][0]) if adapter else 0 for adapter in set(owners)}
        return [known[adapter] for adapter in owners]
