"""Kills a real process at a chosen point of its work, and gives a real disk that is too small."""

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

ROOT = Path(__file__).parent.parent
_CHANGES = {"os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.symlink", "os.chmod"}


@contextlib.contextmanager
def killable(module, environment=None):
    """Gives `run(function, *arguments, point=None)`, which says whether a function of `module` finished.

    Each call is a process, forked to spare the imports. It gets SIGKILL before change number `point` to any file.
    """
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, **(environment or {})}}
    with subprocess.Popen([sys.executable, "-m", __name__, module], cwd=ROOT, text=True, **options) as server:

        def run(function, *arguments, point=None):
            print(json.dumps([function, point, *map(str, arguments)]), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
            assert status in (0, -signal.SIGKILL), "it failed by itself"
            return status == 0

        yield run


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


def _count_down(remaining, event, arguments):
    if event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        if not remaining[0]:
            os.kill(os.getpid(), signal.SIGKILL)
        remaining[0] -= 1


def _serve(module):
    for line in sys.stdin:
        function, point, *arguments = json.loads(line)
        if not (child := os.fork()):
            try:
                os.dup2(2, 1)
                if point is not None:
                    sys.addaudithook(functools.partial(_count_down, [point]))
                getattr(module, function)(*arguments)
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)


if __name__ == "__main__":
    _serve(importlib.import_module(sys.argv[1]))
