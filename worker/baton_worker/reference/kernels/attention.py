"""Causal attention for packed rows, over a cache that sequences share in pages."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, PAGE_TOKENS

KEY_BLOCK_TOKENS = 256


class PagedCache:
    """One layer's float32 keys and values. On a CPU a page takes memory only once it is written.

    It holds `pages * PAGE_TOKENS * kv_heads * (key_width + value_width) * 4` bytes when full. The caller decides which
    sequence owns a page, best the lowest free one, and need not clear it between owners.
    """

    def __init__(self, pages: int, kv_heads: int, key_width: int, value_width: int, device: torch.device) -> None:
        self.keys = _untouched((pages, kv_heads, PAGE_TOKENS, key_width), device)
        self.values = _untouched((pages, kv_heads, PAGE_TOKENS, value_width), device)


def _untouched(shape: tuple[int, ...], device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=torch.float32, device=device)
    memory = mmap.mmap(-1, 4 * math.prod(shape), flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(memory, dtype=torch.float32).view(shape)


@dataclass(frozen=True)
class PagedRow:
    """A row of a step: `count` new tokens from position `start`. Position p lives in `pages[p // PAGE_TOKENS]`."""

    start: int
    count: int
    pages: Sequence[int]


class StepLayout:
    """Where a step's tokens lie, in the order of `rows`. Built once a step, and shared by every layer."""

    def __init__(self, rows: Sequence[PagedRow], device: torch.device) -> None:
        self.rows = rows
        self.tables = [torch.tensor(row.pages, device=device) for row in rows]
        places = [(row.pages[p // PAGE_TOKENS], p) for row in rows for p in range(row.start, row.start + row.count)]
        self.pages, positions = torch.tensor(places, device=device).unbind(1)
        self.offsets = positions % PAGE_TOKENS


def attend(
    cache: PagedCache,
    layout: StepLayout,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Store the step's keys and values, and return each token's attention as [1, T, heads, value_width].

    q is [1, heads, T, key_width], k [1, kv_heads, T, key_width] and v [1, kv_heads, T, value_width]: float32, with any
    strides. A query sees its sequence's keys where `0 <= query_position - key_position < window`. Scaled scores are
    capped as `tanh(score / softcap) * softcap`. `sinks` is [heads], of any floating type: one more softmax column.
    """
    cache.keys[layout.pages, :, layout.offsets] = k[0].transpose(0, 1)
    cache.values[layout.pages, :, layout.offsets] = v[0].transpose(0, 1)
    heads, kv_heads = q.shape[1], k.shape[1]
    out = q.new_empty(1, q.shape[2], heads, v.shape[3])
    first = 0
    for row, table in zip(layout.rows, layout.tables, strict=True):
        end = row.start + row.count
        held = torch.arange(end, device=q.device)
        keys, values = (
            t[table[held // PAGE_TOKENS], :, held % PAGE_TOKENS].transpose(0, 1).repeat_interleave(heads // kv_heads, 0)
            for t in (cache.keys, cache.values)
        )
        scores = q[0, :, first : first + row.count] @ keys.mT * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        distance = held[row.start :, None] - held
        scores.masked_fill_((distance < 0) | (distance >= (window or end)), -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(-1, 1, 1).expand(-1, row.count, 1)], -1)
        out[0, first : first + row.count] = (scores.softmax(-1)[..., :end] @ values).transpose(0, 1)
        first += row.count
    return out


def attention_scratch_bytes(heads: int, kv_heads: int, key_width: int, value_width: int) -> int:
    """The most that `attend` allocates in a step, its result included. It does not grow with the context."""
    widths = key_width + value_width
    return 4 * (
        MAX_STEP_TOKENS * heads * (2 * KEY_BLOCK_TOKENS + 3 * widths) + 2 * KEY_BLOCK_TOKENS * kv_heads * widths
    )
