"""Adapters for a slice that runs transformers' modules. A step with no adapter meets nothing of this."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from baton_worker.adapters.fitting import Update, Updates


class HookedAdapters:
    def __init__(self) -> None:
        self._held: dict[str, dict[nn.Module, Update]] = {}

    def hold(self, adapter: str, updates: Updates) -> None:
        self._held[adapter] = dict(updates)

    def drop(self, adapter: str) -> None:
        del self._held[adapter]

    @contextmanager
    def applied(self, owners: Sequence[str], device: torch.device) -> Iterator[None]:
        """For one step. `owners` has each token's adapter, or an empty id."""
        with ExitStack() as hooks:
            own_tokens = defaultdict(list)
            for token, adapter in enumerate(owners):
                if adapter:
                    own_tokens[adapter].append(token)
            for adapter, tokens in own_tokens.items():
                rows = torch.tensor(tokens, device=device)
                for module, update in self._held[adapter].items():
                    hooks.enter_context(module.register_forward_hook(partial(_add, update, rows, len(owners))))
            yield


def _add(update: Update, rows: Tensor, tokens: int, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
    """A module that saw only some of the step's tokens would fail the reshaping."""
    x = inputs[0].reshape(tokens, update.a.shape[1])[rows]
    output.view(tokens, len(update.b)).index_add_(0, rows, x @ update.a.t() @ update.b.t())
