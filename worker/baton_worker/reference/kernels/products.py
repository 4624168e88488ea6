"""Tuned products y [tokens, height] = x [tokens, width] times a weight [height, width], on a CPU.

With few tokens, memory sets the pace: the weight streams past once and is widened in registers, by the dot kernel, or
by the column kernel if it is stored transposed. With many, arithmetic does: the panel kernel widens a piece that stays
in the cache while every token meets it.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton_worker.reference.kernels import tiles
from baton_worker.reference.kernels.compiling import Kernel
from baton_worker.reference.kernels.machine import Target
from baton_worker.reference.kernels.tiles import CACHE_LINE_BYTES, claim, floats, prefetch

PANEL_TOKENS = 256
PANEL_ROWS = 96
# A dot tile's activations stay in the first-level cache while a group of the weight's rows goes past.
DOT_ACTIVATION_BYTES = 16 << 10
DOT_GROUP_TILES = 4
DOT_TASKS_PER_THREAD = 4
# If one tile holds every token, and they stay in the second-level cache, whole rows are simply read in order.
STREAMING_ACTIVATION_BYTES = 256 << 10
STREAMING_AHEAD_BYTES = 512
# The column kernel beats the panel kernel up to this many tokens, and reads this many stored rows side by side.
COLUMN_TOKENS = 16
COLUMN_DEPTH = 16
# A weight smaller than this is not worth waking another thread for.
SHARED_ELEMENTS = 1 << 15


class Product(NamedTuple):
    y: int
    y_stride: int
    x: int
    x_stride: int
    packed: int  # room for a copy of x in the order that the kernel reads it
    weight: int
    stride: int  # between the weight's rows as they are stored
    transposed: int
    tokens: int
    height: int
    width: int
    task_rows: int  # a thread claims this much of the height at a time


def granule(target: Target) -> int:
    """A stored row's length must be a multiple of this."""
    return 2 * target.lanes


def multiply(target: Target, y: Tensor, x: Tensor, weight: Tensor) -> tuple[int, int]:
    """Set y[..., :height] to x[..., :width] times weight[:height, :width], and return that height and width.

    They are the weight's own, less an edge too narrow for a tile. y and x are contiguous.
    """
    full_height, full_width = height, width = weight.shape
    row_stride, column_stride = weight.stride()
    transposed = column_stride != 1
    if transposed:
        height -= height % granule(target)
    else:
        width -= width % granule(target)
    if not height or not width or (transposed and row_stride != 1):
        return 0, 0
    dtype, all_tokens = weight.dtype, x.numel() // full_width
    stride = (column_stride if transposed else row_stride) * dtype.itemsize
    threads = torch.get_num_threads() if height * width >= SHARED_ELEMENTS else 1
    for first in range(0, all_tokens, PANEL_TOKENS):
        tokens = min(PANEL_TOKENS, all_tokens - first)
        packer, kernel, task_rows, packed_tokens = _plan(target, dtype, transposed, tokens, height, threads)
        packed = x.new_empty(packed_tokens * width)
        job = Product(
            y.data_ptr() + 4 * first * full_height, 4 * full_height, x.data_ptr() + 4 * first * full_width,
            4 * full_width, packed.data_ptr(), weight.data_ptr(), stride, transposed, tokens, height, width, task_rows,
        )  # fmt: skip
        if packer:
            packer.run(job, threads if tokens * width >= SHARED_ELEMENTS else 1)
        kernel.run(job, threads)
    return height, width


