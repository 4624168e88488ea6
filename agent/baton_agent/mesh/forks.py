"""Which roster a node follows, when it is shown another. Pure.

Rosters differ when a coordinator went back to an earlier state, or when two nodes were coordinators out of each
other's hearing. A roster says who the coordinator is, and gives names and addresses. Only deeds say who belongs.
"""

from collections.abc import Sequence

from baton_agent.mesh import deeds
from baton_agent.mesh.roster import Deed, Rank, Role, Roster


def amended(roster: Roster, standing: tuple[Deed, ...]) -> Roster:
    """With the nodes that these deeds admit, and no others. That can leave it without its coordinator."""
    admitted = deeds.admitted(standing)
    listed = {node.id: node.but(role=admitted[node.id].role) for node in roster.nodes if node.id in admitted}
    unlisted = [node for node in admitted.values() if node.id not in listed]
    relays = {*roster.relays, *(end for node in unlisted if node.role is Role.RELAY for end in node.endpoints)}
    # In the roster's order, so that nodes which agree have equal rosters.
    places = {deed.digest: place for place, deed in enumerate(roster.deeds)}
    ordered = (standing[0], *sorted(standing[1:], key=lambda deed: (places.get(deed.digest, len(places)), deed.digest)))
    return roster.but(nodes=(*listed.values(), *unlisted), deeds=ordered, relays=tuple(sorted(relays)))


def is_misled(roster: Roster, standing: Sequence[Deed]) -> bool:
    """Whether it has a revocation that does not count. That may be of the only member that could put it right."""
    return not {deed.digest for deed in roster.deeds if deed.revokes} <= {deed.digest for deed in standing}


def preferred(held: Roster, offered: Roster, standing: Sequence[Deed], own_id: str) -> Roster:
    members = {node.id for node in deeds.admitted(standing).values() if node.role is Role.MEMBER}

    def merit(roster: Roster) -> tuple[bool, bool, Rank]:
        # This node is about to put its own right.
        is_sound = roster.coordinator == own_id or not is_misled(roster, standing)
        return roster.coordinator in members, is_sound, roster.rank

    return max(held, offered, key=merit) if offered.coordinator in members else held
