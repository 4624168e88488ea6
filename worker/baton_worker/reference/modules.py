"""Replacements for the transformers modules that hold large matrices, computing in float32 over weights as stored."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from baton_worker.reference.kernels.linear import WideningLinear, linear, transposed_linear


class TransposedLinear(nn.Module):
    """GPT-2's Conv1D, whose weight is [in, out]."""

    def __init__(self, original: Conv1D) -> None:
        super().__init__()
        self.weight, self.bias = original.weight, original.bias

    def forward(self, x: Tensor) -> Tensor:
        return transposed_linear(x, self.weight, self.bias)


class Experts(nn.Module):
    """Runs each chosen expert once, on all its tokens. A subclass knows one way in which files hold the matrices."""

    def __init__(self, count: int, inner_width: int) -> None:
        super().__init__()
        self.count, self.inner_width = count, inner_width

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """`hidden` is [tokens, width]. `chosen` and `shares` are [tokens, experts per token]."""
        ranked, order = chosen.flatten().sort(stable=True)
        experts, counts = ranked.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
        batches = hidden[order // chosen.shape[1]].split_with_sizes(counts.tolist())
        results = torch.cat([self.run(expert, x) for expert, x in zip(experts.tolist(), batches, strict=True)])
        del batches  # as large as the results
        # Undoing the sort and summing is repeatable on a card, where index_add_ is not.
        results = results[order.argsort()].view(*chosen.shape, -1)
        return (shares[:, None] @ results)[:, 0]

    def run(self, expert: int, x: Tensor) -> Tensor:
        raise NotImplementedError


class SeparateExperts(Experts):
    """Three tensors for each expert. transformers would stack them, which copies them out of the mapped file."""

    def __init__(self, original: Any) -> None:
        count, width, inner = original.down_proj.shape
        super().__init__(count, inner)
        self.activation = original.act_fn
        self.gate_proj, self.up_proj, self.down_proj = (
            nn.ParameterList(torch.empty(shape, device="meta") for _ in range(count))
            for shape in ((inner, width), (inner, width), (width, inner))
        )

    def run(self, expert: int, x: Tensor) -> Tensor:
        gated = self.activation(linear(x, self.gate_proj[expert])) * linear(x, self.up_proj[expert])
        return linear(gated, self.down_proj[expert])


class StackedExperts(Experts):
    """Two tensors for all the experts: [experts, 2 * inner, width] and [experts, width, inner]."""

    def __init__(self, original: Any) -> None:
        super().__init__(original.num_experts, original.intermediate_dim)
        self.activation = original.act_fn
        self.gate_up_proj, self.down_proj = original.gate_up_proj, original.down_proj

    def run(self, expert: int, x: Tensor) -> Tensor:
        gate, up = linear(x, self.gate_up_proj[expert]).chunk(2, dim=-1)
        return linear(self.activation(gate) * up, self.down_proj[expert])


class TransposedExperts(Experts):
    """gpt-oss: stacked as [experts, in, out], with biases and a clamped gate."""

    def __init__(self, original: Any) -> None:
        super().__init__(original.num_experts, original.intermediate_size)
        self.gate = original._apply_gate
        self.gate_up_proj, self.gate_up_proj_bias = original.gate_up_proj, original.gate_up_proj_bias
        self.down_proj, self.down_proj_bias = original.down_proj, original.down_proj_bias

    def run(self, expert: int, x: Tensor) -> Tensor:
        gated = self.gate(transposed_linear(x, self.gate_up_proj[expert], self.gate_up_proj_bias[expert]))
        return transposed_linear(gated, self.down_proj[expert], self.down_proj_bias[expert])


def replace_modules(parent: nn.Module, *, separate_experts: bool) -> None:
    for name, child in list(parent.named_children()):
        if isinstance(child, nn.Linear):
            setattr(parent, name, WideningLinear.adopt(child))
        elif isinstance(child, Conv1D):
            setattr(parent, name, TransposedLinear(child))
        elif name == "experts":
            layout = (
                TransposedExperts if child.is_transposed else SeparateExperts if separate_experts else StackedExperts
            )
            setattr(parent, name, layout(child))
        else:
            replace_modules(child, separate_experts=separate_experts)


def stays_as_stored(module: nn.Module, attribute: str) -> bool:
    """Whether a tensor is only ever read by code that widens it. Any other must be float32."""
    holders = (WideningLinear, TransposedLinear, Experts, nn.ParameterList, nn.Embedding)
    return isinstance(module, holders) and not attribute.endswith("bias")
