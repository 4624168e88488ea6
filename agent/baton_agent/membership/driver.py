"""Runs the membership protocol on the mesh, and is how the rest of a node sees its cluster."""

import asyncio
import contextlib
import logging
import math
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NoReturn

from baton_agent.diagnostics import events
from baton_agent.durable import replace_file
from baton_agent.errors import BatonError
from baton_agent.membership import carryover
from baton_agent.membership.effects import Effect, LateAnswer, MemberChanged, NameChanged, Send, State
from baton_agent.membership.names import Entry, restore_names, save_names
from baton_agent.membership.protocol import Membership
from baton_agent.mesh.calls import WORKING_NODES
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.roster import Node, Reign, Role
from baton_agent.mesh.streams import Stream
from baton_agent.waiting import Changes, race

log = logging.getLogger(__name__)

_BULK = "membership"
_BULK_TIMEOUT_S = 30.0
# Long enough for the farewell to leave the host before the mesh closes.
_FAREWELL_S = 0.2
_DELAYS_EVERY_S = 3.0


def saved_names(path: Path) -> list[Entry]:
    try:
        return restore_names(path.read_bytes()) if path.exists() else []
    except BatonError as error:
        raise BatonError(f"{path}: {error}") from None


class Cluster:
    """`changes` tells of any change in the roster, a member's state or a name. Relays are not members."""

    def __init__(self, mesh: Mesh, names_file: Path) -> None:
        self.mesh = mesh
        self.journal = mesh.journal
        self.id = mesh.node.id
        self.changes = Changes()
        # The one that membership has been given. The mesh adopts a newer one a moment before it tells us.
        self._roster = mesh.roster
        self._others_at_start = set(self._ids()) - {self.id}
        # A node whose join turns out to be void leaves the roster with no revocation.
        self._ever_listed = {self.coordinator: self.coordinator} | {node.id: node.name for node in self.nodes}
        self._names_file = names_file
        self._unsaved = False
        self._refutations = 0
        self._delayed_s: dict[str, float] = {}  # when each peer's lateness was last recorded
        self._timer: asyncio.TimerHandle | None = None
        self._sending: set[asyncio.Task[None]] = set()
        # Names from a cluster that this node has since left bear another mark.
        names = [entry for entry in saved_names(names_file) if mesh.is_marked(entry.signature)]
        self.membership = Membership(self.id, self._ids(), time.monotonic(), Random(), self._is_authentic, names)
        self._earlier: dict[str, Entry] = {}  # signed by earlier coordinators, and still acted on
        self._review_earlier(self.membership.retire_names())
        mesh.on_datagram(self._receive)
        mesh.on_roster(lambda _: self._follow_roster())
        mesh.serve(_BULK, self._receive_bulk, WORKING_NODES)

    @property
    def nodes(self) -> list[Node]:
        return [node for node in self._roster.nodes if node.role in WORKING_NODES]

    @property
    def coordinator(self) -> str:
        return self.mesh.roster.coordinator

    @property
    def reign(self) -> Reign:
        return self._roster.reign

    @property
    def names(self) -> Mapping[str, Entry]:
        """The table, and what is still in force from before a promotion."""
        return self._earlier | dict(self.membership.names) if self._earlier else self.membership.names

    def name(self, node: str) -> str:
        revocation = self.mesh.roster.revocation(node)
        known = revocation.node if revocation else self.mesh.roster.get(node)
        return known.name if known else self._ever_listed.get(node, node)

    def absence(self, node: str) -> str | None:
        """Why a node cannot be counted on, as a clause. A suspect still can, and so can one not yet in our roster."""
        if self.mesh.roster.revocation(node) or (node in self._ever_listed and not self.mesh.roster.get(node)):
            return f"{self.name(node)} was revoked"
        state = self.membership.member(node).state if self._roster.get(node) else None
        words = {State.DEAD: "is not responding", State.LEFT: "has left"}
        return f"{self.name(node)} {words[state]}" if state in words else None

    def present(self) -> list[str]:
        return [node for node in self._ids() if not self.absence(node)]

    def present_others(self) -> list[str]:
        return [node for node in self.present() if node != self.id]

    def present_members(self) -> list[str]:
        return [node.id for node in self.nodes if node.role is Role.MEMBER and not self.absence(node.id)]

    def has_had_news(self) -> bool:
        """Whether, since it started, this node has heard another, which shows its roster first, or given them up."""
        others = [self.membership.member(node) for node in self._others_at_start.intersection(self._ids())]
        unheard = [each for each in others if each.incarnation == 0 and not self.absence(each.node)]
        return not unheard or any(each.state is State.ALIVE for each in others)

    def publish(self, key: str, value: bytes | None) -> None:
        """None deletes. It does nothing on a coordinator that has just stepped down, whose duties are ending."""
        known = self.membership.names.get(key)
        if self.mesh.is_coordinator and (known.value if known else None) != value:
            entry = Entry(key, carryover.next_version(known, self.mesh.roster.term), value)
            entry = replace(entry, signature=self.mesh.sign(entry.signed_bytes()))
            self._apply([*self.membership.publish(entry, time.monotonic()), NameChanged(entry)])

    def carry_names_over(self) -> None:
        """For a coordinator that was promoted: signs what it had from its predecessors. Harmless a second time."""
        if self._roster.term > 1 and carryover.CARRIED not in self.membership.names:
            for entry in list(self._earlier.values()):
                self.publish(entry.key, entry.value)
            self.publish(carryover.CARRIED, carryover.listed(self.membership.names))

    async def run(self) -> NoReturn:
        self._tick()
        try:
            await race(self._keep_saved(), self.mesh.ended())
        finally:
            for pending in (self._timer, *self._sending):
                if pending:
                    pending.cancel()
            self._save(list(self.names.values()))

    async def leave(self) -> None:
        self._apply(self.membership.leave(time.monotonic()))
        if len(self.nodes) > 1:
            await asyncio.sleep(_FAREWELL_S)

    def _ids(self) -> list[str]:
        return [node.id for node in self.nodes]

    def _is_authentic(self, entry: Entry) -> bool:
        return self.mesh.verify(entry.signed_bytes(), entry.signature)

    def _tick(self) -> None:
        self._timer = None
        self._apply(self.membership.tick(time.monotonic()))

    def _follow_roster(self) -> None:
        reign, self._roster = self._roster.reign, self.mesh.roster
        self._ever_listed |= {node.id: node.name for node in self.nodes}
        if reign != self._roster.reign:
            self._review_earlier(self.membership.retire_names())
        self._apply(self.membership.set_roster(self._ids(), time.monotonic()))
        self.changes.notify()

    def _review_earlier(self, retired: Iterable[Entry] = ()) -> None:
        earlier = [*self._earlier.values(), *retired]
        self._earlier = carryover.awaited(earlier, self.membership.names, self._roster.term)

    def _receive(self, sender: Node, payload: bytes) -> None:
        incarnation = self.membership.member(self.id).incarnation
        effects = self.membership.receive(sender.id, payload, now_s := time.monotonic())
        if (latest := self.membership.member(self.id).incarnation) != incarnation:
            known, self._refutations = self._refutations, self.membership.counters.refutations
            if self._refutations > known:  # and not just an incarnation that the others remember from an earlier life
                self.journal.record(events.Refuted(latest))
        for late in effects:
            if isinstance(late, LateAnswer) and now_s >= self._delayed_s.get(late.node, 0.0) + _DELAYS_EVERY_S:
                self._delayed_s[late.node] = now_s
                path: events.Route = self.mesh.path(late.node).value
                self.journal.record(events.ReplyDelayed(late.node, path, late.delay_s, len(payload)))
        self._apply(effects)

    async def _receive_bulk(self, stream: Stream) -> None:
        self._receive(stream.peer, await stream.receive() or b"")

    async def _send_bulk(self, node: str, payload: bytes) -> None:
        with contextlib.suppress(BatonError, TimeoutError):  # the protocol expects losses
            async with asyncio.timeout(_BULK_TIMEOUT_S), self.mesh.open(node, _BULK) as stream:
                await stream.send(payload)

    def _apply(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            match effect:
                case Send(node, payload, bulk=False):
                    self.mesh.send(node, payload)
                case Send(node, payload):
                    self._sending.add(task := asyncio.create_task(self._send_bulk(node, payload)))
                    task.add_done_callback(self._sending.discard)
                case MemberChanged(node, previous, state, incarnation, reason, probes_succeeding):
                    if node != self.id:
                        reason = re.sub("[0-9a-f]{16}", lambda witness: self.name(witness[0]), reason)
                        path: events.Route = self.mesh.path(node).value
                        self.journal.record(
                            events.MemberChanged(node, previous, state, incarnation, reason, probes_succeeding, path)
                        )
                        log.info("Node %s is now listed as %s: %s.", self.name(node), state, reason)
                        if absence := self.absence(node):
                            self.mesh.drop(node, absence)
                    self.changes.notify()
                case NameChanged():
                    self._unsaved = True
                    self._review_earlier()
                    self.changes.notify()
        if self._timer:
            self._timer.cancel()
        if math.isfinite(due_s := self.membership.next_tick_s):
            self._timer = asyncio.get_running_loop().call_later(due_s - time.monotonic(), self._tick)

    async def _keep_saved(self) -> NoReturn:
        while True:
            await self.changes.until(lambda: self._unsaved)
            self._unsaved = False
            await asyncio.to_thread(self._save, list(self.names.values()))

    def _save(self, entries: list[Entry]) -> None:
        try:
            replace_file(self._names_file, save_names(entries))
        except OSError as error:
            log.warning("Cannot save %s: %s. Serving goes on.", self._names_file, error.strerror)
