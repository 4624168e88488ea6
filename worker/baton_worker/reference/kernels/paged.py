"""Tuned attention on a CPU, reading the cache's pages in place. Three kernels run in turn on one job.

The first stores the step's keys and values. A task of the second takes up to TASK_QUERIES queries of one row, which are
ordered by token and then by head, to one split of its keys, so that even a lone token has work for every thread. It
keeps a running softmax over blocks of keys, in a fixed piece of the thread's stack. If a key head has few queries, a
task takes several heads, which lie side by side in a page: memory is much faster in order. The third merges the splits.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numba
import torch

from baton_contract.worker_pb2 import PAGE_TOKENS
from baton_worker.reference.kernels import tiles
from baton_worker.reference.kernels.compiling import Kernel, inlined
from baton_worker.reference.kernels.machine import Target
from baton_worker.reference.kernels.team import claim
from baton_worker.reference.kernels.tiles import floats, integers

MAX_HEAD_WIDTH = 512
TASK_QUERIES = 48
BLOCK_PAGES = tiles.STREAMS
BLOCK_TOKENS = BLOCK_PAGES * PAGE_TOKENS
# The score of a sink that takes nothing. It is finite, so that a block with no visible key gives no NaN.
NO_SINK = -3e38
# A split's result for one query is its sums of values, then its peak score and its sum of powers.
STATE_FLOATS = 2


class Step(NamedTuple):
    """What changes from step to step. A job holds its address, and so serves every step."""

    tokens: int
    splits: int
    task_heads: int  # the most key heads in a task
    slots: int  # for each token, page * PAGE_TOKENS + offset
    rows: int  # for each row: its start, its count, the length of its page table, and that table
    row_count: int


class Attention(NamedTuple):
    """Strides are in bytes. Each head's numbers are contiguous."""

    step: int
    out: int  # [tokens, heads, value_width]
    partial: int  # room for [tokens, heads, splits, value_width + STATE_FLOATS]
    q: int
    q_head_stride: int
    q_token_stride: int
    k: int
    k_head_stride: int
    k_token_stride: int
    v: int
    v_head_stride: int
    v_token_stride: int
    keys: int  # [pages, kv_heads, key_width, PAGE_TOKENS]
    values: int  # [pages, kv_heads, PAGE_TOKENS, value_width]
    kv_heads: int
    group: int  # query heads for each key head
    key_width: int
    value_width: int
    window: int
    sinks: int  # or 0
    scale: float
    softcap: float  # or 0


@inlined
def _read_step(address: int) -> Step:
    fields = integers(address)
    return Step(fields[0], fields[1], fields[2], fields[3], fields[4], fields[5])


def kernels(target: Target) -> tuple[Kernel, Kernel, Kernel]:
    return _store_kernel(), _attention_kernel(target), _merge_kernel()


@cache
def _store_kernel() -> Kernel:
    def store(pointer: Any) -> None:
        job = pointer[0]
        step, head = _read_step(job.step), claim(pointer)
        while head < job.kv_heads:
            for token in range(step.tokens):
                page, offset = divmod(integers(step.slots)[token], PAGE_TOKENS)
                held = (page * job.kv_heads + head) * PAGE_TOKENS
                keys = floats(job.keys + 4 * (held * job.key_width + offset))
                values = floats(job.values + 4 * (held + offset) * job.value_width)
                for at in range(job.key_width):
                    keys[at * PAGE_TOKENS] = floats(job.k + head * job.k_head_stride + token * job.k_token_stride)[at]
                for at in range(job.value_width):
                    values[at] = floats(job.v + head * job.v_head_stride + token * job.v_token_stride)[at]
            head = claim(pointer)

    return Kernel(store, Attention, PAGE_TOKENS)


class _Task(NamedTuple):
    table: int
    start: int  # of its row
    first_token: int  # its row's, in the step
    first_query: int
    size: int  # queries for each key head
    first_head: int
    heads: int
    split: int


