"""Which modules an adapter changes, and the sizes from which a planner bounds a training slice's memory."""

import math
from collections.abc import Iterable

from torch import nn

from baton_contract.worker_pb2 import TrainingSizes
from baton_worker.reference.footprint import heads_of, layer_floats_per_token
from baton_worker.reference.modules import TransposedLinear
from baton_worker.reference.skeleton import Place, Skeleton
from baton_worker.training.attention import BLOCK_TOKENS

_FLOAT_BYTES = 4
_LOGITS_BYTES = 24 << 20
# The logits, what caps them, their logarithms, two gradients, and the product's copy of the last.
_LOGITS_COPIES = 6
# Of a block's scores, on the way back: scaled, capped, masked, with sinks, as shares, and their gradients.
_SCORES_COPIES = 6


def adapted_modules(layer: nn.Module) -> dict[str, nn.Linear | TransposedLinear]:
    """By their names in the layer: the products of attention, of a dense MLP and of shared experts, but no gate."""
    return {
        name: module
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear | TransposedLinear) and not name.endswith(("_gate", ".gate", ".router"))
    }


def loss_chunk_tokens(vocabulary_size: int) -> int:
    return max(64, min(256, _LOGITS_BYTES // (_FLOAT_BYTES * vocabulary_size)))


def training_sizes(model: Skeleton) -> TrainingSizes:
    config = model.settings.config
    # A layer's graph has about all that its forward pass makes, and the way back makes as much again.
    floats_per_token = max(
        2 * layer_floats_per_token(layer, config) + _SCORES_COPIES * BLOCK_TOKENS * heads_of(layer, config).queries
        for layer in model.layers
    )
    return TrainingSizes(
        layer_values_per_rank=[
            sum(sum(module.weight.shape) for module in adapted_modules(layer).values()) for layer in model.layers
        ],
        layer_values=map(_values, model.layer_places),
        embedding_values=_values(model.embedding_places),
        head_values=_values(model.head_places),
        kept_bytes_per_token=_FLOAT_BYTES * config.hidden_size,
        scratch_bytes_per_token=_FLOAT_BYTES * floats_per_token,
        loss_bytes=_LOGITS_COPIES * _FLOAT_BYTES * config.vocab_size * loss_chunk_tokens(config.vocab_size),
    )


def _values(places: Iterable[Place]) -> int:
    return sum(math.prod(place.stored.shape) for place in places)
