"""Tuned products y [tokens, height] = x [tokens, width] times a weight [height, width], on a CPU.

With few tokens, memory sets the pace: the weight streams past once and is widened in registers, by the dot kernel, or
by the column kernel if it is stored transposed. With many, arithmetic does: the panel kernel widens a piece that stays
in the cache while every token meets it.

One job can hold many products. Its tokens come in groups, each with a matrix of its own, as a layer's experts do. A
matrix comes in parts that are stacked in height, as the queries', keys' and values' weights are.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from baton_worker.reference.kernels import team, tiles
from baton_worker.reference.kernels.compiling import Kernel, inlined
from baton_worker.reference.kernels.machine import Target
from baton_worker.reference.kernels.team import claim, counter, fetch_add, peek
from baton_worker.reference.kernels.tiles import CACHE_LINE_BYTES, floats, integers, prefetch

PANEL_TOKENS = 256
PANEL_ROWS = 96
# If the activations stay in the second-level cache, whole rows of the weight are simply read in order.
STREAMING_ACTIVATION_BYTES = 256 << 10
# Otherwise a dot tile's activations stay in the first-level cache while a group of the weight's rows goes past.
DOT_ACTIVATION_BYTES = 16 << 10
DOT_GROUP_TILES = 8
# The column kernel beats the panel kernel up to this many tokens, and reads this many stored rows side by side.
COLUMN_TOKENS = 16
COLUMN_DEPTH = 16
# Threads claim whole units of this many rows, for few tokens and for many.
DOT_UNIT_ROWS = 24
PANEL_UNIT_ROWS = 48


class Product(NamedTuple):
    """Strides are in bytes. The packer runs on it first, unless the column kernel will."""

    y: int
    y_stride: int
    x: int
    x_stride: int
    sources: int  # for each token, its row of x; or 0 if they are in order
    packed: int  # room for a copy of x in the order that it is read, with each group's tokens padded to whole vectors
    groups: int  # the count of all tokens, the count of groups, and for each its matrix and its count of tokens
    matrices: int  # for each part of each matrix: its weight, its float32 bias or 0, and its height
    parts: int
    stride: int  # between a weight's rows as they are stored
    transposed: int
    width: int
    threads: int


class _Block(NamedTuple):
    """What one thread multiplies at a time: one group's tokens by some consecutive rows of one weight."""

    y: int
    x: int
    packed: int
    weight: int
    tokens: int
    height: int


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
    threads = torch.get_num_threads() if height * width >= team.SHARED_ELEMENTS else 1
    for first in range(0, all_tokens, PANEL_TOKENS):
        tokens = min(PANEL_TOKENS, all_tokens - first)
        packed = x.new_empty((tokens + -tokens % target.lanes) * width)
        tables = (ctypes.c_int64 * 7)(tokens, 1, 0, tokens, weight.data_ptr(), 0, height)
        job = Product(
            y.data_ptr() + 4 * first * full_height, 4 * full_height, x.data_ptr() + 4 * first * full_width,
            4 * full_width, 0, packed.data_ptr(), ctypes.addressof(tables), ctypes.addressof(tables) + 32, 1, stride,
            transposed, width, threads,
        )  # fmt: skip
        if not transposed or tokens > COLUMN_TOKENS:
            pack_kernel(target, dtype).run(job, threads if tokens * width >= team.SHARED_ELEMENTS else 1)
        product_kernel(target, dtype).run(job, threads)
    return height, width


@inlined
def _first_token(tile: int, count: int, tokens: int) -> int:
    """Dot tiles share the tokens evenly, since a nearly empty tile takes almost as long as a full one."""
    return tile * tokens // count


