"""A child process whose output and end are kept."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from baton_agent.node.output import Output

LAST_WORDS_S = 1.0


class Process(asyncio.SubprocessProtocol):
    def __init__(self, output: Output) -> None:
        self._output = output
        self._exited = asyncio.Event()
        self._silent = asyncio.Event()
        self._transport: asyncio.SubprocessTransport

    @classmethod
    async def start(cls, command: Sequence[str], folder: Path, environment: Mapping[str, str], output: Output) -> Self:
        """The parent-death signal follows the thread that starts a child, so this must be the event loop's."""
        transport, process = await asyncio.get_running_loop().subprocess_exec(
            lambda: cls(output),
            *command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the agent alone
        )
        process._transport = transport
        # When memory runs out, the kernel should take a worker and leave the agent to report it.
        with contextlib.suppress(OSError):
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("500")  # noqa: ASYNC240 (no disk is involved)
        return process

    @property
    def pid(self) -> int:
        return self._transport.get_pid()

    def yield_to_others(self) -> None:
        """Of processor time and of memory. Threads inherit it, so it is for a process that has only just started."""
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.pid, min(19, os.getpriority(os.PRIO_PROCESS, 0) + 10))
            Path(f"/proc/{self.pid}/oom_score_adj").write_text("800")

    def kill(self) -> None:
        """A worker has nothing to save, and a frozen one heeds no gentler signal."""
        if not self._exited.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    async def wait(self) -> int:
        """The return code, once the output is in too."""
        await self._exited.wait()
        # A child of the worker's may hold the pipe open for ever.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._silent.wait(), LAST_WORDS_S)
        self._transport.close()
        returncode = self._transport.get_returncode()
        assert returncode is not None
        return returncode

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output.write(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._silent.set()

    def process_exited(self) -> None:
        self._exited.set()
