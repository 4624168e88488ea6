"""Writes tars that say nothing of the builder: sorted names, no owners, one time, and plain modes."""

import subprocess
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from baton_build.shell import BuildError, run

# 2026-01-01. GNU tar warns about a time near zero.
MODIFIED_AT_S = 1767225600
# Level 19 saves about 15% more and takes several times as long. A window of 2**27 is the most that decoders accept
# without being asked.
COMPRESSION = ("-9", "--long=27", "--threads=0", "--check", "--quiet")


def write_tar(members: Mapping[str, Path], output: IO[bytes]) -> None:
    """Stream files and whole folders, each under the name given."""
    with tarfile.open(fileobj=output, mode="w|") as archive:
        for name, path in members.items():
            archive.add(path, name, filter=_anonymous)


def write_layer(toolchain: Path, runtime: Path, output: Path) -> None:
    """Compress a folder into a part of the runtime, which `baton install` unpacks."""
    with subprocess.Popen([toolchain / "bin/zstd", *COMPRESSION, "-o", output], stdin=subprocess.PIPE) as compressor:
        assert compressor.stdin is not None
        write_tar({"runtime": runtime}, compressor.stdin)
    if compressor.returncode != 0:
        raise BuildError(f"zstd could not write {output}. Its reason is above.")


def extract(toolchain: Path, archive: Path, destination: Path) -> None:
    """The toolchain's Python does it, since the system's may have no extraction filters."""
    run(toolchain / "bin/python", "-I", "-m", "tarfile", "--filter=data", "--extract", archive, destination)


def _anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = MODIFIED_AT_S
    member.mode = 0o755 if member.isdir() or member.mode & 0o100 else 0o644
    return member
