"""A node's two listeners: the OpenAI routes on TCP, and those and the control routes on a Unix socket."""

import asyncio
import contextlib
import errno
import ipaddress
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from baton_agent.api.caller import ADMIN, identified
from baton_agent.api.control import create_control_app
from baton_agent.api.door import with_door
from baton_agent.api.files import FileApi
from baton_agent.api.fine_tuning import FineTuningApi
from baton_agent.api.guard import RequireKey
from baton_agent.api.openai import create_app
from baton_agent.console.routes import with_console
from baton_agent.diagnostics import metrics
from baton_agent.documents.files import Files
from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address, advertised, local_hosts
from baton_agent.node.agent import Agent
from baton_agent.node.folder import StateFolder, socket_address
from baton_agent.training.calls import Desk

# Longer than clients keep an idle connection, so that they never send on one that is just being closed.
KEEP_ALIVE_S = 120
# Streams have been given their error by the time a listener stops. This is for clients that do not read it.
FAREWELL_S = 3

_REMEDIES = {
    errno.EADDRINUSE: "Stop the program that has that port, or choose another with --listen.",
    errno.EACCES: "Choose a port above 1023 with --listen.",
}


def listen(address: str) -> socket.socket:
    """A listening socket for HOST:PORT. Port 0 is any free one."""
    wanted = Address.parse(address)
    try:
        found = socket.getaddrinfo(wanted.host, wanted.port, type=socket.SOCK_STREAM)
        # A name with both kinds of address gets IPv4, which every client tries.
        family, *_, place = min(found, key=lambda entry: entry[0])
        both = place[0] == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(place, family=family, dualstack_ipv6=both)
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "Give --listen an address of this machine.")
        cause = str(error.strerror).partition(" (while")[0]
        raise BatonError(f"Cannot listen on {address}: {cause}. {remedy}") from error
    # Connections inherit this. Without it, a token can wait 40 ms for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, tls: ssl.SSLContext | None = None) -> str:
    """One that a client can use. 0.0.0.0 is no host's address, and is in no certificate."""
    address, *_ = advertised(Address(*listener.getsockname()[:2]), local_hosts())
    return f"{'https' if tls else 'http'}://{address}"


def operators_tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        if key:
            raise BatonError("--tls-key needs --tls-cert.")
        return None
    for path in filter(None, (certificate, key)):
        path.stat()  # OpenSSL would not say which file is missing
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise BatonError(
            f"Cannot use the certificate {certificate} ({error.reason or error.strerror}). --tls-cert and --tls-key "
            "must be PEM files that belong together, and the key must have no passphrase."
        ) from None
    return context


@contextlib.asynccontextmanager
async def serving(
    agent: Agent, state: StateFolder, listener: socket.socket, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    """For the process that has claimed `state`. Requests still in flight at the end get an error that says so."""
    keys = agent.keys
    files = Files(agent.cluster, state, keys.is_revoked) if keys else None
    openai = create_app(agent.router, FileApi(files) if files else None)
    if files:
        openai.include_router(FineTuningApi(Desk(agent.cluster), files).routes())
    openai.include_router(metrics.routes(agent.cluster))
    control: ASGIApp
    if keys:
        control = create_control_app(agent, keys, identified(openai, ADMIN), url_of(listener, tls))
        public = RequireKey(with_console(openai, control), keys)
    else:
        control = public = RequireKey(openai, None)
    with _control_listener(state) as control_listener:
        outer, inner = _Server(http_settings(with_door(public, agent.drain), tls)), _Server(http_settings(control))
        tasks = [asyncio.create_task(outer.serve([listener])), asyncio.create_task(inner.serve([control_listener]))]
        hanging_up = asyncio.create_task(_hang_up_when_draining(agent, outer))
        try:
            yield
        finally:
            hanging_up.cancel()
            agent.router.stop()
            outer.should_exit = inner.should_exit = True
            await asyncio.gather(*tasks)


async def _hang_up_when_draining(agent: Agent, server: uvicorn.Server) -> None:
    """Each connection ends after its response, so that a client behind a balancer of TCP connects anew, elsewhere."""
    await agent.cluster.changes.until(lambda: agent.router.draining)
    for connection in list(server.server_state.connections):
        connection.shutdown()


@contextlib.contextmanager
def _control_listener(state: StateFolder) -> Iterator[socket.socket]:
    state.control_socket.unlink(missing_ok=True)  # left by an agent that was killed
    with socket_address(state.control_socket) as address, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        state.control_socket.chmod(0o600)  # it asks for no key
        listener.listen()
        try:
            yield listener
        finally:
            state.control_socket.unlink(missing_ok=True)


def http_settings(app: ASGIApp, tls: ssl.SSLContext | None = None) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        ssl_context_factory=(lambda *_: tls) if tls else None,
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=FAREWELL_S,
    )


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the node's, which has two servers and its workers to stop."""
        yield
