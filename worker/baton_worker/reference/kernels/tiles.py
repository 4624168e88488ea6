"""The kernels' innermost loops, written as LLVM vector code so that their sums stay in registers.

Each public function is, or makes, one that only a kernel can call. Addresses and strides are in bytes, and no
address need be aligned.
"""

# numba's helpers for writing LLVM have no annotations.
# mypy: allow-untyped-calls

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton_worker.reference.kernels import llvm, machine
from baton_worker.reference.kernels.llvm import FLOAT, INT32, INT64, Value

CACHE_LINE_BYTES = 64
# Memory gives one core nearly twice as much from several places at once as from one.
STREAMS = 8
# A safetensors file aligns no weight to a cache line, and a load that spans two lines is slow unless both are in the
# first-level cache. So a dot tile fetches each row there from this far ahead.
NEAR_BYTES = 1024
_REGISTER_LANES = machine.TARGET.lanes if machine.TARGET else 0


def _load_half(builder: Any, dtype: torch.dtype, lanes: int, address: Value, offset: Value, half: int) -> Value:
    """One half of 2 * lanes numbers. For bfloat16 it is the even or the odd ones, which take one instruction."""
    if dtype != torch.bfloat16:
        return llvm.load(builder, dtype, lanes, address, builder.add(offset, INT64(half * lanes * dtype.itemsize)))
    words = ir.VectorType(INT32, lanes)
    pairs = builder.load(llvm.pointer(builder, address, words, offset), align=1)
    widened = builder.and_(pairs, words([-1 << 16] * lanes)) if half else builder.shl(pairs, words([16] * lanes))
    return builder.bitcast(widened, ir.VectorType(FLOAT, lanes))


def _add_product(builder: Any, total: Value, left: Value, right: Value) -> None:
    """A tile's order just fits the registers. Empty assembly pins it: left free, LLVM spills sums for some CPUs."""
    result = llvm.fma(builder, left, right, builder.load(total))
    if result.type.count <= _REGISTER_LANES:
        signature = ir.FunctionType(result.type, [result.type])
        result = builder.asm(signature, "", "=v,0,~{memory}", [result], side_effect=True)
    builder.store(result, total)


def _plus(builder: Any, value: Value, add: Value, held: Value) -> Value:
    """Unless `add` is set, `held` is uninitialised memory."""
    return builder.fadd(value, builder.select(builder.icmp_signed("!=", add, INT64(0)), held, held.type(None)))


def _prefetch_in_turn(builder: Any, starts: Value, number: Value) -> None:
    """Numbers go through the lines of the STREAMS pieces of memory in a list, taking one from each in turn."""
    stream, line = builder.urem(number, INT64(STREAMS)), builder.udiv(number, INT64(STREAMS))
    start = builder.load(llvm.pointer(builder, starts, INT64, builder.mul(stream, INT64(8))))
    llvm.prefetch(builder, start, builder.mul(line, INT64(CACHE_LINE_BYTES)))


def _cases(builder: Any, count: Value, most: int) -> Iterator[int]:
    """Emit the caller's loop body once for each value of `count` from 1 to `most`."""
    for case in range(1, most + 1):
        with builder.if_then(builder.icmp_signed("==", count, INT64(case))):
            yield case


prefetch = llvm.primitive(types.void)(llvm.prefetch)


@llvm.primitive(types.CPointer(types.float32))
def floats(builder: Any, address: Value) -> Value:
    return llvm.pointer(builder, address, FLOAT)


@llvm.primitive(types.CPointer(types.int64))
def integers(builder: Any, address: Value) -> Value:
    return llvm.pointer(builder, address, INT64)


