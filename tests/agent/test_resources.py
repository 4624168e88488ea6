import os
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from baton_agent.node.resources import Card, free_memory_bytes, installed_cards, measure, usable_cores, visible_cards

GIB = 2**30
VERSION_2 = {
    "proc/self/cgroup": "0::/system.slice/baton.service",
    "proc/self/mountinfo": "30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
}
# As in a container, which sees its full path but has only its own group mounted.
VERSION_1 = {
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/other\n0::/",
    "proc/self/mountinfo": "31 30 0:27 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    "32 30 0:28 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct",
}
PARENT = "sys/fs/cgroup/system.slice"
GROUP = f"{PARENT}/baton.service"


@pytest.fixture
def host(tmp_path):
    def build(files):
        for name, text in {"proc/meminfo": f"MemFree: 1 kB\nMemAvailable:   {20 * 2**20} kB", **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return build


def nearly_full(group, stat):
    return {f"{group}/memory.max": 4 * GIB, f"{group}/memory.current": 7 * GIB // 2, f"{group}/memory.stat": stat}


def test_with_no_limit_the_kernels_figure_counts(host):
    assert free_memory_bytes(host({})) == 20 * GIB
    assert free_memory_bytes(host(VERSION_2 | {f"{GROUP}/memory.max": "max"})) == 20 * GIB


def test_inactive_file_cache_counts_as_free(host):
    assert free_memory_bytes(host(VERSION_2 | nearly_full(GROUP, f"inactive_file {3 * GIB}"))) == 3.5 * GIB


def test_active_file_cache_counts_as_free_even_if_it_is_mapped(host):
    stat = f"active_file {3 * GIB}\nfile_mapped {GIB}"
    assert free_memory_bytes(host(VERSION_2 | nearly_full(GROUP, stat))) == 3.5 * GIB


def test_the_tightest_ancestor_decides(host):
    files = nearly_full(PARENT, "anon 1") | {f"{GROUP}/memory.max": 8 * GIB, f"{GROUP}/memory.current": GIB}
    assert free_memory_bytes(host(VERSION_2 | files)) == 0.5 * GIB


def test_a_group_above_its_soft_limit_has_nothing_free(host):
    assert free_memory_bytes(host(VERSION_2 | nearly_full(GROUP, "") | {f"{GROUP}/memory.high": GIB})) == 0


def test_version_1_limits_are_found_inside_a_container(host):
    files = {
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 7 * GIB // 2,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GIB}",
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": 200_000,
        "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": 100_000,
    }
    root = host(VERSION_1 | files)
    assert (free_memory_bytes(root), usable_cores(root, range(8))) == (3.5 * GIB, 2)


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 8), ("350000 100000", 3), ("10000 100000", 1)])
def test_a_quota_limits_the_cores(host, quota, cores):
    assert usable_cores(host(VERSION_2 | {f"{PARENT}/cpu.max": quota}), range(8)) == cores


def test_two_threads_of_one_core_count_once(host):
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    root = host({name.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)})
    assert (usable_cores(root, range(8)), usable_cores(root, {0, 4, 1})) == (4, 2)


CARDS = (Card("GPU-aa11", "A", 1), Card("GPU-ab22", "B", 2), Card("GPU-cc33", "C", 3))


@pytest.mark.parametrize(
    ("setting", "names"),
    [
        (None, "ABC"),
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
        ("1,0", "BA"),
        ("2, 0,", "CA"),
        ("0,2,-1,1", "AC"),
        ("1,7,0", "B"),
        ("0,1,0", ""),
        ("GPU-cc33", "C"),
        ("GPU-ab,GPU-aa", "BA"),
        ("GPU-cc,GPU-a,GPU-ab", "C"),
    ],
)
def test_only_the_visible_cards_count_in_their_order(setting, names):
    assert "".join(card.name for card in visible_cards(CARDS, setting)) == names


def fail(code):
    raise pynvml.NVMLError(code)


def test_no_driver_means_no_cards_and_a_broken_one_is_reported(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert installed_cards() == ((), None)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: fail(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH))
    cards, fault = installed_cards()
    assert not cards
    assert "mismatch" in fault


def test_an_unreadable_card_does_not_shift_the_others(monkeypatch):
    driver = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index or fail(pynvml.NVML_ERROR_GPU_IS_LOST),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(free=5),
        "nvmlDeviceGetUUID": lambda handle: "GPU-1",
        "nvmlDeviceGetName": lambda handle: "B",
        "nvmlDeviceGetCudaComputeCapability": lambda handle: (8, 0),
        "nvmlSystemGetCudaDriverVersion": lambda: 12040,
        "nvmlDeviceGetMemoryBusWidth": lambda handle: 5120,
        "nvmlDeviceGetMaxClockInfo": lambda handle, clock: {pynvml.NVML_CLOCK_MEM: 1215}[clock],
    }
    for name, function in driver.items():
        monkeypatch.setattr(pynvml, name, function)
    # The figures of an A100, whose data sheet gives 1,555 GB/s.
    assert visible_cards(installed_cards()[0], "1") == (Card("GPU-1", "B", 5, 1555.2e9, 80, 12040),)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryBusWidth", lambda handle: fail(pynvml.NVML_ERROR_NOT_SUPPORTED))
    assert installed_cards()[0][1] == Card("GPU-1", "B", 5, capability=80, driver_cuda_version=12040)


def test_this_host_is_measured(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = measure()
    assert 0 < found.memory_bytes <= psutil.virtual_memory().total
    assert 1 <= found.cores <= len(os.sched_getaffinity(0))
    assert found.cards == ()
    assert 1e7 < found.bytes_per_s == measure().bytes_per_s < 1e13
