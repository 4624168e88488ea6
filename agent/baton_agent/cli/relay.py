"""`baton relay`."""

import asyncio
import contextlib
import os
import signal
import sys
from typing import Annotated

import typer

from baton_agent.diagnostics.attachment import attached
from baton_agent.diagnostics.events import NodeStopped
from baton_agent.diagnostics.logs import log_to_standard_error
from baton_agent.diagnostics.recorder import Recorder
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.settings import Settings
from baton_agent.node.folder import StateFolder
from baton_agent.service import account, notify
from baton_agent.service.options import Collector, Run, checked_run


def relay(
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where to listen, on UDP. Default: as last time, or the invite's port."),
    ] = None,
    join: Annotated[
        str | None, typer.Option(metavar="INVITE", help="From `baton invite --relay`. Needed only the first time.")
    ] = None,
    collector: Collector = None,
    run: Run = None,
) -> None:
    """Carry traffic between nodes that cannot reach each other. The relay cannot read it."""
    settings = Settings(listen=None if listen is None else Address.parse(listen), invite=join, is_relay=True)
    collector = collector or os.environ.get("BATON_COLLECTOR") or None
    if run := run or os.environ.get("BATON_RUN") or None:
        checked_run(run)
    log_to_standard_error()
    folder = StateFolder.locate()
    account.give_up_root()
    with folder.claim(), contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError):
        with Recorder.running(folder, settings, collector, run) as recorder, recorder.logging():
            if join is None:
                asyncio.run(_run(folder, settings, recorder))
            else:
                recorder.check_invite(join)
                asyncio.run(Mesh.load(folder.mesh, settings, journal=recorder.journal))
                recorder.stop(NodeStopped(True, "it has joined, and starts again without its invite"))
        if join is not None:
            # The session that it joined by can hold the port for 30 s more, and only the end of the program frees it.
            # Starting again also takes the invite off the list of processes.
            invite = {"--join", join, f"--join={join}"}
            os.execv(sys.executable, [argument for argument in sys.orig_argv if argument not in invite])


async def _run(folder: StateFolder, settings: Settings, recorder: Recorder) -> None:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    mesh = await Mesh.load(folder.mesh, settings, journal=recorder.journal)
    async with attached(recorder, mesh, None, folder):
        print(f"Relaying at {mesh.node.endpoints[0]} as {mesh.node.name}.", flush=True)
        notify.ready()
        await mesh.ended()
