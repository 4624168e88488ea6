"""The `speed` job: how fast this host reads memory and multiplies. It imports no model library unless it must.

Other work only ever slows a round, so each figure is the best of several, in the time that its thread really ran. But
memory's is the median: a virtual machine's cores can read far more for a moment than they can go on reading.
"""

import contextlib
import ctypes
import dataclasses
import json
import mmap
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from llvmlite import binding

from baton_contract.jobs import Progress
from baton_contract.speed import BATCH_TOKENS, Kernel, Speeds, Subject, Trial
from baton_contract.worker_pb2 import MAX_STEP_TOKENS

_MEMORY_ROUNDS = 48
# A kernel reads several rows at once, and a core that reads just one gets a quarter less from memory.
_STREAMS = 4
_LINE_BYTES = 64
_WIDENINGS = {"even": ("shl", 16), "odd": ("and", -1 << 16)}
# A round in which the threads ran for this share of the time had the cores to itself.
_QUIET_SHARE = 0.85
# Enough independent sums to hide a multiply-add's latency on two ports, and few enough to stay in registers.
_SUMS = 12
_TURNS = 2_000_000
# More than the cache that any one core can reach.
_CORE_BYTES = 512 << 20
# About what an expert gets of a full step.
_EXPERT_TOKENS = 16
# llama.cpp attends for each of a few tokens as it does for one, which alone is too quick to time.
_FEW_TOKENS, _EARLIER_TOKENS = 8, 2 * MAX_STEP_TOKENS


def run(arguments: list[str], request: bytes, progress: Progress) -> bytes:
    fields = json.loads(request)
    trial = Trial(**fields | {"subject": Subject(**fields["subject"])})
    bytes_per_s, was_busy = _read_memory(trial.threads, trial.buffer_bytes)
    core_bytes_per_s, _ = _read_memory(1, min(trial.buffer_bytes, _CORE_BYTES))
    speeds = Speeds(trial.threads, bytes_per_s, core_bytes_per_s, _multiply_adds_per_s(), {}, was_busy)
    if trial.subject.kinds:
        speeds = _with_llama_cpp(speeds, trial.subject, trial.buffer_bytes)
    return json.dumps(dataclasses.asdict(speeds)).encode()


def _least_s(work: Callable[[], object], rounds: int) -> float:
    def once() -> float:
        start_s = time.thread_time()
        work()
        return time.thread_time() - start_s

    return max(min(once() for _ in range(rounds)), 1e-6)


