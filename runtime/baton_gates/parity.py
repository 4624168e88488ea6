"""Gate: every test in the package named on the command line runs and passes. pytest alone would accept a skip.

A test puts an error that it measured into the report with pytest's own fixture, before it asserts:

    record_property("error", {"name": "llama", "check": "slices", "device": "cpu", "error": 2e-5, "tolerance": 1e-4})
"""

import argparse
import ast
import importlib.util
import json
import math
import multiprocessing
import os
import platform
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import pytest

from baton_contract.jobs import progress_line
from baton_worker import sandbox, tuning

REPORT_FORMAT = 1
LIBRARIES = ("baton", "torch", "transformers", "llama-cpp-python", "numba", "llvmlite", "numpy", "safetensors")
# Each imports torch and compiles kernels, and there are few files to share out.
MOST_PROCESSES = 8
# Enough for the kernels to share out their work, and no tiny model has a use for more.
THREADS = 2
_CPU_FEATURES = ("sse4_2", "avx", "avx2", "fma", "f16c", "avx512f")


class Runner:
    """A pytest plugin, in each process. All collect every test, and a file is run by the first that reaches it."""

    def __init__(self, tally: Connection, claims: Path) -> None:
        self._tally, self._claims = tally, claims
        self._is_ours: dict[Path, bool] = {}

    def pytest_itemcollected(self, item: pytest.Function) -> None:
        self._tally.send(("collected", item.nodeid, (item.path, item.originalname)))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._tally.send(("skipped" if report.skipped else "failed", report.nodeid, report.longreprtext))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        """True tells pytest that there is nothing to do."""
        if item.path not in self._is_ours:
            self._is_ours[item.path] = False
            with suppress(FileExistsError):
                (self._claims / str(len(self._is_ours))).mkdir()
                self._is_ours[item.path] = True
        if not self._is_ours[item.path]:
            return True
        self._tally.send(("started", item.nodeid, None))
        return None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._tally.send(("failed", report.nodeid, report.longreprtext))
        if report.when != "call":
            return
        for name, value in report.user_properties:
            if name == "error":
                self._tally.send(("measured", report.nodeid, value))
        if report.passed and not hasattr(report, "wasxfail"):
            self._tally.send(("passed", report.nodeid, None))


class Tally:
    """What all the processes have said. A test is known by its file and its function's name."""

    def __init__(self) -> None:
        self.collected: dict[str, tuple[Path, str]] = {}
        self.passed: set[str] = set()
        self.skipped_files: set[str] = set()
        self.causes: dict[str, str] = {}
        self.errors: dict[tuple[str, str, str], dict[str, Any]] = {}

    def take(self, event: str, test: str, detail: Any) -> None:
        match event:
            case "collected":
                self.collected[test] = detail
            case "passed":
                self.passed.add(test)
            case "skipped":
                self.skipped_files.add(test)
            case "failed":
                self.causes.setdefault(test, detail)
            case "measured":
                self._measure(**detail)

    def _measure(self, name: str, check: str, error: float, tolerance: float, device: str = "cpu") -> None:
        """Keeps the error that comes nearest to its tolerance. JSON has no infinity, so that is written as null."""
        row = {"name": name, "check": check, "device": device, "tolerance": float(tolerance)}
        row["error"] = float(error) if math.isfinite(error) else None
        key = (check, device, name)
        self.errors[key] = max(row, self.errors.get(key, row), key=_share_of_tolerance)

    def shortfalls(self, folder: Path) -> Iterator[str]:
        yield from (f"{name} was skipped" for name in sorted(self.skipped_files))
        unproven = (self.collected.keys() - self.passed) | self.causes.keys()
        yield from (f"{name} did not pass{_last_words(self.causes.get(name, ''))}" for name in sorted(unproven))
        for path, name in sorted(set(written_tests(folder)) - set(self.collected.values())):
            yield f"{path.relative_to(folder)}::{name} was not collected"
        if not self.collected:
            yield f"{folder} has no test"
        for row in self.errors.values():
            if _share_of_tolerance(row) > 1:
                yield "{name} ({check}, {device}) has the error {error}, and the tolerance {tolerance}".format(**row)


def _share_of_tolerance(row: dict[str, Any]) -> float:
    return math.inf if row["error"] is None else float(row["error"] / max(row["tolerance"], sys.float_info.min))


def _last_words(cause: str) -> str:
    """pytest marks the lines of an exception with an E."""
    said = re.search(r"^E +(.+)", cause, re.MULTILINE)
    return f": {(said[1] if said else cause)[:300]}" if cause else ""


