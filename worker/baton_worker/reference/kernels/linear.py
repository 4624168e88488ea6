"""Float32 products with weights that stay as their file holds them.

Activations are float32. A weight is bfloat16, float16 or float32, of any size, on the activations' device. It may be
an unaligned view of a read-only mapping, a range of rows, or one expert of a stack. It is never written, and never
copied or widened beyond one block. A bias has any floating type.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn

from baton_worker.reference.kernels import machine, products
from baton_worker.reference.kernels.llvm import WEIGHT_TYPES

BLOCK_ELEMENTS = 4 << 20


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., in] times weight [out, in], as a new float32 tensor [..., out]. Only a float32 weight can be trained."""
    y: Tensor
    if (x.requires_grad or weight.requires_grad) and torch.is_grad_enabled():
        y = _Product.apply(x, weight)  # type: ignore[no-untyped-call]
        return y if bias is None else y + bias
    y = _product(x, weight)
    return y if bias is None else y.add_(bias)


def transposed_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `linear`, for a weight stored as [in, out]."""
    return linear(x, weight.t(), bias)


class WideningLinear(nn.Linear):
    """A frozen `nn.Linear` that takes and gives float32, whatever its weight holds."""

    @classmethod
    def adopt(cls, module: nn.Linear) -> Self:
        """A replacement for `module` that shares its weight and bias, and freezes them."""
        adopted = cls(module.in_features, module.out_features, bias=False, device="meta")
        adopted.weight, adopted.bias = module.weight, module.bias
        return adopted.requires_grad_(False)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _product(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        by_x = transposed_linear(gradient, weight) if ctx.needs_input_grad[0] else None
        return by_x, None if x is None else gradient.flatten(0, -2).t() @ x.flatten(0, -2)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    shape, (height, width) = x.shape, weight.shape
    # The kernels see only addresses, so a mismatch here would give wrong numbers instead of an error.
    if shape[-1] != width or x.dtype != torch.float32 or weight.dtype not in WEIGHT_TYPES:
        raise ValueError(f"Cannot multiply {x.dtype} {list(shape)} by a weight of {weight.dtype} {[height, width]}.")
    x = x.contiguous()
    y = x.new_empty((*shape[:-1], height))
    tuned_height = tuned_width = 0
    if machine.TARGET and x.is_cpu and weight.is_cpu:
        tuned_height, tuned_width = products.multiply(machine.TARGET, y, x, weight)
    if tuned_height < height or tuned_width < width:
        flat_x, flat_y = x.view(-1, width), y.view(-1, height)
        flat_y[:, tuned_height:] = 0
        _add_in_blocks(flat_y[:, tuned_height:], flat_x, weight.detach()[tuned_height:])
        _add_in_blocks(flat_y[:, :tuned_height], flat_x[:, tuned_width:], weight.detach()[:tuned_height, tuned_width:])
    return y


def _add_in_blocks(y: Tensor, x: Tensor, weight: Tensor) -> None:
    """Plain torch: all of a product on a card or an old CPU, and otherwise the edge that is narrower than a tile."""
    if weight.numel():
        rows = max(1, BLOCK_ELEMENTS // weight.shape[1])
        for first in range(0, weight.shape[0], rows):
            y[:, first : first + rows].addmm_(x, weight[first : first + rows].float().t())
