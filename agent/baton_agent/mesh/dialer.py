"""Keeps the session's endpoints in step with the roster.

Zenoh takes new endpoints only by reopening, which interrupts every link for a few round trips. So a new address waits
a little: its owner usually dials us first, and then there is nothing to gain. A node's old address is no reason
to reopen at all, and is dialled in vain until there is another.
"""

import asyncio
import time

from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.roster import Role
from baton_agent.mesh.switchboard import Switchboard
from baton_agent.mesh.transport import Pass, Transport

SETTLE_S = 5.0
_ANNOUNCEMENT_S = 0.25


class Dialer:
    def __init__(self, board: Switchboard, relays: tuple[Address, ...]) -> None:
        self._board = board
        self._relays = relays
        self._lock = asyncio.Lock()
        self._own: tuple[Address | None, tuple[Address, ...]] = (None, ())
        self._dialled_relays: set[Address] = set()
        self._dialled: set[Address] = set()
        self._needless: set[Address] = set()
        self._stale_since_s: float | None = None

    async def adjust(self, *, at_once: bool = False) -> None:
        async with self._lock:
            state, transport = self._board.state, self._board.transport
            own = (state.listener.address if state.listener else None, state.node.endpoints)
            relays, wanted = self._wanted()
            neighbours = transport.neighbours()
            self._needless.update(end for node in state.roster.nodes if node.id in neighbours for end in node.endpoints)
            missing = wanted - self._dialled - self._needless
            if own == self._own and not missing and relays == self._dialled_relays:
                self._stale_since_s = None
                return
            self._stale_since_s = self._stale_since_s or time.monotonic()
            urgent = at_once or own != self._own or not relays <= self._dialled_relays
            if urgent or time.monotonic() >= self._stale_since_s + SETTLE_S:
                await transport.open(self._pass(), own[0], sorted(wanted))
                self._own, self._dialled, self._dialled_relays = own, wanted, relays
                self._needless, self._stale_since_s = set(), None
                for peer in self._board.peers.values():
                    peer.greet()

    async def announce(self) -> None:
        """Everyone hears each announcement, so a larger cluster makes them less often."""
        self._board.transport.announce()
        await asyncio.sleep(max(0, len(self._board.peers) - 8) * _ANNOUNCEMENT_S)

    async def diagnose(self) -> list[str]:
        """Dials each address once more, since a session does not say why it has no link."""

        async def knock(address: Address) -> str:
            transport = Transport("knock", lambda _: None)
            try:
                await transport.knock(self._pass(), address)
            except BatonError as error:
                return str(error)
            await transport.close()
            return f"{address} answered"

        return await asyncio.gather(*map(knock, sorted(self._wanted()[1])))

    def _pass(self) -> Pass:
        state = self._board.state
        return Pass(state.link_authority, state.grant.link_certificate, state.key)

    def _wanted(self) -> tuple[set[Address], set[Address]]:
        """The relays to dial, and all the addresses. A relay dials no node."""
        roster, node = self._board.state.roster, self._board.state.node
        relays = {*roster.relays, *self._relays} - {*node.endpoints}
        if node.role is Role.RELAY:
            return relays, relays
        return relays, relays | {end for each in roster.nodes for end in each.endpoints} - {*node.endpoints}
