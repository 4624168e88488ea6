"""Rosters that differ because the coordinator went back to an earlier state, by a restore or a rollback.

A node leaves a roster only by being revoked, and stays revoked, so any two rosters have a union that loses nothing.
"""

from baton_agent.mesh.roster import Roster


def forgets(roster: Roster, known: Roster) -> bool:
    """Whether `known` tells of a join or a revocation that `roster` does not."""
    revoked = {each.node.id for each in roster.revoked}
    heard_of = revoked | {node.id for node in roster.nodes}
    return any(each.node.id not in revoked for each in known.revoked) or any(
        node.id not in heard_of for node in known.nodes
    )


def merged(own: Roster, other: Roster) -> Roster:
    """What the coordinator signs on seeing another roster of its own. It is `own` if that needs no change."""
    if other == own or (other.version < own.version and not forgets(own, other)):
        return own
    older, newer = sorted((own, other), key=lambda roster: roster.version)
    revoked = {each.node.id: each for each in (*older.revoked, *newer.revoked)}
    itself = (node for node in own.nodes if node.id == own.coordinator)
    nodes = {node.id: node for node in (*older.nodes, *newer.nodes, *itself) if node.id not in revoked}
    return own.but(
        version=newer.version + 1,
        nodes=tuple(nodes.values()),
        revoked=tuple(revoked.values()),
        relays=tuple(sorted({*own.relays, *other.relays})),
    )
