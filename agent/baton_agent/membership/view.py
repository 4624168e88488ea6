"""What one node believes about every member, how rumours change that, and which of them it passes on."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from baton_agent.membership import rules
from baton_agent.membership.effects import MemberChanged, State
from baton_agent.membership.names import fingerprint
from baton_agent.membership.outbox import Outbox
from baton_agent.membership.wire import MAX_INCARNATION, Rumour

UNMEASURED = rules.RoundTrip()
_REASONS = {
    State.ALIVE: "it was heard from",
    State.SUSPECT: "it did not answer a probe by {accuser}",
    State.DEAD: "{accuser} declared it dead, which our own probes have yet to confirm",
    State.LEFT: "it stopped cleanly",
}


@dataclass(slots=True)
class Peer:
    """A member that was never heard of is suspect at incarnation 0, which any news overrides and nobody spreads."""

    node: str
    silent_since_s: float  # of a suspect
    state: State = State.SUSPECT
    incarnation: int = 0
    accusers: tuple[str, ...] = ()
    condemned: bool = False
    probes_succeeding: bool = False
    round_trip: rules.RoundTrip = UNMEASURED

    def rumour(self) -> Rumour:
        return Rumour(self.node, self.state, self.incarnation, self.accusers[-1] if self.accusers else self.node)

    @property
    def absent(self) -> bool:
        return self.incarnation == 0 or self.state is State.DEAD or self.state is State.LEFT


class View:
    def __init__(self, node: str, outbox: Outbox) -> None:
        self.me = Peer(node, 0.0, State.ALIVE, 1, probes_succeeding=True)
        self.peers = {node: self.me}  # sorted by id, ourselves included
        self.news: dict[str, int] = {}  # member -> how often its present state has been gossiped
        self._outbox = outbox
        self._digest: int | None = None

    def set_roster(self, roster: Iterable[str], now_s: float) -> None:
        self.peers = {node: self.peers.get(node) or Peer(node, now_s) for node in sorted({*roster, self.me.node})}
        self.news = {node: count for node, count in self.news.items() if node in self.peers}
        self._digest = None
        self._forget_lists()

    @cached_property
    def alive(self) -> list[str]:
        """The other members that are alive, sorted."""
        alive, me = State.ALIVE, self.me
        return [node for node, peer in self.peers.items() if peer.state is alive and peer is not me]

    @cached_property
    def not_alive(self) -> list[Peer]:
        alive = State.ALIVE
        return [peer for peer in self.peers.values() if peer.state is not alive]

    @property
    def digest(self) -> int:
        """0 while gossip is still spreading. Suspect and dead count as one, as each node judges that for itself."""
        if self.news:
            return 0
        if self._digest is None:
            lines = [
                f"{node}{peer.incarnation}{'' if peer.accusers else peer.state}"
                for node, peer in self.peers.items()
                if peer.incarnation
            ]
            self._digest = fingerprint("\n".join(lines).encode())
        return self._digest

    def hear(self, rumour: Rumour, now_s: float, spread_first_sighting: bool = True) -> bool:
        """Whether the rumour changed the member's state or incarnation."""
        node, state, incarnation, accuser = rumour
        peer = self.peers.get(node)
        if peer is None or incarnation == 0:
            return False
        if not rules.supersedes(incarnation, state, peer.incarnation, peer.state):
            if state is State.SUSPECT is peer.state and incarnation == peer.incarnation:
                self._confirm(peer, accuser)
            return False
        if peer is self.me:
            return self._answer(rumour)
        reason = _REASONS[state]
        # Gossip never kills. Another's verdict only shortens the time that our own probes give the member.
        condemned = state is State.DEAD and peer.state in (State.ALIVE, State.SUSPECT)
        if condemned and peer.state is State.SUSPECT and incarnation == peer.incarnation:
            peer.condemned = True
            return False
        if state is State.SUSPECT or state is State.DEAD:
            peer.accusers, reason = (accuser,), reason.format(accuser=accuser)
        else:
            peer.accusers = ()
        if peer.incarnation or spread_first_sighting:
            self.news[node] = 0
        if state is State.LEFT:
            peer.probes_succeeding = False
        peer.incarnation, peer.condemned, peer.silent_since_s = incarnation, condemned, now_s
        self._set_state(peer, State.SUSPECT if condemned else state, reason)
        return True

    def declare_dead(self, peer: Peer, reason: str) -> None:
        if peer.incarnation:
            peer.accusers = (self.me.node,)
            self.news[peer.node] = 0
        self._set_state(peer, State.DEAD, reason)

    def leave(self) -> None:
        self._set_state(self.me, State.LEFT, _REASONS[State.LEFT])

    def take_news(self, most: int) -> list[Rumour]:
        """The least gossiped first. Each is dropped once it has very probably reached everyone."""
        nodes = sorted(self.news, key=self.news.__getitem__)[:most]
        limit = rules.retransmissions(len(self.peers))
        for node in nodes:
            self.news[node] += 1
            if self.news[node] >= limit:
                del self.news[node]
        return [self.peers[node].rumour() for node in nodes]

    def _forget_lists(self) -> None:
        vars(self).pop("alive", None)
        vars(self).pop("not_alive", None)

    def _confirm(self, peer: Peer, accuser: str) -> None:
        if accuser not in peer.accusers and accuser in self.peers and len(peer.accusers) <= rules.CONFIRMATIONS:
            peer.accusers += (accuser,)
            self.news[peer.node] = 0

    def _answer(self, rumour: Rumour) -> bool:
        """Refutes an accusation. After a restart, this also takes up the incarnation that the others remember."""
        refuting = rumour.state is not State.ALIVE and self.me.state is State.ALIVE
        self.me.incarnation = min(max(self.me.incarnation, rumour.incarnation) + refuting, MAX_INCARNATION)
        self._digest = None
        if refuting:
            self._outbox.counters.refutations += 1
            self.news[self.me.node] = 0
        return refuting

    def _set_state(self, peer: Peer, state: State, reason: str) -> None:
        previous, peer.state = peer.state, state
        self._digest = None
        if state is not previous:
            if State.ALIVE in (state, previous):
                self._forget_lists()
            self._outbox.effects.append(
                MemberChanged(peer.node, previous, state, peer.incarnation, reason, peer.probes_succeeding)
            )
