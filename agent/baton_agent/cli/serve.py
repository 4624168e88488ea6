"""`baton serve`."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from baton_agent.api import server
from baton_agent.cli.options import Context, Parallel, Slices
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.rollout import showing_rollout, summary
from baton_agent.cli.terminal import printable
from baton_agent.coordinator import reports
from baton_agent.coordinator.coordinator import Coordinator, Rollout
from baton_agent.coordinator.placement import Wishes
from baton_agent.errors import BatonError
from baton_agent.models import names
from baton_agent.models.files import Progress
from baton_agent.models.importing import import_model
from baton_agent.models.store import Store, StoredModel
from baton_agent.node.folder import StateFolder
from baton_agent.node.supervisor import Policy
from baton_agent.sizes import parse_bytes

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(
    model: Annotated[str | None, typer.Argument(help="A name in the store, or a path to import first.")] = None,
    slices: Slices = None,
    context: Context = None,
    parallel: Parallel = None,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the API listens.")] = "127.0.0.1:8000",
    name: Annotated[str | None, typer.Option(metavar="NODE", help="This node's name. Default: the host's.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="8GB", help="The most that all workers may use.")] = None,
) -> None:
    """Run a node until Ctrl-C. It serves all that was deployed before, and MODEL too if that is given."""
    wishes = Wishes(slices, context, parallel)
    if model is None and wishes != Wishes():
        raise BatonError("--slices, --context and --parallel are settings of a model. Give MODEL too.")
    cap_bytes = None if memory is None else parse_bytes(memory)
    state = StateFolder.locate()
    _log_to_standard_error()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that an import cleans up after itself
    with state.claim(), server.listen(listen) as listener:
        coordinator = Coordinator(state, Policy(), cap_bytes)
        with showing_progress() as progress:
            coordinator.restore(progress)
            stored = None if model is None else _find(Store(state.models), model, progress)
        if stored:
            coordinator.plan(stored, wishes)  # one that cannot fit is refused before any worker starts
        node = printable(name or socket.gethostname())
        asyncio.run(_run(coordinator, state, listener, node, stored, wishes))


def _find(store: Store, model: str, progress: Progress) -> StoredModel:
    """A stored name comes before a file of the same name, which `./NAME` still reaches."""
    if not model or store.find(model) or (names.is_valid(model) and not Path(model).exists()):
        return store.get(model, progress)
    return import_model(store, Path(model), progress=progress)


async def _run(
    coordinator: Coordinator,
    state: StateFolder,
    listener: socket.socket,
    node: str,
    model: StoredModel | None,
    wishes: Wishes,
) -> None:
    stopping = _stop_on_signal()
    url = server.url_of(listener)
    async with server.serving(coordinator, state, listener, node):
        log.info("Node %s is listening on %s. `baton key` prints the API key.", node, url)
        for deployment in coordinator.deployed():
            if deployment.wanted and deployment.blueprint and not (model and model.name == deployment.name):
                log.info("Resuming %s", summary(reports.plan(deployment.blueprint)))
        if model:
            following = asyncio.create_task(_follow(coordinator, coordinator.deploy(model.name, wishes), url))
            await asyncio.wait([following, stopping], return_when=asyncio.FIRST_COMPLETED)
            if following.done():
                following.result()
        await stopping
        log.info("Stopping.")


async def _follow(coordinator: Coordinator, rollout: Rollout, url: str) -> None:
    """Raises if the model fails and leaves the node with nothing to serve."""
    try:
        with showing_rollout(rollout.name) as show:
            async for event in reports.progress(rollout):
                show(event)
    except BatonError as error:
        if rollout.withdrawn:
            return
        if not any(deployment.wanted for deployment in coordinator.deployed()):
            raise
        log.error("Error: %s\nThe node goes on serving what it served before.", error)
    else:
        with contextlib.suppress(OSError):
            print(f"{rollout.name} is ready at {url}/v1", flush=True)


def _stop_on_signal() -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    stopping: asyncio.Future[None] = loop.create_future()

    def stop() -> None:
        if not stopping.done():
            stopping.set_result(None)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop)
    return stopping


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because a progress bar stands in for it. It may lead to a full disk or a closed pipe.
        with contextlib.suppress(OSError):
            print(printable(self.format(record)), file=sys.stderr, flush=True)


def _log_to_standard_error() -> None:
    logging.basicConfig(handlers=[_Terminal()], format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("baton_agent").setLevel(logging.INFO)
