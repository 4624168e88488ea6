"""The worker's end of the child process."""

import atexit
import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress


class Failed(Exception):
    """The message is the template's or llguidance's own."""


class Exhausted(Failed):
    pass


class _Child:
    """Started when it is first needed, and again after a job has killed it. It ends when its input does."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()
        atexit.register(self._stop)

    def ask(self, job: str, *arguments: object) -> str:
        question = json.dumps([job, *arguments]).encode() + b"\n"
        with self._turn:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                command = [sys.executable, "-IB" if sys.dont_write_bytecode else "-I", "-m", __package__]
                self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self._process.stdin and self._process.stdout
            with suppress(BrokenPipeError):
                self._process.stdin.write(question)
                self._process.stdin.flush()
            if not (line := self._process.stdout.readline()).endswith(b"\n"):
                raise Exhausted(_why_ended(self._process.wait()))
        succeeded, text = json.loads(line)
        if not succeeded:
            raise Failed(text)
        return str(text)

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()


def _why_ended(status: int) -> str:
    if status == -signal.SIGPROF:
        return "it takes too long"
    if status in (-signal.SIGABRT, -signal.SIGSEGV):
        return "it needs too much memory"
    return f"its process ended with status {status}"


ask = _Child().ask
