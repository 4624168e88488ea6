"""A lock: the exact files of one environment. It holds no URL, so that it works through any mirror."""

from dataclasses import asdict, astuple, dataclass
from pathlib import Path

import yaml

from baton_build.recipe import Recipe, Request
from baton_build.shell import BuildError

FORMAT = 1
KINDS = ("conda", "wheels", "sources")


@dataclass(frozen=True, order=True)
class Pin:
    name: str
    version: str
    build: str
    file: str
    """The file's name; for a conda package, under its platform's folder."""
    sha256: str


@dataclass(frozen=True)
class Lock:
    request: Request
    conda: tuple[Pin, ...]
    wheels: tuple[Pin, ...]
    sources: tuple[Pin, ...]


def lock_path(recipe: Recipe, environment: str) -> Path:
    return recipe.root / "runtime" / "locks" / f"{environment}.yaml"


def write_lock(path: Path, lock: Lock) -> None:
    document = {"format": FORMAT, "request": asdict(lock.request)}
    document |= {kind: [astuple(pin) for pin in getattr(lock, kind)] for kind in KINDS}
    body = yaml.safe_dump(document, sort_keys=False, default_flow_style=None, width=1000)
    path.write_text(f"# Written by `make lock`. Each row: name, version, build, file, SHA-256.\n{body}")


def read_lock(recipe: Recipe, environment: str) -> Lock:
    """Read a lock, refusing one that was not made from today's recipe."""
    path = lock_path(recipe, environment)
    lock = load_lock(path)
    if lock.request != recipe.environments[environment]:
        raise BuildError(f"{path} does not match recipe.yaml and pyproject.toml. Run `make lock`.")
    return lock


def load_lock(path: Path) -> Lock:
    try:
        document = yaml.safe_load(path.read_bytes())
        if document["format"] != FORMAT:
            raise BuildError(f"{path} is in another format. Run `make lock`.")
        asked = document["request"]
        request = Request(asked["glibc"], *(tuple(asked[kind]) for kind in KINDS))
        return Lock(request, *(tuple(Pin(*row) for row in document[kind]) for kind in KINDS))
    except (FileNotFoundError, yaml.YAMLError, TypeError, KeyError) as error:
        raise BuildError(f"{path} is missing or damaged. Run `make lock`.") from error
