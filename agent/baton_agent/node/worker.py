"""One life of one worker, from its start to the reason for its end."""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import grpc

from baton_agent.diagnostics.events import Ending
from baton_agent.node import exits, hangs
from baton_agent.node.folder import socket_address
from baton_agent.node.output import Output
from baton_agent.node.process import Process
from baton_contract import CHANNEL_OPTIONS, SOCKET_NAME, tracebacks
from baton_contract.worker_pb2 import CONTRACT_VERSION, HelloRequest, LoadRequest, PulseReply, PulseRequest
from baton_contract.worker_pb2_grpc import WorkerStub

# A dying worker's socket closes before its exit status is known. This long, a failed call waits to hear it.
EXIT_NEWS_S = 3.0
# gRPC calls a write that was cut off an internal error.
_SIGNS_OF_DEATH = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED, grpc.StatusCode.INTERNAL)

_OPTIONS = (
    *CHANNEL_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.default_authority", "localhost"),
    # Addresses recur from worker to worker, and must not share a connection's state.
    ("grpc.use_local_subchannel_pool", 1),
    # The first call knocks until the worker listens.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
)


@dataclass(frozen=True)
class End:
    """Why a worker is gone."""

    cause: str  # a phrase to follow "the worker"
    last_lines: Sequence[str] = ()
    hopeless: bool = False  # whether another start would end the same way
    ending: Ending = "refused"
    returncode: int | None = None  # if it ended without being told to

    def tell(self, subject: str) -> str:
        lines = "".join(f"\n  {line}" for line in self.last_lines)
        return f"{subject} {self.cause.rstrip('.')}." + (f" Its last lines:{lines}" if lines else "")


class WorkerEnded(Exception):
    """Its message says which worker, and why."""


