"""How a node comes by its credentials: from its folder, by founding a cluster, or by an invite."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from baton_agent.diagnostics.events import Dialed, JoinFailed
from baton_agent.diagnostics.journal import Journal
from baton_agent.durable import replace_file
from baton_agent.errors import BatonError
from baton_agent.mesh import authority, credentials, notices
from baton_agent.mesh import settings as local
from baton_agent.mesh.addresses import WILDCARD, Address
from baton_agent.mesh.credentials import Credentials
from baton_agent.mesh.invites import Invite
from baton_agent.mesh.keys import KEY_BYTES, Key, node_id
from baton_agent.mesh.notices import Grant, Join, Renewal, Verdict
from baton_agent.mesh.roster import Role, Roster
from baton_agent.mesh.settings import Settings
from baton_agent.mesh.transport import Pass, Stranger, Transport, Unanswered, Unresolved, until_free

VERDICT_S = 20.0
_REPEAT_S = 0.25
_PENDING_KEY = "joining.key"


@dataclass(frozen=True)
class Prospect:
    """Who a node will be once it has enrolled, so that a failure to do so can be told as that node's."""

    key: Key
    name: str
    cluster: str


def prospect(folder: Path, settings: Settings) -> Prospect:
    """It never fails: `enrol` will say what is wrong."""
    stored = invite = None
    with contextlib.suppress(BatonError, OSError):
        stored = credentials.load(folder)
        invite = None if settings.invite is None else Invite.parse(settings.invite)
        if stored and invite and _gives_way(stored, invite, folder):
            stored = None
    if stored:
        return Prospect(stored.key, settings.name or stored.node.name, stored.roster.cluster)
    try:
        key = _pending_key(folder)
    except OSError:
        key = Key.generate()
    return Prospect(key, _first_name(settings), invite.cluster if invite else key.id)


async def enrol(folder: Path, settings: Settings, clock: Callable[[], float], journal: Journal) -> Credentials:
    """What the folder held is replaced only once a join has succeeded."""
    stored = credentials.load(folder)
    invite = None if settings.invite is None else Invite.parse(settings.invite)
    if invite and (stored is None or _gives_way(stored, invite, folder)):
        try:
            state = await _join(folder, settings, invite, clock, journal)
        except BatonError as error:
            journal.record(JoinFailed(str(error)))
            raise
    elif stored:
        state = _reopen(stored, settings, folder)
    elif settings.is_relay:
        raise BatonError("A new relay needs --join INVITE. Run `baton invite --relay HOST:PORT` on a member for one.")
    else:
        key, listener = _pending_key(folder), local.listener(settings.listen, None)
        claim = local.claim(key, _first_name(settings), listener, settings.advertise, settings.api_hosts)
        state = authority.found(key, Renewal(claim=claim, clock_s=clock()), listener, settings.advertise)
    credentials.save(folder, state)
    (folder / _PENDING_KEY).unlink(missing_ok=True)
    return state


def _gives_way(stored: Credentials, invite: Invite, folder: Path) -> bool:
    """A service's command line keeps its --join for ever, so an invite to the node's own cluster is ignored."""
    if stored.link_authority == invite.authority:
        return stored.revoked
    if stored.revoked or len(stored.roster.nodes) == 1:
        return True
    raise BatonError(
        f"The invite is for another cluster than the one that {stored.node.name} belongs to. "
        f"Set BATON_STATE to a new folder, or delete {folder} to leave the old cluster."
    )


def _reopen(stored: Credentials, settings: Settings, folder: Path) -> Credentials:
    if stored.revoked:
        raise BatonError(authority.REVOKED)
    if (stored.node.role is Role.RELAY) != settings.is_relay:
        kind, command = ("node", "serve") if settings.is_relay else ("relay", "relay")
        raise BatonError(f"{folder} belongs to a {kind}. Run `baton {command}`, or set BATON_STATE to another folder.")
    holder = stored.roster.named(settings.name) if settings.name else None
    if holder and holder.id != stored.key.id:
        raise BatonError(f"The cluster already has a node named {holder.name}. Give another --name.")
    listener = local.listener(settings.listen, stored.listener)
    return stored.but(listener=listener, advertise=settings.advertise or stored.advertise)


def _first_name(settings: Settings) -> str:
    return settings.name or ("relay" if settings.is_relay else local.default_name())


