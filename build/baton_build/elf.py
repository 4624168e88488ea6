"""Gate: every ELF file of a release loads on a host that has only an old C library, and perhaps a GPU driver."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection
from elftools.elf.segments import InterpSegment

LOADER = "/lib64/ld-linux-x86-64.so.2"
# Not libcrypt or libnsl, which many distributions no longer build from glibc.
C_LIBRARY = {
    Path(LOADER).name,
    *("libc.so.6", "libm.so.6", "libmvec.so.1", "libdl.so.2", "libpthread.so.0", "librt.so.1"),
    *("libanl.so.1", "libresolv.so.2", "libutil.so.1"),
}
GPU_DRIVER = {"libcuda.so.1", "libnvidia-ml.so.1"}

PYTHON = "runtime/bin/python"
# The frozen agent's launcher puts this folder in LD_LIBRARY_PATH, then starts again.
AGENT_LIBRARIES = "agent/_internal"


@dataclass(frozen=True)
class Binary:
    machine: str
    has_sections: bool
    interpreter: str | None
    soname: str | None
    needed: tuple[str, ...]
    rpath: tuple[str, ...]
    """Empty when there is a RUNPATH, since the loader then ignores it."""
    runpath: tuple[str, ...]
    needed_versions: tuple[tuple[str, str], ...]
    """Pairs of a library and a version of its symbols."""
    versions: frozenset[str]


def read_binaries(release: Path) -> dict[Path, Binary]:
    """Files are known by their content, not their names."""
    binaries = {}
    for path in sorted(release.resolve().rglob("*")):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                if file.read(4) == b"\x7fELF":
                    binaries[path] = _read(ELFFile(file))
    return binaries


def _read(elf: ELFFile) -> Binary:
    tags: dict[str, list[str]] = {"needed": [], "soname": [], "rpath": [], "runpath": []}
    needed_versions: list[tuple[str, str]] = []
    versions: set[str] = set()
    for section in elf.iter_sections():
        if isinstance(section, DynamicSection):
            for name, values in tags.items():
                values += [
                    part for tag in section.iter_tags(f"DT_{name.upper()}") for part in getattr(tag, name).split(":")
                ]
        elif isinstance(section, GNUVerNeedSection):
            needed_versions += [
                (str(need.name), each.name) for need, names in section.iter_versions() for each in names
            ]
        elif isinstance(section, GNUVerDefSection):
            versions |= {next(names).name for _, names in section.iter_versions()}
    interpreters = (each.get_interp_name() for each in elf.iter_segments() if isinstance(each, InterpSegment))
    return Binary(
        machine=elf["e_machine"],
        has_sections=elf.num_sections() > 0,
        interpreter=next(interpreters, None),
        soname=next(iter(tags["soname"]), None),
        needed=tuple(tags["needed"]),
        rpath=() if tags["runpath"] else tuple(tags["rpath"]),
        runpath=tuple(tags["runpath"]),
        needed_versions=tuple(needed_versions),
        versions=frozenset(versions),
    )


def problems(release: Path, binaries: Mapping[Path, Binary], glibc: str) -> list[str]:
    release = release.resolve()
    python = (release / PYTHON).resolve()
    in_python: dict[str, Path] = {}
    found = set(_load([python], [], binaries, in_python)) if python in binaries else set()
    for path, binary in binaries.items():
        found.update((path, problem) for problem in _host_problems(binary, glibc))
        if python in binaries and path.is_relative_to(release / "runtime") and not binary.interpreter:
            # Python opens it. So Python's RPATH applies to all that it needs, and Python's libraries are there already.
            found.update(_load([path, python], [], binaries, dict(in_python)))
        else:
            in_agent = path.is_relative_to(release / AGENT_LIBRARIES)
            found.update(_load([path], [release / AGENT_LIBRARIES] if in_agent else [], binaries, {}))
    return sorted(f"{path.resolve().relative_to(release)} {problem}" for path, problem in found)


def newest_glibc(binaries: Mapping[Path, Binary]) -> str:
    numbers = (_glibc_number(version) for binary in binaries.values() for _, version in binary.needed_versions)
    return ".".join(map(str, max(filter(None, numbers))))


def _host_problems(binary: Binary, glibc: str) -> Iterator[str]:
    if binary.machine not in ("EM_X86_64", "EM_CUDA"):
        yield f"is for another processor ({binary.machine})"
    if not binary.has_sections:
        yield "has no section headers, so its needs cannot be read"
    if binary.interpreter not in (None, LOADER):
        yield f"needs the loader {binary.interpreter}"
    for library, version in binary.needed_versions:
        # A version with no number, such as GLIBC_ABI_DT_RELR or GLIBC_PRIVATE, is one that an old host may lack.
        if library in C_LIBRARY and not () < _glibc_number(version) <= _glibc_number(f"GLIBC_{glibc}"):
            yield f"needs {version}, and a host may have only glibc {glibc}"


def _glibc_number(version: str) -> tuple[int, ...]:
    numbered = re.fullmatch(r"GLIBC_([\d.]+)", version)
    return tuple(map(int, numbered[1].split("."))) if numbered else ()


def _load(
    start: Sequence[Path], library_path: Sequence[Path], binaries: Mapping[Path, Binary], loaded: dict[str, Path]
) -> Iterator[tuple[Path, str]]:
    """Follow the loader, adding to `loaded`: breadth first, each name once. A chain is a file and what led to it."""
    if soname := binaries[start[0]].soname:
        loaded[soname] = start[0]
    chains = deque([start])
    while chains:
        chain = chains.popleft()
        binary = binaries[chain[0].resolve()]
        for name in binary.needed:
            if name in loaded or name in C_LIBRARY or name in GPU_DRIVER:
                continue
            candidates = (folder / name for folder in _search_path(chain, library_path, binaries))
            if library := next((path for path in candidates if path.resolve() in binaries), None):
                loaded[name] = library
                chains.append([library, *chain])
            else:
                yield chain[0], f"needs {name}, which the loader would not find in the package"
        for name, version in binary.needed_versions:
            # The loader accepts a library that has no versions at all.
            if name in loaded and (offered := binaries[loaded[name].resolve()].versions) and version not in offered:
                yield chain[0], f"needs {version}, which the package's {name} lacks"


def _search_path(chain: Sequence[Path], library_path: Sequence[Path], binaries: Mapping[Path, Binary]) -> list[Path]:
    """As ld.so(8) gives it: an RPATH is inherited and a RUNPATH is not, and a file with a RUNPATH inherits nothing."""
    if runpath := binaries[chain[0].resolve()].runpath:
        return [*library_path, *_folders(chain[0], runpath)]
    return [*(folder for path in chain for folder in _folders(path, binaries[path.resolve()].rpath)), *library_path]


def _folders(path: Path, entries: Sequence[str]) -> list[Path]:
    """An entry that does not start from the file's own folder cannot lead into a package that may be anywhere."""
    relative = (re.fullmatch(r"\$(?:ORIGIN|\{ORIGIN\})(?:/+(.*))?", entry) for entry in entries)
    return [path.parent / (entry[1] or "") for entry in relative if entry]
