"""How the coordinator's role passes from one member to another. Each step takes credentials and returns the next.

A coordinator signs with its own node's key, which it shows to nobody. So the copy that members keep lets none of them
sign as another. A new coordinator signs the roster afresh, but not the deeds in it.
"""

from baton_agent.mesh import deeds, forks
from baton_agent.mesh.credentials import Credentials, Heritage
from baton_agent.mesh.notices import News
from baton_agent.mesh.roster import Roster


def promoted(state: Credentials, followers: int) -> Credentials:
    """For a member that has a copy. `followers` is how many nodes it can reach, itself included."""
    assert state.heritage
    roster = state.roster
    roster = roster.but(term=roster.term + 1, followers=followers, coordinator=state.key.id, version=roster.version + 1)
    return _in_office(state, roster)


def shown(state: Credentials, news: News, now_s: float) -> Credentials:
    """It is `state` if nothing is new. Anyone may send news: it proves itself, or counts for nothing."""
    try:
        offered = Roster.read(news.signed)
    except ValueError:
        return state
    own_id, held = state.key.id, Roster.read(state.grant.roster)
    if offered.cluster != held.cluster:
        return state
    standing = deeds.merged(state.deeds, (*news.deeds, *offered.deeds))
    if own_id not in deeds.admitted(standing):
        return state.but(revoked=True)
    followed = forks.preferred(held, offered, standing, own_id)
    if followed.coordinator == own_id and not (state.authority or state.heritage):
        followed = held
    # The same rank with other contents: a restored coordinator has counted up to where it had been before.
    is_twin = state.authority and offered.rank == held.rank and offered != held
    if followed is held and standing == state.deeds and not is_twin:
        return state
    if followed.coordinator == own_id:
        # A node that has no authority yet was restored from a backup that is older than its promotion.
        roster = forks.amended(followed, standing)
        nodes = tuple(state.node if node.id == own_id else node for node in roster.nodes)
        return _in_office(state, roster.but(version=roster.version + 1, nodes=nodes))
    if state.authority:
        heritage = Heritage(authority=state.authority, reign=held.reign, made_s=now_s)
        state = state.but(authority=None, heritage=heritage)
    grant = state.grant if followed is held else state.grant.but(roster=news.signed)
    return state.but(grant=grant, deeds=standing)


def _in_office(state: Credentials, roster: Roster) -> Credentials:
    if state.heritage:
        state = state.but(authority=state.heritage.authority.without_open_invites(), heritage=None)
    return state.signing(roster)