@cache
def _attention_kernel(target: Target) -> Kernel:
    attend = _task_attender(target)

    def attention(pointer: Any) -> None:
        job = pointer[0]
        step = _read_step(job.step)
        task, passed, row, first_token = claim(pointer), 0, step.rows, 0
        for _ in range(step.row_count):
            start, count, table = integers(row)[0], integers(row)[1], row + 24
            queries = count * job.group
            heads = max(1, min(step.task_heads, TASK_QUERIES // max(1, queries)))
            across = -(-job.kv_heads // heads)
            tasks = -(-queries // TASK_QUERIES) * step.splits * across
            while task < passed + tasks:
                # The last queries go first. They see the most keys, and short tasks let the threads end together.
                rest, head = (passed + tasks - 1 - task) // across, (task - passed) % across * heads
                first = rest // step.splits * TASK_QUERIES
                size, own_heads = min(TASK_QUERIES, queries - first), min(heads, job.kv_heads - head)
                attend(job, _Task(table, start, first_token, first, size, head, own_heads, rest % step.splits), step)
                task = claim(pointer)
            passed, row, first_token = passed + tasks, table + 8 * integers(row)[2], first_token + count

    return Kernel(attention, Attention, target, PAGE_TOKENS)


@inlined
def _token_and_head(job: Any, task: _Task, query: int) -> tuple[int, int]:
    """Of one of a task's queries, in the step and among all the query heads."""
    token, head = divmod(task.first_query + query % task.size, job.group)
    return task.first_token + token, (task.first_head + query // task.size) * job.group + head


def _task_attender(target: Target) -> Any:
    tile_queries, attend_block = target.outer_rows, _block_attender(target)
    allocate_vectors = tiles.stack_floats(TASK_QUERIES * MAX_HEAD_WIDTH)
    allocate_states, allocate_list = (
        tiles.stack_floats(TASK_QUERIES * STATE_FLOATS),
        tiles.stack_floats(4 * BLOCK_PAGES),
    )

    def attend(job: Any, task: _Task, step: Step) -> None:
        queries, sums, states, coming = allocate_vectors(), allocate_vectors(), allocate_states(), allocate_list()
        for query in range(task.heads * task.size):
            token, head = _token_and_head(job, task, query)
            q = floats(job.q + head * job.q_head_stride + token * job.q_token_stride)
            for at in range(job.key_width):
                floats(queries)[query * job.key_width + at] = q[at] * numba.float32(job.scale)
            floats(states)[2 * query], floats(states)[2 * query + 1] = NO_SINK, 0
        for at in range(task.heads * task.size * job.value_width):
            floats(sums)[at] = 0
        oldest = max(0, task.start + task.first_query // job.group - job.window + 1) // PAGE_TOKENS
        pages = (task.start + (task.first_query + task.size - 1) // job.group) // PAGE_TOKENS + 1 - oldest
        end = oldest + pages * (task.split + 1) // step.splits
        for page in range(oldest + pages * task.split // step.splits, end, BLOCK_PAGES):
            for head in range(task.heads):
                next_block, next_head = divmod(head + 1, task.heads)
                for at in range(BLOCK_PAGES):
                    next_page = integers(task.table)[min(page + next_block * BLOCK_PAGES + at, end - 1)]
                    held = 4 * PAGE_TOKENS * (next_page * job.kv_heads + task.first_head + next_head)
                    integers(coming)[at] = job.keys + held * job.key_width
                    integers(coming)[BLOCK_PAGES + at] = job.values + held * job.value_width
                for query in range(0, task.size, tile_queries):
                    at, size = head * task.size + query, min(tile_queries, task.size - query)
                    attend_block(
                        job, task.table + 8 * page, end - page, task.first_head + head, task.start - page * PAGE_TOKENS,
                        task.first_query + query, size, queries + 4 * at * job.key_width,
                        sums + 4 * at * job.value_width, states + 4 * STATE_FLOATS * at, coming,
                    )  # fmt: skip
        for query in range(task.heads * task.size):
            token, head = _token_and_head(job, task, query)
            index = (token * job.kv_heads * job.group + head) * step.splits + task.split
            partial = floats(job.partial + 4 * index * (job.value_width + STATE_FLOATS))
            for at in range(job.value_width):
                partial[at] = floats(sums)[query * job.value_width + at]
            for at in range(STATE_FLOATS):
                partial[job.value_width + at] = floats(states)[STATE_FLOATS * query + at]

    return inlined(attend)


def _block_attender(target: Target) -> Any:
    """Adds one block of keys to the running softmax of one tile of queries.

    Meanwhile it prefetches the next block, whose pages' keys and then values are listed at `coming`.
    """
    vectors, stride = PAGE_TOKENS // target.lanes, 4 * BLOCK_TOKENS
    tile = tiles.outer_tile(torch.float32, target.lanes, [(count + 1, vectors) for count in range(target.outer_rows)])
    soften, allocate_scores = tiles.softener(target.lanes), tiles.stack_floats(target.outer_rows * BLOCK_TOKENS)

    def attend_block(
        job: Any, table: int, pages_left: int, kv_head: int, start: int, first: int, size: int, queries: int, sums: int,
        states: int, coming: int,
    ) -> None:  # fmt: skip
        # Positions and `table` count from the block's first key. Nothing at or past `end` may reach a sum: it is stale.
        end = min(BLOCK_TOKENS, pages_left * PAGE_TOKENS, start + (first + size - 1) // job.group + 1)
        if end <= 0:
            return
        scores, pages = allocate_scores(), -(-end // PAGE_TOKENS)
        key_bytes, value_bytes = 4 * job.key_width, 4 * job.value_width
        for page in range(pages):
            held = (integers(table)[page] * job.kv_heads + kv_head) * PAGE_TOKENS
            tile(
                size, scores + 4 * PAGE_TOKENS * page, stride, queries, key_bytes, 4, job.keys + held * key_bytes,
                4 * PAGE_TOKENS, job.key_width, 0, coming, page * job.key_width,
            )  # fmt: skip
        for query in range(size):
            position, row = start + (first + query) // job.group, floats(scores + query * stride)
            if job.softcap:
                for key in range(end):
                    row[key] = math.tanh(row[key] / numba.float32(job.softcap)) * job.softcap
            for key in range(min(end, position + 1 - job.window)):
                row[key] = -math.inf
            for key in range(max(0, position + 1), pages * PAGE_TOKENS):
                row[key] = -math.inf
            shrink = soften(scores + query * stride, pages * vectors, states + 8 * query)
            if shrink != 1:
                for at in range(job.value_width):
                    floats(sums + query * value_bytes)[at] *= shrink
        tiled_width = job.value_width - job.value_width % PAGE_TOKENS
        for page in range(pages):
            values = job.values + (integers(table)[page] * job.kv_heads + kv_head) * PAGE_TOKENS * value_bytes
            powers, depth = scores + 4 * PAGE_TOKENS * page, min(PAGE_TOKENS, end - page * PAGE_TOKENS)
            for at in range(0, tiled_width, PAGE_TOKENS):
                tile(
                    size, sums + 4 * at, value_bytes, powers, stride, 4, values + 4 * at, value_bytes, depth, 1,
                    coming + 8 * BLOCK_PAGES, page * job.value_width + at,
                )  # fmt: skip
            for at in range(tiled_width, job.value_width):
                for query in range(size):
                    for key in range(depth):
                        product = floats(powers + query * stride)[key] * floats(values + key * value_bytes)[at]
                        floats(sums + query * value_bytes)[at] += product

    return inlined(attend_block)


@cache
def _merge_kernel() -> Kernel:
    def merge(pointer: Any) -> None:
        job = pointer[0]
        step, token, heads = _read_step(job.step), claim(pointer), job.kv_heads * job.group
        size = job.value_width + STATE_FLOATS
        while token < step.tokens:
            for head in range(heads):
                partial = floats(job.partial + 4 * (token * heads + head) * step.splits * size)
                out = floats(job.out + 4 * (token * heads + head) * job.value_width)
                peak = sink = max(floats(job.sinks)[head], NO_SINK) if job.sinks else NO_SINK
                for split in range(step.splits):
                    peak = max(peak, partial[split * size + job.value_width])
                total = math.exp(sink - peak) if job.sinks else 0.0
                for at in range(job.value_width):
                    out[at] = 0
                for split in range(step.splits):
                    shrink = numba.float32(math.exp(partial[split * size + job.value_width] - peak))
                    total += shrink * partial[split * size + job.value_width + 1]
                    for at in range(job.value_width):
                        out[at] += shrink * partial[split * size + at]
                for at in range(job.value_width):
                    out[at] /= numba.float32(total)
            token = claim(pointer)

    return Kernel(merge, Attention)
