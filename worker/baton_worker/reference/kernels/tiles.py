"""The kernels' innermost loops, written as LLVM vector code so that their sums stay in registers.

Each public function is, or makes, one that only a kernel can call. Addresses and strides are in bytes, and no
address need be aligned.
"""

# numba's helpers for writing LLVM have no annotations.
# mypy: allow-untyped-calls

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton_worker.reference.kernels import machine

CACHE_LINE_BYTES = 64
_REGISTER_LANES = machine.TARGET.lanes if machine.TARGET else 0

_FLOAT, _INT16, _INT32, _INT64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED = {torch.bfloat16: _INT16, torch.float16: ir.HalfType(), torch.float32: _FLOAT}
WEIGHT_TYPES = frozenset(_STORED)

type Value = Any  # an LLVM value


def _primitive(result: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make `emit(builder, *integers)` callable from a kernel."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
            value = emit(builder, *cgutils.unpack_tuple(builder, arguments[0]))
            return context.get_dummy_value() if value is None else value

        def resolve(context: Any, *integers: Any) -> Any:
            return result(types.StarArgUniTuple(types.int64, len(integers))), generate

        return intrinsic(resolve)

    return define


def _pointer(builder: Any, address: Value, pointee: Any, offset: Value | int = 0) -> Value:
    start = builder.inttoptr(address, ir.IntType(8).as_pointer())
    moved = builder.gep(start, [_INT64(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(moved, pointee.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _shuffle(builder: Any, left: Value, right: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(left, right, ir.VectorType(_INT32, len(lanes))(list(lanes)))


def _load(builder: Any, dtype: torch.dtype, lanes: int, address: Value, offset: Value | int = 0) -> Value:
    """Consecutive numbers, widened exactly to float32."""
    stored = builder.load(_pointer(builder, address, ir.VectorType(_STORED[dtype], lanes), offset), align=1)
    vector, words = ir.VectorType(_FLOAT, lanes), ir.VectorType(_INT32, lanes)
    if dtype == torch.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), words([16] * lanes)), vector)
    return builder.fpext(stored, vector) if dtype == torch.float16 else stored


def _load_half(builder: Any, dtype: torch.dtype, lanes: int, address: Value, offset: Value, half: int) -> Value:
    """One half of 2 * lanes numbers. For bfloat16 it is the even or the odd ones, which take one instruction."""
    if dtype != torch.bfloat16:
        return _load(builder, dtype, lanes, address, builder.add(offset, _INT64(half * lanes * dtype.itemsize)))
    words = ir.VectorType(_INT32, lanes)
    pairs = builder.load(_pointer(builder, address, words, offset), align=1)
    widened = builder.and_(pairs, words([-1 << 16] * lanes)) if half else builder.shl(pairs, words([16] * lanes))
    return builder.bitcast(widened, ir.VectorType(_FLOAT, lanes))


def _store(builder: Any, value: Value, address: Value, offset: Value | int = 0) -> None:
    builder.store(value, _pointer(builder, address, value.type, offset), align=1)


def _fma(builder: Any, left: Value, right: Value, addend: Value) -> Value:
    return _call(builder, f"llvm.fma.v{left.type.count}f32", left.type, left, right, addend)


def _add_product(builder: Any, total: Value, left: Value, right: Value) -> None:
    """A tile's order just fits the registers. Empty assembly pins it: left free, LLVM spills sums for some CPUs."""
    result = _fma(builder, left, right, builder.load(total))
    if result.type.count <= _REGISTER_LANES:
        signature = ir.FunctionType(result.type, [result.type])
        result = builder.asm(signature, "", "=v,0,~{memory}", [result], side_effect=True)
    builder.store(result, total)


def _plus(builder: Any, value: Value, add: Value, held: Value) -> Value:
    """Unless `add` is set, `held` is uninitialised memory."""
    return builder.fadd(value, builder.select(builder.icmp_signed("!=", add, _INT64(0)), held, held.type(None)))


def _lane_sums(builder: Any, vectors: list[Value]) -> list[Value]:
    """Each vector's sum. Folding two vectors into one at every level shares the shuffles between them."""
    count, lanes = len(vectors), vectors[0].type.count
    for level in range(lanes.bit_length() - 1):
        bit = 1 << level
        kept = [lane + lanes * bool(lane & bit) for lane in range(lanes)]
        crossed = [lane ^ bit for lane in kept]
        vectors = [
            builder.fadd(_shuffle(builder, left, right, kept), _shuffle(builder, left, right, crossed))
            for left, right in zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        ]
    return [builder.extract_element(vectors[index // lanes], _INT32(index % lanes)) for index in range(count)]


def _repeat(builder: Any, number: Value, lanes: int) -> Value:
    single = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), number, _INT32(0))
    return _shuffle(builder, single, single, [0] * lanes)


def _exp(builder: Any, x: Value) -> Value:
    """e^x for x <= 0, to float32's precision, as 2^n * e^r with r within ln(2) / 2 of zero. NaN stays NaN."""
    vector, lanes = x.type, x.type.count
    words = ir.VectorType(_INT32, lanes)

    def every(number: float) -> Value:
        return vector([number] * lanes)

    # Adding 2^23 rounds to a whole number, and leaves it in the low bits. 127 is the exponent's bias.
    shift = every(2.0**23 + 127)
    shifted = _fma(builder, x, every(1 / math.log(2)), shift)
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, words), words([23] * lanes)), vector)
    rest = _fma(builder, builder.fsub(shifted, shift), every(-math.log(2)), x)
    series = every(1 / math.factorial(7))
    for order in reversed(range(7)):
        series = _fma(builder, series, rest, every(1 / math.factorial(order)))
    # Anything smaller could not change a sum that holds e^0, and could make a slow denormal product.
    return builder.select(builder.fcmp_ordered("<", x, every(-60.0)), every(0.0), builder.fmul(series, power))


def _prefetch(builder: Any, address: Value, offset: Value | int = 0) -> None:
    # To be read, into the second-level cache, as data. An address outside any mapping is ignored.
    line = _pointer(builder, address, _FLOAT, offset)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *map(_INT32, (0, 2, 1)))


