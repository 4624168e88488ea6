"""Has a job time this host, when a plan first needs that."""

import asyncio
import dataclasses
import json
import os
import threading
import time
from pathlib import Path

from pydantic import TypeAdapter

from baton_agent.errors import BatonError
from baton_agent.mesh.calls import Call
from baton_agent.mesh.mesh import Mesh
from baton_agent.node import resources
from baton_agent.node.folder import StateFolder
from baton_agent.node.jobs import Job, run_job
from baton_agent.sizes import format_bytes
from baton_contract.speed import Speeds, Subject, Trial

TIME_LIMIT_S = 60.0
_FRESH_S = 600.0
# Several times a processor's cache, which grows with its cores.
_BUFFER_BYTES, _BUFFER_BYTES_PER_THREAD = 192 << 20, 16 << 20
# The job's libraries, and the scratch memory of a sample model.
_OVERHEAD_BYTES = 200 << 20

SPEEDS: Call[Subject, Speeds] = Call("speeds", Subject, Speeds)


class Gauge:
    """Remembers its figures for a while, unless the host was busy when they were taken."""

    def __init__(self, state: StateFolder) -> None:
        self._state = state
        self._known: tuple[Subject, Speeds] | None = None
        self._stale_at_s = 0.0
        self._measuring = threading.Lock()  # two jobs would slow each other

    def serve(self, mesh: Mesh) -> None:
        SPEEDS.serve(mesh, lambda subject: asyncio.to_thread(self.speeds, subject))

    def speeds(self, subject: Subject) -> Speeds:
        """Blocks for about a second, and half as long again for each type of weights."""
        with self._measuring:
            known = self._known
            if not known or known[0] != subject or known[1].was_busy or time.monotonic() > self._stale_at_s:
                self._known = known = subject, self._measure(subject)
                self._stale_at_s = time.monotonic() + _FRESH_S
            return known[1]

    def _measure(self, subject: Subject) -> Speeds:
        threads = resources.usable_cores(Path("/"), os.sched_getaffinity(0))
        trial = Trial(threads, max(_BUFFER_BYTES, threads * _BUFFER_BYTES_PER_THREAD), subject)
        # Or the kernel might kill a worker to make room.
        if resources.free_memory_bytes(Path("/")) < (needed_bytes := trial.buffer_bytes + _OVERHEAD_BYTES):
            raise BatonError(f"Timing it takes {format_bytes(needed_bytes, round_up=True)} of free memory.")
        request = json.dumps(dataclasses.asdict(trial)).encode()
        job = Job(["speed"], "times this host", 2 * needed_bytes, TIME_LIMIT_S, request)
        return TypeAdapter(Speeds).validate_json(run_job(self._state, job))
