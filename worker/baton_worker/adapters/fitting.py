"""Matches an adapter's changes to a model's modules, and reads their matrices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from baton_worker.adapters.options import MERGE_IT
from baton_worker.adapters.reading import Adapter, Change
from baton_worker.engine.backend import ModelError, Progress
from baton_worker.reference.checkpoint import StoredTensor, read_checkpoint
from baton_worker.reference.modules import TransposedLinear
from baton_worker.reference.settings import read_settings
from baton_worker.reference.skeleton import Skeleton, build_skeleton
from baton_worker.reference.weights import WeightReader

OTHER_BASE = "It was probably trained on another model: give that one as --base."


@dataclass(frozen=True)
class Update:
    """A module's output gains B A x. Both are float32, and B holds the scale."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]


# Made one at a time, so that whoever rearranges them never holds an adapter twice.
type Updates = Iterator[tuple[nn.Module, Update]]


def skeleton_of(folder: Path) -> Skeleton:
    return build_skeleton(read_settings(folder), read_checkpoint(folder))


def adaptable(model: Skeleton) -> dict[str, nn.Linear | TransposedLinear]:
    modules = (module for layer in model.layers for module in layer.modules())
    return {model.module_names[each]: each for each in modules if isinstance(each, nn.Linear | TransposedLinear)}


def fit(adapter: Adapter, model: Skeleton) -> dict[nn.Module, Change]:
    """Checks every change, in whichever slice it lies."""
    modules = adaptable(model)
    for change in adapter.changes:
        if (module := modules.get(change.module)) is None:
            if {"experts", "gate", "router"} & set(change.module.split(".")):
                raise ModelError(f"The adapter changes {change.module}. Baton adapts no experts or routers. {MERGE_IT}")
            raise ModelError(f"The adapter changes {change.module}, which the model does not have. {OTHER_BASE}")
        height, width = (module.weight.t() if isinstance(module, TransposedLinear) else module.weight).shape
        rank = change.a.shape[0]
        for tensor, shape in ((change.a, (rank, width)), (change.b, (height, rank))):
            if tensor.shape != shape:
                raise ModelError(
                    f"The adapter's tensor {tensor.name} has the shape {list(tensor.shape)}, but the model calls for "
                    f"{list(shape)}. {OTHER_BASE}"
                )
    return {modules[change.module]: change for change in adapter.changes}


def read_update(change: Change, device: torch.device | None = None) -> Update:
    return Update(_read(change.a, device), _read(change.b, device).mul_(change.scale))


def _read(stored: StoredTensor, device: torch.device | None) -> Tensor:
    tensor = WeightReader(stored.size_bytes, Progress()).copy(
        stored, torch.empty(math.prod(stored.shape), device=device)
    )
    if not tensor.isfinite().all():
        raise ModelError(f"The adapter's tensor {stored.name} has numbers that are not finite. Train it again.")
    return tensor
