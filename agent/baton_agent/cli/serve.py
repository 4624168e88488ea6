"""`baton serve`."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from baton_agent.api import server
from baton_agent.cli.options import Cache, Context, Draft, Parallel, Replicas, Slices, Speculation
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.rollout import showing_rollout
from baton_agent.coordinator import offline, orders
from baton_agent.coordinator.listings import Listings
from baton_agent.coordinator.orders import Order
from baton_agent.coordinator.plan import Wishes
from baton_agent.diagnostics.logs import log_to_standard_error
from baton_agent.diagnostics.recorder import Recorder
from baton_agent.durable import replace_file
from baton_agent.errors import COMPUTE_ONLY, BatonError
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.roster import checked_name
from baton_agent.mesh.settings import Settings
from baton_agent.models import names
from baton_agent.models.importing import import_model
from baton_agent.models.store import Store
from baton_agent.node import housekeeping
from baton_agent.node.agent import Agent
from baton_agent.node.drain import LONGEST_S
from baton_agent.node.folder import StateFolder
from baton_agent.node.supervisor import Policy
from baton_agent.service import account, notify
from baton_agent.service.options import (
    Collector,
    PrintSettings,
    Run,
    SettingsFile,
    blaming,
    checked_by,
    judging_settings,
)
from baton_agent.sizes import parse_bytes
from baton_agent.state import volume
from baton_agent.waiting import race

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class _NothingToServe(BatonError):
    """MODEL failed, on a lone node that has no other."""


def _option(metavar: str, check: Callable[[str], object], meaning: str) -> Any:
    return typer.Option(metavar=metavar, callback=checked_by(check), help=meaning)


def serve(
    command: typer.Context,
    model: Annotated[str | None, typer.Argument(help="A model's name in the store, or a path to import first.")] = None,
    slices: Slices = None,
    context: Context = None,
    parallel: Parallel = None,
    cache: Cache = None,
    draft: Draft = None,
    speculation: Speculation = True,
    replicas: Replicas = None,
    listen: Annotated[str, _option("HOST:PORT", Address.parse, "Where the API listens.")] = "127.0.0.1:8000",
    name: Annotated[str | None, _option("NODE", checked_name, "This node's name. Default: the host's.")] = None,
    memory: Annotated[str | None, _option("8GB", parse_bytes, "The most that all workers may use.")] = None,
    store: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where an empty store is to be. `baton store` moves a full one.")
    ] = None,
    join: Annotated[str | None, typer.Option(metavar="INVITE", help="From `baton invite` on a member.")] = None,
    mesh: Annotated[str | None, _option("HOST:PORT", Address.parse, "Where other nodes connect, on UDP.")] = None,
    advertise: Annotated[
        str | None, _option("HOST:PORT", Address.parse, "How other nodes reach this one, if through a forwarded port.")
    ] = None,
    tls_cert: Annotated[Path | None, _option("FILE", os.stat, "Your own certificate for the API.")] = None,
    tls_key: Annotated[Path | None, _option("FILE", os.stat, "That certificate's key.")] = None,
    collector: Collector = None,
    run: Run = None,
    settings_file: SettingsFile = None,
    print_settings: PrintSettings = False,
) -> None:
    """Run a node until Ctrl-C. It serves all that was deployed before, and MODEL too if that is given."""
    with judging_settings():
        wishes = Wishes(slices, context, parallel, draft, speculation, cache)
        if model is None and (replicas or wishes != Wishes()):
            raise BatonError(
                "--slices, --context, --parallel, --cache, --replicas, --draft and --no-speculation are settings of a "
                "model. Give MODEL too."
            )
        cap_bytes = None if memory is None else parse_bytes(memory)
        mesh_at, advertised = (None if text is None else Address.parse(text) for text in (mesh, advertise))
        settings = Settings(name, mesh_at, advertised, join, api_hosts=(Address.parse(listen).host,))
        tls = server.operators_tls(tls_cert, tls_key)
        state = StateFolder.locate(store)
    log_to_standard_error()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that an import cleans up after itself
    with state.claim(), Recorder.running(state, settings, collector, run) as recorder, recorder.logging():
        volume.require(state.root)
        if join is not None:  # only now, so that a collector hears of a damaged one
            with judging_settings(), blaming(command, "BATON_JOIN", join):
                recorder.check_invite(join)
        with server.listen(listen) as listener:
            is_alone = join is None and offline.is_alone(state)
            with judging_settings():
                order = (
                    None
                    if model is None
                    else _prepare(state, Order(model, wishes, replicas), cap_bytes, is_alone=is_alone)
                )
            account.give_up_root()
            with judging_settings(_NothingToServe):
                running = Agent.running(state, settings, Policy(), cap_bytes, recorder)
                asyncio.run(_run(running, state, listener, tls, order))


def _prepare(state: StateFolder, order: Order, cap_bytes: int | None, *, is_alone: bool) -> Order:
    """Imports MODEL if it is a path. A stored name comes before a file of that name, which `./NAME` still reaches."""
    store, model = Store(state.models), order.name
    is_name = not model or store.find(model) or (names.is_valid(model) and not Path(model).exists())
    if is_name and not is_alone:
        return order  # any member may hold it
    with showing_progress() as progress:
        if is_name:
            stored = store.get(model, progress)
        else:  # every restart comes this way, and the node hashes what is deployed in its own time
            stored = import_model(store, Path(model), progress=progress, trusts_times=True)
    if is_alone:
        # One that cannot fit is refused before any worker starts.
        offline.plan(state, stored, order.wishes, cap_bytes, order.replicas)
    return Order(stored.name, order.wishes, order.replicas)


async def _run(
    running: contextlib.AbstractAsyncContextManager[tuple[Agent, asyncio.Task[None]]],
    state: StateFolder,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    order: Order | None,
) -> None:
    async with running as (agent, life):
        signals = _count_signals()
        mesh = agent.cluster.mesh
        if tls is None and agent.is_member and not server.is_loopback(listener):
            tls = mesh.https_context()
            replace_file(state.authority, mesh.authority_pem.encode())
            mesh.on_renewal(lambda: replace_file(state.authority, mesh.authority_pem.encode()))
            log.info("Clients must trust the cluster's certificate, which is in %s.", state.authority)
        url = server.url_of(listener, tls)
        async with server.serving(agent, state, listener, tls):
            use = "Open it for the console. `baton key` prints the API key."
            use = use if agent.is_member else "As a compute node, it only runs slices."
            log.info("Node %s is listening on %s. %s", mesh.node.name, url, use)
            notify.ready()
            await race(asyncio.shield(life), signals.acquire(), _deploy(agent, order, url), housekeeping.run(state))
            log.info("Stopping. Answers in progress have up to %g s to finish, unless you ask again.", LONGEST_S)
            await race(agent.drain.run(), signals.acquire())


async def _deploy(agent: Agent, order: Order | None, url: str) -> None:
    """Ends only by raising, if the model fails and leaves a lone node with nothing to serve."""
    cluster, event = agent.cluster, {}
    while order:
        try:
            if not agent.is_member:
                raise BatonError(f"{order.name} was not deployed. {COMPUTE_ONLY}")
            with showing_rollout(order.name) as show:
                async for event in orders.follow(cluster, orders.DEPLOY, order):
                    show(event)
            with contextlib.suppress(OSError):
                print(f"{event['ready']} is ready at {url}/v1", flush=True)
        except BatonError as error:
            if absence := cluster.absence(cluster.coordinator):  # as after a power cut, if this node boots first
                log.info("%s will be deployed when the coordinator is back: %s.", order.name, absence)
                await cluster.changes.until(lambda: not cluster.absence(cluster.coordinator))
                continue
            has_work = len(cluster.nodes) > 1 or Listings(cluster).placements()
            if not has_work and not event.get("withdrawn"):
                raise _NothingToServe(error) from error
            log.error("Error: %s\nThe node goes on serving what it served before.", error)
        break
    await asyncio.Future()


def _count_signals() -> asyncio.Semaphore:
    signals = asyncio.Semaphore(0)
    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signals.release)
    return signals