@cache
def pack_kernel(target: Target, dtype: torch.dtype) -> Kernel:
    lanes, step, few_tokens = target.lanes, granule(target), target.few_tokens
    dot_tokens, panel_tokens = target.dot_tokens, target.lanes * target.outer_vectors
    reorder, transpose = tiles.dot_packer(dtype, lanes), tiles.transposer(lanes)
    allocate_rows = tiles.stack_floats(2 * panel_tokens)

    def pack(pointer: Any) -> None:
        """A dot tile's tokens are interleaved. A panel tile's are transposed, and padded by repeating the last."""
        job = pointer[0]
        task, passed, first, packed, rows = claim(pointer), 0, 0, job.packed, allocate_rows()
        for group in range(integers(job.groups)[1]):
            tokens = integers(job.groups)[3 + 2 * group]
            in_panels = tokens > (COLUMN_TOKENS if job.transposed else few_tokens)
            tasks = -(-tokens // (panel_tokens if in_panels else dot_tokens))
            while task < passed + tasks:
                if in_panels:
                    token = (task - passed) * panel_tokens
                    count = min(panel_tokens, tokens + -tokens % lanes - token)
                else:
                    token = _first_token(task - passed, tasks, tokens)
                    count = _first_token(task - passed + 1, tasks, tokens) - token
                for at in range(count):
                    source = first + min(token + at, tokens - 1)
                    source = integers(job.sources)[source] if job.sources else source
                    integers(rows)[at] = job.x + source * job.x_stride
                to, whole = packed + 4 * token * job.width, job.width - job.width % lanes
                if in_panels:
                    for column in range(0, whole, lanes):
                        for at in range(0, count, lanes):
                            transpose(to + 4 * (column * count + at), 4 * count, rows + 8 * at, 4 * column)
                    for at in range(whole * count, job.width * count):
                        floats(to)[at] = floats(integers(rows)[at % count])[at // count]
                else:
                    for column in range(0, job.width, step):
                        for at in range(count):
                            reorder(to + 4 * (column * count + at * step), integers(rows)[at] + 4 * column)
                task = claim(pointer)
            passed, first, packed = passed + tasks, first + tokens, packed + 4 * job.width * (tokens + -tokens % lanes)

    return Kernel(pack, Product, target, dtype)


@cache
def product_kernel(target: Target, dtype: torch.dtype) -> Kernel:
    lanes, step, few_tokens, size = target.lanes, granule(target), target.few_tokens, dtype.itemsize
    dots, columns, panel = (inlined(make(target, dtype)) for make in (_dots, _columns, _panel))

    def product(pointer: Any) -> None:
        """Each claim takes a share of the units that are left, so streams start long and the threads end together."""
        job = pointer[0]
        groups, matrices, claimed = integers(job.groups), integers(job.matrices), counter(pointer)
        unit, fineness = (PANEL_UNIT_ROWS, 2) if groups[0] > few_tokens else (DOT_UNIT_ROWS, 1)
        if job.transposed:
            unit = PANEL_ROWS if groups[0] > COLUMN_TOKENS else -(-matrices[2] // (job.threads * step)) * step
        units = 0
        for part in range(job.parts):
            units += -(-matrices[3 * part + 2] // unit) * groups[1]
        begin = end = passed = first = 0
        packed = job.packed
        for group in range(groups[1]):
            tokens, y = groups[3 + 2 * group], job.y + first * job.y_stride
            in_panels = tokens > (COLUMN_TOKENS if job.transposed else few_tokens)
            for part in range(job.parts):
                matrix = integers(job.matrices + 24 * (groups[2 + 2 * group] * job.parts + part))
                following = passed - (-matrix[2] // unit)
                while begin < following:
                    if begin == end:
                        share = max(1, min(3 * units // 4, units - peek(claimed)) // (job.threads * fineness))
                        share += share > 1 and share % 2  # two of the panels' units fill a panel
                        begin = fetch_add(claimed, share)
                        end = begin + share
                        continue
                    stop = min(end, following, begin + PANEL_ROWS // unit if in_panels else end)
                    row = (begin - passed) * unit
                    block = _Block(
                        y + 4 * row, job.x + first * job.x_stride, packed,
                        matrix[0] + row * (size if job.transposed else job.stride), tokens,
                        min((stop - passed) * unit, matrix[2]) - row,
                    )  # fmt: skip
                    if in_panels:
                        panel(job, block)
                    elif job.transposed:
                        columns(job, block)
                    else:
                        dots(job, block)
                    for token in range(tokens if matrix[1] else 0):
                        for at in range(block.height):
                            floats(block.y + token * job.y_stride)[at] += floats(matrix[1])[row + at]
                    begin = stop
                passed, y = following, y + 4 * matrix[2]
            first, packed = first + tokens, packed + 4 * job.width * (tokens + -tokens % lanes)

    return Kernel(product, Product, target, dtype)


type _Multiplier = Callable[[Product, _Block], None]


def _dots(target: Target, dtype: torch.dtype) -> _Multiplier:
    tile_rows, tile_tokens, step, size = target.dot_weights, target.dot_tokens, granule(target), dtype.itemsize
    tile = tiles.dot_tile(dtype, target.lanes, tile_rows, tile_tokens)

    def dots(job: Product, block: _Block) -> None:
        """A tile takes one row from each of several runs of rows, so memory sees a few long sequential streams."""
        run, passes = -(-block.height // tile_rows), -(-block.tokens // tile_tokens)
        streaming = 4 * block.tokens * job.width <= STREAMING_ACTIVATION_BYTES
        depth = job.width if streaming else DOT_ACTIVATION_BYTES // (4 * step * tile_tokens) * step
        group, ahead_step = 1 if streaming else DOT_GROUP_TILES, -(-step * size // passes)
        # Another core may have packed the activations, and be slow to hand over each line.
        for at in range(0, min(DOT_ACTIVATION_BYTES, 4 * block.tokens * job.width), CACHE_LINE_BYTES):
            prefetch(block.packed + at)
        for first in range(0, run, group):
            end = min(first + group, run)
            # The next group is prefetched evenly over all the passes of this one, so memory and arithmetic overlap.
            coming = end * job.stride
            for column in range(0, job.width, depth):
                rounds = min(depth, job.width - column) // step
                for each in range(passes):
                    token = _first_token(each, passes, block.tokens)
                    count = _first_token(each + 1, passes, block.tokens) - token
                    x = block.packed + 4 * (token * job.width + column * count)
                    for row in range(first, end):
                        y, at = block.y + token * job.y_stride + 4 * row, row * job.stride + column * size
                        rows = (
                            tile_rows if row + (tile_rows - 1) * run < block.height else -((row - block.height) // run)
                        )
                        # One pass needs only the tile's near prefetch, and a second of the same lines slows it.
                        ahead = 0 if passes == 1 and streaming else coming - at
                        tile(
                            y, job.y_stride, x, count, block.weight + at, job.stride, rows, run, rounds,
                            ahead, ahead_step, column,
                        )  # fmt: skip
                        coming += rounds * ahead_step

    return dots


def _columns(target: Target, dtype: torch.dtype) -> _Multiplier:
    tile_tokens, step, size = target.outer_rows, granule(target), dtype.itemsize
    tile = tiles.outer_tile(dtype, target.lanes, [(count + 1, 2) for count in range(tile_tokens)])

    def columns(job: Product, block: _Block) -> None:
        for column in range(0, job.width, COLUMN_DEPTH):
            depth = min(COLUMN_DEPTH, job.width - column)
            for row in range(0, block.height, step):
                weight = block.weight + column * job.stride + row * size
                for line in range(COLUMN_DEPTH, 2 * COLUMN_DEPTH):
                    prefetch(weight + line * job.stride)
                for token in range(0, block.tokens, tile_tokens):
                    count = min(tile_tokens, block.tokens - token)
                    y, x = block.y + token * job.y_stride + 4 * row, block.x + token * job.x_stride + 4 * column
                    tile(count, y, job.y_stride, x, job.x_stride, 4, weight, job.stride, depth, column)

    return columns


def _panel(target: Target, dtype: torch.dtype) -> _Multiplier:
    lanes, tile_rows, most_depth, size = target.lanes, target.outer_rows, target.panel_depth, dtype.itemsize
    tile_tokens, step = lanes * target.outer_vectors, granule(target)
    tile = tiles.outer_tile(torch.float32, lanes, [(tile_rows, count + 1) for count in range(target.outer_vectors)])
    widen, transpose = tiles.widener(dtype, step), tiles.transposer(lanes)
    # Rows are a cache line longer than they need be, or they would all compete for the same sets of the cache.
    row_stride, sums_stride = 4 * most_depth + CACHE_LINE_BYTES, 4 * PANEL_TOKENS + CACHE_LINE_BYTES
    allocate_panel = tiles.stack_floats(PANEL_ROWS * row_stride // 4)
    allocate_sums, allocate_rows = tiles.stack_floats(PANEL_ROWS * sums_stride // 4), tiles.stack_floats(2 * lanes)

    def panel(job: Product, block: _Block) -> None:
        widened, sums = allocate_panel(), allocate_sums()  # [rows, depth] or its transpose, and [rows, tokens]
        rows, tokens = block.height, block.tokens
        # The last tile may overhang the panel. Its extra sums are dropped, but denormal litter would slow it down.
        for at in range(PANEL_ROWS * row_stride // 4 if rows % tile_rows else 0):
            floats(widened)[at] = 0
        across, along = (4, 4 * PANEL_ROWS) if job.transposed else (row_stride, 4)
        weight_along = job.stride if job.transposed else size
        tile_count = -(-rows // tile_rows) * -(-tokens // tile_tokens)
        for column in range(0, job.width, most_depth):
            depth = min(most_depth, job.width - column)
            lines, length = (depth, rows) if job.transposed else (rows, depth)
            weight = block.weight + column * weight_along
            for line in range(lines):
                for at in range(0, length, step):
                    widen(widened + line * max(across, along) + 4 * at, weight + line * job.stride + size * at)
            # Each tile prefetches its share of the next panel, which after the last is most likely the next block's.
            ahead, share, fetched = weight + depth * weight_along, -(-lines // tile_count), 0
            if column + depth == job.width:
                ahead = block.weight + rows * (size if job.transposed else job.stride)
            for token in range(0, tokens, tile_tokens):
                vectors = -(-min(tile_tokens, tokens - token) // lanes)
                x_stride = 4 * lanes * vectors
                x = block.packed + 4 * token * job.width + column * x_stride
                for row in range(0, rows, tile_rows):
                    for line in range(fetched, min(fetched + share, lines)):
                        for at in range(0, size * length + CACHE_LINE_BYTES - 1, CACHE_LINE_BYTES):
                            prefetch(ahead + line * job.stride + at)
                    fetched += share
                    to = sums + row * sums_stride + 4 * token
                    tile(vectors, to, sums_stride, widened + row * across, across, along, x, x_stride, depth, column)
        starts, whole_rows, whole_tokens = allocate_rows(), rows - rows % lanes, tokens - tokens % lanes
        for at in range(lanes):
            integers(starts)[at] = sums + at * sums_stride
        for token in range(0, whole_tokens, lanes):
            for row in range(0, whole_rows, lanes):
                transpose(block.y + token * job.y_stride + 4 * row, job.y_stride, starts, row * sums_stride + 4 * token)
        for token in range(tokens):
            for row in range(whole_rows if token < whole_tokens else 0, rows):
                floats(block.y + token * job.y_stride)[row] = floats(sums + row * sums_stride)[token]

    return panel
