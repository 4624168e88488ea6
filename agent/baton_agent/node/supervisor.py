"""Keeps one slice's worker running."""

import asyncio
import contextlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from baton_agent.diagnostics.events import WorkerExited, WorkerLoaded, WorkerStarted
from baton_agent.diagnostics.journal import Journal
from baton_agent.diagnostics.logs import Lines
from baton_agent.errors import BatonError
from baton_agent.node import exits, runtime
from baton_agent.node.assignment import Assignment
from baton_agent.node.folder import PRIVATE, StateFolder
from baton_agent.node.hangs import HangLimits
from baton_agent.node.output import timestamp
from baton_agent.node.worker import End, Worker, WorkerEnded
from baton_contract import training

log = logging.getLogger(__name__)

_FOLDER_ENDING = ".worker"


@dataclass(frozen=True)
class Policy:
    """How a node runs its workers."""

    program: Sequence[str] = field(default_factory=runtime.command)
    hangs: HangLimits = field(default_factory=HangLimits)
    tries: int = 3  # starts in a row that may end before the model has answered
    first_delay_s: float = 0.5
    longest_delay_s: float = 30.0
    steady_s: float = 60.0  # a worker that served this long is restarted after the first delay again


def sweep(state: StateFolder) -> None:
    """Deletes the folders of workers whose agent was killed."""
    for folder in state.workers.glob(f"*{_FOLDER_ENDING}"):
        shutil.rmtree(folder, ignore_errors=True)


class Supervisor:
    def __init__(
        self, assignment: Assignment, state: StateFolder, policy: Policy, journal: Journal | None = None
    ) -> None:
        self._journal = journal or Journal()
        self.worker: Worker | None = None
        self.restarts = 0
        self.last_exit: str | None = None
        self.last_exit_at: str | None = None
        self._assignment = assignment
        self._state = state
        self._policy = policy
        self._loaded = asyncio.Event()
        self._serving_since_s: float | None = None
        self._layers = f"{assignment.load.first_layer}-{assignment.load.end_layer - 1}"
        self._slice = (assignment.deployment, assignment.load.first_layer, assignment.load.end_layer)
        self._source = f"{assignment.deployment}.layers-{self._layers}"
        self._lines = Lines(self._journal, self._source)
        self._title = f"The worker for layers {self._layers} of {assignment.deployment}"
        self._title += f" on {assignment.node}" if assignment.node else ""

    async def run(self, renew: Callable[[], Awaitable[Assignment]] | None = None) -> None:
        """Runs until it is cancelled, or gives up with a `BatonError`. `renew` gives each later start its paths."""
        policy = self._policy
        self._state.workers.mkdir(PRIVATE, exist_ok=True)
        # One folder for all the starts, since a disk that has filled in the meantime may refuse another.
        with tempfile.TemporaryDirectory(_FOLDER_ENDING, dir=self._state.workers, ignore_cleanup_errors=True) as folder:
            failed_starts, delay_s = 0, policy.first_delay_s
            while True:
                end = await self._live(Path(folder))
                self.last_exit, self.last_exit_at = end.tell(self._title), timestamp()
                since_s, self._serving_since_s = self._serving_since_s, None
                failed_starts = failed_starts + 1 if since_s is None else 0
                if end.hopeless:
                    raise BatonError(self.last_exit)
                if failed_starts == policy.tries:
                    raise BatonError(f"Gave up after {failed_starts} tries. {self.last_exit}")
                if since_s is not None and time.monotonic() - since_s >= policy.steady_s:
                    delay_s = policy.first_delay_s
                log.warning("%s\nIt starts again in %g s.", self.last_exit, delay_s)
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, policy.longest_delay_s)
                if renew:
                    self._assignment = await renew()
                self.restarts += 1

    async def loaded(self) -> Worker:
        """Waits for a worker that has loaded the slice."""
        while self.worker is None or self.worker.compute is None or self.worker.ended.done():
            self._loaded.clear()
            await self._loaded.wait()
        return self.worker

    def note_answer(self) -> None:
        """The model has answered through this worker, so its start succeeded."""
        if self._serving_since_s is None:
            self._serving_since_s = time.monotonic()

    async def _live(self, folder: Path) -> End:
        assignment = self._assignment
        command = [*self._policy.program, "serve", "--parent", str(os.getpid())]
        log_file = self._state.logs / f"{self._source}.log"
        try:
            environment = runtime.environment(self._state, assignment.cards)
            environment |= training.ENVIRONMENT if assignment.load.HasField("training") else {}
            async with Worker.running(self._title, command, folder, environment, log_file, self._lines.add) as worker:
                self.worker, began_s = worker, time.monotonic()
                worker.on_end = lambda end: self._record_end(end, worker)
                self._journal.record(WorkerStarted(*self._slice, worker.pid, self.restarts))
                if assignment.load.HasField("training"):
                    worker.yield_to_others()
                watchdog = asyncio.create_task(worker.watch(self._policy.hangs, assignment.weights_bytes))
                try:
                    with contextlib.suppress(WorkerEnded):
                        await worker.load(assignment.load)
                        load_s = time.monotonic() - began_s
                        self._journal.record(WorkerLoaded(*self._slice, worker.pid, load_s, worker.compute or ""))
                        self._loaded.set()
                    return await asyncio.shield(worker.ended)
                finally:
                    watchdog.cancel()
        except OSError as error:
            self._record_end(end := End(f"could not be started: {error}", ending="unstarted"), None)
            return end
        finally:
            self.worker = None

    def _record_end(self, end: End, worker: Worker | None) -> None:
        self._journal.record(
            WorkerExited(
                *self._slice,
                pid=worker.pid if worker else None,
                ending=end.ending,
                status=end.returncode if end.ending == "exited" else None,
                signal=exits.signal_name(end.returncode or 0),
                cause=end.cause,
                loaded=worker is not None and worker.compute is not None,
                last_lines=() if end.ending == "stopped" else tuple(end.last_lines),
            )
        )
        self._lines.flush()