def written_tests(folder: Path) -> Iterator[tuple[Path, str]]:
    """Read from the source, so that it does not depend on what pytest was told to collect."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test_"):
                yield path, node.name


def _run_share(folder: Path, scratch: Path, tally: Connection, parent_pid: int) -> None:
    sandbox.die_with(parent_pid)
    tuning.apply()  # again, since OpenMP starts afresh after a fork
    # No setting may come from the folders above an installed runtime, or from a plugin that happens to be there.
    isolation = ["-c", os.devnull, f"--rootdir={folder}", f"--confcutdir={folder}", "--disable-plugin-autoload"]
    silence = ["-p", "no:cacheprovider", "--tb=short", "-qq"]
    with Path(os.devnull).open("w") as sys.stdout:
        arguments = [str(folder), *isolation, *silence, f"--basetemp={scratch / f'process-{os.getpid()}'}"]
        status = pytest.main(arguments, [Runner(tally, scratch)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        tally.send(("failed", "pytest", f"it ended with {pytest.ExitCode(status).name}"))
    os._exit(0)  # unloading torch takes most of a second


def run_tests(folder: Path, scratch: Path, process_count: int, *, show_progress: bool) -> Tally:
    """The tests run in children, so one that meets an illegal instruction is named, and the others go on."""
    context, tally, started = multiprocessing.get_context("fork"), Tally(), 0
    processes: dict[Any, Any] = {}  # by the connection that each writes to
    latest: dict[Any, str] = {}
    for _ in range(process_count):
        receiver, sender = context.Pipe(duplex=False)
        processes[receiver] = context.Process(
            target=_run_share, args=(folder, scratch, sender, os.getpid()), daemon=True
        )
        processes[receiver].start()
        sender.close()
    while processes:
        ready: list[Any] = wait(list(processes))
        for connection in ready:
            try:
                event, test, detail = connection.recv()
            except EOFError:
                (process := processes.pop(connection)).join()
                if code := process.exitcode:
                    ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
                    tally.take("failed", latest.get(connection, "collection"), f"its process {ending}")
                continue
            tally.take(event, test, detail)
            if event == "started":
                latest[connection], started = test, started + 1
                if show_progress:
                    os.write(sys.stderr.fileno(), progress_line("Running parity tests", started, len(tally.collected)))
    return tally


def describe_host() -> dict[str, Any]:
    text = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|flags)\s*: (.*)", text, re.MULTILINE))
    libraries = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            libraries[name] = metadata.version(name)
    features = [feature for feature in _CPU_FEATURES if feature in fields.get("flags", "").split()]
    return {"cpu": {"name": fields.get("model name", "unknown"), "features": features}, "libraries": libraries}


def main() -> None:
    parser = argparse.ArgumentParser(prog="baton_gates.parity")
    parser.add_argument("package")
    parser.add_argument("--report", type=Path, help="write the outcome here as JSON, whether or not the tests pass")
    parser.add_argument("--processes", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--progress", action="store_true", help="report progress as a job does")
    options = parser.parse_args()

    # The tree that is being proven must stay as it is, even if it can be written to.
    sys.dont_write_bytecode = True
    os.environ.update(PYTHONDONTWRITEBYTECODE="1", OMP_NUM_THREADS=str(THREADS), MKL_NUM_THREADS=str(THREADS))
    specification = importlib.util.find_spec(options.package)
    if specification is None or specification.origin is None:
        sys.exit(f"{options.package} is not in the runtime")
    folder, started_s = Path(specification.origin).parent, time.monotonic()
    process_count = max(1, min(options.processes, MOST_PROCESSES, len(list(folder.rglob("test_*.py")))))
    with tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        os.environ.setdefault("NUMBA_CACHE_DIR", f"{scratch}/kernels")
        tally = run_tests(folder, Path(scratch), process_count, show_progress=options.progress)

    failures, passed = list(tally.shortfalls(folder)), len(tally.passed - tally.causes.keys())
    if options.report:
        report = {"format": REPORT_FORMAT, "passed": not failures, **describe_host()}
        report |= {"tests": len(tally.collected), "tests_passed": passed, "failures": failures}
        report["errors"] = [tally.errors[key] for key in sorted(tally.errors)]
        options.report.write_text(json.dumps(report, indent=2) + "\n")
    for test, cause in tally.causes.items():
        print(f"---- {test}\n{cause}")
    print(f"{passed} passed of {len(tally.collected)} in {time.monotonic() - started_s:.0f} s")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
