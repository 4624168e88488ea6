"""The cluster that rented machines join, through this state folder's node."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from baton_agent.cli import client
from baton_agent.diagnostics import reading
from baton_agent.diagnostics.query import Query
from baton_agent.errors import BatonError
from baton_agent.mesh import credentials
from baton_agent.mesh.addresses import Address
from baton_agent.mesh.invites import Invite
from baton_agent.mesh.keys import Key
from baton_agent.mesh.roster import Role
from baton_agent.node.folder import StateFolder

_RELAY_S = 15.0


@dataclass(frozen=True)
class Doorway:
    cluster: str  # its id
    run: str  # this node's
    relays: tuple[Address, ...]


class Home:
    """Each method raises `BatonError` if the node or the coordinator is down."""

    def __init__(self, state: StateFolder) -> None:
        self._state = state

    def doorway(self) -> Doorway:
        relays = self._relays()
        held = credentials.load(self._state.mesh)
        assert held
        latest = deque(reading.records(self._state, Query(held.node.id, latest=1)), 1)
        return Doorway(held.roster.cluster, latest[0].run if latest else held.roster.cluster, relays)

    def invite(self, lifetime_s: float) -> tuple[str, str]:
        """A compute node's, and its id, which is no secret."""
        line = self._order("invite", role=Role.COMPUTE, lifetime_s=lifetime_s)
        return line, Key(Invite.parse(line).seed).id

    def withdraw(self, ticket: str) -> None:
        """Ends that invite, and revokes the node that used it."""
        self._order("withdraw", name=ticket)

    def nodes(self) -> dict[str, dict[str, Any]]:
        """As `baton status --json` has them, by name."""
        return {node["name"]: node for node in client.status(self._state)["nodes"]}

    def journal(self, name: str) -> Iterator[bytes]:
        """What the cluster holds of that node's events and logs."""
        return (record.line() for record in reading.records(self._state, Query(name)))

    def _relays(self) -> tuple[Address, ...]:
        """Those that are connected. One that has only just started is waited for."""
        until_s = time.monotonic() + _RELAY_S
        while relays := client.status(self._state)["relays"]:
            if connected := tuple(Address.parse(relay["address"]) for relay in relays if relay["connected"]):
                return connected
            if time.monotonic() > until_s:
                raise BatonError(
                    f"Rented machines join through the cluster's relay, and {relays[0]['address']} is not connected. "
                    "Nothing was rented. Start `baton relay` there, or see what `baton doctor` says of it."
                )
            time.sleep(0.5)
        raise BatonError(
            "Rented machines join through the cluster's relay, and it has none. Nothing was rented. On a host that "
            "the internet can reach, run `baton relay` with the line from `baton invite --relay HOST:PORT`."
        )

    def _order(self, route: str, **body: object) -> Any:
        """With a limit, since a frozen node must not keep machines from being destroyed."""
        with client.connect(self._state) as node:
            return client.checked(node.post(f"/control/{route}", json=body, timeout=client.QUICK_S)).json()
