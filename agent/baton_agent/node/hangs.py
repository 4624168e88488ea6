"""Tells a hung worker from a slow one.

A step of a large model can take minutes, and a library can keep a worker from answering meanwhile. So time alone
proves nothing. A worker is stalled while it neither rests nor advances, and a stalled worker is hung once its process
has shown no life for a short time, or has worked to no effect for a long one.
"""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

# What answering pulses may cost: a share of one core, the rounding of the kernel's clock ticks, and a little reading.
IDLE_CPU_SHARE = 0.05
IDLE_CPU_S = 0.03
IDLE_IO_BYTES = 2**16


@dataclass(frozen=True)
class HangLimits:
    pulse_s: float = 1.0  # the pause between pulses, and the wait for each answer
    lifeless_s: float = 10.0
    stalled_s: float = 300.0
    slowest_bytes_per_s: float = 10e6  # of the worst disk that a slice may be read from


@dataclass(frozen=True)
class Vitals:
    """The kernel's view of a process, which needs no help from it."""

    cpu_s: float = 0.0
    major_faults: int = 0
    io_bytes: int = 0
    working_threads: frozenset[int] = frozenset()  # runnable, or waiting for a disk


@dataclass(frozen=True)
class Observation:
    elapsed_s: float
    vitals: Vitals
    progress: int | None  # None if the pulse was not answered
    busy: bool


@dataclass(frozen=True)
class Watch:
    progress: int | None = None
    answering: bool = False
    stalled_s: float = 0.0
    lifeless_s: float = 0.0
    at_last_life: Vitals = Vitals()
    working_threads: frozenset[int] = frozenset()


def advance(watch: Watch, seen: Observation, limits: HangLimits) -> Watch:
    answering = seen.progress is not None
    fresh = Watch(
        progress=seen.progress if answering else watch.progress,
        answering=answering,
        at_last_life=seen.vitals,
        working_threads=seen.vitals.working_threads,
    )
    if answering and (not seen.busy or seen.progress != watch.progress):
        return fresh
    # A round takes two pulse times at most. In a much longer one the agent itself was suspended or starved.
    elapsed_s = seen.elapsed_s if seen.elapsed_s <= 4 * limits.pulse_s else 0.0
    stalled = replace(fresh, stalled_s=watch.stalled_s + elapsed_s)
    lifeless_s = watch.lifeless_s + elapsed_s
    if _shows_life(watch, seen.vitals, lifeless_s):
        return stalled
    return replace(stalled, lifeless_s=lifeless_s, at_last_life=watch.at_last_life)


def _shows_life(watch: Watch, now: Vitals, since_s: float) -> bool:
    then = watch.at_last_life
    return (
        now.cpu_s - then.cpu_s > IDLE_CPU_S + IDLE_CPU_SHARE * since_s
        or now.major_faults > then.major_faults
        or now.io_bytes - then.io_bytes > IDLE_IO_BYTES
        # Any thread is caught awake now and then. One that is starved, or waits for a disk, is caught every time.
        or bool(now.working_threads & watch.working_threads)
    )


def verdict(watch: Watch, limits: HangLimits, slice_bytes: int) -> str | None:
    """How the worker hung, or None if it has not."""
    symptom = "made no progress" if watch.answering else "did not answer"
    if watch.lifeless_s >= limits.lifeless_s:
        return f"it {symptom} and did no work for {watch.lifeless_s:.0f} s"
    if watch.stalled_s >= limits.stalled_s + slice_bytes / limits.slowest_bytes_per_s:
        return f"it kept working but {symptom} for {watch.stalled_s:.0f} s"
    return None


def read_vitals(pid: int) -> Vitals:
    """All zero for a process that has gone."""
    vitals = Vitals()
    with contextlib.suppress(OSError, psutil.Error):
        process = psutil.Process(pid)
        times = process.cpu_times()
        working = frozenset(int(thread.name) for thread in Path(f"/proc/{pid}/task").iterdir() if _is_working(thread))
        vitals = Vitals(times.user + times.system, int(_stat(Path(f"/proc/{pid}"))[9]), 0, working)
        # Last, because some kernels keep no count of it.
        counts = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
        vitals = replace(vitals, io_bytes=sum(int(counts[name]) for name in ("rchar", "read_bytes", "write_bytes")))
    return vitals


def _is_working(thread: Path) -> bool:
    try:
        return _stat(thread)[0] in (b"R", b"D")
    except OSError:
        return False  # it has just ended


def _stat(task: Path) -> list[bytes]:
    """The fields of proc_pid_stat(5) that follow the name: the state is [0], and major faults are [9]."""
    return (task / "stat").read_bytes().rpartition(b")")[2].split()
