"""Runs a short-lived job in the runtime, so that no model or document can hang, exhaust or crash an agent."""

import collections
import contextlib
import logging
import math
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import IO

import psutil

from baton_agent.diagnostics import events
from baton_agent.errors import BatonError
from baton_agent.node import exits, runtime
from baton_agent.node.folder import StateFolder
from baton_agent.sizes import format_bytes
from baton_contract.jobs import REFUSED_STATUS, Progress, read_progress
from baton_contract.tracebacks import MayQuote

log = logging.getLogger(__name__)

_POLL_S = 0.05
_READ_BYTES = 1 << 16
_LAST_LINES = 6
_LINE_CHARACTERS = 500


class JobRefused(BatonError, MayQuote):
    """The job said why it cannot be done, so trying again will not help."""


class Limit(Enum):
    TIME = auto()
    MEMORY = auto()
    OUTPUT = auto()


class JobFailed(BatonError, MayQuote):
    def __init__(self, message: str, ending: str, limit: Limit | None) -> None:
        super().__init__(message)
        self.ending = ending  # Follows "The job", and tells nothing of its log.
        self.limit = limit  # The one that ended it, if any did.


@dataclass(frozen=True)
class Job:
    arguments: Sequence[str]  # Its name in the worker program's table, and then its own arguments.
    purpose: str  # Follows "The job that", as in "inspects /models/Tiny".
    memory_limit_bytes: int
    # It is stopped after this long without reporting anything new.
    stall_limit_s: float
    request: bytes | Path = b""
    remedy: str = ""  # A sentence for an operator who sees it fail.
    cards: Sequence[str] = ()  # The UUIDs of the cards that it may use.
    time_limit_s: float = math.inf
    output_limit_bytes: float = math.inf

    def failure(self, ending: str, last_lines: Sequence[str] = (), limit: Limit | None = None) -> JobFailed:
        lines = "".join(f"\n  {line}" for line in last_lines)
        sentences = (f"The job that {self.purpose} {ending}.", self.remedy, lines and f"Its last lines were:{lines}")
        return JobFailed(" ".join(filter(None, sentences)), ending, limit)


def run_job(
    state: StateFolder, job: Job, progress: Progress = lambda *_: None, unwanted: threading.Event | None = None
) -> bytes:
    """Blocks until the job's result is whole. However this ends, and `progress` may raise, the job has ended too.

    Another thread can end it by setting `unwanted`.
    """
    unwanted = unwanted or threading.Event()
    try:
        return _run(state, job, progress, unwanted)
    except JobFailed as failure:
        if not unwanted.is_set():
            # Its purpose and its last lines may quote a document or an example.
            event = events.JobFailed(job.arguments[0], failure.ending)
            log.info("The %s job %s.", event.job, event.cause, extra={"event": event})
        raise


def _run(state: StateFolder, job: Job, progress: Progress, unwanted: threading.Event) -> bytes:
    name, *arguments = job.arguments
    kills = exits.memory_kills()
    with (
        job.request.open("rb") if isinstance(job.request, Path) else contextlib.nullcontext() as file,
        subprocess.Popen(
            runtime.command(name, "--parent", str(os.getpid()), *arguments),
            env=runtime.environment(state, job.cards),
            cwd=state.scratch,
            bufsize=0,
            stdin=file or subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            process_group=0,  # Ctrl-C is for the command, which then ends the job.
        ) as process,
    ):
        watch = _Watch(job, process, progress)
        try:
            watch.to_the_end(unwanted)
        finally:
            process.kill()
            process.wait()
    if process.returncode == REFUSED_STATUS:
        raise JobRefused(watch.output.decode(errors="replace"))
    if process.returncode:
        ending = exits.describe(process.returncode, out_of_memory=exits.memory_kills() > kills)
        raise job.failure(ending, watch.last_lines, Limit.TIME if process.returncode == -signal.SIGXCPU else None)
    return bytes(watch.output)


class _Watch:
    """Feeds a running job, gathers what it writes, and holds it to its limits."""

    def __init__(self, job: Job, process: subprocess.Popen[bytes], progress: Progress) -> None:
        self._job, self._process, self._progress = job, process, progress
        self._unsent = memoryview(job.request if isinstance(job.request, bytes) else b"")
        self._open_line = b""
        self._report: tuple[str, int, int] | None = None
        self._started = time.monotonic()
        self._deadline = self._started + job.stall_limit_s
        self.output = bytearray()
        self.last_lines: collections.deque[str] = collections.deque(maxlen=_LAST_LINES)

    def to_the_end(self, unwanted: threading.Event) -> None:
        process, usage = self._process, psutil.Process(self._process.pid)
        assert process.stdout and process.stderr
        with selectors.DefaultSelector() as selector:
            if process.stdin:
                os.set_blocking(process.stdin.fileno(), False)
                selector.register(process.stdin, selectors.EVENT_WRITE, (process.stdin, self._feed))
            selector.register(process.stdout, selectors.EVENT_READ, (process.stdout, self._read_output))
            selector.register(process.stderr, selectors.EVENT_READ, (process.stderr, self._read_log))
            while selector.get_map() or process.poll() is None:
                # A process closes its pipes a moment before it can be waited for.
                for key, _ in selector.select(_POLL_S if selector.get_map() else 0.001):
                    pipe, attend = key.data
                    if not attend(pipe):
                        selector.unregister(pipe)
                        pipe.close()
                if unwanted.is_set():
                    raise self._job.failure("was no longer wanted")
                self._enforce_limits(usage)

    def _feed(self, pipe: IO[bytes]) -> bool:
        try:
            self._unsent = self._unsent[os.write(pipe.fileno(), self._unsent) :]
        except BrokenPipeError:  # How it ended will say why.
            return False
        return bool(self._unsent)

    def _read_output(self, pipe: IO[bytes]) -> bool:
        self.output += (data := pipe.read(_READ_BYTES))
        return bool(data)

    def _read_log(self, pipe: IO[bytes]) -> bool:
        data = pipe.read(_READ_BYTES)
        *lines, rest = (self._open_line + (data or b"\n")).split(b"\n")
        self._open_line = rest[-_READ_BYTES:]
        for line in lines:
            if report := read_progress(line):
                if report != self._report:
                    self._report, self._deadline = report, time.monotonic() + self._job.stall_limit_s
                self._progress(*report)
            elif line.strip():
                self.last_lines.append(line.decode(errors="replace")[:_LINE_CHARACTERS])
        return bool(data)

    def _enforce_limits(self, usage: psutil.Process) -> None:
        job = self._job
        if time.monotonic() > self._deadline:
            ending = f"was stopped at its limit of {job.stall_limit_s:g} seconds without progress"
            raise job.failure(ending, self.last_lines, Limit.TIME)
        if time.monotonic() > self._started + job.time_limit_s:
            raise job.failure(f"was stopped at its limit of {job.time_limit_s:g} seconds", self.last_lines, Limit.TIME)
        if len(self.output) > job.output_limit_bytes:
            ending = f"was stopped at its limit of {format_bytes(int(job.output_limit_bytes))} of output"
            raise job.failure(ending, limit=Limit.OUTPUT)
        # Mapped files do not count. An rlimit would count them, and so refuse every large model.
        with contextlib.suppress(psutil.NoSuchProcess):
            memory = usage.memory_info()
            if memory.rss - memory.shared > job.memory_limit_bytes:
                ending = f"was stopped at its limit of {format_bytes(job.memory_limit_bytes)} of memory"
                raise job.failure(ending, limit=Limit.MEMORY)