class Worker:
    def __init__(self, title: str, process: Process, output: Output, channel: grpc.aio.Channel) -> None:
        self.title = title
        self.pid = process.pid
        self.stub = WorkerStub(channel)
        self.ended: asyncio.Future[End] = asyncio.get_running_loop().create_future()
        self.last_pulse = PulseReply()
        self.compute: str | None = None  # set once it has loaded
        self.on_end: Callable[[End], None] = lambda _: None  # hears of it before `ended` does
        self.yield_to_others = process.yield_to_others
        self._process = process
        self._output = output
        self._greeted = False
        self._owes_reply = False
        self._memory_kills = exits.memory_kills()

    @classmethod
    @contextlib.asynccontextmanager
    async def running(
        cls,
        title: str,
        command: Sequence[str],
        folder: Path,
        environment: Mapping[str, str],
        log: Path,
        on_line: Callable[[str], None] = lambda _: None,
    ) -> AsyncIterator[Self]:
        """The process is gone, and its memory free, when the context has ended."""
        socket = folder / SOCKET_NAME
        socket.unlink(missing_ok=True)
        output = Output(log, on_line)
        with socket_address(socket) as address:
            async with grpc.aio.insecure_channel(f"unix:{address}", _OPTIONS) as channel:
                worker = cls(title, await Process.start(command, folder, environment, output), output, channel)
                output.note(f"{title} started as process {worker.pid}.")
                reaper = asyncio.create_task(worker._reap())
                try:
                    yield worker
                finally:
                    worker.end("was stopped", ending="stopped")
                    await asyncio.shield(reaper)

    def end(
        self, cause: str, *, hopeless: bool = False, ending: Ending = "refused", returncode: int | None = None
    ) -> None:
        """Kills the worker. The first cause given is the one kept."""
        if not self.ended.done():
            end = End(cause, self._output.last_lines(), hopeless, ending, returncode)
            self.on_end(end)
            self.ended.set_result(end)
            self._output.note(replace(end, last_lines=()).tell(self.title))
            self._process.kill()

    async def load(self, request: LoadRequest) -> None:
        hello = HelloRequest(contract_version=CONTRACT_VERSION)
        version = (await self.ask("answer", self.stub.Hello(hello, wait_for_ready=True))).contract_version
        if version != CONTRACT_VERSION:
            self.end(
                f"speaks version {version} of the worker contract, and this agent speaks version {CONTRACT_VERSION}. "
                "Install the agent and its runtime from one package",
                hopeless=True,
            )
            raise self.obituary()
        self._greeted = True
        self.compute = (await self.ask("load", self.stub.Load(request))).compute

    async def ask[T](self, task: str, call: Awaitable[T]) -> T:
        """As `attend`, for a reply that is due: until it comes, the worker must keep advancing."""
        self._owes_reply = True
        try:
            return await self.attend(task, call)
        finally:
            self._owes_reply = False

    async def attend[T](self, task: str, call: Awaitable[T]) -> T:
        """The result of a call that the worker is no use without, or else `WorkerEnded`."""
        if result := await self._race(call):
            try:
                return result.result()
            except grpc.aio.AioRpcError as error:
                if error.code() in _SIGNS_OF_DEATH:
                    await asyncio.wait([self.ended], timeout=EXIT_NEWS_S)
                hopeless = error.code() is grpc.StatusCode.INVALID_ARGUMENT
                self.end(
                    f"could not {task}: {failure_in_words(error) if self.compute else error.details()}",
                    hopeless=hopeless,
                )
        if not self.ended.done():
            # gRPC cancels both a write and its call when either is cancelled, as when a neighbour leaves the ring.
            raise WorkerEnded(f"{self.title} could not {task}, because a frame was cut off.")
        raise self.obituary()

    async def pulse(self, timeout_s: float) -> PulseReply | None:
        if not self._greeted or self.ended.done():
            return None
        memory_kills = exits.memory_kills()
        call = await self._race(self.stub.Pulse(PulseRequest(), timeout=timeout_s))
        if call is None or call.exception():
            return None
        self.last_pulse = call.result()
        self._memory_kills = memory_kills  # those were other processes
        return self.last_pulse

    async def watch(self, limits: hangs.HangLimits, slice_bytes: int) -> None:
        """Ends the worker if it hangs. Runs until it is cancelled."""
        watch = hangs.Watch()
        while True:
            began_s = time.monotonic()
            await asyncio.sleep(limits.pulse_s)
            # Before the pulse, so as not to catch the threads that answer it.
            vitals = await asyncio.to_thread(hangs.read_vitals, self.pid)
            reply = await self.pulse(limits.pulse_s)
            busy = self._owes_reply or (reply is not None and reply.busy)
            seen = hangs.Observation(time.monotonic() - began_s, vitals, reply.progress if reply else None, busy)
            watch = hangs.advance(watch, seen, limits)
            if how := hangs.verdict(watch, limits, slice_bytes):
                self.end(f"hung and was killed: {how}", ending="hung")

    async def _race[T](self, call: Awaitable[T]) -> asyncio.Future[T] | None:
        """The finished call, or None if the worker ended first."""
        result = asyncio.ensure_future(call)
        # A call may still fail after it is cancelled, and asyncio logs a failure that nobody has fetched.
        result.add_done_callback(lambda _: result.cancelled() or result.exception())
        either: list[asyncio.Future[Any]] = [result, self.ended]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            result.cancel()
        return result if result.done() and not result.cancelled() else None

    async def _reap(self) -> None:
        returncode = await self._process.wait()
        out_of_memory = returncode == -signal.SIGKILL and exits.memory_kills() > self._memory_kills
        ending: Ending = "memory" if out_of_memory else "signal" if returncode < 0 else "exited"
        self.end(exits.describe(returncode, out_of_memory=out_of_memory), ending=ending, returncode=returncode)

    def obituary(self) -> WorkerEnded:
        return WorkerEnded(self.ended.result().tell(self.title))


def failure_in_words(error: grpc.aio.AioRpcError) -> str:
    """Of a call to a worker that may have seen requests. gRPC quotes an exception that the worker did not foresee."""
    details = error.details() or error.code().name
    if error.code() is grpc.StatusCode.UNKNOWN and details.startswith("Unexpected"):
        return f"{details.partition(':')[0]} {tracebacks.WITHHELD}"
    return details
