"""Attention with a gradient, over examples that lie end to end. Its memory grows only linearly with their length."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

ATTENTION = "baton_training"
BLOCK_TOKENS = 128


@dataclass(frozen=True)
class _Rule:
    scale: float
    window: int
    softcap: float | None


def _packed_attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: tuple[Sequence[int], int | None],
    *,
    scaling: float,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """As in serving, the mask carries what is ours: the examples' lengths, and the layer's window."""
    lengths, window = attention_mask
    examples = zip(*(each.split_with_sizes(lengths, dim=2) for each in (q, k, v)), strict=True)
    results = [
        _attend(queries, keys, values, s_aux, _Rule(scaling, window or queries.shape[2], softcap)).transpose(1, 2)
        for queries, keys, values in examples
    ]
    return torch.cat(results, dim=1) if len(results) > 1 else results[0], None


def _attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, rule: _Rule) -> Tensor:
    """All are [1, heads or key heads, tokens, width]."""
    # In any other case torch would keep the scores of every pair of tokens, or cannot do it at all.
    if q.is_cpu and k.shape == v.shape and rule.window >= q.shape[2] and not rule.softcap and sinks is None:
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=rule.scale, enable_gqa=True)
    result: Tensor = _InBlocks.apply(q, k, v, sinks, rule)  # type: ignore[no-untyped-call]
    return result


class _InBlocks(torch.autograd.Function):
    """Takes a block of queries at a time, and computes its scores again for the gradient."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, rule: _Rule) -> Tensor:
        ctx.save_for_backward(q, k, v, sinks)
        ctx.rule = rule
        blocks = _blocks(q.shape[2], rule.window)
        return torch.cat([_block(rule, q[:, :, rows], k[:, :, seen], v[:, :, seen], sinks) for rows, seen in blocks], 2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [each for each in ctx.saved_tensors if each is not None]
        sums = [torch.zeros_like(each) for each in inputs]
        for rows, seen in _blocks(gradient.shape[2], ctx.rule.window):
            places = [(..., tokens, slice(None)) for tokens in (rows, seen, seen)] + [(...,)]
            parts = [each[place].detach().requires_grad_() for each, place in zip(inputs, places, strict=False)]
            with torch.enable_grad():
                gradients = torch.autograd.grad(_block(ctx.rule, *parts), parts, gradient[:, :, rows])
            for total, place, part in zip(sums, places, gradients, strict=False):
                total[place] += part
        return *sums, *[None] * (5 - len(sums))


def _blocks(tokens: int, window: int) -> Iterator[tuple[slice, slice]]:
    """Each block's queries, and the keys that they see. Both end at the same token."""
    for first in range(0, tokens, BLOCK_TOKENS):
        yield slice(first, first + BLOCK_TOKENS), slice(max(0, first - window + 1), first + BLOCK_TOKENS)


def _block(rule: _Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
    (_, heads, queries, width), (_, key_heads, keys, _) = q.shape, k.shape
    scores = ((q * rule.scale).reshape(key_heads, -1, width) @ k[0].mT).view(heads, queries, keys)
    if rule.softcap:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    positions = torch.arange(keys, device=q.device)
    behind = positions[-queries:, None] - positions
    scores = scores.masked_fill((behind < 0) | (behind >= rule.window), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(heads, 1, 1).expand(heads, queries, 1)], dim=2)
    shares = scores.softmax(dim=2)[:, :, :keys]
    return (shares.reshape(key_heads, -1, keys) @ v[0]).view(1, heads, queries, -1)


AttentionInterface.register(ATTENTION, _packed_attention)
