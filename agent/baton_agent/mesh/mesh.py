"""A node's place in its cluster.

    mesh = await Mesh.load(folder, Settings(invite=line))    # reopens, founds or joins
    mesh.serve("echo", handler)
    async with mesh:                                         # from here on it listens and dials
        async with mesh.open(peer_id, "echo") as stream:
            await stream.send(b"hello")
            print(await stream.receive())
        await mesh.ended()

Only one process may use a folder at a time. Every method is for the event loop's thread.
"""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from enum import StrEnum
from pathlib import Path
from typing import NoReturn, Self

from baton_agent.diagnostics.journal import Journal
from baton_agent.errors import BatonError
from baton_agent.mesh import authority, certificates, joining, succession
from baton_agent.mesh import settings as local
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.channel import Seen
from baton_agent.mesh.credentials import Credentials, Heritage
from baton_agent.mesh.dialer import Dialer
from baton_agent.mesh.keys import is_signed
from baton_agent.mesh.notices import News
from baton_agent.mesh.peer import Peer, Traffic
from baton_agent.mesh.roster import Node, Role, Roster
from baton_agent.mesh.settings import Settings
from baton_agent.mesh.streams import Priority, Stream, StreamError, Streams
from baton_agent.mesh.switchboard import Switchboard
from baton_agent.mesh.upkeep import RENEW, Upkeep
from baton_agent.waiting import cancel_all

log = logging.getLogger(__name__)

INVITE_S = authority.DAY_S
LARGEST_DATAGRAM_BYTES = 16 << 10

type Handler = Callable[[Stream], Awaitable[None]]


class Route(StrEnum):
    DIRECT = "direct"
    RELAYED = "relayed"
    NONE = "none"


