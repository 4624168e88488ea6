"""Gives a slice the weights that it trains: an adapter's, in peft's layers, or all of the model's own."""

import hashlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn

from baton_contract.worker_pb2 import Training
from baton_worker.engine.backend import Progress
from baton_worker.reference.checkpoint import StoredTensor
from baton_worker.reference.modules import Experts, TransposedLinear
from baton_worker.reference.parts import own_places
from baton_worker.reference.skeleton import Place, Skeleton
from baton_worker.reference.weights import WeightReader
from baton_worker.training.layout import ADAPTER_PREFIX, ALPHA_PER_RANK
from baton_worker.training.sizes import adapted_modules

_ADAPTER = "default"


@dataclass(frozen=True, eq=False)
class Trainable:
    name: str  # in peft's file, or in the model's
    layer: int  # whose file of a checkpoint has it
    weight: Tensor  # float32. Its gradient is always there, and is added to in place
    begin: Callable[[Tensor], object]  # writes its first values
    # A tied head: the embedding's optimiser decides its values.
    follows: bool = False

    @property
    def gradient(self) -> Tensor:
        assert self.weight.grad is not None
        return self.weight.grad


def adapt(model: Skeleton, layers: range, training: Training, device: torch.device) -> list[Trainable]:
    """Wraps filled modules in peft's layers. The weights have no values until they begin."""
    rank, alpha, result = training.rank, ALPHA_PER_RANK * training.rank, []
    config = LoraConfig(r=rank, lora_alpha=alpha, init_lora_weights=False)
    for index in layers:
        for path, module in adapted_modules(model.layers[index]).items():
            if isinstance(module, TransposedLinear):
                vars(module).update(zip(("in_features", "out_features"), module.weight.shape, strict=True))
            with warnings.catch_warnings(action="ignore"):  # peft does not know that class
                wrapped = lora.Linear(module, _ADAPTER, config, r=rank, lora_alpha=alpha)
            model.layers[index].set_submodule(path, wrapped)
            name = ADAPTER_PREFIX + model.module_names[module]
            # peft has made them of the base's 16-bit type.
            down, up = (_make_float(each[_ADAPTER], device) for each in (wrapped.lora_A, wrapped.lora_B))
            result += [
                Trainable(f"{name}.lora_A.weight", index, down, partial(_draw, f"{training.seed} {name}")),
                Trainable(f"{name}.lora_B.weight", index, up, Tensor.zero_),
            ]
    return result


def _make_float(module: nn.Module, device: torch.device) -> Tensor:
    assert isinstance(module, nn.Linear)
    module.weight = nn.Parameter(torch.empty(module.weight.shape, device=device))
    module.weight.grad = torch.zeros_like(module.weight)
    return module.weight


def _draw(key: str, weight: Tensor) -> None:
    """From peft's distribution, and by numpy, whose numbers are the same on every processor."""
    generator = np.random.default_rng(int.from_bytes(hashlib.sha256(key.encode()).digest()))
    bound = weight.shape[1] ** -0.5
    weight.copy_(torch.from_numpy(generator.uniform(-bound, bound, tuple(weight.shape))))


def parameter_places(model: Skeleton, layers: range) -> list[Place]:
    """Ask before filling, which makes parameters of buffers too."""
    return [place for place in own_places(model, layers) if place.attribute in place.module._parameters]


def unfreeze(model: Skeleton, layers: range, places: list[Place], progress: Progress) -> list[Trainable]:
    """`places` are filled with float32."""
    homes = {place: index for index in layers for place in model.layer_places[index]}
    homes |= dict.fromkeys(model.embedding_places, 0) | dict.fromkeys(model.head_places, len(model.layers) - 1)
    embedded = {place.stored for place in model.embedding_places}
    weights: dict[StoredTensor, Tensor] = {}
    result = []
    for place in places:
        weight = weights.setdefault(place.stored, getattr(place.module, place.attribute)).requires_grad_()
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        setattr(place.module, place.attribute, weight)
        if isinstance(place.module, Experts):
            _unstack(place, weight, weight.grad)
        follows = place.stored in embedded and place.module is model.head
        result.append(Trainable(place.stored.name, homes[place], weight, partial(_read, place, progress), follows))
    return result


def _unstack(place: Place, stack: Tensor, gradients: Tensor) -> None:
    """Were an expert picked from the stack, autograd would make a gradient as large as all of them for each."""
    experts = nn.ParameterList(list(stack.detach()))
    for expert, gradient in zip(experts, gradients, strict=True):
        expert.grad = gradient
    delattr(place.module, place.attribute)
    setattr(place.module, place.attribute, experts)


def _read(place: Place, progress: Progress, weight: Tensor) -> None:
    WeightReader(place.stored.size_bytes, progress).copy(place.stored, weight.view(-1))
