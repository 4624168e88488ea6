"""How the coordinator's role passes from one member to another. Each step takes credentials and returns the next.

A coordinator signs with its own node's key, which it shows to nobody. So the copy that members keep lets none of them
sign as another, and a revoked member's signature is worth nothing to a node that knows of the revocation.
"""

from baton_agent.mesh import forks
from baton_agent.mesh.credentials import Credentials, Heritage
from baton_agent.mesh.roster import Roster


def promoted(state: Credentials, followers: int) -> Credentials:
    """For a member that has a copy. `followers` is how many nodes it can reach, itself included."""
    assert state.heritage
    roster = state.roster
    roster = roster.but(term=roster.term + 1, followers=followers, coordinator=state.key.id, version=roster.version + 1)
    return _in_office(state, roster)


def shown(state: Credentials, signed: bytes, now_s: float) -> Credentials:
    """After a roster whose signer this node trusts, and which does not revoke it. It is `state` if nothing is new."""
    offered, kept = Roster.read(signed), forks.sifted(state.rosters, signed)
    roster = forks.union(*map(Roster.read, kept))
    # The same rank with other contents: a restored coordinator has counted up to where it had been before.
    is_twin = offered.rank == roster.rank and offered != roster
    if roster.get(state.key.id) is None or (tuple(kept) == state.rosters and not (is_twin and state.authority)):
        return state
    if roster.coordinator != state.key.id:
        if state.authority:
            heritage = Heritage(authority=state.authority, reign=state.roster.reign, made_s=now_s)
            state = state.but(authority=None, heritage=heritage)
        return state.but(grant=state.grant.but(roster=kept[0]), unmerged=tuple(kept[1:]))
    if not (state.authority or state.heritage):
        return state
    # A node that has no authority yet was restored from a backup that is older than its promotion.
    nodes = tuple(state.node if node.id == state.key.id else node for node in roster.nodes)
    return _in_office(state, roster.but(version=max(roster.version, offered.version) + 1, nodes=nodes))


def _in_office(state: Credentials, roster: Roster) -> Credentials:
    if state.heritage:
        state = state.but(authority=state.heritage.authority.without_open_invites(), heritage=None)
    return state.but(grant=state.grant.but(roster=roster.signed(state.key)), unmerged=())
