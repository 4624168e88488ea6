"""Puts a node's parts together, starts them, and stops them in order."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import AsyncIterator
from typing import Self

from baton_agent.api.recovery import Router
from baton_agent.coordinator.catching_up import catch_up, serve_recollections
from baton_agent.coordinator.promotion import Promotion
from baton_agent.coordinator.seat import Seat
from baton_agent.coordinator.state import DesiredState
from baton_agent.diagnostics.attachment import attached
from baton_agent.diagnostics.checks.examination import Doctor
from baton_agent.diagnostics.metrics import Meter
from baton_agent.diagnostics.recorder import Recorder
from baton_agent.keys.service import Keys
from baton_agent.membership.driver import Cluster
from baton_agent.mesh import credentials
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.roster import Role
from baton_agent.mesh.settings import Settings
from baton_agent.models.store import Store
from baton_agent.node.drain import Drain
from baton_agent.node.entries import Entries
from baton_agent.node.folder import StateFolder
from baton_agent.node.gauge import Gauge
from baton_agent.node.inventory import serve_inventory
from baton_agent.node.reports import Reporter
from baton_agent.node.ring import Ring
from baton_agent.node.slices import Slices
from baton_agent.node.supervisor import Policy, sweep
from baton_agent.replica_names import deployment_of
from baton_agent.training.checkpoints import SliceKeeper
from baton_agent.waiting import race

log = logging.getLogger(__name__)

# A killed worker lingers for as long as a dead disk or driver holds it. The node leaves without it.
_WORKERS_GONE_S = 30.0
_FIRST_KEY_S = 30.0


class Agent:
    def __init__(self, mesh: Mesh, state: StateFolder, policy: Policy, cap_bytes: int | None) -> None:
        self.state = state
        self.is_member = mesh.node.role is Role.MEMBER
        self.cluster = cluster = Cluster(mesh, state.names)
        self.router = Router(cluster)
        self.keys = Keys(cluster, state) if self.is_member else None
        self._slices = Slices(cluster, state, policy, cap_bytes)
        self.library = self._slices.library
        self._entries = Entries(cluster, self._slices)
        self.ring = Ring(cluster, self._slices)
        self.drain = Drain(self.router, self._entries, self.ring, self._slices)
        Reporter(cluster, self._slices, self._entries, self.ring, state)
        Meter(cluster, self._slices, self._entries, self.router.delivered_tokens)
        self.doctor = Doctor(cluster, state, policy.program)
        Gauge(state).serve(mesh)
        serve_inventory(mesh, Store(state.models), self._slices.library)
        SliceKeeper(cluster, state, self.ring.worker)
        self.seat = Seat(cluster, state, self._slices.library, self.keys) if self.keys else None
        self.promotion = Promotion(cluster, self.seat.copies if self.seat else None)
        if self.seat:
            serve_recollections(cluster, self.seat.copies)

    @property
    def key(self) -> str | None:
        """The cluster's own API key, once it has reached this node."""
        return self.keys.keyring.known.cluster_key if self.keys else None

    @classmethod
    @contextlib.asynccontextmanager
    async def running(
        cls,
        state: StateFolder,
        settings: Settings,
        policy: Policy,
        cap_bytes: int | None,
        recorder: Recorder,
    ) -> AsyncIterator[tuple[Self, asyncio.Task[None]]]:
        """For the process that has claimed `state`. The task ends only by raising why the node cannot go on."""
        sweep(state)
        await catch_up(state, settings)
        before, mesh = credentials.load(state.mesh), await Mesh.load(state.mesh, settings, journal=recorder.journal)
        if not mesh.is_coordinator and (before is None or before.node.id != mesh.node.id):
            _forget_former_cluster(state)
        agent = cls(mesh, state, policy, cap_bytes)
        async with attached(recorder, mesh, agent.cluster, state):
            life = asyncio.create_task(agent._run())
            try:
                if settings.invite and agent.is_member:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(agent.cluster.changes.until(agent._has_key_or_no_hope), _FIRST_KEY_S)
                yield agent, life
            finally:
                agent.router.stop()
                life.cancel()
                await asyncio.wait([life], timeout=_WORKERS_GONE_S)
                await agent.cluster.leave()

    async def _run(self) -> None:
        duties = [part.run() for part in (self.keys, self.seat) if part]
        await race(self.cluster.run(), self._slices.run(), self._entries.run(), self.router.run(), *duties)

    def _has_key_or_no_hope(self) -> bool:
        """Whether there is no more reason to wait before `baton key` is recommended."""
        has_all = self.key and self.state.key_file.exists() and self.cluster.mesh.heritage
        return bool(has_all or self.cluster.absence(self.cluster.coordinator))


def _forget_former_cluster(state: StateFolder) -> None:
    """What a node that has just joined had made for itself. Its store stays."""
    state.key_file.unlink(missing_ok=True)
    state.key_ledger.unlink(missing_ok=True)
    for shelf in state.collected.glob("[0-9a-f]" * 16):
        shutil.rmtree(shelf, ignore_errors=True)
    for job in state.training.glob("ftjob-*"):
        shutil.rmtree(job, ignore_errors=True)
    if state.database.exists():
        for name in dict.fromkeys(map(deployment_of, DesiredState(state).all())):
            log.warning("%s is no longer deployed, since this node has joined a cluster. Deploy it there.", name)
        state.database.unlink()
