"""Whether a release can run on this host. The installer needs less than the workers do, so it can ask."""

import ctypes
import mmap
import os
import re
from collections.abc import Callable
from pathlib import Path

from baton_agent.errors import BatonError

OLDEST_GLIBC = (2, 28)
# What x86-64-v2 adds to the first x86-64: the leaf of CPUID, and the bit of ECX in its answer.
_FEATURES = {
    "SSE3": (1, 0),
    "SSSE3": (1, 9),
    "SSE4.1": (1, 19),
    "SSE4.2": (1, 20),
    "POPCNT": (1, 23),
    "CMPXCHG16B": (1, 13),
    "LAHF": (0x80000001, 0),
}
# push rbx; mov eax, edi; cpuid; mov eax, ecx; pop rbx; ret
_CPUID_ECX = bytes.fromhex("53 89f8 0fa2 89c8 5b c3")


def check_host(prefix: Path) -> None:
    check_processor(_cpuid_ecx)
    check_glibc(os.confstr("CS_GNU_LIBC_VERSION") or "")
    _check_place(prefix)


def missing_features(cpuid_ecx: Callable[[int], int] | None = None) -> list[str]:
    try:
        return [name for name, (leaf, bit) in _FEATURES.items() if not (cpuid_ecx or _cpuid_ecx)(leaf) >> bit & 1]
    except PermissionError:
        return []  # A policy that forbids new code says nothing about the processor.


def check_processor(cpuid_ecx: Callable[[int], int]) -> None:
    if missing := missing_features(cpuid_ecx):
        raise BatonError(
            f"Baton needs an x86-64-v2 processor, and this one lacks {', '.join(missing)}. Nothing was installed. "
            'Use a newer machine or, in a virtual machine, set its CPU type to "host".'
        )


def check_glibc(description: str) -> None:
    """It reads like "glibc 2.36"."""
    if tuple(map(int, description.split()[-1].split(".")[:2])) < OLDEST_GLIBC:
        raise BatonError(
            f"Baton needs glibc {'.'.join(map(str, OLDEST_GLIBC))} or newer, and this host has {description}. Nothing "
            "was installed. Use Debian 10, Ubuntu 20.04, Red Hat Enterprise Linux 8, or anything later."
        )


def _cpuid_ecx(leaf: int) -> int:
    """Asks the processor itself. Under an emulator, /proc/cpuinfo describes another one."""
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) as page:
        page.write(_CPUID_ECX)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        return int(ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint32)(address)(leaf))


def _check_place(prefix: Path) -> None:
    # Python loads no extension from a path that is not UTF-8, and the loader's search path cannot hold a separator.
    if odd := re.search("[:;\udc80-\udcff]", str(prefix.resolve())):
        fault = f"holds {odd[0]!r}" if odd[0].isascii() else "has an accent that is not written in UTF-8"
        raise BatonError(f"Libraries cannot be loaded from {prefix.resolve()}, which {fault}. Use another --prefix.")
    nearest = next(folder for folder in (prefix, *prefix.parents) if folder.exists())
    if os.statvfs(nearest).f_flag & os.ST_NOEXEC:
        raise BatonError(
            f"{nearest} is on a file system that is mounted noexec, where no program can run. Use another --prefix."
        )
