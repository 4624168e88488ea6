"""Makes an environment from a lock: conda-forge's packages through py-rattler, then wheels through pip."""

import asyncio
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import rattler
from rattler.exceptions import InstallerError

from baton_build.cache import cache_root, cached, digest, scratch_folder
from baton_build.lockfile import Lock, Pin, read_lock
from baton_build.recipe import Recipe
from baton_build.shell import BuildError, run, say

# conda writes an environment's own path into some libraries, as the place of files such as OpenSSL's settings. What
# we ship gets this path instead of the builder's: it is the same in every build, and only root could create it.
SHIPPED_PREFIX = "/nonexistent/baton"


def conda_channel() -> rattler.Channel:
    return rattler.Channel(os.environ.get("BATON_CONDA_CHANNEL") or "conda-forge")


def pip(prefix: Path, *arguments: str | Path, env: Mapping[str, str] = os.environ) -> str:
    """Run our own pip on another environment, which therefore needs none. The builder's packages stay out of sight."""
    clean = {name: value for name, value in env.items() if not name.startswith("PYTHON")} | {"PYTHONNOUSERSITE": "1"}
    # Even downloading a source archive runs its build tools, which the builder need not have.
    clean["PATH"] = f"{prefix / 'bin'}:{env.get('PATH', os.defpath)}"
    return run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", *arguments, env=clean)


def wheel_options(glibc: str) -> list[str]:
    """Make pip choose wheels for the oldest host that we support, not for this one."""
    minors = range(int(glibc.split(".")[1]), 4, -1)
    platforms = [*(f"manylinux_2_{minor}_x86_64" for minor in minors), "manylinux2014_x86_64"]
    return ["--only-binary=:all:", *(f"--platform={platform}" for platform in platforms)]


def install_conda(pins: Sequence[Pin], prefix: Path, *, shipped: bool = False) -> None:
    channel = conda_channel().base_url.rstrip("/")
    records = []
    for pin in pins:
        subdir, file_name = pin.file.split("/")
        record = rattler.PackageRecord(
            pin.name, pin.version, rattler.BuildString(pin.build), 0, subdir, sha256=bytes.fromhex(pin.sha256)
        )
        records.append(rattler.RepoDataRecord(record, file_name, f"{channel}/{pin.file}", channel))
    installing = rattler.install(
        records,
        prefix,
        cache_dir=cache_root() / "conda",
        show_progress=sys.stderr.isatty(),
        alternative_target_prefix=SHIPPED_PREFIX if shipped else None,
    )
    try:
        asyncio.run(installing)
    except InstallerError as error:
        raise BuildError(
            f"Could not install from {channel}: {error}\nCheck the network, or set BATON_CONDA_CHANNEL to a mirror."
        ) from error


def conda_package_folder(pin: Pin) -> Path:
    """Where py-rattler has unpacked it."""
    return cache_root() / "conda" / f"{pin.name}-{pin.version}-{pin.build}"


def downloaded_path(pin: Pin) -> Path:
    return cache_root() / "downloads" / pin.sha256 / pin.file


def download(pins: Sequence[Pin], prefix: Path, options: Sequence[str]) -> list[Path]:
    """Fetch the pinned files that the cache lacks. pip checks each against its hash."""
    paths = {pin: downloaded_path(pin) for pin in pins}
    if missing := [pin for pin, path in paths.items() if not path.exists()]:
        with scratch_folder() as scratch:
            wanted = scratch / "wanted.txt"
            wanted.write_text("".join(f"{pin.name}=={pin.version} --hash=sha256:{pin.sha256}\n" for pin in missing))
            pip(prefix, "download", "--no-deps", "--require-hashes", "-r", wanted, "--dest", scratch, *options)
            for pin in missing:
                paths[pin].parent.mkdir(parents=True, exist_ok=True)
                (scratch / pin.file).replace(paths[pin])
    return list(paths.values())


def install_wheels(wheels: Sequence[Path], prefix: Path) -> None:
    if wheels:
        pip(prefix, "--isolated", "install", "--no-index", "--no-deps", "--no-compile", "--force-reinstall", *wheels)


def forget_builder(site_packages: Path) -> None:
    """pip notes where each wheel lay, and the hashes of scripts that name the environment. Neither is shipped."""
    for origin in site_packages.glob("*.dist-info/direct_url.json"):
        origin.unlink()
    for record in site_packages.glob("*.dist-info/RECORD"):
        lines = record.read_bytes().splitlines(keepends=True)
        record.unlink()  # it may be a hard link into the package cache
        record.write_bytes(b"".join(line for line in lines if not re.match(rb"\.\./|.*/direct_url\.json,", line)))


def create_environment(lock: Lock, prefix: Path, *, shipped: bool = False) -> None:
    """Install all of a lock that needs no compiler."""
    say(f"Installing {len(lock.conda)} conda packages and {len(lock.wheels)} wheels in {prefix}")
    install_conda(lock.conda, prefix, shipped=shipped)
    install_wheels(download(lock.wheels, prefix, wheel_options(lock.request.glibc)), prefix)


def tool_environment(recipe: Recipe, name: str, *, shipped: bool = False) -> Path:
    """An environment that the build runs and never changes."""
    lock = read_lock(recipe, name)
    return cached(
        name, digest(lock.conda, lock.wheels), lambda prefix: create_environment(lock, prefix, shipped=shipped)
    )
