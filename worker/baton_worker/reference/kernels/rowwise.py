"""What surrounds a layer's products: norms, rotation, gating, the residual sum, and the choice of experts.

Each job's `count_at` is the address of its number of tokens, so that one job serves every step. Strides are in bytes,
and widths are whole vectors.
"""

# numba's helpers for writing LLVM have no annotations.
# mypy: allow-untyped-calls

import math
from functools import cache
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from baton_worker.reference.kernels import llvm, tiles
from baton_worker.reference.kernels.compiling import Kernel
from baton_worker.reference.kernels.llvm import FLOAT, INT64, Value
from baton_worker.reference.kernels.machine import Target
from baton_worker.reference.kernels.team import claim
from baton_worker.reference.kernels.tiles import floats, integers

MAX_EXPERTS = 1024


class Norm(NamedTuple):
    """y = x / sqrt(mean(x * x) + epsilon) * (offset + weight), for each of a token's heads. y may be x."""

    count_at: int
    y: int
    x: int
    stride: int
    heads: int
    width: int
    weight: int
    offset: float
    epsilon: float


class Rotate(NamedTuple):
    """In place, each of a token's heads becomes x * cosines + [-second half, first half] * sines."""

    count_at: int
    x: int
    stride: int
    heads: int
    width: int
    cosines: int  # [tokens, width]
    sines: int


class Gate(NamedTuple):
    """A token is [gate, up]. In place, its gate g becomes g * sigmoid(linear * g + cubic * g^3) * up."""

    count_at: int
    x: int
    width: int  # of each half
    linear: float
    cubic: float


class Add(NamedTuple):
    """y = x + scale * the sum of a token's updates, each times its share. y may be x, if there are no sources."""

    count_at: int
    y: int
    x: int
    sources: int  # for each token, its row of x; or 0 if they are in order
    width: int
    updates: int
    chosen: int  # updates for each token
    places: int  # [tokens, chosen] rows of `updates`; or 0 for one each, in order, with a share of 1
    shares: int
    scale: float


class Route(NamedTuple):
    """Chooses each token's best experts, and sorts the choices by expert into the groups of a product."""

    count_at: int
    scores: int  # [tokens, experts]
    experts: int
    chosen: int
    among_chosen: int  # whether the softmax that gives the shares leaves the other experts out
    groups: int
    sources: int  # for each sorted choice, its token
    places: int  # [tokens, chosen]: where each choice was sorted to
    shares: int


def _square_summer(lanes: int) -> Any:
    @llvm.primitive(types.float32)
    def sum_squares(builder: Any, x: Value, vectors: Value) -> Value:
        total = cgutils.alloca_once_value(builder, ir.VectorType(FLOAT, lanes)(None))
        with llvm.loop(builder, vectors) as index:
            some = llvm.load(builder, torch.float32, lanes, x, builder.mul(index, INT64(4 * lanes)))
            builder.store(llvm.fma(builder, some, some, builder.load(total)), total)
        return llvm.lane_sums(builder, [builder.load(total)])[0]

    return sum_squares


