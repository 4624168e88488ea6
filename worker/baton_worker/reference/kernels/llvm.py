"""Pieces of LLVM code, from which the kernels' primitives are written. Addresses are integers, of any alignment."""

# numba's helpers for writing LLVM have no annotations.
# mypy: allow-untyped-calls

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

FLOAT, INT16, INT32, INT64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_STORED = {torch.bfloat16: INT16, torch.float16: ir.HalfType(), torch.float32: FLOAT}
WEIGHT_TYPES = frozenset(_STORED)

type Value = Any  # an LLVM value


def primitive(result: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make `emit(builder, *integers)` callable from a kernel."""

    def define(emit: Callable[..., Value]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
            value = emit(builder, *cgutils.unpack_tuple(builder, arguments[0]))
            return context.get_dummy_value() if value is None else value

        def resolve(context: Any, *integers: Any) -> Any:
            return result(types.StarArgUniTuple(types.int64, len(integers))), generate

        return intrinsic(resolve)

    return define


def pointer(builder: Any, address: Value, pointee: Any, offset: Value | int = 0) -> Value:
    start = builder.inttoptr(address, ir.IntType(8).as_pointer())
    moved = builder.gep(start, [INT64(offset) if isinstance(offset, int) else offset])
    return builder.bitcast(moved, pointee.as_pointer())


def call(builder: Any, name: str, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: Any, left: Value, right: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(left, right, ir.VectorType(INT32, len(lanes))(list(lanes)))


def load(builder: Any, dtype: torch.dtype, lanes: int, address: Value, offset: Value | int = 0) -> Value:
    """Consecutive numbers, widened exactly to float32."""
    stored = builder.load(pointer(builder, address, ir.VectorType(_STORED[dtype], lanes), offset), align=1)
    vector, words = ir.VectorType(FLOAT, lanes), ir.VectorType(INT32, lanes)
    if dtype == torch.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), words([16] * lanes)), vector)
    return builder.fpext(stored, vector) if dtype == torch.float16 else stored


def store(builder: Any, value: Value, address: Value, offset: Value | int = 0) -> None:
    builder.store(value, pointer(builder, address, value.type, offset), align=1)


def fma(builder: Any, left: Value, right: Value, addend: Value) -> Value:
    return call(builder, f"llvm.fma.v{left.type.count}f32", left.type, left, right, addend)


def lane_sums(builder: Any, vectors: list[Value]) -> list[Value]:
    """Each vector's sum. Folding two vectors into one at every level shares the shuffles between them."""
    count, lanes = len(vectors), vectors[0].type.count
    for level in range(lanes.bit_length() - 1):
        bit = 1 << level
        kept = [lane + lanes * bool(lane & bit) for lane in range(lanes)]
        crossed = [lane ^ bit for lane in kept]
        vectors = [
            builder.fadd(shuffle(builder, left, right, kept), shuffle(builder, left, right, crossed))
            for left, right in zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        ]
    return [builder.extract_element(vectors[index // lanes], INT32(index % lanes)) for index in range(count)]


def repeat(builder: Any, number: Value, lanes: int) -> Value:
    single = builder.insert_element(ir.VectorType(FLOAT, 1)(None), number, INT32(0))
    return shuffle(builder, single, single, [0] * lanes)


def exp(builder: Any, x: Value) -> Value:
    """e^x for x <= 0, to float32's precision, as 2^n * e^r with r within ln(2) / 2 of zero. NaN stays NaN."""
    vector, lanes = x.type, x.type.count
    words = ir.VectorType(INT32, lanes)

    def every(number: float) -> Value:
        return vector([number] * lanes)

    # Adding 2^23 rounds to a whole number, and leaves it in the low bits. 127 is the exponent's bias.
    shift = every(2.0**23 + 127)
    shifted = fma(builder, x, every(1 / math.log(2)), shift)
    power = builder.bitcast(builder.shl(builder.bitcast(shifted, words), words([23] * lanes)), vector)
    rest = fma(builder, builder.fsub(shifted, shift), every(-math.log(2)), x)
    series = every(1 / math.factorial(7))
    for order in reversed(range(7)):
        series = fma(builder, series, rest, every(1 / math.factorial(order)))
    # Anything smaller could not change a sum that holds e^0, and could make a slow denormal product.
    return builder.select(builder.fcmp_ordered("<", x, every(-60.0)), every(0.0), builder.fmul(series, power))


def prefetch(builder: Any, address: Value, offset: Value | int = 0, *, level: int = 2) -> None:
    # To be read, into that level of cache, as data. An address outside any mapping is ignored.
    line = pointer(builder, address, FLOAT, offset)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *map(INT32, (0, 4 - level, 1)))


@contextmanager
def loop(builder: Any, count: Value) -> Iterator[Value]:
    """A loop of at least one round, which LLVM does not unroll: that would only slow the compilation."""
    entry, body, end = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(INT64)
    index.add_incoming(INT64(0), entry)
    yield index
    following = builder.add(index, INT64(1))
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, count), body, end)
    hint = builder.module.add_metadata([ir.MetaDataString(builder.module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    loop.operands = (loop, hint)
    branch.set_metadata("llvm.loop", loop)
    builder.position_at_end(end)
