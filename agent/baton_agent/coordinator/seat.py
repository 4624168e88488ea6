"""Runs the coordinator's duties while this member has that role, and keeps a copy of its state while another does."""

import contextlib
import logging
from typing import NoReturn

from baton_agent.coordinator import orders
from baton_agent.coordinator.coordinator import Coordinator
from baton_agent.coordinator.copies import Copies
from baton_agent.coordinator.state import DesiredState
from baton_agent.keys.service import Keys
from baton_agent.membership.driver import Cluster
from baton_agent.models.library import Library
from baton_agent.node.folder import StateFolder
from baton_agent.training.office import Office
from baton_agent.training.queue import Queue
from baton_agent.waiting import race

log = logging.getLogger(__name__)


class Seat:
    def __init__(self, cluster: Cluster, state: StateFolder, library: Library, keys: Keys) -> None:
        self._cluster, self._state, self._library, self._keys = cluster, state, library, keys
        self._services = contextlib.ExitStack()
        self.copies = Copies(cluster, DesiredState(state))
        self.coordinator: Coordinator | None = None
        self.jobs: Queue | None = None
        self._reign = cluster.reign
        if cluster.mesh.is_coordinator:
            self._take(has_restarted=True)

    async def run(self) -> NoReturn:
        cluster = self._cluster
        while True:
            duties = [part.run() for part in (self.jobs, self.coordinator) if part] or [self.copies.follow()]
            await race(cluster.changes.until(lambda: cluster.reign != self._reign), *duties)
            self._services.close()
            self._reign = cluster.reign
            *_, holder = self._reign
            if holder == cluster.id:
                log.info("This node is now the coordinator.")
                self._take(has_restarted=False)
            elif self.coordinator:
                log.warning("%s was promoted, so this node steps down and goes on as a member.", cluster.name(holder))
                self.coordinator = self.jobs = None
            else:
                log.info("%s is now the coordinator.", cluster.name(holder))

    def _take(self, *, has_restarted: bool) -> None:
        cluster, state = self._cluster, self._state
        cluster.carry_names_over()
        with cluster.mesh.serving_until(self._services):
            self.coordinator = Coordinator(cluster, DesiredState(state), has_restarted=has_restarted)
            orders.serve_orders(cluster, self.coordinator, state)
            self.jobs = Queue(cluster, state, self.coordinator.training, self._library, self._keys.is_revoked)
            Office(cluster, state, self.jobs)
            self.copies.serve()
