"""Causal attention for packed rows, over a cache that sequences share in pages."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, PAGE_TOKENS
from baton_worker.reference.kernels import machine, paged

KEY_BLOCK_TOKENS = 256
_NO_WINDOW = 1 << 40


class PagedCache:
    """One layer's float32 keys and values. On a CPU a page takes memory only once it is written.

    It holds `pages * PAGE_TOKENS * kv_heads * (key_width + value_width) * 4` bytes when full. The caller decides which
    sequence owns a page, best the lowest free one, and need not clear it between owners.
    """

    def __init__(self, pages: int, kv_heads: int, key_width: int, value_width: int, device: torch.device) -> None:
        # Both are [pages, kv_heads, PAGE_TOKENS, width]. In memory, a page's keys lie side by side, so that their
        # scores are the lanes of a vector.
        self.keys = _untouched((pages, kv_heads, key_width, PAGE_TOKENS), device).mT
        self.values = _untouched((pages, kv_heads, PAGE_TOKENS, value_width), device)

    def copy_page(self, source: int, to: int) -> None:
        self.keys[to], self.values[to] = self.keys[source], self.values[source]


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
        self.page_span = range(min(min(row.pages) for row in rows), max(max(row.pages) for row in rows) + 1)
        slots = [
            row.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
            for row in rows
            for position in range(row.start, row.start + row.count)
        ]
        records = [number for row in rows for number in (row.start, row.count, len(row.pages), *row.pages)]
        self.slots, self.records = (torch.from_numpy(np.array(each, np.int64)).to(device) for each in (slots, records))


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
    The result takes no gradient.
    """
    _check(cache, layout, q, k, v, sinks)
    out = q.new_empty((1, q.shape[2], q.shape[1], v.shape[3]))
    sinks = None if sinks is None else sinks.float().contiguous()
    rule = _Rule(scale, window or _NO_WINDOW, softcap or 0.0, sinks)
    if machine.TARGET and q.is_cpu and max(k.shape[3], v.shape[3]) <= paged.MAX_HEAD_WIDTH:
        _store_tuned(cache.keys, layout, k)
        _store_tuned(cache.values, layout, v)
        _attend_tuned(machine.TARGET, out, cache, layout, q, rule)
    else:
        _attend_in_torch(out, cache, layout, q, k, v, rule)
    return out


def attention_scratch_bytes(heads: int, kv_heads: int, key_width: int, value_width: int) -> int:
    """The most that `attend` allocates in a step, its result included. It does not grow with the context.

    This is the bound for plain torch. The tuned kernel needs only its result.
    """
    widths = key_width + value_width
    return 4 * (
        MAX_STEP_TOKENS * heads * (2 * KEY_BLOCK_TOKENS + 3 * widths) + 2 * KEY_BLOCK_TOKENS * kv_heads * widths
    )


@dataclass(frozen=True)
class _Rule:
    scale: float
    window: int
    softcap: float
    sinks: Tensor | None


