"""Float32 products with weights that stay as their file holds them.

Activations are float32. A weight is bfloat16, float16 or float32, of any size, on the activations' device. It may be
an unaligned view of a read-only mapping, a range of rows, or one expert of a stack. It is never written, and never
copied or widened beyond one block. A bias has any floating type.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn

BLOCK_ELEMENTS = 1 << 20


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [..., in] times weight [out, in], as a new float32 tensor [..., out]. Only `x` can take a gradient."""
    return _Product.apply(x, weight, bias)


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
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        y = x.new_empty(*x.shape[:-1], weight.shape[0])
        height = max(1, BLOCK_ELEMENTS // weight.shape[1])
        for first in range(0, weight.shape[0], height):
            y[..., first : first + height] = nn.functional.linear(x, weight[first : first + height].float())
        return y if bias is None else y.add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return transposed_linear(gradient, ctx.weight), None, None
