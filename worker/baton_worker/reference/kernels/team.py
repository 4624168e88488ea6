"""How a team of threads shares out a kernel's tasks, and runs many kernels in a row without returning to Python.

A program is a list of stages, each a kernel with its job. There is no barrier between them, because a barrier waits for
every thread, even one that has lost its core to another slice or to a cgroup's quota. A stage ends when its tasks are
done, by whichever threads came. A thread that comes late joins the stage that is running by then, and one that has
waited for a moment sleeps.
"""

# numba's helpers for writing LLVM have no annotations.
# mypy: allow-untyped-calls

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from baton_worker.reference.kernels import llvm
from baton_worker.reference.kernels.compiling import Kernel
from baton_worker.reference.kernels.llvm import INT32, INT64, Value
from baton_worker.reference.kernels.tiles import CACHE_LINE_BYTES, integers

# Work on fewer numbers than this is not worth calling another thread for.
SHARED_ELEMENTS = 1 << 15
# About 50 microseconds, which is what sleeping and being woken would cost.
_SPIN_CYCLES = 1 << 17
# On x86-64, as every target is.
_SYS_FUTEX, _FUTEX_WAIT_PRIVATE, _FUTEX_WAKE_PRIVATE = 202, 128, 129
_EVERYONE = (1 << 31) - 1

# The team's shared words, each in a cache line of its own. The first is the running stage times _STAGE, plus the
# number of threads in it. The second is the latest stage that waiting threads were called to.
_RUNNING, _CALLED, _SLEEPERS = (line * CACHE_LINE_BYTES for line in range(1, 4))
_STAGE = 1 << 20


@llvm.primitive(types.int64)
def fetch_add(builder: Any, address: Value, amount: Value) -> Value:
    return builder.atomic_rmw("add", llvm.pointer(builder, address, INT64), amount, "seq_cst")


@llvm.primitive(types.int64)
def peek(builder: Any, address: Value) -> Value:
    return builder.load_atomic(llvm.pointer(builder, address, INT64), "seq_cst", 8, typ=INT64)


@llvm.primitive(types.void)
def _publish(builder: Any, address: Value, value: Value) -> None:
    builder.store_atomic(value, llvm.pointer(builder, address, INT64), "seq_cst", 8)


@llvm.primitive(types.boolean)
def _replace(builder: Any, address: Value, old: Value, new: Value) -> Value:
    return builder.extract_value(builder.cmpxchg(llvm.pointer(builder, address, INT64), old, new, "seq_cst"), 1)


@llvm.primitive(types.int64)
def _pause(builder: Any, _: Value) -> Value:
    """Lends the core to its other hardware thread for a moment, and returns the time in cycles."""
    llvm.call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    return llvm.call(builder, "llvm.readcyclecounter", INT64)


@llvm.primitive(types.void)
def _futex(builder: Any, address: Value, operation: Value, value: Value) -> None:
    syscall = cgutils.get_or_insert_function(builder.module, ir.FunctionType(INT64, [INT64], var_arg=True), "syscall")
    builder.call(syscall, [INT64(_SYS_FUTEX), address, operation, value, INT64(0)])


@llvm.primitive(types.void)
def _enter(builder: Any, kernel: Value, job: Value) -> None:
    builder.call(builder.inttoptr(kernel, ir.FunctionType(ir.VoidType(), [INT64]).as_pointer()), [job])


def _counter(context: Any, job_pointer: Any) -> Any:
    """The address of the number that follows a job, which starts at 0."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        return builder.ptrtoint(builder.gep(arguments[0], [INT32(1)]), INT64)

    return types.int64(job_pointer), generate


def _claim(context: Any, job_pointer: Any) -> Any:
    """0, 1, 2 and so on, each to one thread of the team. A kernel returns only once every task has been claimed."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        following = builder.bitcast(builder.gep(arguments[0], [INT32(1)]), INT64.as_pointer())
        return builder.atomic_rmw("add", following, INT64(1), "monotonic")

    return types.int64(job_pointer), generate


counter: Any = intrinsic(_counter)
claim: Any = intrinsic(_claim)


class Stage(NamedTuple):
    kernel: Kernel
    job: tuple[float, ...]
    elements: int  # about how many numbers it reads for each token


def address_of(array: np.ndarray[Any, Any]) -> int:
    return array.ctypes.data


class Program:
    """Its owner keeps alive whatever the jobs point to."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._jobs = [stage.kernel.pack(stage.job) for stage in stages]
        rows = [
            (stage.kernel.address, ctypes.addressof(job), len(job) - 1, -(-SHARED_ELEMENTS // stage.elements))
            for stage, job in zip(stages, self._jobs, strict=True)
        ]
        self._table, self._words = np.array(rows, np.int64), np.zeros(4 * CACHE_LINE_BYTES // 8, np.int64)
        self._addresses = address_of(self._table), address_of(self._words)

    def run(self, stages: range, tokens: int, threads: int) -> None:
        self._words[_RUNNING // 8], self._words[_CALLED // 8] = stages.start * _STAGE, stages.start
        program_kernel().run(_Run(*self._addresses, stages.stop, tokens), threads)


class _Run(NamedTuple):
    table: int  # for each stage: its kernel, its job, the job's length, and the fewest tokens that are worth sharing
    words: int
    end: int
    tokens: int


@cache
def program_kernel() -> Kernel:
    def program(pointer: Any) -> None:
        job = pointer[0]
        running, called, sleepers = job.words + _RUNNING, job.words + _CALLED, job.words + _SLEEPERS
        stage = fetch_add(running, 1) // _STAGE
        while stage < job.end:
            row = integers(job.table + 32 * stage)
            _enter(row[0], row[1])
            # Every task is now claimed, so the last thread to leave ends the stage, and enters the next as it does.
            empty = stage * _STAGE
            if fetch_add(running, -1) == empty + 1 and _replace(running, empty, empty + _STAGE + 1):
                integers(row[1])[row[2]] = 0
                stage += 1
                if stage == job.end or job.tokens >= integers(job.table + 32 * stage)[3]:
                    _publish(called, stage)
                    if peek(sleepers):
                        _futex(called, _FUTEX_WAKE_PRIVATE, _EVERYONE)
                continue
            since, latest = _pause(0), peek(called)
            while latest <= stage:
                if abs(_pause(0) - since) > _SPIN_CYCLES:
                    fetch_add(sleepers, 1)
                    _futex(called, _FUTEX_WAIT_PRIVATE, latest)
                    fetch_add(sleepers, -1)
                latest = peek(called)
            stage = fetch_add(running, 1) // _STAGE

    return Kernel(program, _Run)
