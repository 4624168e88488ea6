"""Tuned attention on a CPU, reading the cache's pages in place.

A task is one key head of one row, for up to TASK_QUERIES of its queries, which are ordered by token and then by head.
It takes a running softmax over blocks of keys, so its scratch memory is a fixed piece of the thread's stack.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numba
import torch

from baton_contract.worker_pb2 import PAGE_TOKENS
from baton_worker.reference.kernels import tiles
from baton_worker.reference.kernels.compiling import Kernel
from baton_worker.reference.kernels.machine import Target
from baton_worker.reference.kernels.tiles import claim, floats, integers

MAX_HEAD_WIDTH = 512
TASK_QUERIES = 48
BLOCK_TOKENS = 8 * PAGE_TOKENS
# The score of a sink that takes nothing. It is finite, so that a block with no visible key gives no NaN.
NO_SINK = -3e38


class Store(NamedTuple):
    """Strides are in bytes. Each head's numbers are contiguous."""

    pages: int  # [pages, kv_heads, ...], where a page's (token, number) is at the two strides below
    page_token_stride: int
    page_number_stride: int
    new: int
    head_stride: int
    token_stride: int
    slots: int  # for each token, page * PAGE_TOKENS + offset
    tokens: int
    kv_heads: int
    width: int


class Attention(NamedTuple):
    out: int  # [tokens, heads, value_width]
    q: int
    head_stride: int
    token_stride: int
    keys: int  # [pages, kv_heads, key_width, PAGE_TOKENS]
    values: int  # [pages, kv_heads, PAGE_TOKENS, value_width]
    rows: int  # for each row: its start, its count, the length of its page table, and that table
    row_count: int
    kv_heads: int
    group: int  # query heads for each key head
    key_width: int
    value_width: int
    window: int
    sinks: int  # or 0
    scale: float
    softcap: float  # or 0


@cache
def store_kernel() -> Kernel:
    def store(pointer: Any) -> None:
        job = pointer[0]
        head = claim(pointer)
        while head < job.kv_heads:
            for token in range(job.tokens):
                page, offset = divmod(integers(job.slots)[token], PAGE_TOKENS)
                to = job.pages + (page * job.kv_heads + head) * 4 * PAGE_TOKENS * job.width
                new = floats(job.new + head * job.head_stride + token * job.token_stride)
                for at in range(job.width):
                    floats(to + offset * job.page_token_stride + at * job.page_number_stride)[0] = new[at]
            head = claim(pointer)

    return Kernel(store, Store, PAGE_TOKENS)


@cache
def attention_kernel(target: Target) -> Kernel:
    tile_queries, attend_block = target.outer_rows, _block_attender(target)
    allocate_vectors = tiles.stack_floats(TASK_QUERIES * MAX_HEAD_WIDTH)
    allocate_states = tiles.stack_floats(TASK_QUERIES * 2)

    def attention(pointer: Any) -> None:
        job = pointer[0]
        queries, sums, states = allocate_vectors(), allocate_vectors(), allocate_states()
        task, passed, row, first_token = claim(pointer), 0, job.rows, 0
        for _ in range(job.row_count):
            start, count, table = integers(row)[0], integers(row)[1], row + 24
            tasks = -(-count * job.group // TASK_QUERIES) * job.kv_heads
            while task < tasks:
                first, kv_head = task // job.kv_heads * TASK_QUERIES, task % job.kv_heads
                size = min(TASK_QUERIES, count * job.group - first)
                for query in range(size):
                    token, head = (first + query) // job.group, kv_head * job.group + (first + query) % job.group
                    q = floats(job.q + head * job.head_stride + (first_token + token) * job.token_stride)
                    for at in range(job.key_width):
                        floats(queries)[query * job.key_width + at] = q[at] * numba.float32(job.scale)
                    floats(states)[2 * query] = max(floats(job.sinks)[head], NO_SINK) if job.sinks else NO_SINK
                    floats(states)[2 * query + 1] = 1
                for at in range(size * job.value_width):
                    floats(sums)[at] = 0
                oldest = max(0, start + first // job.group - job.window + 1) // PAGE_TOKENS * PAGE_TOKENS
                for block in range(oldest, start + (first + size - 1) // job.group + 1, BLOCK_TOKENS):
                    for query in range(0, size, tile_queries):
                        attend_block(
                            job, table + 8 * (block // PAGE_TOKENS), kv_head, start - block, first + query,
                            min(tile_queries, size - query), queries + 4 * query * job.key_width,
                            sums + 4 * query * job.value_width, states + 8 * query,
                        )  # fmt: skip
                for query in range(size):
                    token, head = (first + query) // job.group, kv_head * job.group + (first + query) % job.group
                    out = floats(
                        job.out + 4 * job.value_width * ((first_token + token) * job.kv_heads * job.group + head)
                    )
                    total = floats(states)[2 * query + 1]
                    for at in range(job.value_width):
                        out[at] = floats(sums)[query * job.value_width + at] / total
                task = claim(pointer) - passed
            task, passed = task - tasks, passed + tasks
            row, first_token = table + 8 * integers(row)[2], first_token + count

    return Kernel(attention, Attention, target, PAGE_TOKENS)


def _block_attender(target: Target) -> Any:
    """Adds one block of keys to the running softmax of one tile of queries."""
    vectors, stride = PAGE_TOKENS // target.lanes, 4 * BLOCK_TOKENS
    tile = tiles.outer_tile(torch.float32, target.lanes, [(count + 1, vectors) for count in range(target.outer_rows)])
    soften, allocate_scores = tiles.softener(target.lanes), tiles.stack_floats(target.outer_rows * BLOCK_TOKENS)

    def attend_block(
        job: Any, table: int, kv_head: int, start: int, first: int, size: int, queries: int, sums: int, states: int
    ) -> None:
        # Positions and `table` count from the block's first key. Nothing at or past `end` may reach a sum: it is stale.
        end = min(BLOCK_TOKENS, start + (first + size - 1) // job.group + 1)
        if end <= 0:
            return
        scores, pages = allocate_scores(), -(-end // PAGE_TOKENS)
        key_bytes, value_bytes = 4 * job.key_width, 4 * job.value_width
        for page in range(pages):
            held = (integers(table)[page] * job.kv_heads + kv_head) * PAGE_TOKENS
            to, keys = scores + 4 * PAGE_TOKENS * page, job.keys + held * key_bytes
            tile(size, to, stride, queries, key_bytes, 4, keys, 4 * PAGE_TOKENS, job.key_width, 0)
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
                tile(size, sums + 4 * at, value_bytes, powers, stride, 4, values + 4 * at, value_bytes, depth, 1)
            for at in range(tiled_width, job.value_width):
                for query in range(size):
                    for key in range(depth):
                        product = floats(powers + query * stride)[key] * floats(values + key * value_bytes)[at]
                        floats(sums + query * value_bytes)[at] += product

    # Inlined, so that it leaves no symbol for another target's copy to collide with.
    return numba.njit(inline="always")(attend_block)
