"""`baton collector`."""

import asyncio
import contextlib
import logging
import signal
import socket
from typing import Annotated

import typer
import uvicorn

from baton_agent.api import server
from baton_agent.cli.terminal import say
from baton_agent.diagnostics.echo import Echo
from baton_agent.diagnostics.standalone.access import Access
from baton_agent.diagnostics.standalone.server import create_app, identity
from baton_agent.diagnostics.store import Room, Store
from baton_agent.errors import BatonError
from baton_agent.mesh import addresses
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.settings import dialable
from baton_agent.node.folder import StateFolder
from baton_agent.service import account, notify

_MOST_CONNECTIONS = 900  # within the usual limit on open files
_TRIES_FOR_A_FREE_PORT = 10


def collector(
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where to listen, on TCP and UDP.")] = "0.0.0.0:7448",
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="How nodes reach this machine, if by another address.")
    ] = None,
) -> None:
    """Collect nodes' events and logs until Ctrl-C. It belongs to no cluster, so it hears nodes that cannot join."""
    public = None if advertise is None else dialable(Address.parse(advertise))
    state = StateFolder.locate()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(state.claim())
        except BatonError:
            raise BatonError(f"{state.root} is in use. Set BATON_STATE to another folder for the collector.") from None
        stream, datagrams = map(stack.enter_context, _listen(listen))
        account.give_up_root()
        key, tls = identity(state.collected)
        bound = Address(Address.parse(listen).host, stream.getsockname()[1])
        public = public or addresses.advertised(bound, addresses.local_hosts())[0]
        say(f"Collecting at {bound}, into {state.collected}. Both addresses are secrets.")
        say("Give the first to `baton serve` and `relay`, and the second to `baton events`, `logs` and `bundle`.")
        print(f"BATON_COLLECTOR={Access.granted(key, 'send', public).line()}")
        print(f"BATON_COLLECTOR_READ={Access.granted(key, 'read', public).line()}", flush=True)
        logging.basicConfig(format="%(asctime)s %(message)s", level=logging.ERROR)
        config = server.http_settings(create_app(key, Store(state.collected, Room())), tls)
        config.limit_concurrency, config.timeout_graceful_shutdown = _MOST_CONNECTIONS, 1
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # uvicorn raises it again once it has stopped
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(_run(uvicorn.Server(config), stream, datagrams))


def _listen(address: str, tries: int = _TRIES_FOR_A_FREE_PORT) -> tuple[socket.socket, socket.socket]:
    """The same port for TCP and for UDP."""
    stream = server.listen(address)
    datagrams = socket.socket(stream.family, socket.SOCK_DGRAM)
    try:
        datagrams.bind(stream.getsockname())
    except OSError as error:
        stream.close()
        datagrams.close()
        if tries and not Address.parse(address).port:
            return _listen(address, tries - 1)
        raise BatonError(f"Cannot listen on UDP at {address}: {error.strerror}. Choose another port.") from error
    return stream, datagrams


async def _run(http: uvicorn.Server, stream: socket.socket, datagrams: socket.socket) -> None:
    transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(Echo, sock=datagrams)
    with contextlib.closing(transport):
        notify.ready()
        await http.serve([stream])
