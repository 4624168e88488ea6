"""What this host can give to workers: memory, cores and CUDA cards."""

import functools
import logging
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import pynvml

from baton_agent.node import speed

_log = logging.getLogger(__name__)

# For a card whose driver does not say: that of a modest one.
UNKNOWN_CARD_BYTES_PER_S = 200e9


@dataclass(frozen=True)
class Card:
    uuid: str  # A worker is given this in CUDA_VISIBLE_DEVICES: unlike an index, it means the same card everywhere.
    name: str
    free_bytes: int
    bytes_per_s: float = UNKNOWN_CARD_BYTES_PER_S  # Memory bandwidth.
    capability: int = 0  # 86 is compute capability 8.6.
    driver_cuda_version: int = 0  # The newest that its driver supports: 12040 is 12.4.


@dataclass(frozen=True)
class Resources:
    memory_bytes: int
    cores: int
    cards: tuple[Card, ...] = ()
    bytes_per_s: float = 10e9  # Memory bandwidth, with all of `cores` at work.
    has_amx: bool = False  # Then llama.cpp holds some weights in a larger form.


def measure() -> Resources:
    """What is free now. Weights that a running worker maps from disk are file cache, so they may count as free."""
    root = Path("/")
    cards, _ = own_cards()
    cores = usable_cores(root, os.sched_getaffinity(0))
    return Resources(free_memory_bytes(root), cores, cards, speed.memory_bytes_per_s(cores), has_amx())


@functools.cache
def has_amx() -> bool:
    return "amx_int8" in _read(Path("/proc/cpuinfo")).split()


def free_memory_bytes(root: Path) -> int:
    """The least that the kernel and every enclosing cgroup allow. `root` holds `proc` and `sys`."""
    free = [_counters(_read(root / "proc/meminfo"))["MemAvailable"] * 1024]
    for group in _cgroups(root, "memory"):
        names = ("memory.max", "memory.high", "memory.limit_in_bytes")
        limits = [int(text) for name in names if (text := _read(group / name)).isdigit()]
        if limits:
            used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
            free.append(min(limits) - max(0, used - _reclaimable_bytes(_counters(_read(group / "memory.stat")))))
    return max(0, min(free))


def _reclaimable_bytes(stat: dict[str, int]) -> int:
    # Version 1 counts a group's descendants only under "total_".
    inactive = stat.get("total_inactive_file", stat.get("inactive_file", 0))
    active = stat.get("total_active_file", stat.get("active_file", 0))
    # Like the kernel's own figure, this counts weights that are mapped from disk as free, in use or not.
    return inactive + active


def usable_cores(root: Path, allowed_cpus: Iterable[int]) -> int:
    """Physical cores among `allowed_cpus`, within every cgroup's quota. More threads than that only slow a step."""
    topology = root / "sys/devices/system/cpu"
    cores = [len({_read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed_cpus})]
    for group in _cgroups(root, "cpu"):
        words = _read(group / "cpu.max").split() or [_read(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if all(word.isdigit() for word in words):
            cores.append(math.floor(int(words[0]) / int(words[1])))
    return max(1, min(cores))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its visible ancestors, in either version of cgroups."""
    groups = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(root / "proc/self/mountinfo").splitlines():
        fields = line.split(" ")
        mounted_group, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        if kind in groups and (kind == "cgroup2" or controller in options.split(",")):
            # A container mounts only its own part of the hierarchy.
            inside = groups[kind].is_relative_to(mounted_group)
            below = groups[kind].relative_to(mounted_group) if inside else PurePosixPath()
            yield from (root / mount_point.lstrip("/") / level for level in (below, *below.parents))


def _read(path: Path) -> str:
    """Empty where this kernel has no such file."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def _counters(text: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"^(\w+):? +(\d+)", text, re.MULTILINE)}


def own_cards() -> tuple[tuple[Card, ...], str | None]:
    """Those that CUDA_VISIBLE_DEVICES leaves to this node, and the words of a driver that is there but broken."""
    cards, fault = installed_cards()
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible_cards(cards, setting), None if setting in ("", "-1") else fault


def installed_cards() -> tuple[tuple[Card, ...], str | None]:
    """Every card, in the order of nvidia-smi, or the driver's fault."""
    try:
        pynvml.nvmlInit()
        try:
            return tuple(_card(index) for index in range(pynvml.nvmlDeviceGetCount())), None
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        is_absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return (), None if is_absent else str(error)


def _card(index: int) -> Card:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return Card(
            pynvml.nvmlDeviceGetUUID(handle),
            pynvml.nvmlDeviceGetName(handle),
            pynvml.nvmlDeviceGetMemoryInfo(handle).free,
            _speed(handle),
            capability=10 * major + minor,
            driver_cuda_version=pynvml.nvmlSystemGetCudaDriverVersion(),
        )
    except pynvml.NVMLError as error:
        _log.warning("Card %d will not be used, because the NVIDIA driver reports: %s.", index, error)
        # It keeps its place, so that the cards after it keep their indices.
        return Card("", f"card {index} (unreadable)", 0)


def _speed(handle: object) -> float:
    try:
        width_bits: int = pynvml.nvmlDeviceGetMemoryBusWidth(handle)
        clock_mhz: int = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
    except pynvml.NVMLError:
        return UNKNOWN_CARD_BYTES_PER_S
    # NVML's memory clock is half the rate of transfers, for GDDR and HBM alike.
    return width_bits / 8 * clock_mhz * 2e6 or UNKNOWN_CARD_BYTES_PER_S


def visible_cards(cards: Sequence[Card], setting: str | None) -> tuple[Card, ...]:
    """Applies CUDA_VISIBLE_DEVICES by CUDA's rules.

    An entry is an index or a unique start of a UUID. The list ends at the first entry that names no card, and one
    that names a card twice hides them all.
    """
    if setting is None:
        return tuple(cards)
    chosen: list[int] = []
    for entry in setting.split(","):
        if entry.startswith("GPU-"):
            matches = [index for index, card in enumerate(cards) if card.uuid.startswith(entry.rstrip())]
        else:
            number = re.match(r"\s*\+?([0-9]{1,9})", entry)
            matches = [int(number[1])] if number and int(number[1]) < len(cards) else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return ()
        chosen += matches
    return tuple(cards[index] for index in chosen)
