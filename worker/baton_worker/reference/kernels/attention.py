"""Causal attention for packed rows, over a cache that sequences share in pages."""

import ctypes
import math
import mmap
from array import array
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, PAGE_TOKENS
from baton_worker.reference.kernels import machine, paged

KEY_BLOCK_TOKENS = 256
NO_WINDOW = 1 << 40
# A row's keys are split until each thread can have this many tasks, but not into shorter runs than this.
_TASKS_PER_THREAD = 4
_SPLIT_TOKENS = 128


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
    return untouched_floats(math.prod(shape), huge_pages=True).view(shape)


def untouched_floats(count: int, *, huge_pages: bool) -> Tensor:
    """They take memory only once they are written: megabytes at a time with `huge_pages`, which are faster to read."""
    memory = mmap.mmap(-1, 4 * count, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # from a kernel that has none
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.float32)


@dataclass(frozen=True)
class PagedRow:
    """A row of a step: `count` new tokens from position `start`. Position p lives in `pages[p // PAGE_TOKENS]`."""

    start: int
    count: int
    pages: Sequence[int]


class StepLayout:
    """Where a step's tokens lie, in the order of `rows`. Built once a step, and shared by every layer."""

    def __init__(self, rows: Sequence[PagedRow], device: torch.device) -> None:
        self.rows, self._device = rows, device
        self._slots, self._records = array("q"), array("q")
        for row in rows:
            positions = range(row.start, row.start + row.count)
            self._slots.extend([row.pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions])
            self._records.extend([row.start, row.count, len(row.pages), *row.pages])
        self.tokens = len(self._slots)

    @cached_property
    def page_span(self) -> range:
        return range(min(min(row.pages) for row in self.rows), max(max(row.pages) for row in self.rows) + 1)

    @cached_property
    def on_device(self) -> list[Tensor]:
        """The slots and the rows of a `paged.Step`."""
        return [torch.frombuffer(each, dtype=torch.int64).to(self._device) for each in (self._slots, self._records)]

    def for_kernels(self, kv_heads: int, threads: int) -> paged.Step:
        """Its splits times its tokens are at most MAX_STEP_TOKENS, unless the tokens alone are more."""
        tasks, longest = _TASKS_PER_THREAD * threads, max(row.start + row.count for row in self.rows)
        splits = max(1, min(tasks, longest // _SPLIT_TOKENS, MAX_STEP_TOKENS // self.tokens))
        slots, records = self._slots.buffer_info()[0], self._records.buffer_info()[0]
        return paged.Step(self.tokens, splits, max(1, kv_heads * splits // tasks), slots, records, len(self.rows))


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
    rule = Rule(scale, window or NO_WINDOW, softcap or 0.0, sinks)
    if machine.TARGET and q.is_cpu and max(k.shape[3], v.shape[3]) <= paged.MAX_HEAD_WIDTH:
        kernels, threads = paged.kernels(machine.TARGET), torch.get_num_threads()
        step = layout.for_kernels(k.shape[1], threads)
        fields = (ctypes.c_int64 * len(step))(*step)
        partial = q.new_empty(step.tokens * step.splits * q.shape[1] * (v.shape[3] + paged.STATE_FLOATS))
        q, k, v = (each if each.stride(3) == 1 else each.contiguous() for each in (q, k, v))
        job = tuned_job(ctypes.addressof(fields), out, partial, (q, k, v), cache, rule)
        for kernel in kernels:
            kernel.run(job, threads)
    else:
        _attend_in_torch(out, cache, layout, q, k, v, rule)
    return out


def attention_scratch_bytes(heads: int, kv_heads: int, key_width: int, value_width: int) -> int:
    """The most that `attend` allocates in a step, its result included. It does not grow with the context.

    This is the bound for plain torch. The tuned kernels need less.
    """
    widths = key_width + value_width
    return 4 * (
        MAX_STEP_TOKENS * heads * (2 * KEY_BLOCK_TOKENS + 3 * widths) + 2 * KEY_BLOCK_TOKENS * kv_heads * widths
    )


@dataclass(frozen=True)
class Rule:
    scale: float
    window: int
    softcap: float
    sinks: Tensor | None


def _check(cache: PagedCache, layout: StepLayout, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
    """The kernels see only addresses, so a mismatch would give wrong numbers instead of an error."""
    pages, kv_heads, _, key_width = cache.keys.shape
    heads, tokens = q.shape[1], layout.tokens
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


def tuned_job(
    step: int, out: Tensor, partial: Tensor, qkv: Sequence[Tensor], cache: PagedCache, rule: Rule
) -> paged.Attention:
    """`step` is the address of a Step. q, k and v are shaped as for `attend`, with each head's numbers contiguous."""
    q, k, v = ((each.data_ptr(), 4 * each.stride(1), 4 * each.stride(2)) for each in qkv)
    _, kv_heads, _, key_width = cache.keys.shape
    return paged.Attention(
        step, out.data_ptr(), partial.data_ptr(), *q, *k, *v, cache.keys.data_ptr(), cache.values.data_ptr(), kv_heads,
        qkv[0].shape[1] // kv_heads, key_width, cache.values.shape[3], rule.window,
        0 if rule.sinks is None else rule.sinks.data_ptr(), rule.scale, rule.softcap,
    )  # fmt: skip


@torch.no_grad()
def _attend_in_torch(
    out: Tensor, cache: PagedCache, layout: StepLayout, q: Tensor, k: Tensor, v: Tensor, rule: Rule
) -> None:
    slots, records = layout.on_device
    pages, offsets = slots // PAGE_TOKENS, slots % PAGE_TOKENS
    cache.keys[pages, :, offsets] = k[0].transpose(0, 1)
    cache.values[pages, :, offsets] = v[0].transpose(0, 1)
    first = record = 0
    for row in layout.rows:
        table, tokens = records[record + 3 :], slice(first, first + row.count)
        out[0, tokens] = _attend_row(cache, table, row.start, q[0, :, tokens], rule).transpose(0, 1)
        first, record = tokens.stop, record + 3 + len(row.pages)


def _attend_row(cache: PagedCache, table: Tensor, start: int, q: Tensor, rule: Rule) -> Tensor:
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
