"""What a token costs in each layer of a safetensors model, and in its head."""

import math
from collections.abc import Iterable, Mapping

from torch import nn

from baton_contract.worker_pb2 import Work
from baton_worker.reference.anatomy import Unforeseen, read_layer
from baton_worker.reference.footprint import heads_of
from baton_worker.reference.modules import Experts
from baton_worker.reference.skeleton import Place, Skeleton


def of_layers(model: Skeleton) -> list[Work]:
    config, works = model.settings.config, []
    for layer, places, window in zip(model.layers, model.layer_places, model.settings.windows, strict=True):
        heads, groups = heads_of(layer, config), [each for each in layer.modules() if isinstance(each, Experts)]
        used = config.num_experts_per_tok if groups else 0
        shares = {module: used / experts.count for experts in groups for module in experts.modules()}
        work = Work(
            products=[_product(places, shares)],
            attention_values=heads.queries * (heads.key_width + heads.value_width),
            attention_heads=heads.queries,
            window_tokens=window or 0,
            experts=used,
            interpreted=not _can_be_fused(layer),
        )
        works.append(work)
    return works


def of_head(model: Skeleton) -> Work:
    return Work(products=[_product(model.head_places, {})])


def _product(places: Iterable[Place], shares: Mapping[nn.Module, float]) -> Work.Product:
    """`shares` has the part of a module's weights that a token meets, if that is not all."""
    matrices = [(place, shares.get(place.module, 1)) for place in places if len(place.stored.shape) > 1]
    return Work.Product(
        values=round(sum(share * math.prod(place.stored.shape) for place, share in matrices)),
        size_bytes=round(sum(share * place.size_bytes for place, share in matrices)),
    )


def _can_be_fused(layer: nn.Module) -> bool:
    try:
        read_layer(layer)
    except Unforeseen:
        return False
    return True
