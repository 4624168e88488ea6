"""Writes tars that say nothing of the builder: sorted names, no owners, one time, and plain modes."""

import json
import subprocess
import tarfile
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from baton_build.manifest import Files, describe_tree, read_manifest, write_manifest
from baton_build.shell import BuildError, run

# 2026-01-01. GNU tar warns about a time near zero.
MODIFIED_AT_S = 1767225600
# Level 18 saves a tenth more and takes 16 times as long. A window of 2**27 is the most that decoders accept
# without being asked.
COMPRESSION = ("-9", "--long=27", "--threads=0", "--check", "--quiet")


def write_tar(members: Mapping[str, Path], output: IO[bytes]) -> None:
    """Stream files and whole folders, each under the name given."""
    with tarfile.open(fileobj=output, mode="w|") as archive:
        for name, path in members.items():
            archive.add(path, name, filter=_anonymous)


@dataclass(frozen=True)
class Layer:
    """One compressed part of a release, which `baton install` unpacks. `folder` holds it and notes on it."""

    folder: Path
    name: str

    @property
    def archive(self) -> Path:
        return self.folder / f"{self.name}.tar.zst"

    @property
    def unpacked_bytes(self) -> int:
        return int((self.folder / "bytes").read_text())

    @property
    def files(self) -> Files:
        return read_manifest(self.folder / "files.json")

    @property
    def packages(self) -> list[str]:
        """The names of the locked packages that it was made from."""
        return list(json.loads((self.folder / "packages.json").read_bytes()))

    def write(self, toolchain: Path, tree: Path, packages: Sequence[str] = ()) -> None:
        """The tree keeps its own name in the release."""
        command = (toolchain / "bin/zstd", *COMPRESSION, "-o", self.archive)
        with subprocess.Popen(command, stdin=subprocess.PIPE) as compressor:
            assert compressor.stdin is not None
            write_tar({tree.name: tree}, compressor.stdin)
        if compressor.returncode != 0:
            raise BuildError(f"zstd could not write {self.archive}. Its reason is above.")
        (self.folder / "bytes").write_text(str(tree_bytes(tree)))
        (self.folder / "packages.json").write_text(json.dumps(packages))
        write_manifest(self.folder / "files.json", describe_tree(tree, tree.name))


def tree_bytes(folder: Path) -> int:
    """About what a folder takes on disk, where a file fills whole blocks.

    A folder counts as one block: its own size depends on the order in which it was filled, and so on the builder.
    """
    block = 4096
    sizes = (block if path.is_dir() else path.lstat().st_size for path in folder.rglob("*"))
    return sum(-(-size // block) * block for size in sizes)


def extract(toolchain: Path, archive: Path, destination: Path) -> None:
    """The toolchain's Python does it, since the system's may have no extraction filters."""
    run(toolchain / "bin/python", "-I", "-m", "tarfile", "--filter=data", "--extract", archive, destination)


def sort_zip(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        members = {name: (archive.getinfo(name), archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name in sorted(members):
            archive.writestr(*members[name])


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = MODIFIED_AT_S
    member.mode = 0o755 if member.isdir() or member.mode & 0o100 else 0o644
    return member