def _read_memory(threads: int, buffer_bytes: int) -> tuple[float, bool]:
    """Bytes a second, and whether the host was busy. Each thread reads all of its share."""
    share_bytes, together = buffer_bytes // threads, threading.Barrier(threads)
    # A round must be long beside the time that it takes to wake all its threads.
    passes = 1 + threads // 4
    # Streams a power of two apart would evict each other's lines.
    stream_bytes = (share_bytes // _STREAMS // _LINE_BYTES - 65) * _LINE_BYTES

    def read(address: int) -> list[tuple[float, float, float]]:
        rounds = []
        for _ in range(_MEMORY_ROUNDS):
            together.wait()
            start_s, own_start_s = time.perf_counter(), time.thread_time()
            for _ in range(passes):
                sweep(address)
            rounds.append((start_s, time.perf_counter(), time.thread_time() - own_start_s))
        return rounds

    with (
        _compiled(_sweep(stream_bytes)) as sweep,
        mmap.mmap(-1, buffer_bytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE) as buffer,
        ThreadPoolExecutor(threads) as pool,
    ):
        first = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        by_thread = list(pool.map(read, range(first, first + threads * share_bytes, share_bytes)))
    times_s = []  # Of each round: from the first start to the last end, and what a thread ran on average.
    for each in zip(*by_thread, strict=True):
        starts_s, ends_s, ran_s = zip(*each, strict=True)
        times_s.append((max(ends_s) - min(starts_s), sum(ran_s) / threads))
    quiet_s = [ran_s for whole_s, ran_s in times_s if ran_s >= _QUIET_SHARE * whole_s]
    read_bytes = passes * threads * _STREAMS * stream_bytes
    return read_bytes / max(statistics.median(quiet_s or [ran_s for _, ran_s in times_s]), 1e-6), not quiet_s


def _sweep(stream_bytes: int) -> list[str]:
    """Multiplies bfloat16s that span cache lines, as weights do. Only touching each line would be a quarter faster."""
    words, floats, streams = "<16 x i32>", "<16 x float>", range(_STREAMS)
    halves = [(f"{n}{half}", n, widen) for n in streams for half, widen in _WIDENINGS.items()]
    return [
        "br label %loop",
        "loop:",
        "%offset = phi i64 [0, %start], [%next, %loop]",
        *(f"%sum{each} = phi {floats} [zeroinitializer, %start], [%more{each}, %loop]" for each, _, _ in halves),
        "%line = getelementptr i8, ptr %values, i64 %offset",
        *(f"%place{n} = getelementptr i8, ptr %line, i64 {n * stream_bytes + _LINE_BYTES // 2}" for n in streams),
        *(f"%pairs{n} = load {words}, ptr %place{n}, align 1" for n in streams),
        *(f"%bits{each} = {op} {words} %pairs{n}, splat (i32 {by})" for each, n, (op, by) in halves),
        *(f"%wide{each} = bitcast {words} %bits{each} to {floats}" for each, _, _ in halves),
        *(f"%square{each} = fmul contract {floats} %wide{each}, %wide{each}" for each, _, _ in halves),
        *(f"%more{each} = fadd contract {floats} %sum{each}, %square{each}" for each, _, _ in halves),
        f"%next = add i64 %offset, {_LINE_BYTES}",
        f"%again = icmp ult i64 %next, {stream_bytes}",
        "br i1 %again, label %loop, label %end",
        "end:",
        *(f"store volatile {floats} %more{each}, ptr %values, align 1" for each, _, _ in halves),
    ]


def _multiply_adds_per_s() -> float:
    """A loop of nothing else, in this processor's widest registers."""
    features = binding.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx") else 4
    vector, sums = f"<{lanes} x float>", range(_SUMS)
    function = f"{vector} @llvm.fmuladd.v{lanes}f32"
    lines = [
        *(f"%first{n} = load volatile {vector}, ptr %values, align 4" for n in [*sums, "Factor"]),
        "br label %loop",
        "loop:",
        "%turn = phi i64 [0, %start], [%turns, %loop]",
        *(f"%sum{n} = phi {vector} [%first{n}, %start], [%next{n}, %loop]" for n in sums),
        *(f"%next{n} = call {function}({vector} %sum{n}, {vector} %firstFactor, {vector} %firstFactor)" for n in sums),
        "%turns = add i64 %turn, 1",
        f"%again = icmp ult i64 %turns, {_TURNS}",
        "br i1 %again, label %loop, label %end",
        "end:",
        *(f"store volatile {vector} %next{n}, ptr %values, align 4" for n in sums),
    ]
    with _compiled(lines, f"declare {function}({vector}, {vector}, {vector})") as spin:
        return _TURNS * _SUMS * lanes / _least_s(lambda: spin((ctypes.c_float * lanes)()), rounds=5)


@contextlib.contextmanager
def _compiled(lines: list[str], declarations: str = "") -> Iterator[Callable[[object], None]]:
    """A function of the pointer %values, whose first block is %start. LLVM takes milliseconds."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    text = "\n".join([declarations, "define void @run(ptr %values) {", "start:", *lines, "ret void }"])
    machine = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    )
    with binding.create_mcjit_compiler(binding.parse_assembly(text), machine) as compiled:
        yield ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.get_function_address("run"))


def _with_llama_cpp(speeds: Speeds, subject: Subject, buffer_bytes: int) -> Speeds:
    from baton_worker.fast.sample import Sample

    def values_per_s(sample: Sample, tokens: int, rounds: int) -> float:
        return tokens * sample.values / _least_s(lambda: sample.step(tokens), rounds)

    def kernel(kind: int) -> Kernel:
        lone_values_per_s = values_per_s(Sample.of_weights(kind, min(buffer_bytes, _CORE_BYTES)), 1, rounds=5)
        # A batch is bound by arithmetic, so one layer tells as much as many.
        return Kernel(lone_values_per_s, values_per_s(Sample.of_weights(kind, 0), BATCH_TOKENS, rounds=3))

    def attention() -> Kernel:
        sample = Sample.of_attention(subject.head_width, quantised_cache=subject.quantised_cache)
        for start in range(0, _EARLIER_TOKENS, MAX_STEP_TOKENS):
            sample.step(MAX_STEP_TOKENS, start)
        # Whatever a step costs with no earlier tokens is not theirs.
        late_s, early_s = (
            {count: _least_s(partial(sample.step, count, earlier), rounds=5) for count in (_FEW_TOKENS, BATCH_TOKENS)}
            for earlier in (_EARLIER_TOKENS, 0)
        )
        return Kernel(*(n * _EARLIER_TOKENS * sample.values / max(late_s[n] - early_s[n], 1e-6) for n in late_s))

    return dataclasses.replace(
        speeds,
        kernels={kind: kernel(kind) for kind in subject.kinds},
        expert_values_per_s={
            kind: values_per_s(Sample.of_experts(kind), _EXPERT_TOKENS, rounds=3) for kind in subject.expert_kinds
        },
        attention=attention() if subject.head_width else None,
    )