async def _join(
    folder: Path, settings: Settings, invite: Invite, clock: Callable[[], float], journal: Journal
) -> Credentials:
    if settings.is_relay and not invite.relay:
        raise BatonError("That invite is for a node. Run `baton invite --relay HOST:PORT` on a member for a relay's.")
    if invite.relay and not settings.is_relay:
        raise BatonError("That invite is for a relay. Give it to `baton relay`, or run `baton invite` for a node's.")
    doors = tuple(dict.fromkeys((*invite.endpoints, *settings.relays)))
    asked = settings.listen or (invite.relay and Address(WILDCARD, invite.relay.port))
    listener = local.listener(asked, None) or local.default_listener(doors)
    key, advertise = _pending_key(folder), invite.relay or settings.advertise
    request = Join(
        claim=local.claim(key, _first_name(settings), listener, advertise, settings.api_hosts),
        clock_s=clock(),
        protocol=notices.PROTOCOL,
        attempt=secrets.token_bytes(16),
        seed=invite.seed,
        any_name=settings.name is None,
    )
    petition = _Petition(key, invite, request, journal, settings.relays)
    grant = await petition.run(doors, listener.address if invite.relay else None)
    if invite.relay:
        await until_free(listener.address)
    state = Credentials(
        seed=key.seed,
        link_authority=invite.authority,
        claim=request.claim,
        grant=grant,
        deeds=Roster.read(grant.roster).deeds,
        listener=listener,
        advertise=advertise,
    )
    return state.but(claim=request.claim.but(name=state.node.name))


def _pending_key(folder: Path) -> Key:
    """Stored first, so that a node whose grant was lost can ask again as itself."""
    path = folder / _PENDING_KEY
    if not path.exists() or path.stat().st_size != KEY_BYTES:
        replace_file(path, Key.generate().seed)
    return Key(path.read_bytes())


class _Petition:
    """Asks the coordinator through every door at once."""

    def __init__(self, key: Key, invite: Invite, request: Join, journal: Journal, relays: tuple[Address, ...]) -> None:
        self._journal = journal
        self._relays = relays
        self._key = key
        self._invite = invite
        self._request = request
        self._pass = Pass(invite.authority, invite.certificate, Key(invite.seed))
        self._verdict: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()

    async def run(self, doors: tuple[Address, ...], listen: Address | None) -> Grant:
        attempts = [asyncio.create_task(self._ask(door, listens=False)) for door in doors]
        if listen:
            attempts.append(asyncio.create_task(self._ask(listen, listens=True)))
        ended = asyncio.gather(*attempts, return_exceptions=True)
        try:
            either: list[asyncio.Future[Verdict] | asyncio.Future[list[BaseException | None]]] = [self._verdict, ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for attempt in attempts:
                attempt.cancel()
            failures = await ended
        if not self._verdict.done():
            raise self._explain(failures)
        verdict = self._verdict.result()
        if verdict.grant is None:
            raise BatonError(verdict.refusal)
        return verdict.grant

    async def _ask(self, address: Address, *, listens: bool) -> None:
        """Ends only by raising why no verdict came."""
        async with contextlib.AsyncExitStack() as stack:
            transport = Transport(self._key.id, self._hear)
            stack.push_async_callback(transport.close)
            await (transport.open(self._pass, address, ()) if listens else self._knock(transport, address))
            packet = notices.seal(self._request, self._key, self._invite.coordinator)
            for _ in range(int(VERDICT_S / _REPEAT_S)):
                transport.reply(node_id(self._invite.coordinator), packet)
                await asyncio.sleep(_REPEAT_S)
        if listens:
            raise Unanswered(f"no member dialled {self._invite.relay}")
        raise Unanswered(f"{address} answered, but the coordinator was not to be reached through it")

    async def _knock(self, transport: Transport, address: Address) -> None:
        is_relay = address in self._relays
        self._journal.record(Dialed(str(address), "dialing", is_relay))
        try:
            await transport.knock(self._pass, address)
        except BatonError as error:
            outcome: Final = "unresolved" if isinstance(error, Unresolved) else "failed"
            self._journal.record(Dialed(str(address), outcome, is_relay, str(error)))
            raise
        self._journal.record(Dialed(str(address), "answered", is_relay))

    def _hear(self, packet: bytes) -> None:
        match notices.unseal(packet, self._key):
            case self._invite.coordinator, Verdict(attempt=self._request.attempt) as verdict:
                if not self._verdict.done():
                    self._verdict.set_result(verdict)

    def _explain(self, failures: list[BaseException | None]) -> BaseException:
        for failure in failures:
            if failure and not isinstance(failure, Stranger | Unanswered):
                return failure
        tried = "; ".join(map(str, failures))
        if any(isinstance(failure, Stranger) for failure in failures):
            return BatonError(
                f"The invite is not accepted where it points: {tried}. "
                "Run `baton invite` on a member of the cluster that you mean to join."
            )
        late = self._request.clock_s > self._invite.expires_s
        note = f" By this machine's clock, the invite expired at {authority.moment(self._invite.expires_s)}." * late
        return BatonError(
            f"Could not reach the cluster: {tried}. Check that its coordinator is running and that UDP can pass to "
            "those ports. Machines behind NAT need `baton relay`. An invite from before a `baton promote` no longer "
            f"works.{note}"
        )