def _cases(builder: Any, count: Value, most: int) -> Iterator[int]:
    """Emit the caller's loop body once for each value of `count` from 1 to `most`."""
    for case in range(1, most + 1):
        with builder.if_then(builder.icmp_signed("==", count, _INT64(case))):
            yield case


@contextmanager
def _rounds(builder: Any, count: Value) -> Iterator[Value]:
    """A loop of at least one round, which LLVM does not unroll: that would only slow the compilation."""
    entry, body, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(_INT64)
    index.add_incoming(_INT64(0), entry)
    yield index
    following = builder.add(index, _INT64(1))
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, count), body, end)
    hint = builder.module.add_metadata([ir.MetaDataString(builder.module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    loop.operands = (loop, hint)
    branch.set_metadata("llvm.loop", loop)
    builder.position_at_end(end)


prefetch = _primitive(types.void)(_prefetch)


@_primitive(types.CPointer(types.float32))
def floats(builder: Any, address: Value) -> Value:
    return _pointer(builder, address, _FLOAT)


@_primitive(types.CPointer(types.int64))
def integers(builder: Any, address: Value) -> Value:
    return _pointer(builder, address, _INT64)


def _claim(context: Any, job_pointer: Any) -> Any:
    """0, 1, 2 and so on, each to one thread of the team."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        counter = builder.bitcast(builder.gep(arguments[0], [_INT64(1)]), _INT64.as_pointer())
        return builder.atomic_rmw("add", counter, _INT64(1), "monotonic")

    return types.int64(job_pointer), generate


claim: Any = intrinsic(_claim)


def stack_floats(count: int) -> Any:
    """`allocate()` gives the address of `count` uninitialised floats on the thread's stack."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        memory = cgutils.alloca_once(builder, _FLOAT, size=count)
        memory.align = CACHE_LINE_BYTES
        return builder.ptrtoint(memory, _INT64)

    return intrinsic(lambda context: (types.int64(), generate))


def widener(dtype: torch.dtype, lanes: int) -> Any:
    """`widen(to, source)` writes `lanes` numbers as float32."""

    @_primitive(types.void)
    def widen(builder: Any, to: Value, source: Value) -> None:
        _store(builder, _load(builder, dtype, lanes, source), to)

    return widen


def dot_packer(dtype: torch.dtype, lanes: int) -> Any:
    """`pack(to, source)` copies 2 * lanes floats into the order in which a dot tile meets its weights."""
    order = sorted(range(2 * lanes), key=lambda lane: dtype == torch.bfloat16 and lane % 2)

    @_primitive(types.void)
    def pack(builder: Any, to: Value, source: Value) -> None:
        numbers = _load(builder, torch.float32, 2 * lanes, source)
        _store(builder, _shuffle(builder, numbers, numbers, order), to)

    return pack


def dot_tile(dtype: torch.dtype, lanes: int, height: int, most_tokens: int) -> Any:
    """`tile(...)` sets y to the dot products of `tokens` rows of x with `rows` rows of a weight, plus y if `add`.

    The rows lie `spacing` rows apart, and x is packed as [rounds, tokens, 2 * lanes]. Each round prefetches, for each
    row, what lies `ahead` of the row's start, and moves that on by `ahead_step`.
    """
    vector, round_bytes = ir.VectorType(_FLOAT, lanes), 2 * lanes * dtype.itemsize

    @_primitive(types.void)
    def tile(builder: Any, *arguments: Value) -> None:
        y, y_stride, x, tokens, weight, weight_stride, rows, spacing, rounds, ahead, ahead_step, add = arguments
        # A short tile repeats its last row, and so stores that row's result more than once.
        last = builder.sub(rows, _INT64(1))
        picked = [
            builder.mul(spacing, _call(builder, "llvm.smin.i64", _INT64, _INT64(at), last)) for at in range(height)
        ]
        starts = [builder.add(weight, builder.mul(row, weight_stride)) for row in picked]
        for count in _cases(builder, tokens, most_tokens):
            sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in starts] for _ in range(count)]
            with _rounds(builder, rounds) as index:
                coming = builder.add(ahead, builder.mul(index, ahead_step))
                for start, line in itertools.product(starts, range(0, round_bytes, CACHE_LINE_BYTES)):
                    _prefetch(builder, start, builder.add(coming, _INT64(line)))
                offset = builder.mul(index, _INT64(round_bytes))
                packed = builder.add(x, builder.mul(index, _INT64(count * 8 * lanes)))
                for half in range(2):
                    weights = [_load_half(builder, dtype, lanes, start, offset, half) for start in starts]
                    for token, totals in enumerate(sums):
                        activations = _load(builder, torch.float32, lanes, packed, (2 * token + half) * 4 * lanes)
                        for total, widened in zip(totals, weights, strict=True):
                            _add_product(builder, total, widened, activations)
            outputs = [builder.add(y, builder.mul(_INT64(token), y_stride)) for token in range(count)]
            places = [_pointer(builder, to, _FLOAT, builder.mul(row, _INT64(4))) for to in outputs for row in picked]
            products = _lane_sums(builder, [builder.load(total) for totals in sums for total in totals])
            results = [_plus(builder, value, add, builder.load(to)) for to, value in zip(places, products, strict=True)]
            for to, result in zip(places, results, strict=True):
                builder.store(result, to)

    return tile


def outer_tile(dtype: torch.dtype, lanes: int, shapes: Sequence[tuple[int, int]]) -> Any:
    """`tile(shape, ...)` sets c [rows, columns] to a [rows, depth] times b [depth, columns], plus c if `add`.

    `shape` counts from 1 in `shapes`, a list of (rows, columns in vectors). b holds `dtype`, and the others float32.
    """
    vector = ir.VectorType(_FLOAT, lanes)

    @_primitive(types.void)
    def tile(builder: Any, *arguments: Value) -> None:
        shape, c, c_stride, a, a_stride, a_depth_stride, b, b_stride, depth, add = arguments
        for case in _cases(builder, shape, len(shapes)):
            rows, vectors = map(range, shapes[case - 1])
            sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in vectors] for _ in rows]
            starts = [builder.add(a, builder.mul(_INT64(row), a_stride)) for row in rows]
            with _rounds(builder, depth) as index:
                b_row = builder.add(b, builder.mul(index, b_stride))
                columns = [_load(builder, dtype, lanes, b_row, at * lanes * dtype.itemsize) for at in vectors]
                for start, totals in zip(starts, sums, strict=True):
                    number = builder.load(_pointer(builder, start, _FLOAT, builder.mul(index, a_depth_stride)), align=1)
                    repeated = _repeat(builder, number, lanes)
                    for total, column in zip(totals, columns, strict=True):
                        _add_product(builder, total, repeated, column)
            for row, totals in enumerate(sums):
                c_row = builder.add(c, builder.mul(_INT64(row), c_stride))
                for at, total in enumerate(totals):
                    held = _load(builder, torch.float32, lanes, c_row, at * 4 * lanes)
                    _store(builder, _plus(builder, builder.load(total), add, held), c_row, at * 4 * lanes)

    return tile


