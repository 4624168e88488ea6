"""A process's journal from its first event to its last. It needs no event loop, so it outlasts any failure to join."""

import asyncio
import contextlib
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, Self

from baton_agent.diagnostics.delivery import ClockSample
from baton_agent.diagnostics.events import STANDALONE, Heartbeat, JoinFailed, NodeStarted, NodeStopped, Paused
from baton_agent.diagnostics.journal import Journal
from baton_agent.diagnostics.keeper import Keeper
from baton_agent.diagnostics.logs import Formatter, JournalHandler
from baton_agent.diagnostics.standalone.access import Access
from baton_agent.diagnostics.standalone.client import Sender
from baton_agent.errors import BatonError
from baton_agent.mesh import joining
from baton_agent.mesh.invites import Invite
from baton_agent.mesh.settings import Settings
from baton_agent.node.folder import StateFolder
from baton_contract import RELEASE, tracebacks

HEARTBEAT_S = 2.0
_PAUSE_S = 1.0
_STEP_S = 0.1  # a time service slews the clock by less, and steps it by more
_LAST_WRITE_S = 2.0
_LAST_DELIVERY_S = 5.0


class Recorder:
    def __init__(self, journal: Journal, folder: Path) -> None:
        self.journal = journal
        self.keeper = Keeper(journal, folder)
        self._samples: dict[str, ClockSample] = {}
        self._origin_s = time.time() - time.monotonic()
        self._stopped = threading.Event()
        self._beating = threading.Lock()

    @classmethod
    @contextlib.contextmanager
    def running(
        cls, state: StateFolder, settings: Settings, collector: str | None = None, run: str | None = None
    ) -> Iterator[Self]:
        """For the process that has claimed `state`. However the block ends, the journal says so."""
        access = None if collector is None else Access.parse(collector, "send")
        prospect = joining.prospect(state.mesh, settings)
        journal = Journal(prospect.name, run or prospect.cluster)
        journal.node = prospect.key.id
        recorder = cls(journal, state.journal)
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        program = "relay" if settings.is_relay else "serve"
        journal.record(NodeStarted(program, RELEASE, socket.gethostname(), os.getpid(), boot))
        sender = access and Sender(access, prospect.key, recorder.keeper, recorder.note_sample)
        threading.Thread(target=recorder._beat, name="heartbeat", daemon=True).start()
        try:
            with recorder.stopping():
                yield recorder
        finally:
            recorder.keeper.close(_LAST_WRITE_S)
            if sender:
                sender.close(_LAST_DELIVERY_S)

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Makes the whole process's log this node's."""
        logging.getLogger().addHandler(handler := JournalHandler(self.journal))
        try:
            yield
        finally:
            logging.getLogger().removeHandler(handler)

    @contextlib.contextmanager
    def stopping(self) -> Iterator[None]:
        """Records how the block ended as how the node did. Of nested blocks, the innermost decides."""
        ending = NodeStopped(True, "it was asked to stop")
        try:
            yield
        except (KeyboardInterrupt, asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            ending = NodeStopped(False, in_words(error))
            raise
        finally:
            self.stop(ending)

    def check_invite(self, line: str) -> None:
        try:
            Invite.parse(line)
        except BatonError as error:
            self.journal.record(JoinFailed(str(error)))
            raise

    def stop(self, ending: NodeStopped) -> None:
        with self._beating:
            if not self._stopped.is_set():
                self._stopped.set()
                if self._samples:  # a life may be shorter than one beat
                    self._record_heartbeat(0.0)
                self.journal.record(ending)

    def note_sample(self, sample: ClockSample) -> None:
        """The next heartbeat takes the one with the shortest round trip, which is the surest."""
        best = self._samples.get(sample.reference)
        if 0 <= sample.round_trip_s < (best.round_trip_s if best else math.inf):
            self._samples[sample.reference] = sample

    async def watch_loop(self) -> NoReturn:
        """A node also answers nobody while only its event loop is blocked, which the heartbeat's thread cannot tell."""
        while True:
            due_s = time.monotonic() + _PAUSE_S / 2
            await asyncio.sleep(_PAUSE_S / 2)
            if (late_s := round(time.monotonic() - due_s, 3)) >= _PAUSE_S:
                self.journal.record(Paused(late_s))

    def _beat(self) -> None:
        while True:
            due_s = time.monotonic() + HEARTBEAT_S
            self._stopped.wait(HEARTBEAT_S)
            with self._beating:
                if self._stopped.is_set():
                    return
                self._record_heartbeat(round(max(0.0, time.monotonic() - due_s), 3))

    def _record_heartbeat(self, late_s: float) -> None:
        samples, self._samples = dict(self._samples), {}
        origin_s, self._origin_s = self._origin_s, time.time() - time.monotonic()
        if abs(self._origin_s - origin_s) > _STEP_S:  # they may be of the clock as it was before the step
            samples = {}
        # The coordinator's own sample of a standalone collector ties the two references together.
        order = {self.journal.node: 2, STANDALONE: 1}
        sample = min(samples.values(), key=lambda each: order.get(each.reference, 0), default=None)
        clock = (sample.reference, round(sample.ahead_s, 6), round(sample.round_trip_s, 6)) if sample else (None,) * 3
        self.journal.record(Heartbeat(HEARTBEAT_S, late_s, *clock))


def in_words(error: BaseException) -> str:
    """A wrong setting ends the command by an exit, whose cause has the words."""
    for each in (error, error.__cause__):
        if isinstance(each, BatonError):
            return str(each)
    if isinstance(error, OSError):
        return str(error)
    return f"This is a fault in Baton.\n{tracebacks.describe(error, Formatter.harmless)}"