def stack_floats(count: int) -> Any:
    """`allocate()` gives the address of `count` uninitialised floats on the thread's stack."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        memory = cgutils.alloca_once(builder, FLOAT, size=count)
        memory.align = CACHE_LINE_BYTES
        return builder.ptrtoint(memory, INT64)

    return intrinsic(lambda context: (types.int64(), generate))


def widener(dtype: torch.dtype, lanes: int) -> Any:
    """`widen(to, source)` writes `lanes` numbers as float32."""

    @llvm.primitive(types.void)
    def widen(builder: Any, to: Value, source: Value) -> None:
        llvm.store(builder, llvm.load(builder, dtype, lanes, source), to)

    return widen


def transposer(lanes: int) -> Any:
    """`transpose(to, stride, rows, offset)` transposes a square of floats, whose rows lie `offset` past a list's."""

    @llvm.primitive(types.void)
    def transpose(builder: Any, to: Value, stride: Value, rows: Value, offset: Value) -> None:
        starts = [builder.load(llvm.pointer(builder, rows, INT64, 8 * row)) for row in range(lanes)]
        vectors = [llvm.load(builder, torch.float32, lanes, start, offset) for start in starts]
        # Each level swaps one bit of a number's row with that bit of its column.
        for bit in (1 << level for level in range(lanes.bit_length() - 1)):
            low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
            orders = low, [lane + bit for lane in low]
            vectors = [
                llvm.shuffle(builder, vectors[row & ~bit], vectors[row | bit], orders[bool(row & bit)])
                for row in range(lanes)
            ]
        for row, vector in enumerate(vectors):
            llvm.store(builder, vector, to, builder.mul(stride, INT64(row)))

    return transpose


def dot_packer(dtype: torch.dtype, lanes: int) -> Any:
    """`pack(to, source)` copies 2 * lanes floats into the order in which a dot tile meets its weights."""
    order = sorted(range(2 * lanes), key=lambda lane: dtype == torch.bfloat16 and lane % 2)

    @llvm.primitive(types.void)
    def pack(builder: Any, to: Value, source: Value) -> None:
        numbers = llvm.load(builder, torch.float32, 2 * lanes, source)
        llvm.store(builder, llvm.shuffle(builder, numbers, numbers, order), to)

    return pack


def dot_tile(dtype: torch.dtype, lanes: int, height: int, most_tokens: int) -> Any:
    """`tile(...)` sets y to the dot products of `tokens` rows of x with `rows` rows of a weight, plus y if `add`.

    The rows lie `spacing` rows apart, and x is packed as [rounds, tokens, 2 * lanes]. Each round prefetches, for each
    row, what lies `ahead` of the row's start, and moves that on by `ahead_step`.
    """
    vector, round_bytes = ir.VectorType(FLOAT, lanes), 2 * lanes * dtype.itemsize

    @llvm.primitive(types.void)
    def tile(builder: Any, *arguments: Value) -> None:
        y, y_stride, x, tokens, weight, weight_stride, rows, spacing, rounds, ahead, ahead_step, add = arguments
        # A short tile repeats its last row, and so stores that row's result more than once.
        last = builder.sub(rows, INT64(1))
        picked = [
            builder.mul(spacing, llvm.call(builder, "llvm.smin.i64", INT64, INT64(at), last)) for at in range(height)
        ]
        starts = [builder.add(weight, builder.mul(row, weight_stride)) for row in picked]
        for count in _cases(builder, tokens, most_tokens):
            # While registers are left, each half has sums of its own, and need not wait for the other's.
            halves = [
                [[cgutils.alloca_once_value(builder, vector(None)) for _ in starts] for _ in range(count)]
                for _ in range(2 if 2 * count <= most_tokens else 1)
            ]
            with llvm.loop(builder, rounds) as index:
                coming = builder.add(ahead, builder.mul(index, ahead_step))
                offset = builder.mul(index, INT64(round_bytes))
                for start, line in itertools.product(starts, range(0, round_bytes, CACHE_LINE_BYTES)):
                    llvm.prefetch(builder, start, builder.add(coming, INT64(line)))
                    llvm.prefetch(builder, start, builder.add(offset, INT64(NEAR_BYTES + line)), level=1)
                packed = builder.add(x, builder.mul(index, INT64(count * 8 * lanes)))
                for half in range(2):
                    weights = [_load_half(builder, dtype, lanes, start, offset, half) for start in starts]
                    for token, totals in enumerate(halves[-half]):
                        activations = llvm.load(builder, torch.float32, lanes, packed, (2 * token + half) * 4 * lanes)
                        for total, widened in zip(totals, weights, strict=True):
                            _add_product(builder, total, widened, activations)
            outputs = [builder.add(y, builder.mul(INT64(token), y_stride)) for token in range(count)]
            places = [llvm.pointer(builder, to, FLOAT, builder.mul(row, INT64(4))) for to in outputs for row in picked]
            loaded = ([builder.load(total) for totals in sums for total in totals] for sums in halves)
            products = llvm.lane_sums(builder, [reduce(builder.fadd, each) for each in zip(*loaded, strict=True)])
            results = [_plus(builder, value, add, builder.load(to)) for to, value in zip(places, products, strict=True)]
            for to, result in zip(places, results, strict=True):
                builder.store(result, to)

    return tile


