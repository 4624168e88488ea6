"""Adds B A x to a product's result, with each token's own A and B, or none.

An adapter is a table of integers. For each part of each product it has the addresses of A and B, and the rank, which is
0 where the adapter changes nothing. A is [rank, width], and B is [height / COLUMNS, rank, COLUMNS], both float32.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

from baton_worker.reference.kernels import tiles
from baton_worker.reference.kernels.compiling import Kernel
from baton_worker.reference.kernels.machine import Target
from baton_worker.reference.kernels.team import claim
from baton_worker.reference.kernels.tiles import integers

# Every height in a fused layer is a multiple of this.
COLUMNS = 16
ENTRY_INTEGERS = 3
# A task is some tokens, with every _RANK_TASKS-th tile of A's rows, or with some of B's blocks.
_TASK_TOKENS, _RANK_TASKS, _TILE_RANKS, _TASK_BLOCKS = 24, 4, 4, 32
_AHEAD_BYTES = 512


class LowRank(NamedTuple):
    """Strides are in bytes."""

    count_at: int
    owners: int  # for each token, its adapter's table, or 0
    entry: int  # the first part's, in every table
    parts: int
    matrices: int  # the product's, which give the parts' heights
    x: int
    x_stride: int
    sources: int  # for each token, its row of x; or 0 if they are in order
    width: int
    low: int  # room for A x: [tokens, parts, most_rank]
    most_rank: int
    y: int
    y_stride: int


@cache
def reduce_kernel(target: Target) -> Kernel:
    """low = A x."""
    tile, step = tiles.dot_tile(torch.float32, target.lanes, _TILE_RANKS, 1), 2 * target.lanes

    def reduce(pointer: Any) -> None:
        job = pointer[0]
        task, tokens, tasks = claim(pointer), integers(job.count_at)[0], job.parts * _RANK_TASKS
        while task // tasks * _TASK_TOKENS < tokens:
            first, part = task // tasks * _TASK_TOKENS, task % tasks // _RANK_TASKS
            for token in range(first, min(first + _TASK_TOKENS, tokens)):
                owner = integers(job.owners)[token]
                if owner:
                    entry = integers(owner + 8 * ENTRY_INTEGERS * (job.entry + part))
                    x = job.x + job.x_stride * (integers(job.sources)[token] if job.sources else token)
                    low = job.low + 4 * job.most_rank * (token * job.parts + part)
                    for row in range(task % _RANK_TASKS * _TILE_RANKS, entry[2], _RANK_TASKS * _TILE_RANKS):
                        tile(
                            low + 4 * row, 0, x, 1, entry[0] + 4 * row * job.width, 4 * job.width,
                            min(_TILE_RANKS, entry[2] - row), 1, job.width // step, _AHEAD_BYTES, 4 * step, 0,
                        )  # fmt: skip
            task = claim(pointer)

    return Kernel(reduce, LowRank, target)


@cache
def expand_kernel(target: Target) -> Kernel:
    """y += B low."""
    tile_tokens = target.outer_rows
    shapes = [(count + 1, COLUMNS // target.lanes) for count in range(tile_tokens)]
    tile = tiles.outer_tile(torch.float32, target.lanes, shapes)

    def expand(pointer: Any) -> None:
        job = pointer[0]
        task, passed, y = claim(pointer), 0, job.y
        tokens, owners, low_stride = integers(job.count_at)[0], integers(job.owners), 4 * job.most_rank * job.parts
        for part in range(job.parts):
            blocks = integers(job.matrices)[3 * part + 2] // COLUMNS
            across = -(-blocks // _TASK_BLOCKS)
            following = passed + across * -(-tokens // _TASK_TOKENS)
            while task < following:
                token, first = (task - passed) // across * _TASK_TOKENS, (task - passed) % across * _TASK_BLOCKS
                end = min(token + _TASK_TOKENS, tokens)
                while token < end:
                    owner, count = owners[token], 1
                    while count < tile_tokens and token + count < end and owners[token + count] == owner:
                        count += 1
                    entry = integers(owner + 8 * ENTRY_INTEGERS * (job.entry + part))
                    if owner and entry[2]:
                        low = job.low + token * low_stride + 4 * job.most_rank * part
                        for block in range(first, min(first + _TASK_BLOCKS, blocks)):
                            tile(
                                count, y + token * job.y_stride + 4 * COLUMNS * block, job.y_stride, low, low_stride, 4,
                                entry[1] + 4 * COLUMNS * entry[2] * block, 4 * COLUMNS, entry[2], 1,
                            )  # fmt: skip
                    token += count
                task = claim(pointer)
            passed, y = following, y + 4 * COLUMNS * blocks

    return Kernel(expand, LowRank, target)
