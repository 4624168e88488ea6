"""How much of a model's files a node has on its disk, and how much it must fetch. Pure."""

from collections.abc import Collection, Sequence

from baton_agent.coordinator.estimate import SlicePlan, layer_count
from baton_agent.models.catalogue import Holding
from baton_agent.node.inventory import Model

# A tokenizer's files are smaller than its memory by at least this factor.
_TOKENIZER_FACTOR = 10


def held_bytes(model: Model, holding: Holding) -> int:
    return model.size_bytes if holding.whole else _files_bytes(model, holding.layers)


def copy_bytes(model: Model, parts: Sequence[SlicePlan], holding: Holding) -> int:
    """What a node must fetch to run these slices."""
    layers = {*holding.layers, *(layer for part in parts for layer in part.layers)}
    return 0 if holding.whole else _files_bytes(model, layers) - held_bytes(model, holding)


def _files_bytes(model: Model, layers: Collection[int]) -> int:
    """A close upper limit, from the weights' memory: only a node that has the files has the list of their pieces."""
    manifest = model.manifest
    if not layers or manifest.why_not_sliceable:
        return model.size_bytes if layers else 0
    weights = manifest.cpu
    size_bytes = sum(weights.layer_bytes[layer] for layer in layers)
    size_bytes += (0 in layers) * (weights.embedding_bytes + weights.tokenizer_bytes // _TOKENIZER_FACTOR)
    size_bytes += (layer_count(manifest) - 1 in layers) * weights.head_bytes
    return min(size_bytes, model.size_bytes)
