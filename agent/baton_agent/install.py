"""Installs an unpacked package under a prefix.

    PREFIX/bin/baton -> ../lib/baton/VERSION-FLAVOUR-BUILD/agent/baton
    PREFIX/lib/baton/VERSION-FLAVOUR-BUILD/runtime/

A release is unpacked under another name, and the link moves last. Until then, whatever was installed still runs.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import shutil
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from backports import zstd

from baton_agent.errors import BatonError
from baton_agent.models.files import Progress
from baton_agent.sizes import format_bytes

PACKAGE_FORMAT = 1
RELEASES = "lib/baton"
COPY_AGAIN = "Copy the tar to this host again, unpack all of it, and run `baton-node-agent/baton install`."


@dataclass(frozen=True)
class Package:
    folder: Path
    release: str
    layers: tuple[Path, ...]
    installed_bytes: int


def read_package(folder: Path) -> Package:
    description = folder / "package.json"
    if not description.exists():
        raise BatonError(
            f"{folder} is not an unpacked package, so there is nothing to install. "
            "Unpack the tar, and run `baton-node-agent/baton install`."
        )
    try:
        fields = json.loads(description.read_bytes())
        if fields["format"] != PACKAGE_FORMAT:
            raise BatonError(f"{description} is from another release than this program. {COPY_AGAIN}")
        package = Package(
            folder=folder,
            release="{version}-{flavour}-{build}".format(**fields),
            layers=tuple(folder / layer for layer in fields["layers"]),
            installed_bytes=fields["installed_bytes"],
        )
    except (ValueError, KeyError, TypeError) as error:
        raise BatonError(f"{description} is damaged. {COPY_AGAIN}") from error
    for layer in package.layers:
        if not layer.is_file():
            raise BatonError(f"{layer} is missing. {COPY_AGAIN}")
    return package


def install_package(package: Package, prefix: Path, progress: Progress) -> Path:
    """Return the installed command."""
    releases, command = prefix / RELEASES, prefix / "bin/baton"
    if os.path.lexists(command) and not command.resolve().is_relative_to(releases.resolve()):
        raise BatonError(
            f"{command} exists, and `baton install` did not put it there. Move it, or use another --prefix."
        )
    try:
        releases.mkdir(parents=True, exist_ok=True)
        command.parent.mkdir(exist_ok=True)
        with _workspace(releases) as workspace:
            _check_space(package, releases)
            _unpack(package, workspace / "new", progress)
            progress("Writing to disk", 0, 0)
            _flush(workspace)
            release = releases / package.release
            if release.exists():  # the same build again, which mends any damage to the installed one
                release.rename(workspace / "old")
            (workspace / "new").rename(release)
            _point(command, release / "agent/baton")
    except OSError as error:
        raise BatonError(
            f"Could not install in {prefix}: {error}. Choose a --prefix that you can write to, on a disk with room."
        ) from error
    return command


@contextlib.contextmanager
def _workspace(releases: Path) -> Iterator[Path]:
    """An empty folder that only this install uses. What a killed install left in it is cleared first."""
    workspace = releases / ".installing"
    with (releases / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise BatonError(f"Another `baton install` is writing to {releases}. Wait for it to finish.") from error
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.mkdir()
        try:
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)


def _check_space(package: Package, releases: Path) -> None:
    free_bytes = shutil.disk_usage(releases).free
    if free_bytes < package.installed_bytes:
        raise BatonError(
            f"Installing needs {format_bytes(package.installed_bytes)}, and the disk of {releases} has "
            f"{format_bytes(free_bytes)} free. Make room, or use another --prefix."
        )


def _unpack(package: Package, release: Path, progress: Progress) -> None:
    shutil.copytree(package.folder / "agent", release / "agent", symlinks=True)
    for layer in package.layers:
        try:
            _unpack_layer(layer, release, progress)
        except (zstd.ZstdError, tarfile.TarError, EOFError) as error:
            raise BatonError(f"{layer} is damaged ({error}). {COPY_AGAIN}") from error


def _unpack_layer(layer: Path, release: Path, progress: Progress) -> None:
    packed_bytes = layer.stat().st_size
    with layer.open("rb") as packed, zstd.open(packed) as stream, tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            archive.extract(member, release, filter="data")
            progress(f"Unpacking {layer.name}", packed.tell(), packed_bytes)
        # zstd's checksum comes after the tar's last member, and is checked only when it is read.
        while stream.read(tarfile.RECORDSIZE):
            pass


def _flush(folder: Path) -> None:
    """Put the files on disk before the link names them, or a power cut could leave it naming empty ones."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)


def _point(link: Path, target: Path) -> None:
    """The link is relative, so that the prefix can be moved, and takes the place of the old one in one step."""
    pending = link.with_name(f".{link.name}.new")
    pending.unlink(missing_ok=True)
    pending.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))
    pending.replace(link)
