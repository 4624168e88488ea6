"""`baton relay`."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from baton_agent.mesh.addresses import Address
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.settings import Settings
from baton_agent.node.folder import StateFolder
from baton_agent.service import account, notify


def relay(
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where to listen, on UDP. Default: as last time, or the invite's port."),
    ] = None,
    join: Annotated[
        str | None, typer.Option(metavar="INVITE", help="From `baton invite --relay`. Needed only the first time.")
    ] = None,
) -> None:
    """Carry traffic between nodes that cannot reach each other. The relay cannot read it."""
    settings = Settings(listen=None if listen is None else Address.parse(listen), invite=join, is_relay=True)
    logging.basicConfig(format="%(asctime)s %(message)s")
    folder = StateFolder.locate()
    account.give_up_root()
    with folder.claim(), contextlib.suppress(KeyboardInterrupt, asyncio.CancelledError):
        if join is None:
            asyncio.run(_run(folder.mesh, settings))
        else:
            asyncio.run(Mesh.load(folder.mesh, settings))
            # The session that it joined by can hold the port for 30 s more, and only the end of the program frees it.
            # Starting again also takes the invite off the list of processes.
            invite = {"--join", join, f"--join={join}"}
            os.execv(sys.executable, [argument for argument in sys.orig_argv if argument not in invite])


async def _run(folder: Path, settings: Settings) -> None:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with await Mesh.load(folder, settings) as mesh:
        print(f"Relaying at {mesh.node.endpoints[0]} as {mesh.node.name}.", flush=True)
        notify.ready()
        await mesh.ended()