def _check(cache: PagedCache, layout: StepLayout, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
    """The kernels see only addresses, so a mismatch would give wrong numbers instead of an error."""
    pages, kv_heads, _, key_width = cache.keys.shape
    heads, tokens = q.shape[1], layout.slots.shape[0]
    expected = (
        (1, heads, tokens, key_width),
        (1, kv_heads, tokens, key_width),
        (1, kv_heads, tokens, cache.values.shape[3]),
    )
    for given, shape in zip((q, k, v), expected, strict=True):
        if given.shape != shape or given.dtype != torch.float32 or given.device != cache.keys.device:
            raise ValueError(f"Attention needs float32 {list(shape)}, and got {given.dtype} {list(given.shape)}.")
    if heads % kv_heads or (sinks is not None and sinks.shape != (heads,)):
        raise ValueError(f"Attention's {heads} heads do not match its {kv_heads} key heads or its sinks.")
    if layout.page_span.start < 0 or layout.page_span.stop > pages:
        raise ValueError(f"A page table names a page outside the cache's {pages}.")


def _store_tuned(pages: Tensor, layout: StepLayout, new: Tensor) -> None:
    new = new if new.stride(3) == 1 else new.contiguous()
    _, kv_heads, tokens, width = new.shape
    job = paged.Store(
        pages.data_ptr(), 4 * pages.stride(2), 4 * pages.stride(3), new.data_ptr(), 4 * new.stride(1),
        4 * new.stride(2), layout.slots.data_ptr(), tokens, kv_heads, width,
    )  # fmt: skip
    paged.store_kernel().run(job, torch.get_num_threads())


def _attend_tuned(
    target: machine.Target, out: Tensor, cache: PagedCache, layout: StepLayout, q: Tensor, rule: _Rule
) -> None:
    q = q if q.stride(3) == 1 else q.contiguous()
    _, kv_heads, _, value_width = cache.values.shape
    job = paged.Attention(
        out.data_ptr(), q.data_ptr(), 4 * q.stride(1), 4 * q.stride(2), cache.keys.data_ptr(), cache.values.data_ptr(),
        layout.records.data_ptr(), len(layout.rows), kv_heads, q.shape[1] // kv_heads, q.shape[3], value_width,
        rule.window, 0 if rule.sinks is None else rule.sinks.data_ptr(), rule.scale, rule.softcap,
    )  # fmt: skip
    paged.attention_kernel(target).run(job, torch.get_num_threads())


@torch.no_grad()
def _attend_in_torch(
    out: Tensor, cache: PagedCache, layout: StepLayout, q: Tensor, k: Tensor, v: Tensor, rule: _Rule
) -> None:
    pages, offsets = layout.slots // PAGE_TOKENS, layout.slots % PAGE_TOKENS
    cache.keys[pages, :, offsets] = k[0].transpose(0, 1)
    cache.values[pages, :, offsets] = v[0].transpose(0, 1)
    first = record = 0
    for row in layout.rows:
        table, tokens = layout.records[record + 3 :], slice(first, first + row.count)
        out[0, tokens] = _attend_row(cache, table, row.start, q[0, :, tokens], rule).transpose(0, 1)
        first, record = tokens.stop, record + 3 + len(row.pages)


def _attend_row(cache: PagedCache, table: Tensor, start: int, q: Tensor, rule: _Rule) -> Tensor:
    """A running softmax over blocks of keys. q is [heads, count, key_width], and the result is like it."""
    (heads, count, _), kv_heads = q.shape, cache.keys.shape[1]
    end = start + count
    positions = torch.arange(start, end, device=q.device)[:, None]
    q = (q * rule.scale).reshape(kv_heads, -1, q.shape[2])  # [kv_heads, group * count, key_width]
    peak = q.new_full((heads, count, 1), paged.NO_SINK)
    if rule.sinks is not None:
        peak = peak.maximum(rule.sinks.view(heads, 1, 1))
    total, sums = torch.ones_like(peak), q.new_zeros((heads, count, cache.values.shape[3]))
    # A row with few tokens takes longer blocks, as far as the scratch that it leaves unused has room for their keys.
    key_floats = 2 * (heads * count + kv_heads * (q.shape[2] + sums.shape[2]))
    block_tokens = max(KEY_BLOCK_TOKENS, 2 * MAX_STEP_TOKENS * heads * KEY_BLOCK_TOKENS // key_floats)
    for first in range(max(0, start - rule.window + 1), end, block_tokens):
        # Whole pages are never gathered: past the row's end they are stale, and zero times NaN is NaN.
        held = torch.arange(first, min(first + block_tokens, end), device=q.device)
        pages, offsets = table[held // PAGE_TOKENS], held % PAGE_TOKENS
        scores = (q @ cache.keys[pages, :, offsets].permute(1, 2, 0)).view(heads, count, -1)
        if rule.softcap:
            scores.div_(rule.softcap).tanh_().mul_(rule.softcap)
        scores.masked_fill_((held > positions) | (held <= positions - rule.window), -math.inf)
        new_peak = peak.maximum(scores.amax(-1, keepdim=True))
        shrink, peak = (peak - new_peak).exp_(), new_peak
        total.mul_(shrink).add_(scores.sub_(peak).exp_().sum(-1, keepdim=True))
        added = scores.view(kv_heads, -1, len(held)) @ cache.values[pages, :, offsets].transpose(0, 1)
        sums.mul_(shrink).add_(added.view_as(sums))
    return sums.div_(total)