def softener(lanes: int) -> Any:
    """`soften(scores, vectors, state)` takes a running softmax over some more scores.

    The state is two floats: the peak score so far, and the sum of e^(score - peak). Each score is replaced by that
    power. The result is the factor by which the earlier powers shrink under the new peak.
    """

    @_primitive(types.float32)
    def soften(builder: Any, scores: Value, vectors: Value, state: Value) -> Value:
        peak_at, total_at = _pointer(builder, state, _FLOAT), _pointer(builder, state, _FLOAT, 4)
        old_peak = _repeat(builder, builder.load(peak_at), lanes)
        peaks = cgutils.alloca_once_value(builder, old_peak)
        with _rounds(builder, vectors) as index:
            some = _load(builder, torch.float32, lanes, scores, builder.mul(index, _INT64(4 * lanes)))
            held = builder.load(peaks)
            builder.store(builder.select(builder.fcmp_ordered(">", some, held), some, held), peaks)
        peak = _call(builder, f"llvm.vector.reduce.fmax.v{lanes}f32", _FLOAT, builder.load(peaks))
        new_peak = _repeat(builder, peak, lanes)
        totals = cgutils.alloca_once_value(builder, old_peak.type(None))
        with _rounds(builder, vectors) as index:
            offset = builder.mul(index, _INT64(4 * lanes))
            powers = _exp(builder, builder.fsub(_load(builder, torch.float32, lanes, scores, offset), new_peak))
            _store(builder, powers, scores, offset)
            builder.store(builder.fadd(builder.load(totals), powers), totals)
        shrink = builder.extract_element(_exp(builder, builder.fsub(old_peak, new_peak)), _INT32(0))
        [added] = _lane_sums(builder, [builder.load(totals)])
        builder.store(builder.fadd(builder.fmul(builder.load(total_at), shrink), added), total_at)
        builder.store(peak, peak_at)
        return shrink

    return soften
