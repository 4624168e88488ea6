"""Gate: every test in the package named on the command line runs and passes. pytest alone would accept a skip."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest


class Tally:
    """A pytest plugin. A test is known by its file and its function's name."""

    def __init__(self) -> None:
        self.collected: dict[str, tuple[Path, str]] = {}
        self.passed: set[str] = set()
        self.skipped_files: list[str] = []

    def pytest_itemcollected(self, item: pytest.Function) -> None:
        self.collected[item.nodeid] = (item.path, item.originalname)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self.skipped_files.append(report.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed and not hasattr(report, "wasxfail"):
            self.passed.add(report.nodeid)

    def shortfalls(self, folder: Path) -> Iterator[str]:
        yield from (f"{name} was skipped" for name in self.skipped_files)
        yield from (f"{name} did not pass" for name in self.collected if name not in self.passed)
        for path, name in sorted(set(written_tests(folder)) - set(self.collected.values())):
            yield f"{path.relative_to(folder)}::{name} was not collected"


def written_tests(folder: Path) -> Iterator[tuple[Path, str]]:
    """Read from the source, so that it does not depend on what pytest was told to collect."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test_"):
                yield path, node.name


def main() -> None:
    specification = importlib.util.find_spec(sys.argv[1])
    if specification is None or specification.origin is None:
        sys.exit(f"{sys.argv[1]} is not in the runtime")
    folder = Path(specification.origin).parent
    tally = Tally()
    status = pytest.main([str(folder), f"--rootdir={folder}", "-q", "--tb=short", "-p", "no:cacheprovider"], [tally])
    if shortfalls := list(tally.shortfalls(folder)):
        sys.exit("\n".join(shortfalls))
    sys.exit(status)


if __name__ == "__main__":
    main()