@cache
def _plan(
    target: Target, dtype: torch.dtype, transposed: bool, tokens: int, height: int, threads: int
) -> tuple[Kernel | None, Kernel, int, int]:
    """The kernel that packs x, the one that multiplies, the rows of a task, and the tokens that x is packed as."""
    if tokens > (COLUMN_TOKENS if transposed else target.few_tokens):
        tasks = _round_up(-(-height // PANEL_ROWS), threads)
        task_rows = _round_up(-(-height // tasks), granule(target) if transposed else target.outer_rows)
        return _panel_packer(target), _panel_kernel(target, dtype), task_rows, _round_up(tokens, target.lanes)
    if transposed:
        return None, _column_kernel(target, dtype), _round_up(-(-height // threads), granule(target)), 0
    task_rows = _round_up(-(-height // (DOT_TASKS_PER_THREAD * threads)), target.dot_weights)
    return _dot_packer(target, dtype), _dot_kernel(target, dtype), task_rows, tokens


def compile_products(target: Target, dtype: torch.dtype) -> list[Kernel]:
    """Every kernel that `multiply` may run on weights of this type."""
    makers = (_dot_packer, _dot_kernel, _column_kernel, _panel_kernel)
    return [_panel_packer(target), *(make(target, dtype) for make in makers)]


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@cache
def _dot_packer(target: Target, dtype: torch.dtype) -> Kernel:
    pack, step, tile_tokens = tiles.dot_packer(dtype, target.lanes), granule(target), target.dot_tokens

    def pack_dots(pointer: Any) -> None:
        job = pointer[0]
        first = claim(pointer) * tile_tokens
        while first < job.tokens:
            count = min(tile_tokens, job.tokens - first)
            for token in range(count):
                to = job.packed + 4 * (first * job.width + token * step)
                for column in range(0, job.width, step):
                    pack(to + 4 * column * count, job.x + (first + token) * job.x_stride + 4 * column)
            first = claim(pointer) * tile_tokens

    return Kernel(pack_dots, Product, target, dtype)


@cache
def _dot_kernel(target: Target, dtype: torch.dtype) -> Kernel:
    tile_rows, tile_tokens, step, size = target.dot_weights, target.dot_tokens, granule(target), dtype.itemsize
    tile = tiles.dot_tile(dtype, target.lanes, tile_rows, tile_tokens)

    def dots(pointer: Any) -> None:
        """A tile takes one row from each of several runs of rows, so memory sees a few long sequential streams."""
        job = pointer[0]
        run, passes = job.task_rows // tile_rows, -(-job.tokens // tile_tokens)
        depth = DOT_ACTIVATION_BYTES // (4 * step * min(job.tokens, tile_tokens)) * step
        streaming = passes == 1 and 4 * job.tokens * job.width <= STREAMING_ACTIVATION_BYTES
        depth = job.width if streaming else depth
        ahead_step = -(-step * size // passes)
        first = task = claim(pointer) * job.task_rows
        while first < job.height:
            run_end, task_end = min(task + run, job.height), min(task + job.task_rows, job.height)
            following = end = min(first + DOT_GROUP_TILES, run_end)
            if end == run_end:
                following = task = claim(pointer) * job.task_rows
            # The next group is prefetched evenly over all the passes of this one, so memory and arithmetic overlap.
            coming = following * job.stride
            for column in range(0, job.width, depth):
                rounds = min(depth, job.width - column) // step
                for token in range(0, job.tokens, tile_tokens):
                    count = min(tile_tokens, job.tokens - token)
                    x = job.packed + 4 * (token * job.width + column * count)
                    for row in range(first, end):
                        y, at = job.y + token * job.y_stride + 4 * row, row * job.stride + column * size
                        rows = -(-(task_end - row) // run)
                        ahead = STREAMING_AHEAD_BYTES if streaming else coming - at
                        tile(
                            y, job.y_stride, x, count, job.weight + at, job.stride, rows, run, rounds,
                            ahead, ahead_step, column,
                        )  # fmt: skip
                        coming += rounds * ahead_step
            first = following

    return Kernel(dots, Product, target, dtype)


@cache
def _column_kernel(target: Target, dtype: torch.dtype) -> Kernel:
    tile_tokens, step, size = target.outer_rows, granule(target), dtype.itemsize
    tile = tiles.outer_tile(dtype, target.lanes, [(count + 1, 2) for count in range(tile_tokens)])

    def columns(pointer: Any) -> None:
        job = pointer[0]
        first = claim(pointer) * job.task_rows
        while first < job.height:
            for column in range(0, job.width, COLUMN_DEPTH):
                depth = min(COLUMN_DEPTH, job.width - column)
                for row in range(first, min(first + job.task_rows, job.height), step):
                    weight = job.weight + column * job.stride + row * size
                    for line in range(COLUMN_DEPTH, 2 * COLUMN_DEPTH):
                        prefetch(weight + line * job.stride)
                    for token in range(0, job.tokens, tile_tokens):
                        count = min(tile_tokens, job.tokens - token)
                        y, x = job.y + token * job.y_stride + 4 * row, job.x + token * job.x_stride + 4 * column
                        tile(count, y, job.y_stride, x, job.x_stride, 4, weight, job.stride, depth, column)
            first = claim(pointer) * job.task_rows

    return Kernel(columns, Product, target, dtype)


@cache
def _panel_packer(target: Target) -> Kernel:
    lanes, tile_tokens = target.lanes, target.lanes * target.outer_vectors

    def pack_panels(pointer: Any) -> None:
        """Transposes each tile's tokens to [width, tokens], padded to whole vectors by repeating the last token."""
        job = pointer[0]
        token = claim(pointer) * lanes
        while token < job.tokens:
            first = token - token % tile_tokens
            count = min(tile_tokens, -((first - job.tokens) // lanes) * lanes)
            for column in range(job.width):
                to = floats(job.packed + 4 * (first * job.width + column * count + token - first))
                for lane in range(lanes):
                    to[lane] = floats(job.x + min(token + lane, job.tokens - 1) * job.x_stride)[column]
            token = claim(pointer) * lanes

    return Kernel(pack_panels, Product, target)


@cache
def _panel_kernel(target: Target, dtype: torch.dtype) -> Kernel:
    lanes, tile_rows, most_depth, size = target.lanes, target.outer_rows, target.panel_depth, dtype.itemsize
    tile_tokens, step = lanes * target.outer_vectors, granule(target)
    tile = tiles.outer_tile(torch.float32, lanes, [(tile_rows, count + 1) for count in range(target.outer_vectors)])
    widen = tiles.widener(dtype, step)
    # Rows are a cache line longer than they need be, or they would all compete for the same sets of the cache.
    row_stride, sums_stride = 4 * most_depth + CACHE_LINE_BYTES, 4 * PANEL_TOKENS + CACHE_LINE_BYTES
    allocate_panel = tiles.stack_floats(PANEL_ROWS * row_stride // 4)
    allocate_sums = tiles.stack_floats(PANEL_ROWS * sums_stride // 4)

    def panels(pointer: Any) -> None:
        job = pointer[0]
        panel, sums = allocate_panel(), allocate_sums()  # [rows, depth] or its transpose, and [rows, tokens]
        # The last tile may overhang the panel. Its extra sums are dropped, but denormal litter would slow it down.
        for at in range(PANEL_ROWS * row_stride // 4):
            floats(panel)[at] = 0
        across, along = (4, 4 * PANEL_ROWS) if job.transposed else (row_stride, 4)
        weight_strides = (size, job.stride) if job.transposed else (job.stride, size)
        first = claim(pointer) * job.task_rows
        while first < job.height:
            rows = min(job.task_rows, job.height - first)
            tile_count = -(-rows // tile_rows) * -(-job.tokens // tile_tokens)
            for column in range(0, job.width, most_depth):
                depth = min(most_depth, job.width - column)
                lines, length = (depth, rows) if job.transposed else (rows, depth)
                weight = job.weight + first * weight_strides[0] + column * weight_strides[1]
                for line in range(lines):
                    for at in range(0, length, step):
                        widen(panel + line * max(across, along) + 4 * at, weight + line * job.stride + size * at)
                # Each tile prefetches its share of the next panel.
                ahead, share, fetched = weight + depth * weight_strides[1], -(-lines // tile_count), 0
                for token in range(0, job.tokens, tile_tokens):
                    vectors = -(-min(tile_tokens, job.tokens - token) // lanes)
                    x_stride = 4 * lanes * vectors
                    x = job.packed + 4 * token * job.width + column * x_stride
                    for row in range(0, rows, tile_rows):
                        for line in range(fetched, min(fetched + share, lines)):
                            for at in range(0, size * length + CACHE_LINE_BYTES - 1, CACHE_LINE_BYTES):
                                prefetch(ahead + line * job.stride + at)
                        fetched += share
                        to, widened = sums + row * sums_stride + 4 * token, panel + row * across
                        tile(vectors, to, sums_stride, widened, across, along, x, x_stride, depth, column)
            for token in range(job.tokens):
                y = floats(job.y + token * job.y_stride + 4 * first)
                for row in range(rows):
                    y[row] = floats(sums + row * sums_stride)[token]
            first = claim(pointer) * job.task_rows

    return Kernel(panels, Product, target, dtype)
