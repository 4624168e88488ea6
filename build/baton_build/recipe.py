"""Reads recipe.yaml, taking each library's version from pyproject.toml."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from baton_build.shell import BuildError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CHECKOUT = Path(__file__).resolve().parents[2]
ENVIRONMENT_KEYS = {"extends", "libraries", "groups", "from_conda", "tools"}


@dataclass(frozen=True)
class Request:
    """What one environment is asked to hold. A lock is the answer to exactly one request."""

    glibc: str
    conda: tuple[str, ...]
    wheels: tuple[str, ...]
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Flavour:
    name: str
    toolchain: str
    """The environment that compiles its llama.cpp."""
    llama_options: tuple[str, ...]
    prune: tuple[str, ...]
    strip: tuple[str, ...]
    relink: tuple[str, ...] = ()
    llama_libraries: tuple[str, ...] = ()
    card_architectures: tuple[int, ...] = ()


@dataclass(frozen=True)
class Recipe:
    root: Path
    version: str
    python: str
    environments: Mapping[str, Request]
    flavours: Mapping[str, Flavour]
    imports: tuple[str, ...]

    @property
    def site_packages(self) -> str:
        return f"lib/python{self.python}/site-packages"

    def flavour(self, name: str, card_architectures: str = "") -> Flavour:
        """`card_architectures` is the builder's choice, such as "80 90", in place of the recipe's."""
        if name not in self.flavours:
            raise BuildError(f"recipe.yaml has no flavour {name!r}. Choose one of: {', '.join(self.flavours)}.")
        flavour = self.flavours[name]
        if not (chosen := card_architectures.replace(",", " ").split()):
            return flavour
        if not flavour.card_architectures:
            raise BuildError(f"The {name} flavour uses no card. Leave out CARD_ARCHITECTURES, or add FLAVOUR=cuda.")
        if not all(word.isdecimal() for word in chosen):
            raise BuildError(
                f"CARD_ARCHITECTURES is {card_architectures!r}. Give compute capabilities without the dot: '86 90'."
            )
        return replace(flavour, card_architectures=tuple(sorted(set(map(int, chosen)))))


def read_pyproject(root: Path) -> dict[str, Any]:
    return tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8-sig"))


def read_recipe(root: Path = CHECKOUT) -> Recipe:
    pyproject = read_pyproject(root)
    try:
        recipe = yaml.safe_load((root / "recipe.yaml").read_bytes())
        python = pyproject["project"]["requires-python"].removeprefix("==").removesuffix(".*")
        return Recipe(
            root=root,
            version=pyproject["project"]["version"],
            python=python,
            environments={name: _request(name, recipe, pyproject, python) for name in recipe["environments"]},
            flavours={name: _flavour(name, recipe) for name in recipe["flavours"]},
            imports=tuple(recipe["imports"]),
        )
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise BuildError(f"recipe.yaml is malformed ({error!r}). docs/building.md lists its keys.") from error


def _flavour(name: str, recipe: Any) -> Flavour:
    shared, own = recipe["every_flavour"], dict(recipe["flavours"][name])
    toolchain = own.pop("toolchain")
    return Flavour(name, toolchain, **{key: (*shared.get(key, ()), *own.get(key, ())) for key in shared | own})


def _request(name: str, recipe: Any, pyproject: Any, python: str) -> Request:
    environments = recipe["environments"]
    parts = [environments[part] for part in (*environments[name].get("extends", ()), name)]
    if misspelt := environments[name].keys() - ENVIRONMENT_KEYS:
        raise KeyError(*misspelt)
    declared = _declared_versions(pyproject)
    conda = {f"python {python}.*", *(spec.format(**recipe) for part in parts for spec in part.get("tools", ()))}
    from_conda = {library: spec for part in parts for library, spec in part.get("from_conda", {}).items()}
    libraries = {library for part in parts for library in part.get("libraries", ())}
    for group in (group for part in parts for group in part.get("groups", ())):
        libraries.update(_by_name(pyproject["dependency-groups"][group]))
    if unknown := sorted(libraries - declared.keys()):
        raise BuildError(
            f"recipe.yaml names {', '.join(unknown)}, which pyproject.toml does not declare. Add it there."
        )
    for library in libraries & from_conda.keys():
        conda.add(from_conda[library].format(version=_conda_version(declared[library])))
    compiled = libraries & set(recipe["compiled"])
    return Request(
        glibc=recipe["glibc"],
        conda=tuple(sorted(conda)),
        wheels=tuple(sorted(str(declared[library]) for library in libraries - from_conda.keys() - compiled)),
        sources=tuple(sorted(str(declared[library]) for library in compiled)),
    )


def _conda_version(requirement: Requirement) -> str:
    """conda writes `==1.2.*` without the operator."""
    return ",".join(sorted(rule.version if rule.version.endswith("*") else str(rule) for rule in requirement.specifier))


def _declared_versions(pyproject: Any) -> dict[str, Requirement]:
    project = pyproject["project"]
    lists = [
        project["dependencies"],
        *project["optional-dependencies"].values(),
        *pyproject["dependency-groups"].values(),
    ]
    return _by_name(line for lines in lists for line in lines)


def _by_name(lines: Iterable[str]) -> dict[str, Requirement]:
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}
