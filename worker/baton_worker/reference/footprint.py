"""An upper bound on a slice's memory, as the terms of a Footprint."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from baton_contract.worker_pb2 import Footprint
from baton_worker.reference.kernels.tuning import SCRATCH_BYTES
from baton_worker.reference.skeleton import Place, Skeleton

_MIB = 1 << 20
_FLOAT_BYTES = 4


@dataclass(frozen=True)
class _Heads:
    queries: int
    keys: int
    key_width: int
    value_width: int


def estimate(model: Skeleton, vocabulary_file_bytes: int, *, on_card: bool) -> Footprint:
    config = model.settings.config
    heads = [_heads(layer, config.num_attention_heads) for layer in model.layers]
    embedded = {place.stored for place in model.embedding_places}
    return Footprint(
        layer_bytes=[_weight_bytes(places) for places in model.layer_places],
        cache_bytes_per_token=[_FLOAT_BYTES * each.keys * (each.key_width + each.value_width) for each in heads],
        embedding_bytes=_weight_bytes(model.embedding_places),
        head_bytes=_weight_bytes(model.head_places),
        tied_bytes=_weight_bytes(place for place in model.head_places if place.stored in embedded),
        scratch_bytes=SCRATCH_BYTES + 64 * _MIB,
        logits_bytes_per_sequence=2 * _FLOAT_BYTES * config.vocab_size,
        runtime_bytes=600 * _MIB,
        tokenizer_bytes=30 * vocabulary_file_bytes,
    )


def _weight_bytes(places: Iterable[Place]) -> int:
    return sum(p.stored.size_bytes * (1 if p.as_stored else 2) for p in places)


def _heads(layer: nn.Module, queries: int) -> _Heads:
    attention: Any = next(child for child in layer.children() if hasattr(child, "scaling"))
    key_width = next(
        getattr(attention, name) for name in ("qk_head_dim", "head_dim", "head_size") if hasattr(attention, name)
    )
    keys = queries // getattr(attention, "num_key_value_groups", 1)
    return _Heads(queries, keys, key_width, getattr(attention, "v_head_dim", key_width))
