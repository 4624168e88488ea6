"""The forward pass. A pass's inputs lie end to end as [tokens, hidden], so nothing is padded or masked."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from baton_worker.embedding.embedder import Tokens
from baton_worker.engine.backend import Floats, Progress
from baton_worker.reference.checkpoint import StoredTensor
from baton_worker.reference.embedding.declaration import Dense, Mode
from baton_worker.reference.embedding.families import LayerParts
from baton_worker.reference.embedding.outline import DISTANCE_BUCKETS, Affine, Outline
from baton_worker.reference.kernels.linear import linear

# MPNet tells no greater distance from this one.
_FARTHEST = 128

# A weight and its bias.
type _Part = tuple[Tensor, Tensor | None]

# Each takes [inputs, tokens, hidden], and the position of the first of those tokens.
_POOLINGS: dict[Mode, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[:, 0],
    "lasttoken": lambda states, _: states[:, -1],
    "max": lambda states, _: states.amax(1),
    "mean": lambda states, _: states.mean(1),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(1) / math.sqrt(states.shape[1]),
    "weightedmean": lambda states, first: (
        (weights := torch.arange(1.0, states.shape[1] + 1) + first) @ states / weights.sum()
    ),
}


class Encoder:
    def __init__(
        self, outline: Outline, tensors: Mapping[StoredTensor, Tensor], unpooled_tokens: int, progress: Progress
    ) -> None:
        """`unpooled_tokens` is how many of an input's first tokens the pooling leaves out."""

        def fill(part: Affine) -> _Part:
            return tensors[part.weight], tensors[part.bias] if part.bias else None

        self._outline = outline
        self._first_norm = fill(outline.first_norm)
        self._layers: list[LayerParts[_Part]] = [LayerParts._make(map(fill, layer)) for layer in outline.layers]
        self._dense = {path: fill(part) for path, part in outline.dense.items()}
        self._tables = {name: tensors[stored] for name, stored in outline.tables.items()}
        self._unpooled_tokens = unpooled_tokens
        self._progress = progress
        self._heads = outline.config.num_attention_heads
        self._activation = ACT2FN[getattr(outline.config, outline.family.activation)]
        self._epsilon = outline.family.fixed_epsilon or outline.config.layer_norm_eps

    @torch.inference_mode()
    def embed(self, inputs: Sequence[Tokens]) -> Floats:
        # Neighbours of one length, as (inputs, tokens of each).
        runs = [(len(list(alike)), length) for length, alike in groupby(map(len, inputs))]
        biases = [self._distance_bias(length) if "distance" in self._tables else None for _, length in runs]
        hidden = self._look_up(inputs)
        for layer in self._layers:
            attended = linear(self._attend(hidden, layer, runs, biases), *layer.output)
            hidden = self._norm(attended.add_(hidden), layer.attention_norm)
            fed = linear(self._activation(linear(hidden, *layer.up)), *layer.down)
            hidden = self._norm(fed.add_(hidden), layer.final_norm)
            self._progress.tick()
        vectors = torch.cat([self._pool(states) for states in _by_run(hidden, runs)])
        for path, step in self._outline.declaration.steps.items():
            if isinstance(step, Dense):
                activation = getattr(nn, step.activation_function.rpartition(".")[2])()
                vectors = activation(linear(vectors, *self._dense[path]))
            else:
                vectors = functional.normalize(vectors)
        return vectors[:, : self._outline.width].numpy()

    def _look_up(self, inputs: Sequence[Tokens]) -> Tensor:
        if (padding := self._outline.padding) is None:
            positions = [np.arange(len(tokens)) for tokens in inputs]
        else:
            positions = [np.cumsum(tokens != padding) * (tokens != padding) + padding for tokens in inputs]
        hidden = self._tables["word"].index_select(0, torch.from_numpy(np.concatenate(inputs))).float()
        if "token_type" in self._tables:
            hidden += self._tables["token_type"][0]
        hidden += self._tables["position"].index_select(0, torch.from_numpy(np.concatenate(positions)))
        return self._norm(hidden, self._first_norm)

    def _attend(
        self, hidden: Tensor, layer: LayerParts[_Part], runs: list[tuple[int, int]], biases: list[Tensor | None]
    ) -> Tensor:
        def by_head(flat: Tensor) -> list[Tensor]:
            """For each run, [inputs, heads, tokens, head width]."""
            return [run.transpose(1, 2) for run in _by_run(flat.view(len(flat), self._heads, -1), runs)]

        mixed = torch.empty_like(hidden)
        queries, keys, values = (by_head(linear(hidden, *part)) for part in (layer.query, layer.key, layer.value))
        for target, query, key, value, bias in zip(by_head(mixed), queries, keys, values, biases, strict=True):
            target.copy_(functional.scaled_dot_product_attention(query, key, value, bias))
        return mixed

    def _distance_bias(self, length: int) -> Tensor:
        """[1, heads, query, key]. Near distances have a bucket each, and far ones share them on a logarithmic scale."""
        side = DISTANCE_BUCKETS // 2
        near = side // 2
        offsets = torch.arange(1 - length, length)  # of the key from the query
        distances = offsets.abs()
        far = near + (torch.log(distances.clamp(min=near) / near) / math.log(_FARTHEST / near) * near).long()
        buckets = torch.where(distances < near, distances, far.clamp(max=side - 1)) + side * (offsets > 0)
        return self._tables["distance"][buckets].float().t().unfold(1, length, 1).flip(1).contiguous()[None]

    def _pool(self, states: Tensor) -> Tensor:
        first = min(self._unpooled_tokens, states.shape[1] - 1)
        return torch.cat([_POOLINGS[mode](states[:, first:], first) for mode in self._outline.declaration.modes], 1)

    def _norm(self, x: Tensor, part: _Part) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], *part, self._epsilon)


def _by_run(flat: Tensor, runs: list[tuple[int, int]]) -> list[Tensor]:
    """Views of [tokens, ...] as [inputs, tokens of each, ...]."""
    pieces = flat.split_with_sizes([count * length for count, length in runs])
    return [piece.view(*run, *flat.shape[1:]) for piece, run in zip(pieces, runs, strict=True)]
