"""Which joins and revocations count. Pure.

A deed counts while both of its authors, the coordinator that signed it and the member that asked for it, are members
by deeds that count, and every revocation of either upholds it. No clock can say whether a deed came before its author's
revocation, so the revoker lists those that did. Whoever passes a deed on adds no authority to it.

Two members can each revoke the other. Nothing tells which was first, so a node keeps to the one that it heard first.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from baton_agent.mesh.keys import Key
from baton_agent.mesh.roster import Deed, Node, Role


def admission(node: Node, coordinator: Key, asker: str) -> Deed:
    return Deed(node=node, revokes=False, upholds=(), signer=coordinator.public, asker=asker).signed(coordinator)


def revocation(held: Sequence[Deed], node: Node, coordinator: Key, asker: str) -> Deed:
    upholds = tuple(deed.digest for deed in held if node.id in deed.authors)
    deed = Deed(node=node.but(endpoints=()), revokes=True, upholds=upholds, signer=coordinator.public, asker=asker)
    return deed.signed(coordinator)


def voids(revoking: Deed, deed: Deed) -> bool:
    if not deed.revokes and deed.node.id == revoking.node.id and deed.node.role is not Role.MEMBER:
        return True  # no other deed rests on it, and rented nodes come and go for years
    return revoking.node.id in deed.authors and deed.digest not in revoking.upholds


def admitted(held: Sequence[Deed]) -> dict[str, Node]:
    """The nodes that belong, by id. A key that joined twice has the same entry whichever deed came first."""
    revoked = {deed.node.id for deed in held if deed.revokes}
    joins = (deed for deed in held if deed.node.id not in revoked)
    return {deed.node.id: deed.node for deed in sorted(joins, key=lambda deed: (_makes_member(deed), deed.digest))}


def merged(held: Sequence[Deed], offered: Iterable[Deed]) -> tuple[Deed, ...]:
    """Those of both that count. Of two that void each other, it is the one that is held, or else offered first."""
    standing, known = list(held), {deed.digest for deed in held}
    news = {deed.digest: deed for deed in offered if deed.digest not in known and deed.is_authentic()}
    # A deed that is held can fall, and come back when what voided it falls. None is taken twice, so this ends.
    waiting = {deed.digest: deed for deed in (*held, *sorted(news.values(), key=lambda deed: deed.revokes))}
    while deed := _first_that_counts(waiting.values(), standing):
        del waiting[deed.digest]
        if not deed.revokes:
            standing.append(deed)
            continue
        left = _grounded(standing[0], [each for each in (*standing, deed) if not voids(deed, each)])
        if left[-1] is deed:  # or else it cuts the ground from under itself
            standing = left
    return tuple(standing)


def with_grounds(shown: Iterable[Deed], held: Sequence[Deed]) -> tuple[Deed, ...]:
    """With the joins of their authors, and of theirs, for a node that was off when those joined."""
    proof = list(shown)
    for deed in proof:  # which grows
        proof += [each for each in held if _makes_member(each) and each.node.id in deed.authors and each not in proof]
    return tuple(proof)


def _makes_member(deed: Deed) -> bool:
    return not deed.revokes and deed.node.role is Role.MEMBER


def _first_that_counts(waiting: Iterable[Deed], standing: Sequence[Deed]) -> Deed | None:
    taken = {deed.digest for deed in standing}
    members = {deed.node.id for deed in standing if _makes_member(deed)}
    revocations = defaultdict(list)
    for deed in standing:
        if deed.revokes:
            revocations[deed.node.id].append(deed)
    for deed in waiting:
        if deed.digest not in taken and deed.authors <= members:
            against = (each for node in (*deed.authors, deed.node.id) for each in revocations[node])
            if not any(voids(each, deed) for each in against):
                return deed
    return None


def _grounded(founding: Deed, deeds: Sequence[Deed]) -> list[Deed]:
    """Those whose authors are members by a chain of joins from the founder."""
    members = {founding.node.id}
    joins = [deed for deed in deeds if _makes_member(deed)]
    while joined := {deed.node.id for deed in joins if deed.authors <= members} - members:
        members |= joined
    return [founding, *(deed for deed in deeds if deed is not founding and deed.authors <= members)]