class Mesh:
    def __init__(
        self, folder: Path, state: Credentials, settings: Settings, clock: Callable[[], float], journal: Journal
    ) -> None:
        self.journal = journal
        self._settings = settings
        self._clock = clock
        self._board = Switchboard(folder, state, clock, self._deliver, self._dispatch)
        self._dialer = Dialer(self._board, settings.relays, journal)
        self._services: dict[str, tuple[Handler, Collection[Role]]] = {}
        self._listeners: list[Callable[[Node, bytes], None]] = []
        self._tasks: dict[asyncio.Task[None], str | None] = {}  # with the service of each
        self._upkeep = Upkeep(self._board, self._dialer, settings)
        self._own_streams = Streams(state.node, self._loop_back, self._dispatch)
        self._own_opened = Seen()
        self.serve(RENEW, self._upkeep.certify, tuple(Role))

    @classmethod
    async def load(
        cls, folder: Path, settings: Settings, clock: Callable[[], float] = time.time, journal: Journal | None = None
    ) -> Self:
        """Joins by the invite if there is one to use, reopens what the folder holds, or else founds a cluster."""
        journal = journal or Journal()
        mesh = cls(folder, await joining.enrol(folder, settings, clock, journal), settings, clock, journal)
        journal.node, journal.name = mesh.node.id, mesh.node.name
        if mesh.is_coordinator:
            await mesh._upkeep.renew()
        return mesh

    async def __aenter__(self) -> Self:
        await self._dialer.adjust(at_once=True)
        self._spawn(self._upkeep.run())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._board.end(f"{self.node.name} is stopping")
        await cancel_all(self._tasks)
        await self._board.transport.close()

    async def ended(self) -> NoReturn:
        """Raises `BatonError` when this node must stop: it was revoked, or it is a copy of another."""
        await self._board.ended.wait()
        raise BatonError(self._board.ending)

    # The roster

    @property
    def node(self) -> Node:
        return self._board.state.node

    @property
    def roster(self) -> Roster:
        return self._board.state.roster

    @property
    def news(self) -> News:
        return self._board.state.news

    @property
    def is_coordinator(self) -> bool:
        return self.roster.coordinator == self.node.id

    def on_roster(self, watcher: Callable[[Roster], None]) -> None:
        self._board.watchers.append(watcher)

    def offer(self, news: News) -> bool:
        """Takes up what another node knows, and says whether any was new. Peers also pass it on by themselves."""
        return self._board.offer(news)

    def sign(self, payload: bytes) -> bytes:
        """For the coordinator only. The signature is good for as long as its reign lasts."""
        authority.held(state := self._board.state)
        return bytes.fromhex(self.roster.cluster) + state.key.sign("entry", self._in_reign(payload))

    def verify(self, payload: bytes, signature: bytes) -> bool:
        coordinator, proof = self.roster.get(self.roster.coordinator), signature[len(self.roster.cluster) // 2 :]
        if not (coordinator and self.is_marked(signature)):
            return False
        return is_signed(coordinator.key, "entry", self._in_reign(payload), proof)

    def is_marked(self, signature: bytes) -> bool:
        """Whether it claims to be from this cluster, in any reign. That proves nothing."""
        return signature.startswith(bytes.fromhex(self.roster.cluster))

    async def invite(
        self,
        role: Role = Role.MEMBER,
        relay: Address | None = None,
        lifetime_s: float = INVITE_S,
        asker: Node | None = None,
    ) -> str:
        """For the coordinator only, which starts listening if it was not. `relay` makes it a relay's invite.

        Here and below, `asker` is the member that gave the order, if another did. It may be revoked, unknown to us.
        """
        authority.held(self._board.state)
        if relay:
            role, relay = Role.RELAY, local.dialable(relay)
        elif role is Role.RELAY:
            raise BatonError("A relay's invite needs its address: run `baton invite --relay HOST:PORT`.")
        if self._board.state.listener is None:
            listener = local.default_listener([relay] if relay else self._settings.relays)
            self._board.commit(self._board.state.but(listener=listener))
        await self._upkeep.renew()
        expires_s = int(self._clock() + lifetime_s)
        asker_id = (asker or self.node).id
        state, invite = authority.invite(self._board.state, role, relay, expires_s, self._settings.relays, asker_id)
        self._board.commit(state)
        await self._dialer.adjust()
        return invite.line()

    def revoke(self, name: str, asker: Node | None = None) -> None:
        """By name or id. For the coordinator only."""
        self._board.commit(authority.revoke(self._board.state, name, (asker or self.node).id, self._clock()))

    def withdraw(self, ticket_id: str, asker: Node | None = None) -> None:
        """An invite, by the id of its key, and any node that used it. For the coordinator only."""
        self._board.commit(authority.withdraw(self._board.state, ticket_id, (asker or self.node).id, self._clock()))

    # Succession

    @property
    def heritage(self) -> Heritage | None:
        """A member's copy. The coordinator makes one of the present."""
        if held := self._board.state.authority:
            return Heritage(authority=held, reign=self.roster.reign, made_s=self._clock())
        return self._board.state.heritage

    def inherit(self, heritage: Heritage) -> None:
        if not self.is_coordinator:
            self._board.commit(self._board.state.but(heritage=heritage))

    def promote(self, followers: int) -> None:
        """One write makes this node the coordinator. The caller has made sure that the last one is gone."""
        self._board.commit(succession.promoted(self._board.state, followers))

    # Traffic

    def send(self, peer: str, datagram: bytes) -> None:
        """At top priority, at most once, and perhaps not at all."""
        if len(datagram) > LARGEST_DATAGRAM_BYTES:
            raise ValueError(f"A datagram holds at most {LARGEST_DATAGRAM_BYTES} bytes")
        if known := self._board.peers.get(peer):
            known.send(datagram)

    def on_datagram(self, listener: Callable[[Node, bytes], None]) -> None:
        self._listeners.append(listener)

    def open(self, peer: str, service: str, priority: Priority = Priority.NORMAL) -> Stream:
        """A stream to any node, this one too. It costs no round trip, so a refusal comes as the stream's failure."""
        if peer == self.node.id:
            return self._own_streams.open(service, priority)
        return self._peer(peer).open(service, priority)

    def serve(self, service: str, handler: Handler, roles: Collection[Role] = (Role.MEMBER,)) -> None:
        """Each stream gets a task. It closes when the handler returns, and aborts with whatever the handler raises."""
        self._services[service] = (handler, roles)

    @contextlib.contextmanager
    def serving_until(self, stack: contextlib.ExitStack) -> Iterator[None]:
        """The services that begin in this block, which must not await, end with `stack`. So do their streams."""
        before = set(self._services)
        yield
        stack.callback(self._end_services, self._services.keys() - before)

    def drop(self, peer: str, reason: str) -> None:
        """Fails every stream with the peer, at both ends. New ones can still be opened."""
        if known := self._board.peers.get(peer):
            known.streams.fail(reason, tell=True)

    def path(self, peer: str) -> Route:
        return self._path(peer, self._board.transport.neighbours())

    def paths(self) -> dict[str, Route]:
        neighbours = self._board.transport.neighbours()
        return {peer: self._path(peer, neighbours) for peer in self._board.peers}

    def traffic(self) -> dict[str, Traffic]:
        return {identifier: peer.traffic for identifier, peer in self._board.peers.items()}

    def problems(self) -> list[str]:
        """In words, for `status`: wrong clocks, other protocol versions, a failing renewal, why there is no link."""
        of_peers = [peer.problem for peer in self._board.peers.values()]
        return [problem for problem in (*self._upkeep.problems.values(), *of_peers) if problem]

    async def diagnose(self) -> list[str]:
        """What answers at each address that this node dials. It takes a few seconds."""
        return await self._dialer.diagnose()

    # HTTPS

    def https_context(self) -> ssl.SSLContext:
        """A server's context for this node's addresses and host name, which follows each renewal. For members only."""
        return self._upkeep.https_context()

    @property
    def authority_pem(self) -> str:
        """What the API's clients must trust."""
        return certificates.certificate_pem(self._board.state.grant.api_authority).decode()

    def on_renewal(self, watcher: Callable[[], None]) -> None:
        self._upkeep.watchers.append(watcher)

    def _end_services(self, services: Collection[str]) -> None:
        for service in services:
            del self._services[service]
        for task, served in self._tasks.items():
            if served in services:
                task.cancel()

    def _path(self, peer: str, neighbours: Collection[str | None]) -> Route:
        if peer not in self._board.peers or not self._board.transport.reaches(peer):
            return Route.NONE
        return Route.DIRECT if peer in neighbours else Route.RELAYED

    def _peer(self, identifier: str) -> Peer:
        if known := self._board.peers.get(identifier):
            return known
        if revocation := self.roster.revocation(identifier):
            raise StreamError(revocation.node, f"{revocation.node.name} was revoked", there=False)
        raise BatonError(self._board.ending or f"No other node of this cluster has the id {identifier}.")

    def _loop_back(self, lane: int, frame: bytes) -> None:
        asyncio.get_running_loop().call_soon(self._own_streams.receive, frame, self._own_opened)

    def _deliver(self, sender: Node, datagram: bytes) -> None:
        for listener in self._listeners:
            asyncio.get_running_loop().call_soon(listener, sender, datagram)

    def _dispatch(self, stream: Stream, service: str) -> None:
        handler, roles = self._services.get(service, (None, ()))
        if handler is None:
            stream.abort(f"no service named {service[:100]!r} runs there")
        elif stream.peer.role not in roles:
            stream.abort(f"{stream.peer.name} is a {stream.peer.role} node, which may not use {service!r}")
        else:
            self._spawn(_attend(handler, stream, service), service)

    def _in_reign(self, payload: bytes) -> bytes:
        return "{} {} {}\n".format(*self.roster.reign).encode() + payload

    def _spawn(self, work: Coroutine[None, None, None], service: str | None = None) -> None:
        task = asyncio.create_task(work)
        self._tasks[task] = service
        task.add_done_callback(self._tasks.pop)


async def _attend(handler: Handler, stream: Stream, service: str) -> None:
    try:
        async with stream:
            await handler(stream)
    except BatonError as error:
        log.debug("%s for %s: %s", service, stream.peer.name, error)
    except Exception:
        log.exception("%s failed for %s", service, stream.peer.name)
