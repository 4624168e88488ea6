"""Stage: resolve each environment of the recipe and write its lock."""

import asyncio
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import rattler
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from rattler.exceptions import GatewayError, SolverError

from baton_build.cache import cache_root, scratch_folder
from baton_build.environment import conda_channel, install_conda, pip, wheel_options
from baton_build.lockfile import Lock, Pin, load_lock, lock_path, write_lock
from baton_build.recipe import Recipe, Request
from baton_build.shell import BuildError, say

# With these, a lock could name a file that exists only on the machine that wrote it.
LOCAL_PIP_SETTINGS = ("PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL", "PIP_CONSTRAINT")


def lock_all(recipe: Recipe, *, keep_versions: bool = False) -> None:
    """Resolve the development environment first and hold the others to it, so that we ship what we test."""
    locks: dict[str, Lock] = {}
    for name in sorted(recipe.environments, key=lambda name: name != "development"):
        request, path = recipe.environments[name], lock_path(recipe, name)
        kept = load_lock(path) if keep_versions and path.exists() else None
        if kept and kept.request == request:
            locks[name] = kept
        else:
            locks[name] = _resolve(name, request, locks.get("development"), kept)
    for name, lock in locks.items():
        write_lock(lock_path(recipe, name), lock)


def _resolve(name: str, request: Request, held_to: Lock | None, kept: Lock | None) -> Lock:
    say(f"Resolving the {name} environment")
    versions = [f"{pin.name} =={pin.version}" for pin in held_to.conda] if held_to else []
    builds = [f"{pin.name} =={pin.version} {pin.build}" for pin in kept.conda] if kept else []
    conda = _solve_conda(request, [*versions, *builds])
    if not request.wheels:
        return Lock(request, conda, (), ())
    with scratch_folder() as scratch:
        # pip resolves inside the conda environment, so that it sees which libraries are there already.
        prefix = scratch / "environment"
        install_conda(conda, prefix)
        constraints = scratch / "constraints.txt"
        held = [*_python_libraries(held_to), *_python_libraries(kept)]
        constraints.write_text("".join(f"{pin.name}=={pin.version}\n" for pin in held))
        sources = _dry_run(prefix, "--no-deps", *request.sources) if request.sources else []
        needed = [
            line for item in sources for line in item["metadata"]["requires_dist"] if not Requirement(line).marker
        ]
        wheels = _dry_run(
            prefix, *wheel_options(request.glibc), f"--constraint={constraints}", *request.wheels, *needed
        )
    return Lock(request, conda, tuple(sorted(map(_pypi_pin, wheels))), tuple(sorted(map(_pypi_pin, sources))))


def _python_libraries(lock: Lock | None) -> list[Pin]:
    """A library that one environment has from conda-forge, another may have as a wheel."""
    return [*lock.wheels, *(pin for pin in lock.conda if pin.build.startswith("py"))] if lock else []


def _solve_conda(request: Request, constraints: Sequence[str]) -> tuple[Pin, ...]:
    oldest_host = {"__glibc": request.glibc, "__linux": "4.18", "__unix": "0"}
    solving = rattler.solve(
        [conda_channel()],
        request.conda,
        gateway=rattler.Gateway(cache_dir=cache_root() / "repodata"),
        platforms=["linux-64", "noarch"],
        virtual_packages=[
            rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
            for name, version in oldest_host.items()
        ],
        constraints=constraints,
    )
    try:
        records = asyncio.run(solving)
    except (GatewayError, SolverError) as error:
        raise BuildError(f"Could not resolve {', '.join(request.conda)}: {error}") from error
    return tuple(sorted(map(_conda_pin, records)))


def _conda_pin(record: rattler.RepoDataRecord) -> Pin:
    if record.sha256 is None:
        raise BuildError(f"The channel gives no SHA-256 for {record.file_name}, so it cannot be locked.")
    file = f"{record.subdir}/{record.file_name}"
    return Pin(record.name.normalized, str(record.version), str(record.build), file, record.sha256.hex())


def _dry_run(prefix: Path, *arguments: str) -> Any:
    env = {name: value for name, value in os.environ.items() if name not in LOCAL_PIP_SETTINGS}
    report = pip(
        prefix, "install", "--dry-run", "--quiet", "--report=-", *arguments, env=env | {"PIP_CONFIG_FILE": os.devnull}
    )
    return json.loads(report)["install"]


def _pypi_pin(item: Any) -> Pin:
    download = item["download_info"]
    file = Path(unquote(urlsplit(download["url"]).path)).name
    build = "-".join(Path(file).stem.split("-")[2:]) if file.endswith(".whl") else "source"
    name, version = canonicalize_name(item["metadata"]["name"]), item["metadata"]["version"]
    return Pin(name, version, build, file, download["archive_info"]["hashes"]["sha256"])
