"""Running other programs, and telling the builder what is going on."""

import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

FAILURE_TAIL_LINES = 60


class BuildError(Exception):
    """A failure whose message names the cause and the remedy, so that it needs no traceback."""


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def run(*command: str | Path, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> str:
    """Run a command quietly and return its standard output. A failure carries the last lines that it wrote."""
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        tail = (result.stdout + result.stderr).splitlines()[-FAILURE_TAIL_LINES:]
        shown = shlex.join(map(str, command))[:300]
        raise BuildError("\n".join([f"`{shown}` exited with status {result.returncode}:", *tail]))
    return result.stdout
