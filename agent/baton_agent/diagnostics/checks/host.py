"""Whether a host is fit to run a node: its processor, memory, disk, cards and clock. Judging is pure."""

import ctypes
import os
import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from baton_agent.diagnostics.checks.outcome import Level, Outcome
from baton_agent.diagnostics.keeper import free_disk_bytes
from baton_agent.installation.host import missing_features
from baton_agent.node import cards, resources
from baton_agent.node.cards import Obstacle
from baton_agent.node.folder import StateFolder
from baton_agent.node.resources import Resources
from baton_agent.sizes import format_bytes
from baton_agent.state import volume

# Below the first, no worker can start. Below the second, only the smallest models fit.
_LEAST_MEMORY_BYTES, _LOW_MEMORY_BYTES = 250_000_000, 1_000_000_000
# Below the first, the journal and the logs are soon lost. Below the second, few models can be copied here.
_LEAST_DISK_BYTES, _LOW_DISK_BYTES = 100_000_000, 5_000_000_000
_TIMEX_BYTES, _TIME_ERROR = 208, 5


@dataclass(frozen=True)
class Host:
    """What was measured."""

    free: Resources
    missing_features: Sequence[str]
    processor_flags: Collection[str]
    folder: Path
    disk_bytes: int
    write_failure: str | None
    driver_fault: str | None
    obstacles: Sequence[Obstacle]
    clock_s: float
    is_clock_synchronised: bool | None  # None if the kernel will not say


def check_host(node: str, state: StateFolder) -> list[Outcome]:
    """It blocks: on a host with cards, for seconds."""
    folder, write_failure = _worse_disk(state)
    host = Host(
        free=resources.measure(),
        missing_features=missing_features(),
        processor_flags=Path("/proc/cpuinfo").read_text().split(),
        folder=folder,
        disk_bytes=free_disk_bytes(folder),
        write_failure=write_failure,
        driver_fault=resources.own_cards()[1],
        obstacles=() if write_failure else cards.find_obstacles(state),  # it runs jobs, which need the folder
        clock_s=time.time(),
        is_clock_synchronised=_is_clock_synchronised(),
    )
    return judge(node, host)


def _worse_disk(state: StateFolder) -> tuple[Path, str | None]:
    """The store's, unless the state folder's own is at fault, and why nothing can be written there."""
    if (failure := _try_writing(state.root)) or free_disk_bytes(state.root) < _LEAST_DISK_BYTES:
        return state.root, failure
    try:
        volume.require(state.root)
    except volume.StoreMissing as error:
        return state.models, str(error).rstrip(".")
    return state.store, _try_writing(state.store)


def _try_writing(folder: Path) -> str | None:
    """Free bytes say nothing of quotas, inodes, or a disk that has turned read-only."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as trial:
            trial.write(bytes(4096))
            os.fsync(trial.fileno())
    except OSError as error:
        return error.strerror
    return None


def _is_clock_synchronised() -> bool | None:
    status = ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES))  # all zeros only reads
    return None if status < 0 else bool(status != _TIME_ERROR)


type _Verdict = tuple[Level, str, str | None]


def judge(node: str, host: Host) -> list[Outcome]:
    checks: list[tuple[str, _Verdict, dict[str, int | float | str]]] = [
        ("cpu", _processor(host), {"cores": host.free.cores, "memory_bytes_per_s": round(host.free.bytes_per_s)}),
        ("memory", _memory(host.free.memory_bytes), {"free_bytes": host.free.memory_bytes}),
        ("disk", _disk(host), {"free_bytes": host.disk_bytes}),
        ("cards", _cards(host), {"cards": len(host.free.cards)}),
        ("clock", _clock(host), {"time_s": host.clock_s}),
    ]
    return [Outcome(check, (node,), *verdict, figures) for check, verdict, figures in checks]


def _processor(host: Host) -> _Verdict:
    remedy = 'Use a newer machine or, in a virtual machine, set its CPU type to "host".'
    if host.missing_features:
        return Level.FAULT, f"The processor lacks {', '.join(host.missing_features)}, which workers need.", remedy
    if "avx2" not in host.processor_flags:
        return Level.WARNING, "The processor lacks AVX2, so models run several times slower on it.", remedy
    cores = f"{host.free.cores} core{'s' * (host.free.cores > 1)}"
    vectors = "AVX-512" if "avx512f" in host.processor_flags else "AVX2"
    return Level.OK, f"{cores} with {vectors}; memory moves at {format_bytes(int(host.free.bytes_per_s))}/s.", None


def _memory(free_bytes: int) -> _Verdict:
    free = f"{format_bytes(free_bytes)} of memory is free"
    remedy = "Undeploy a model, stop other programs, or raise the limit of the container or the service."
    if free_bytes < _LEAST_MEMORY_BYTES:
        return Level.FAULT, f"Only {free}, so the kernel may kill a worker at any time.", remedy
    if free_bytes < _LOW_MEMORY_BYTES:
        return Level.WARNING, f"Only {free}, which leaves no room for most models.", remedy
    return Level.OK, f"{free}.", None


def _disk(host: Host) -> _Verdict:
    free = f"{format_bytes(host.disk_bytes)} is free in {host.folder}"
    remedy = "Make room on that disk, for example with `baton remove NAME`."
    if host.write_failure:
        cause = f"Nothing can be written in {host.folder}: {host.write_failure}."
        return Level.FAULT, cause, "Make room on that disk, and check the folder's owner, its quota and `dmesg`."
    if host.disk_bytes < _LEAST_DISK_BYTES:
        return Level.FAULT, f"The disk is full: only {free}.", remedy
    if host.disk_bytes < _LOW_DISK_BYTES:
        return Level.WARNING, f"Only {free}, too little to copy most models here.", remedy
    return Level.OK, f"{free}.", None


def _cards(host: Host) -> _Verdict:
    if host.driver_fault:
        remedy = "Check nvidia-smi. After an upgrade of the driver, restart the machine."
        return Level.FAULT, f"No card can be used: the NVIDIA driver reports {host.driver_fault!r}.", remedy
    if host.obstacles:
        remedy = "Until that is mended, such models run on the CPU. An empty CUDA_VISIBLE_DEVICES hides the cards."
        return Level.WARNING, " ".join(obstacle.words for obstacle in host.obstacles), remedy
    each = [f"{cards.name([card])} has {format_bytes(card.free_bytes)} free" for card in host.free.cards]
    return Level.OK, f"{'; '.join(each) or 'No NVIDIA card is visible, so models run on the CPU'}.", None


def _clock(host: Host) -> _Verdict:
    now = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(host.clock_s))
    if host.is_clock_synchronised is False:
        remedy = "If that is wrong, set it. chrony or systemd-timesyncd would keep it right."
        return Level.WARNING, f"The clock reads {now}, and no time service keeps it right.", remedy
    return Level.OK, f"The clock reads {now}{', and is synchronised' * bool(host.is_clock_synchronised)}.", None
