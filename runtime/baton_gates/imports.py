"""Gate: the libraries named on the command line load, as does every module of ours, and no requirement is missing."""

import importlib
import importlib.metadata
import pkgutil
import sys
from collections.abc import Iterable, Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from baton_worker.conversion.job import add_converter

OUR_PACKAGES = ("baton_contract", "baton_worker")


def modules_of(package: str) -> Iterator[str]:
    yield package
    folders = importlib.import_module(package).__path__
    yield from (module.name for module in pkgutil.walk_packages(folders, f"{package}."))


def failed_imports(modules: Iterable[str]) -> Iterator[str]:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:  # a native library that cannot load raises whatever its binding likes
            yield f"{module} cannot be imported: {error!r}"


def missing_requirements(distributions: Iterable[importlib.metadata.Distribution]) -> Iterator[str]:
    """Finds what a library imports only when it is first used, which no import check can see."""
    requirements: dict[str, list[str]] = {canonicalize_name(each.name): each.requires or [] for each in distributions}
    # Baton's own list also covers the agent, whose libraries are frozen into it.
    requirements["baton"] = []
    for name, lines in requirements.items():
        for requirement in map(Requirement, lines):
            applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
            if applies and canonicalize_name(requirement.name) not in requirements:
                yield f"{name} needs {requirement.name}, which is not in the runtime"


def main() -> None:
    add_converter()
    modules = [*sys.argv[1:], *(module for package in OUR_PACKAGES for module in modules_of(package))]
    if problems := [*failed_imports(modules), *missing_requirements(importlib.metadata.distributions())]:
        sys.exit("\n".join(problems))
    print(f"{len(modules)} modules load")


if __name__ == "__main__":
    main()
