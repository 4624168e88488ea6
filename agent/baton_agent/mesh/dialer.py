"""Keeps the session's endpoints in step with the roster.

Zenoh takes new endpoints only by reopening, which interrupts every link for a few round trips. So a new address waits
a little: its owner usually dials us first, and then there is nothing to gain. A node's old address is no reason
to reopen at all, and is dialled in vain until there is another.
"""

import asyncio
import socket
import threading
import time
from typing import Final

from baton_agent.diagnostics.events import Dialed, Dialing
from baton_agent.diagnostics.journal import Journal
from baton_agent.errors import BatonError
from baton_agent.mesh import sounding
from baton_agent.mesh.addresses import Address, as_ip
from baton_agent.mesh.roster import Role
from baton_agent.mesh.switchboard import Switchboard
from baton_agent.mesh.transport import KNOCK_S, Pass, Transport, Unresolved

SETTLE_S = 5.0
_ANNOUNCEMENT_S = 0.25
_LOOK_UP_EVERY_S = 20.0


class Dialer:
    def __init__(self, board: Switchboard, relays: tuple[Address, ...], journal: Journal) -> None:
        self._board = board
        self._journal = journal
        self._look_ups: dict[Address, tuple[float, threading.Thread]] = {}
        self._unresolved: set[Address] = set()
        self._trips_s: dict[Address, float] = {}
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
            own = (state.listener.address if state.listener else None, state.claim.endpoints)
            relays, wanted = self._wanted()
            self._needless |= self._linked()
            trips_s = {address: self._trips_s.get(address, 0.0) for address in wanted}
            too_far = {address for address, trip_s in trips_s.items() if not transport.has_patience_for(trip_s)}
            missing = (wanted - self._dialled - self._needless) | (too_far - self._linked())
            if own == self._own and not missing and relays == self._dialled_relays:
                self._stale_since_s = None
                return
            self._stale_since_s = self._stale_since_s or time.monotonic()
            urgent = at_once or own != self._own or not relays <= self._dialled_relays
            if urgent or time.monotonic() >= self._stale_since_s + SETTLE_S:
                await transport.open(self._pass(), own[0], sorted(wanted), max(trips_s.values(), default=0.0))
                for address in sorted(wanted - self._dialled):
                    self._record(address, "dialing")
                self._own, self._dialled, self._dialled_relays = own, wanted, relays
                self._needless, self._stale_since_s = set(), None
                for peer in self._board.peers.values():
                    peer.greet()

    async def announce(self) -> None:
        """Everyone hears each announcement, so a larger cluster makes them less often."""
        self._board.transport.announce()
        await asyncio.sleep(max(0, len(self._board.peers) - 8) * _ANNOUNCEMENT_S)

    async def look_up(self) -> None:
        """A session never says that a name fails, or that it gave a dial too little time.

        A look-up can hang, so each has a thread that nobody waits for.
        """
        wanted, linked = self._wanted()[1], self._linked()
        for address in self._unresolved.copy() - wanted:
            self._unresolved.discard(address)
            self._record(address, "dialing", "it is no longer dialled")
        for address in wanted:
            began_s, thread = self._look_ups.get(address, (0.0, None))
            is_due = thread is None or (not thread.is_alive() and time.monotonic() >= began_s + _LOOK_UP_EVERY_S)
            if is_due and not (as_ip(address.host) and address in linked):
                thread = threading.Thread(target=self._look_up, args=(address,), daemon=True)
                self._look_ups[address] = (time.monotonic(), thread)
                thread.start()

    async def diagnose(self) -> list[str]:
        """Dials each address once more, since a session does not say why it has no link."""

        async def knock(address: Address) -> str:
            transport = Transport("knock", lambda _: None)
            try:
                await transport.knock(self._pass(), address)
            except BatonError as error:
                outcome: Final = "unresolved" if isinstance(error, Unresolved) else "failed"
                self._record(address, outcome, str(error))
                return str(error)
            self._record(address, "answered")
            await transport.close()
            return f"{address} answered"

        return await asyncio.gather(*map(knock, sorted(self._wanted()[1])))

    def _look_up(self, address: Address) -> None:
        try:
            if trip_s := sounding.round_trip_s(address, KNOCK_S):
                self._trips_s[address] = trip_s
        except socket.gaierror as error:
            if address not in self._unresolved:
                self._unresolved.add(address)
                self._record(address, "unresolved", f"{address} does not resolve: {error.strerror}")
        else:
            if address in self._unresolved:
                self._unresolved.discard(address)
                self._record(address, "dialing", "its name now resolves")

    def _record(self, address: Address, outcome: Dialing, reason: str = "") -> None:
        owner = next((node.id for node in self._board.state.roster.nodes if address in node.endpoints), None)
        self._journal.record(Dialed(str(address), outcome, address in self._wanted()[0], reason, owner))

    def _linked(self) -> set[Address]:
        neighbours = self._board.transport.neighbours()
        return {end for node in self._board.state.roster.nodes if node.id in neighbours for end in node.endpoints}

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
