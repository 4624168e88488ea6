"""Kills a real process at a chosen point of its work, and gives a real disk, or a memory limit, that is too small."""

import contextlib
import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from tests.cgroups import memory_group

ROOT = Path(__file__).parent.parent
_FAILED = 255
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.chmod"}


@contextlib.contextmanager
def killable(module, environment=None):
    """Gives `run(function, *arguments, point=None)`, which calls a function of `module` in a process of its own.

    That gets SIGKILL before change number `point` to any file. If it finishes, `run` returns how many it made.
    """
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, **(environment or {})}}
    with subprocess.Popen([sys.executable, "-m", __name__, module], cwd=ROOT, text=True, **options) as server:

        def run(function, *arguments, point=None):
            print(json.dumps([function, point, *map(str, arguments)]), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            assert status != _FAILED
            return None if status == -signal.SIGKILL else status

        yield run


def points(changes):
    """Every point near the end, where the work is committed, and some of the many that only prepare for that."""
    return sorted({*range(0, changes, 7), *range(max(0, changes - 20), changes)})


@contextlib.contextmanager
def small_disk(folder, size_bytes):
    """Gives `leave(free_bytes)`, which fills the rest of the disk."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size_bytes}", "tmpfs", folder]
    if refusal := subprocess.run(mount, capture_output=True, text=True, check=False).stderr:
        pytest.skip(f"a small disk cannot be mounted here: {refusal}")

    def leave(free_bytes):
        (folder / "ballast").write_bytes(b"")
        status = os.statvfs(folder)
        (folder / "ballast").write_bytes(bytes(max(0, status.f_bavail * status.f_frsize - free_bytes)))

    try:
        yield leave
    finally:
        subprocess.run(["umount", folder], check=True)


@contextlib.contextmanager
def small_memory(limit_bytes):
    """Gives `confine(pid)`, which moves a process into a cgroup under our own. What it already holds does not count."""
    with memory_group(limit_bytes) as group:
        yield group.confine


def _watch(made, point, event, arguments):
    if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        if len(made) == point:
            os.kill(os.getpid(), signal.SIGKILL)
        made.append(event)


def _serve(module):
    for line in sys.stdin:
        function, point, *arguments = json.loads(line)
        if not (child := os.fork()):
            try:
                os.dup2(2, 1)
                sys.addaudithook(functools.partial(_watch, made := [], point))
                getattr(module, function)(*arguments)
                os._exit(min(len(made), _FAILED - 1))
            except BaseException:
                traceback.print_exc()
                os._exit(_FAILED)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve(importlib.import_module(sys.argv[1]))
