"""Keeps a copy of the coordinator's state on every other member, for the day when one is promoted."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import NoReturn

from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import Call
from baton_agent.mesh.credentials import Heritage
from baton_agent.mesh.roster import Record, Reign, Roster
from baton_agent.mesh.streams import StreamError
from baton_agent.replica_names import deployment_of
from baton_agent.waiting import race

log = logging.getLogger(__name__)

_RETRY_S = 0.5


class Copy(Record):
    heritage: Heritage
    desires: tuple[Desire, ...]
    """Oldest first. A job's is left out, since its examples and checkpoints are on the coordinator alone."""

    @property
    def is_whole(self) -> bool:
        return len(self.desires) >= self.heritage.deployments


def left_out(replicas: Iterable[str], copy: Copy) -> list[str]:
    """The deployments of these replicas that the copy has none of."""
    kept = {deployment_of(desire.name) for desire in copy.desires}
    return [name for name in dict.fromkeys(map(deployment_of, replicas)) if name not in kept]


def newest(copies: Iterable[Copy], roster: Roster) -> Copy | None:
    """Whatever its date, a copy that has lost deployments, or that a revoked member sent, is the last resort."""

    def merit(copy: Copy) -> tuple[bool, bool, tuple[Reign, float]]:
        *_, sender = copy.heritage.reign
        return copy.is_whole, roster.get(sender) is not None, copy.heritage.recency

    return max(copies, key=merit, default=None)


# An answer comes at once, and another after each change.
_FOLLOW: Call[None, Copy] = Call("coordinator/copy", None, Copy)


class Copies:
    def __init__(self, cluster: Cluster, desired: DesiredState) -> None:
        self._cluster, self._mesh, self._desired = cluster, cluster.mesh, desired
        self._complaint: str | None = None

    def held(self) -> Copy | None:
        if (heritage := self._mesh.heritage) is None:
            return None
        desires = tuple(self._deployments())
        if self._mesh.is_coordinator:
            heritage = heritage.but(deployments=len(desires))
        return Copy(heritage=heritage, desires=desires)

    def keep(self, copy: Copy) -> None:
        """The date goes last, so that a copy never passes for newer than it is."""
        if self._mesh.is_coordinator:
            return
        if (before := self._mesh.heritage) and before.reign != copy.heritage.reign:
            for name in left_out((each.name for each in self._deployments()), copy):
                log.warning("%s is no longer deployed, since the new coordinator does not know of it.", name)
        self._desired.replace_all(copy.desires)
        self._mesh.inherit(copy.heritage)
        self._cluster.changes.notify()

    def serve(self) -> None:
        """On the coordinator."""
        _FOLLOW.serve_many(self._mesh, self._changes)

    async def follow(self) -> NoReturn:
        """On another member."""
        cluster = self._cluster
        while True:
            await cluster.changes.until(lambda: not cluster.absence(cluster.coordinator))
            try:
                await race(self._receive(), cluster.changes.until(lambda: cluster.absence(cluster.coordinator)))
            except StreamError:
                pass  # it is restarting, or has not yet taken up its duties
            except (BatonError, OSError) as error:
                await self._back_off(str(error))
            except ValueError:
                await self._back_off("it cannot read what the coordinator sends, which may run another release.")
            await asyncio.sleep(_RETRY_S)

    def _deployments(self) -> list[Desire]:
        return [desire for desire in self._desired.all().values() if not desire.training]

    async def _changes(self, _: None) -> AsyncGenerator[Copy]:
        last = None
        async for _change in self._cluster.changes.watch():
            if (copy := self.held()) and (content := (copy.heritage.authority, copy.desires)) != last:
                last = content
                yield copy

    async def _receive(self) -> None:
        async with aclosing(_FOLLOW.ask_many(self._mesh, self._cluster.coordinator, None)) as copies:
            async for copy in copies:
                self.keep(copy)
                self._complaint = None

    async def _back_off(self, cause: str) -> None:
        if self._complaint != cause:
            log.warning("This member's copy of the coordinator's state is out of date: %s", cause)
        self._complaint = cause
        await asyncio.sleep(10 * _RETRY_S)
