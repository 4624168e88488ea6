"""Reruns on this host the parity tests that the package passed when it was built."""

import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from baton_agent.errors import BatonError
from baton_agent.node import exits, resources, runtime
from baton_agent.node.folder import StateFolder
from baton_agent.release import release_folder
from baton_agent.state.contents import PARITY_LOG
from baton_contract.jobs import Progress, read_progress

# torch, the compiler of kernels, and a second process that some tests start.
_PROCESS_BYTES = 1_200_000_000
_LAST_LINES = 6


class NoTests(BatonError):
    """This kind of install does not have them."""


def run_parity(state: StateFolder, cards: Sequence[str], progress: Progress) -> dict[str, Any]:
    """The gate's report. It runs as a worker would, with its kernels, and so writes only in the state folder."""
    environment, root = runtime.environment(state, cards), Path("/")
    python = [runtime.command()[0], "-B", "-I"]
    if not release_folder():
        python[-1:], environment["PYTHONPATH"] = ["-s", "-P"], _checkout_path()
    processes = min(
        resources.usable_cores(root, os.sched_getaffinity(0)), resources.free_memory_bytes(root) // _PROCESS_BYTES
    )
    progress("Starting the parity tests", 0, 0)
    with tempfile.TemporaryDirectory(dir=state.scratch, prefix="verify-") as scratch:
        report = Path(scratch, "report.json")
        command = [*python, "-m", "baton_gates.parity", "tests.parity", "--progress", f"--report={report}"]
        ending = _follow([*command, f"--processes={processes}"], environment | {"TMPDIR": scratch}, state, progress)
        if not report.exists():
            raise BatonError(f"The program that runs the parity tests {ending}")
        return dict(json.loads(report.read_bytes()))


def _checkout_path() -> str:
    checkout = Path(__file__).parents[3]
    if not (checkout / "runtime/baton_gates").is_dir():
        raise NoTests(f"The Baton in {sys.prefix} came from pip, and only a package or a checkout has the tests.")
    return f"{checkout}:{checkout / 'runtime'}"


def _follow(command: list[str], environment: dict[str, str], state: StateFolder, progress: Progress) -> str:
    """Says how it ended. All that it printed is kept in the logs."""
    last_lines: deque[str] = deque(maxlen=_LAST_LINES)
    kills = exits.memory_kills()
    state.logs.mkdir(0o700, exist_ok=True)
    with (
        log_file(state).open("wb", buffering=0) as log,
        subprocess.Popen(
            command,
            env=environment,
            cwd=environment["TMPDIR"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,  # Ctrl-C is for the command, which then ends the tests.
        ) as gate,
    ):
        assert gate.stdout
        try:
            for line in gate.stdout:
                if report := read_progress(line):
                    progress(*report)
                elif line.strip():
                    log.write(line)
                    last_lines.append(f"\n  {line.decode(errors='replace').rstrip()}")
            gate.wait()
        finally:
            gate.kill()
    ending = exits.describe(gate.returncode, out_of_memory=exits.memory_kills() > kills)
    return f"{ending}. Its last lines were:{''.join(last_lines)}"


def log_file(state: StateFolder) -> Path:
    return state.logs / PARITY_LOG
