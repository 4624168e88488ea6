"""Holds the credentials and the peers, and takes each arriving packet to where it belongs."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from baton_agent.errors import BatonError
from baton_agent.mesh import authority, credentials, deeds, forks, notices, settings, succession
from baton_agent.mesh.channel import SEALED, SENDER
from baton_agent.mesh.credentials import Credentials
from baton_agent.mesh.keys import node_id
from baton_agent.mesh.notices import NOTICE, Duplicate, Hello, Join, NewRoster, News, Notice, Revoked, Unknown, Verdict
from baton_agent.mesh.peer import Peer, Run
from baton_agent.mesh.roster import Deed, Node, Rank, Roster
from baton_agent.mesh.streams import Stream
from baton_agent.mesh.transport import Transport

log = logging.getLogger(__name__)


class Switchboard:
    def __init__(
        self,
        folder: Path,
        state: Credentials,
        clock: Callable[[], float],
        on_datagram: Callable[[Node, bytes], None],
        on_stream: Callable[[Stream, str], None],
    ) -> None:
        self.folder = folder
        self.state = state
        self.transport = Transport(state.key.id, self._receive)
        self.run = Run(state.key, settings.place(folder), clock, self.transport, self._roster, on_datagram, on_stream)
        self.peers: dict[str, Peer] = {}
        self.watchers: list[Callable[[Roster], None]] = []
        self.ending: str | None = None
        self.ended = asyncio.Event()
        self._follow_roster()

    def commit(self, state: Credentials) -> None:
        """Stores the credentials, and only then acts on them."""
        if state is self.state:
            return
        credentials.save(self.folder, state)
        is_news, self.state = state.roster != self.state.roster, state
        if is_news:
            self._follow_roster()
            for watcher in self.watchers:
                asyncio.get_running_loop().call_soon(watcher, state.roster)

    def offer(self, news: News) -> bool:
        before = self.state
        if self.ending:
            return False
        if (state := succession.shown(before, news, self.run.clock())).revoked:
            self._accept_revocation()
            return False
        self.commit(state)
        for node in (each.node for each in before.roster.revoked if state.roster.get(each.node.id)):
            log.warning(
                "%s is back in the cluster, because the member that revoked it has been revoked itself, by a "
                "coordinator that had not heard of that. If it is to stay out, run `baton revoke %s`.",
                node.name,
                node.name,
            )
        if state.news.deeds and state.deeds != before.deeds:
            for peer in self.peers.values():
                peer.show()
        return state is not before

    async def remind_coordinator(self) -> None:
        if self.state.news.deeds and (coordinator := self.peers.get(self.state.roster.coordinator)):
            coordinator.show()

    async def remind_revoked(self) -> None:
        """The first notice may have been lost, and a relay sends nothing that would draw another."""
        for revocation in self.state.roster.revoked:
            if self.transport.reaches(revocation.node.id):
                self._turn_away(revocation)

    def end(self, reason: str) -> None:
        if self.ending is None:
            self.ending = reason
            self.ended.set()
            while self.peers:
                self.peers.popitem()[1].close(reason)

    def _roster(self) -> tuple[Rank, News]:
        return self.state.roster.rank, self.state.news

    def _follow_roster(self) -> None:
        if self.ending:
            return
        nodes = {node.id: node for node in self.state.roster.nodes if node.id != self.state.key.id}
        for identifier in self.peers.keys() - nodes.keys():
            if revocation := self.state.roster.revocation(identifier):
                self._turn_away(revocation)
            peer = self.peers.pop(identifier)
            peer.close(f"{peer.node.name} was revoked")
        for identifier, node in nodes.items():
            if identifier not in self.peers:
                self.peers[identifier] = Peer(self.run, node)
            self.peers[identifier].streams.node = node
            self.peers[identifier].greet()

    def _receive(self, packet: bytes) -> None:
        if self.ending:
            return
        if packet.startswith(SEALED):
            if peer := self.peers.get(packet[SENDER].hex()):
                peer.receive(packet)
            elif revocation := self.state.roster.revocation(packet[SENDER].hex()):
                self._turn_away(revocation)
        elif packet.startswith(NOTICE) and (opened := notices.unseal(packet, self.state.key)):
            try:
                self._heed(*opened)
            except OSError as error:
                log.error("Cannot store the cluster's roster in %s: %s.", self.folder, error.strerror)

    def _heed(self, sender: bytes, notice: Notice) -> None:
        peer = self.peers.get(node_id(sender))
        match notice:
            case Join():
                self._reply(sender, self._judge(sender, notice))
            case _ if revocation := self.state.roster.revocation(node_id(sender)):
                if not isinstance(notice, Revoked):
                    self._turn_away(revocation)
            case NewRoster() if peer is None or peer.speaks_for(notice.boot):
                self.offer(notice.news)
                with contextlib.suppress(ValueError):
                    self._put_right(sender, Roster.read(notice.news.signed))
            case Revoked() if self.state.key.id not in deeds.admitted(deeds.merged(self.state.deeds, notice.proof)):
                self._accept_revocation()
            case Hello() if peer:
                peer.hear(notice)
            case Hello():
                self._reply(sender, Unknown())
            case Unknown() if peer:
                peer.show_roster()
            case Duplicate() if peer and notice.boot == self.run.boot_key:
                self.end(
                    f"Duplicate identity: {self.state.node.name} ({self.state.key.id}) is already running elsewhere, "
                    f"and this state folder is a copy of its own. Delete {self.folder} here, "
                    "then join with a new invite."
                )

    def _put_right(self, sender: bytes, theirs: Roster) -> None:
        """Answers a node that lacks a revocation, whatever the rank of its roster."""
        ours = self.state.roster
        if peer := self.peers.get(node_id(sender)):
            is_misled = not ours.get(theirs.coordinator) or forks.is_misled(theirs, ours.deeds)
            peer.misled_rank = theirs.rank if is_misled and theirs.rank != ours.rank else None
            if peer.misled_rank:
                peer.show_roster()
        else:  # its join may be void
            voiding = (each for each in ours.revoked if any(deeds.voids(each, deed) for deed in theirs.deeds))
            self._prove(sender, voiding)

    def _judge(self, sender: bytes, join: Join) -> Verdict:
        try:
            state, grant = authority.admit(self.state, sender, join, self.run.clock())
            self.commit(state)
        except BatonError as error:
            log.warning("Refused to let %s join: %s", join.claim.name, error)
            return Verdict(attempt=join.attempt, refusal=str(error))
        except OSError as error:
            return Verdict(attempt=join.attempt, refusal=f"The coordinator cannot store its roster: {error.strerror}.")
        return Verdict(attempt=join.attempt, grant=grant)

    def _turn_away(self, revocation: Deed) -> None:
        self._prove(revocation.node.key, [revocation])

    def _prove(self, recipient: bytes, revocations: Iterable[Deed]) -> None:
        if proof := deeds.with_grounds(revocations, self.state.deeds):
            self._reply(recipient, Revoked(proof=proof))

    def _reply(self, recipient: bytes, notice: Notice) -> None:
        self.transport.reply(node_id(recipient), notices.seal(notice, self.state.key, recipient))

    def _accept_revocation(self) -> None:
        self.end(authority.REVOKED)
        self.commit(self.state.but(revoked=True))
