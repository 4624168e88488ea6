"""Joins a process's journal to its mesh, for as long as that is open."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from baton_agent.diagnostics import gathering
from baton_agent.diagnostics.courier import Courier, collect
from baton_agent.diagnostics.delivery import Intake
from baton_agent.diagnostics.recorder import Recorder
from baton_agent.diagnostics.store import Room, Store
from baton_agent.diagnostics.watching import Watcher
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.roster import Role
from baton_agent.node.folder import StateFolder

log = logging.getLogger(__name__)


@contextlib.asynccontextmanager
async def attached(recorder: Recorder, mesh: Mesh, cluster: Cluster | None, state: StateFolder) -> AsyncIterator[None]:
    """Opens the mesh. The node's end is recorded, and sent, before it closes. A relay has no `cluster`."""
    store = Store(state.collected, Room()) if mesh.node.role is Role.MEMBER else None  # any may be promoted
    if store:
        collect(mesh, Intake(store))
    gathering.serve(mesh, recorder.keeper, store)
    courier, watcher = Courier(mesh, cluster, recorder), Watcher(mesh, cluster, state.root)
    async with mesh:
        tasks = [asyncio.create_task(duty) for duty in (courier.run(), watcher.run(), recorder.watch_loop())]
        for task in tasks:
            task.add_done_callback(_report)
        try:
            with recorder.stopping():
                try:
                    yield
                finally:
                    for task in tasks:
                        task.cancel()
        finally:
            await asyncio.wait(tasks)
            await courier.finish()


def _report(task: asyncio.Task[None]) -> None:
    if not task.cancelled():
        log.error("This is a fault in Baton's journal. Serving goes on.", exc_info=task.exception())
