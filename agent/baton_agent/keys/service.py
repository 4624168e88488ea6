"""Creates and revokes keys on any member, and brings every other member to the same knowledge of them.

A member compares notes with each of the others when it starts, and again whenever what it knows has changed, until
that succeeds. At rest nothing is sent. The table of names would not do: compute nodes hold that too.
"""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass

from baton_agent.errors import BatonError
from baton_agent.keys.keyring import Keyring, Knowledge
from baton_agent.keys.ledger import Ledger, digest_of
from baton_agent.membership.driver import Cluster
from baton_agent.mesh.calls import Call
from baton_agent.mesh.roster import Role
from baton_agent.node.folder import StateFolder, new_secret
from baton_agent.waiting import cancel_all, race

log = logging.getLogger(__name__)

# The longest that a member holds requests back at its start, to hear what it missed. A restored one needs about 4 s,
# because the others must first tell it from a copy.
CATCH_UP_S = 10.0
_ANSWER_S = 10.0
_RETRY_S = 0.5
_LONGEST_RETRY_S = 4.0

# The question is a fingerprint. There is no answer to give if the same is known there, and saved.
PULL: Call[str, Knowledge | None] = Call("keys/pull", str, Knowledge | None)
# Answered once it is saved.
PUSH: Call[Knowledge, None] = Call("keys/push", Knowledge, None)


@dataclass(frozen=True)
class Change:
    key: str | None
    """The new key, if one was made."""
    behind: dict[str, str]
    """Why, by the name of each member that is not known to have saved the change."""


class Keys:
    """For members only, and only members may ask it."""

    def __init__(self, cluster: Cluster, state: StateFolder) -> None:
        self._cluster, self._mesh = cluster, cluster.mesh
        self.keyring = Keyring(state, cluster.id, is_coordinator=cluster.mesh.is_coordinator)
        self.keyring.watchers.append(cluster.changes.notify)
        self.caught_up = asyncio.Event()
        self._heard = {cluster.id}
        # The fingerprint of what each member was last known to have saved.
        self._agreed: dict[str, str] = {}
        self._complaint: str | None = None
        PULL.serve(self._mesh, self._answer_pull)
        PUSH.serve(self._mesh, self._answer_push)

    @property
    def ledger(self) -> Ledger:
        return self.keyring.known.ledger

    def is_revoked(self, key_id: str) -> bool:
        """False for an id that is merely unknown."""
        return key_id in self.ledger.revoked_ids

    async def create(self, name: str, max_in_flight: int) -> Change:
        await self.caught_up.wait()
        key = new_secret()
        ledger = self.ledger.with_key(name, digest_of(key.encode()), max_in_flight, time.time_ns())
        return Change(key, await self._spread(Knowledge(ledger=ledger)))

    async def revoke(self, name: str) -> Change:
        await self.caught_up.wait()
        return Change(None, await self._spread(Knowledge(ledger=self.ledger.without(name))))

    async def replace_cluster_key(self) -> Change:
        await self.caught_up.wait()
        key = new_secret()
        return Change(key, await self._spread(self.keyring.known.with_cluster_key(key, time.time_ns())))

    async def run(self) -> None:
        """Never returns."""
        await race(self._keep_in_step(), self._catch_up())

    async def _catch_up(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CATCH_UP_S):
                await self._cluster.changes.until(lambda: self._heard.issuperset(self._present()))
        self.caught_up.set()
        await asyncio.Future()

    async def _keep_in_step(self) -> None:
        """Each member has its own task, so that a frozen one delays no other."""
        pursuits: dict[str, asyncio.Task[None]] = {}
        try:
            async for _ in self._cluster.changes.watch():
                for node in filter(self._differs, self._present()):
                    if node not in pursuits or pursuits[node].done():
                        pursuits[node] = asyncio.create_task(self._pursue(node))
        finally:
            await cancel_all(pursuits.values())

    async def _pursue(self, node: str) -> None:
        delay_s = _RETRY_S
        while self._differs(node) and node in self._present():
            if obstacle := await self._compare_notes(node):
                log.debug("API keys will be compared with %s again: %s", self._cluster.name(node), obstacle)
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, _LONGEST_RETRY_S)

    async def _spread(self, news: Knowledge) -> dict[str, str]:
        self.keyring.learn(news)
        members = self._members()
        obstacles = await asyncio.gather(*map(self._compare_notes, members))
        return {self._cluster.name(node): why for node, why in zip(members, obstacles, strict=True) if why}

    async def _compare_notes(self, node: str) -> str | None:
        """What went wrong, if the member does not now hold all that this one knew. Asking itself makes it save."""
        if absence := self._cluster.absence(node):
            return absence
        try:
            async with asyncio.timeout(_ANSWER_S):
                known = self.keyring.known
                if theirs := await PULL.ask(self._mesh, node, known.fingerprint):
                    self.keyring.learn(theirs)
                if node not in self._heard:
                    self._heard.add(node)
                    self._cluster.changes.notify()
                if theirs:
                    await PUSH.ask(self._mesh, node, known := self.keyring.known)
        except TimeoutError:
            return f"it gave no answer in {_ANSWER_S:g} s"
        except ValueError:
            return "its answer made no sense, so it may run another release of Baton"
        except BatonError as error:
            return str(error).rstrip(".")
        self._agreed[node] = known.fingerprint
        self._cluster.changes.notify()  # a slow comparison may have put back an older fingerprint
        return None

    async def _answer_pull(self, fingerprint: str) -> Knowledge | None:
        known = self.keyring.known
        return None if known.fingerprint == fingerprint and self.keyring.is_saved else known

    async def _answer_push(self, news: Knowledge) -> None:
        self.keyring.learn(news)
        try:
            await asyncio.to_thread(self.keyring.save)
        except OSError as error:
            if self._complaint != error.strerror:
                log.warning("Cannot save the API keys: %s. Their changes hold until this node stops.", error.strerror)
            self._complaint = error.strerror
            raise BatonError(f"it has the change only until it stops, as it cannot save it: {error.strerror}") from None
        self._complaint = None

    def _differs(self, node: str) -> bool:
        return self._agreed.get(node) != self.keyring.known.fingerprint

    def _members(self) -> list[str]:
        return [node.id for node in self._cluster.nodes if node.role is Role.MEMBER]

    def _present(self) -> list[str]:
        return [node for node in self._members() if not self._cluster.absence(node)]
