"""What a node does by itself: it renews its certificates, follows its addresses, and notices what is wrong."""

import asyncio
import logging
import ssl
import time
from collections.abc import Awaitable, Callable

from baton_agent.durable import replace_file
from baton_agent.errors import BatonError
from baton_agent.mesh import authority, certificates
from baton_agent.mesh import settings as local
from baton_agent.mesh.dialer import Dialer
from baton_agent.mesh.notices import Grant, News, Renewal
from baton_agent.mesh.settings import Settings
from baton_agent.mesh.streams import Priority, Stream
from baton_agent.mesh.switchboard import Switchboard

log = logging.getLogger(__name__)

RENEW = "mesh/renew"
EVERY_S = 2.0
_RENEW_WITHIN_S = authority.API_CERTIFICATE_S * 2 / 3
_RENEWAL_TIMEOUT_S = 20.0
_ALONE_S = 10.0
_DIAGNOSE_EVERY_S = 120.0


class Upkeep:
    def __init__(self, board: Switchboard, dialer: Dialer, settings: Settings) -> None:
        self._board = board
        self._dialer = dialer
        self._settings = settings
        self._https: ssl.SSLContext | None = None
        self._diagnose_s = time.monotonic() + _ALONE_S
        self._diagnosis = ""
        self.watchers: list[Callable[[], None]] = []
        self.problems: dict[str, str] = {}
        """By the chore that last failed with it."""

    async def run(self) -> None:
        chores = (
            self._dialer.adjust,
            self._dialer.announce,
            self._dialer.look_up,
            self.renew,
            self._board.remind_revoked,
            self._board.remind_coordinator,
            self._compare_clocks,
            self._look_for_company,
        )
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._repeat(chore)) for chore in chores]
            await self._board.ended.wait()
            for task in tasks:
                task.cancel()
        # A revoked node or a copy must not go on forwarding for others.
        await self._board.transport.close()

    async def renew(self) -> None:
        """Asks for new certificates and a new roster entry if they are due."""
        board = self._board
        if board.state.authority:
            now_s = board.run.clock()
            board.commit(authority.rolled_over(authority.with_current_relays(board.state, now_s), now_s))
        state = board.state
        name = self._settings.name or state.node.name
        claim = local.claim(state.key, name, state.listener, state.advertise, self._settings.api_hosts)
        if claim == state.claim and claim.endpoints == state.node.endpoints and not self._is_due():
            return
        request = Renewal(claim=claim, clock_s=board.run.clock())
        if state.authority:
            state, grant = authority.certify(state, state.key.id, request, request.clock_s)
        else:
            grant = await self._ask_coordinator(request)
            board.offer(News(signed=grant.roster))
            state = board.state
        board.commit(state.but(claim=claim, grant=grant.but(roster=state.grant.roster)))
        if self._https:
            self.https_context()
        for watcher in self.watchers:
            watcher()

    async def certify(self, stream: Stream) -> None:
        """The coordinator's side of `renew`."""
        request = Renewal.model_validate_json(await stream.receive() or b"")
        authority.held(self._board.state)
        state, grant = authority.certify(self._board.state, stream.peer.id, request, self._board.run.clock())
        self._board.commit(state)
        await stream.send(grant.encode())

    def https_context(self) -> ssl.SSLContext:
        state = self._board.state
        if state.grant.api_certificate is None:
            raise BatonError(f"{state.node.name} is a {state.node.role} node, and only members serve the API.")
        # OpenSSL takes a key only from a file.
        path, key = self._board.folder / "api.pem", certificates.key_pem(certificates.api_key(state.key))
        chain = map(certificates.certificate_pem, (state.grant.api_certificate, *state.grant.api_chain))
        replace_file(path, key + b"".join(chain))
        self._https = self._https or ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._https.load_cert_chain(path)
        return self._https

    async def _repeat(self, chore: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await chore()
                self.problems.pop(chore.__name__, None)
            except (BatonError, OSError) as error:
                if self.problems.get(chore.__name__) != str(error):
                    log.warning("%s", error)
                self.problems[chore.__name__] = str(error)
            except Exception:
                log.exception("The mesh's upkeep failed, and will try again.")
            await asyncio.sleep(EVERY_S)

    @property
    def _coordinator_ahead_s(self) -> float:
        coordinator = self._board.peers.get(self._board.state.roster.coordinator)
        return coordinator.clock_ahead_s if coordinator else 0.0

    def _is_due(self) -> bool:
        grant, roster = self._board.state.grant, self._board.state.roster
        if grant.api_certificate is None:
            return False
        now_s = self._board.run.clock() + max(0.0, self._coordinator_ahead_s)
        expires_soon = certificates.expiry_s(grant.api_certificate) < now_s + _RENEW_WITHIN_S
        return expires_soon or not certificates.is_api_authority(grant.api_authority, roster.api_authority)

    async def _ask_coordinator(self, request: Renewal) -> Grant:
        coordinator = self._board.peers[authority.coordinator_of(self._board.state.roster).id]
        try:
            async with asyncio.timeout(_RENEWAL_TIMEOUT_S), coordinator.open(RENEW, Priority.NORMAL) as stream:
                await stream.send(request.encode())
                return Grant.model_validate_json(await stream.receive() or b"")
        except TimeoutError:
            raise BatonError(
                f"This node's certificates or addresses are out of date, and the coordinator, {coordinator.node.name}, "
                "is not answering. It will keep asking."
            ) from None

    async def _compare_clocks(self) -> None:
        hours = self._coordinator_ahead_s / 3600
        if abs(self._coordinator_ahead_s) > authority.CLOCK_TOLERANCE_S:
            # A clock that has been put right shows in the next hello.
            self._board.peers[self._board.state.roster.coordinator].greet()
            gap = f"{abs(hours):.1f} hours" if abs(hours) < 48 else f"{abs(hours) / 24:,.0f} days"
            raise BatonError(
                f"This machine's clock is {gap} {'behind' if hours > 0 else 'ahead of'} the coordinator's. The cluster "
                "works regardless, but times in logs mislead, and a client may reject the API's certificate."
            )

    async def _look_for_company(self) -> None:
        if not self._board.peers or self._board.transport.neighbours():
            self._diagnose_s, self._diagnosis = time.monotonic() + _ALONE_S, ""
        elif time.monotonic() >= self._diagnose_s:
            self._diagnose_s = time.monotonic() + _DIAGNOSE_EVERY_S
            self._diagnosis = "; ".join(await self._dialer.diagnose())
        if self._diagnosis and not self._board.transport.neighbours():  # a link may have come up meanwhile
            raise BatonError(f"This node has no link to any other: {self._diagnosis}.")
