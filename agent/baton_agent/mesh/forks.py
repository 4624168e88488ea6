"""Which roster a node follows, when it is shown another. Pure.

Rosters differ when a coordinator went back to an earlier state, or when two nodes were coordinators out of each
other's hearing. The highest rank says who the coordinator is. A node leaves a roster only by being revoked, and stays
revoked, so the lower ones still add their joins and revocations. Only what a revoked node signed counts for nothing.
"""

from collections.abc import Sequence

from baton_agent.mesh.roster import Roster


def forgets(roster: Roster, known: Roster) -> bool:
    """Whether `known` tells of a join or a revocation that `roster` does not."""
    revoked = {each.node.id for each in roster.revoked}
    heard_of = revoked | {node.id for node in roster.nodes}
    return any(each.node.id not in revoked for each in known.revoked) or any(
        node.id not in heard_of for node in known.nodes
    )


def union(first: Roster, *others: Roster) -> Roster:
    """`first`, with the joins and revocations of the others."""
    for other in others:
        revoked = {each.node.id: each for each in (*first.revoked, *other.revoked)}
        nodes = {node.id: first.get(node.id) or node for node in (*first.nodes, *other.nodes) if node.id not in revoked}
        first = first.but(
            nodes=tuple(nodes.values()),
            revoked=tuple(revoked.values()),
            relays=tuple(sorted({*first.relays, *other.relays})),
            vouchers=other.vouchers | first.vouchers,
        )
    return first


def sifted(held: Sequence[bytes], offered: bytes) -> list[bytes]:
    """The signed roster to follow, and then those that add to it. The signer of `offered` is known to be trusted."""
    judge = Roster.read(offered)
    standing = [signed for signed in (*held, offered) if judge.trusts(Roster.read(signed).lineage)]
    kept: list[bytes] = []
    for signed in sorted(standing, key=lambda signed: Roster.read(signed).rank, reverse=True):
        if not kept or forgets(union(*map(Roster.read, kept)), Roster.read(signed)):
            kept.append(signed)
    return kept
