"""Reads from a slice's modules exactly what they compute, if it is something that the fused program can compute too.

Only the modules are read, never the config, and only by their exact classes. A class, a tensor or a shape that is not
foreseen here leaves the whole slice to transformers' modules. What each listed class does is proven in tests/parity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from baton_worker.reference.kernels.linear import WideningLinear
from baton_worker.reference.kernels.paged import MAX_HEAD_WIDTH
from baton_worker.reference.kernels.rowwise import MAX_EXPERTS
from baton_worker.reference.modules import SeparateExperts, StackedExperts

# Whole tiles of the widest target, so that a model takes the same path on every processor that has kernels.
_WIDTH_MULTIPLE, _HEAD_WIDTH_MULTIPLE = 32, 16

# Classes are named as transformers names them: a family, and then a role.
_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "Gemma3", "GraniteMoe", "Qwen3Moe", "Mixtral")
# Each is g * sigmoid(linear * g + cubic * g^3).
_GELU_TANH = (math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))
_ACTIVATIONS = {"SiLUActivation": (1.0, 0.0), "SiLU": (1.0, 0.0), "GELUTanh": _GELU_TANH}


class Unforeseen(Exception):
    """The message names what the fused program cannot compute."""


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    offset: float  # added to the weight
    epsilon: float


@dataclass(frozen=True)
class Part:
    """Some of a matrix's rows: a contiguous weight [height, width], and its bias."""

    weight: Tensor
    bias: Tensor | None = None
    module: nn.Module | None = None  # if an adapter can change it


type Matrix = Sequence[Part]


@dataclass(frozen=True)
class Attention:
    qkv: Matrix
    out: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    heads: int
    kv_heads: int
    head_width: int
    scale: float


@dataclass(frozen=True)
class Router:
    matrix: Matrix
    chosen: int
    among_chosen: bool  # whether the chosen experts' shares add up to 1


@dataclass(frozen=True)
class FeedForward:
    """One matrix of each kind for each expert. Without a router, there is one expert."""

    gate_up: Sequence[Matrix]
    down: Sequence[Matrix]
    activation: tuple[float, float]
    router: Router | None = None

    @property
    def inner_width(self) -> int:
        return self.down[0][0].weight.shape[1]


@dataclass(frozen=True)
class Layer:
    """Each half adds `residual_scale * after(half(before(x)))` to x."""

    before_attention: Norm
    attention: Attention
    after_attention: Norm | None
    before_feed_forward: Norm
    feed_forward: FeedForward
    after_feed_forward: Norm | None
    residual_scale: float


@dataclass(frozen=True)
class Head:
    norm: Norm
    matrix: Matrix


def read_layer(layer: Any) -> Layer:
    family = _family(layer, "DecoderLayer")
    gemma = family == "Gemma3"
    feed_forward = "block_sparse_moe" if family == "GraniteMoe" else "mlp"
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"] if gemma else []
    _holds_only(layer, "self_attn", feed_forward, *norms)
    first, second, *more = (_norm(getattr(layer, name)) for name in norms)
    return Layer(
        before_attention=first,
        attention=_attention(layer.self_attn),
        after_attention=second if gemma else None,
        before_feed_forward=more[0] if gemma else second,
        feed_forward=_feed_forward(getattr(layer, feed_forward)),
        after_feed_forward=more[1] if gemma else None,
        residual_scale=layer.residual_multiplier if family.startswith("Granite") else 1.0,
    )


def read_head(final_norm: nn.Module, head: nn.Module) -> Head:
    return Head(_norm(final_norm), [Part(part.weight, part.bias) for part in _matrix(head)])


def _family(module: nn.Module, *roles: str) -> str:
    kind = type(module)
    for family in _FAMILIES:
        if kind.__name__ in [family + role for role in roles] and kind.__module__.startswith("transformers.models."):
            return family
    raise Unforeseen(kind.__name__)