def outer_tile(dtype: torch.dtype, lanes: int, shapes: Sequence[tuple[int, int]]) -> Any:
    """`tile(shape, ...)` sets c [rows, columns] to a [rows, depth] times b [depth, columns], plus c if `add`.

    `shape` counts from 1 in `shapes`, a list of (rows, columns in vectors). b holds `dtype`, and the others float32.
    If two more arguments follow, each round prefetches a line, as `_prefetch_in_turn` does, from that number on.
    """
    vector = ir.VectorType(FLOAT, lanes)

    @llvm.primitive(types.void)
    def tile(builder: Any, *arguments: Value) -> None:
        shape, c, c_stride, a, a_stride, a_depth_stride, b, b_stride, depth, add, *ahead = arguments
        for case in _cases(builder, shape, len(shapes)):
            rows, vectors = map(range, shapes[case - 1])
            sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in vectors] for _ in rows]
            starts = [builder.add(a, builder.mul(INT64(row), a_stride)) for row in rows]
            with llvm.loop(builder, depth) as index:
                if ahead:
                    _prefetch_in_turn(builder, ahead[0], builder.add(ahead[1], index))
                b_row = builder.add(b, builder.mul(index, b_stride))
                columns = [llvm.load(builder, dtype, lanes, b_row, at * lanes * dtype.itemsize) for at in vectors]
                for start, totals in zip(starts, sums, strict=True):
                    number = builder.load(
                        llvm.pointer(builder, start, FLOAT, builder.mul(index, a_depth_stride)), align=1
                    )
                    repeated = llvm.repeat(builder, number, lanes)
                    for total, column in zip(totals, columns, strict=True):
                        _add_product(builder, total, repeated, column)
            for row, totals in enumerate(sums):
                c_row = builder.add(c, builder.mul(INT64(row), c_stride))
                for at, total in enumerate(totals):
                    held = llvm.load(builder, torch.float32, lanes, c_row, at * 4 * lanes)
                    llvm.store(builder, _plus(builder, builder.load(total), add, held), c_row, at * 4 * lanes)

    return tile


def softener(lanes: int) -> Any:
    """`soften(scores, vectors, state)` takes a running softmax over some more scores.

    The state is two floats: the peak score so far, and the sum of e^(score - peak). Each score is replaced by that
    power. The result is the factor by which the earlier powers shrink under the new peak.
    """

    @llvm.primitive(types.float32)
    def soften(builder: Any, scores: Value, vectors: Value, state: Value) -> Value:
        peak_at, total_at = llvm.pointer(builder, state, FLOAT), llvm.pointer(builder, state, FLOAT, 4)
        old_peak = llvm.repeat(builder, builder.load(peak_at), lanes)
        peaks = cgutils.alloca_once_value(builder, old_peak)
        with llvm.loop(builder, vectors) as index:
            some = llvm.load(builder, torch.float32, lanes, scores, builder.mul(index, INT64(4 * lanes)))
            held = builder.load(peaks)
            builder.store(builder.select(builder.fcmp_ordered(">", some, held), some, held), peaks)
        peak = llvm.call(builder, f"llvm.vector.reduce.fmax.v{lanes}f32", FLOAT, builder.load(peaks))
        new_peak = llvm.repeat(builder, peak, lanes)
        totals = cgutils.alloca_once_value(builder, old_peak.type(None))
        with llvm.loop(builder, vectors) as index:
            offset = builder.mul(index, INT64(4 * lanes))
            powers = llvm.exp(builder, builder.fsub(llvm.load(builder, torch.float32, lanes, scores, offset), new_peak))
            llvm.store(builder, powers, scores, offset)
            builder.store(builder.fadd(builder.load(totals), powers), totals)
        shrink = builder.extract_element(llvm.exp(builder, builder.fsub(old_peak, new_peak)), INT32(0))
        [added] = llvm.lane_sums(builder, [builder.load(totals)])
        builder.store(builder.fadd(builder.fmul(builder.load(total_at), shrink), added), total_at)
        builder.store(peak, peak_at)
        return shrink

    return soften