@cache
def norm_kernel(target: Target) -> Kernel:
    lanes, sum_squares = target.lanes, _square_summer(target.lanes)

    def norm(pointer: Any) -> None:
        job = pointer[0]
        token, weight, offset = claim(pointer), floats(job.weight), numba.float32(job.offset)
        while token < integers(job.count_at)[0]:
            for head in range(job.heads):
                start = token * job.stride + 4 * head * job.width
                mean = sum_squares(job.x + start, job.width // lanes) / job.width
                x, y, scale = floats(job.x + start), floats(job.y + start), numba.float32((mean + job.epsilon) ** -0.5)
                # In two loops, since LLVM would not vectorise one whose output might be its input.
                for at in range(job.width if job.y != job.x else 0):
                    y[at] = x[at]
                for at in range(job.width):
                    y[at] = y[at] * scale * (offset + weight[at])
            token = claim(pointer)

    return Kernel(norm, Norm, target)


@cache
def rotate_kernel() -> Kernel:
    def rotate(pointer: Any) -> None:
        job = pointer[0]
        token, half = claim(pointer), job.width // 2
        while token < integers(job.count_at)[0]:
            cosines, sines = floats(job.cosines + 4 * token * job.width), floats(job.sines + 4 * token * job.width)
            for head in range(job.heads):
                x = floats(job.x + token * job.stride + 4 * head * job.width)
                for at in range(half):
                    first, second = x[at], x[half + at]
                    x[at] = first * cosines[at] - second * sines[at]
                    x[half + at] = second * cosines[half + at] + first * sines[half + at]
            token = claim(pointer)

    return Kernel(rotate, Rotate)


def _gater(lanes: int) -> Any:
    vector = ir.VectorType(FLOAT, lanes)

    @llvm.primitive(types.void)
    def apply(builder: Any, gates: Value, ups: Value, vectors: Value, factors: Value) -> None:
        linear, cubic = (
            llvm.repeat(builder, builder.load(llvm.pointer(builder, factors, FLOAT, at)), lanes) for at in (0, 4)
        )
        with llvm.loop(builder, vectors) as index:
            offset, one = builder.mul(index, INT64(4 * lanes)), vector([1.0] * lanes)
            gate, up = (llvm.load(builder, torch.float32, lanes, each, offset) for each in (gates, ups))
            argument = builder.fmul(gate, llvm.fma(builder, builder.fmul(gate, cubic), gate, linear))
            # The sigmoid, from a power that cannot overflow.
            negative = builder.fcmp_ordered("<", argument, vector(None))
            power = llvm.exp(builder, builder.select(negative, argument, builder.fneg(argument)))
            sigmoid = builder.fdiv(builder.select(negative, power, one), builder.fadd(power, one))
            llvm.store(builder, builder.fmul(builder.fmul(gate, sigmoid), up), gates, offset)

    return apply


@cache
def gate_kernel(target: Target) -> Kernel:
    lanes, apply, allocate_factors = target.lanes, _gater(target.lanes), tiles.stack_floats(2)

    def gate(pointer: Any) -> None:
        job = pointer[0]
        token, factors = claim(pointer), allocate_factors()
        floats(factors)[0], floats(factors)[1] = job.linear, job.cubic
        while token < integers(job.count_at)[0]:
            gates = job.x + 8 * token * job.width
            apply(gates, gates + 4 * job.width, job.width // lanes, factors)
            token = claim(pointer)

    return Kernel(gate, Gate, target)


@cache
def add_kernel() -> Kernel:
    def add(pointer: Any) -> None:
        job = pointer[0]
        token = claim(pointer)
        while token < integers(job.count_at)[0]:
            x = floats(job.x + 4 * job.width * (integers(job.sources)[token] if job.sources else token))
            y = floats(job.y + 4 * job.width * token)
            for at in range(job.width if job.y != job.x else 0):
                y[at] = x[at]
            for choice in range(token * job.chosen, (token + 1) * job.chosen):
                update = floats(job.updates + 4 * job.width * (integers(job.places)[choice] if job.places else token))
                share = numba.float32(job.scale * (floats(job.shares)[choice] if job.places else 1.0))
                for at in range(job.width):
                    y[at] += share * update[at]
            token = claim(pointer)

    return Kernel(add, Add)


@cache
def route_kernel() -> Kernel:
    allocate_integers = tiles.stack_floats(2 * MAX_EXPERTS)

    def route(pointer: Any) -> None:
        job = pointer[0]
        if claim(pointer):
            return
        tokens, groups, places, shares = (
            integers(job.count_at)[0],
            integers(job.groups),
            integers(job.places),
            floats(job.shares),
        )
        counts, taken_by = integers(allocate_integers()), integers(allocate_integers())
        for expert in range(job.experts):
            counts[expert], taken_by[expert] = 0, -1
        for token in range(tokens):
            scores, first = floats(job.scores + 4 * token * job.experts), token * job.chosen
            for choice in range(first, first + job.chosen):
                # Scores that are not numbers still choose distinct experts, and spoil only this token's shares.
                best = -1
                for expert in range(job.experts):
                    if taken_by[expert] != token and (best < 0 or not scores[expert] <= scores[best]):
                        best = expert
                places[choice], taken_by[best] = best, token
                counts[best] += 1
            peak, total = scores[places[first]], 0.0
            for expert in range(job.experts):
                if taken_by[expert] == token or not job.among_chosen:
                    total += math.exp(scores[expert] - peak)
            for choice in range(first, first + job.chosen):
                shares[choice] = math.exp(scores[places[choice]] - peak) / total
        groups[0] = groups[1] = 0
        for expert in range(job.experts):
            count, counts[expert] = counts[expert], groups[0]  # from here on, where the expert's next choice goes
            if count:
                groups[2 + 2 * groups[1]], groups[3 + 2 * groups[1]] = expert, count
                groups[0] += count
                groups[1] += 1
        for choice in range(tokens * job.chosen):
            expert = places[choice]
            places[choice], integers(job.sources)[counts[expert]] = counts[expert], choice // job.chosen
            counts[expert] += 1

    return Kernel(route, Route)
