"""Installs a package. Until the link moves, which comes last, whatever was installed still runs."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.installation.host import check_host
from baton_agent.installation.package import Package, unpack
from baton_agent.installation.prefix import Note, Prefix, release_name
from baton_agent.models.files import Progress
from baton_agent.sizes import format_bytes
from baton_agent.state import formats


def install_package(package: Package, folder: Path, progress: Progress) -> Path:
    """Return the installed command."""
    prefix = Prefix(folder)
    try:
        check_host(prefix.releases)
        if os.path.lexists(prefix.command) and not prefix.current():
            raise BatonError(
                f"{prefix.command} exists, and `baton install` did not put it there. Move it, or use another --prefix."
            )
        with _readable_by_all():
            prefix.releases.mkdir(parents=True, exist_ok=True)
            prefix.command.parent.mkdir(exist_ok=True)
            with prefix.changing():
                _install(package, prefix, progress)
    except OSError as error:
        raise BatonError(
            f"Could not install in {folder}: {error}. Choose a --prefix that you can write to, on a disk with room."
        ) from error
    return prefix.command


def _install(package: Package, prefix: Prefix, progress: Progress) -> None:
    prefix.prune()
    _check_space(package, prefix.releases)
    unpack(package, prefix.work, progress)
    progress("Writing to disk", 0, 0)
    _flush(prefix.work)
    current = prefix.current()
    # The same build again mends the installed one, and leaves the way back as it was.
    previous = prefix.previous() if current and release_name(current) == package.release else current
    try:
        prefix.point_to(prefix.admit(package.release, Note(previous.name if previous else None, formats.FORMAT)))
    finally:
        prefix.prune()


@contextlib.contextmanager
def _readable_by_all() -> Iterator[None]:
    """A service's user must be able to run what root installs. Nothing here is secret."""
    before = os.umask(0o022)
    try:
        yield
    finally:
        os.umask(before)


def _check_space(package: Package, releases: Path) -> None:
    free_bytes = shutil.disk_usage(releases).free
    if free_bytes < package.installed_bytes:
        raise BatonError(
            f"Installing needs {format_bytes(package.installed_bytes)}, and the disk of {releases} has "
            f"{format_bytes(free_bytes)} free. Make room, or use another --prefix."
        )


def _flush(folder: Path) -> None:
    """Put the files on disk before the link names them, or a power cut could leave it naming empty ones."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