def _holds_only(module: nn.Module, *names: str) -> None:
    held = {**module._modules, **module._parameters, **module._buffers}
    if strangers := {name for name, value in held.items() if value is not None} ^ set(names):
        raise Unforeseen(f"{type(module).__name__}.{min(strangers)}")


def _norm(module: Any) -> Norm:
    gemma = _family(module, "RMSNorm") == "Gemma3"
    _holds_only(module, "weight")
    return Norm(module.weight, 1.0, module.eps) if gemma else Norm(module.weight, 0.0, module.variance_epsilon)


def _matrix(*modules: nn.Module) -> Matrix:
    parts = []
    for module in modules:
        if type(module) is not WideningLinear:
            raise Unforeseen(type(module).__name__)
        parts.append(Part(module.weight, module.bias, module))
    return _alike([parts])[0]


def _alike(matrices: Sequence[Matrix]) -> Sequence[Matrix]:
    """The matrices of one product meet one copy of its input, which is ordered for their type."""
    weights = [part.weight for matrix in matrices for part in matrix]
    if len({weight.dtype for weight in weights}) > 1:
        raise Unforeseen("mixed types of weights")
    if (width := weights[0].shape[1]) % _WIDTH_MULTIPLE:
        raise Unforeseen(f"a width of {width}")
    return matrices


def _attention(module: Any) -> Attention:
    normed = _family(module, "Attention") in ("Qwen3", "Qwen3Moe", "Gemma3")
    _holds_only(module, "q_proj", "k_proj", "v_proj", "o_proj", *(("q_norm", "k_norm") if normed else ()))
    qkv, width = _matrix(module.q_proj, module.k_proj, module.v_proj), module.head_dim
    heads, kv_heads = (len(part.weight) // width for part in qkv[:2])
    if width % _HEAD_WIDTH_MULTIPLE or width > MAX_HEAD_WIDTH or heads % kv_heads:
        raise Unforeseen(f"{heads} and {kv_heads} heads of width {width}")
    query_norm, key_norm = (_norm(module.q_norm), _norm(module.k_norm)) if normed else (None, None)
    return Attention(qkv, _matrix(module.o_proj), query_norm, key_norm, heads, kv_heads, width, module.scaling)


def _feed_forward(module: Any) -> FeedForward:
    family = _family(module, "MLP", "MoE", "SparseMoeBlock")
    if type(module).__name__.endswith("MLP"):
        _holds_only(module, "gate_proj", "up_proj", "down_proj", "act_fn")
        gate_up, down = _matrix(module.gate_proj, module.up_proj), _matrix(module.down_proj)
        return FeedForward([gate_up], [down], _activation(module.act_fn))
    router = "router" if family == "GraniteMoe" else "gate"
    _holds_only(module, router, "experts")
    experts = module.experts
    if type(experts) is SeparateExperts:
        gates_ups = [[Part(gate), Part(up)] for gate, up in zip(experts.gate_proj, experts.up_proj, strict=True)]
    elif type(experts) is StackedExperts:
        gates_ups = [[Part(both)] for both in experts.gate_up_proj]
    else:
        raise Unforeseen(type(experts).__name__)
    downs = [[Part(each)] for each in experts.down_proj]
    activation = _activation(experts.activation)
    return FeedForward(_alike(gates_ups), _alike(downs), activation, _router(getattr(module, router)))


def _router(module: Any) -> Router:
    family = _family(module, "TopKRouter")
    _holds_only(module, "weight")
    if not 0 < module.top_k <= len(module.weight) <= MAX_EXPERTS:
        raise Unforeseen(f"{module.top_k} of {len(module.weight)} experts")
    return Router([Part(module.weight)], module.top_k, family != "Qwen3Moe" or bool(module.norm_topk_prob))


def _activation(module: nn.Module) -> tuple[float, float]:
    if type(module).__name__ not in _ACTIVATIONS:
        raise Unforeseen(type(module).__name__)
    return _ACTIVATIONS[type(module).__name__]
