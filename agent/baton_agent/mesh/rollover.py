"""The authority that the API's clients trust, and how each gives way to the next. Pure.

Members hold its key, so that clients notice nothing when one is promoted. So a key is retired when a member is revoked,
and otherwise with age. Each key certifies the next, and a server shows that chain, so a client that has an earlier
authority's certificate goes on working until that expires.
"""

from baton_agent.mesh import certificates
from baton_agent.mesh.keys import Key
from baton_agent.mesh.roster import Record, Role, Roster

YEAR_S = 365.25 * 24 * 3600
IN_USE_S = 3 * YEAR_S
LIFE_S = IN_USE_S + 10 * YEAR_S
# Even if they have expired, so that a clock which leaps ahead and is put right has cut no client off.
_ALWAYS_KEPT = 4


class ApiAuthority(Record):
    seed: bytes
    certificate: bytes
    chain: tuple[bytes, ...]
    """Each key's certificate from the key before it, newest first."""
    made_s: float
    revoked_members: tuple[str, ...]
    """The ids of those that there were when it was made. Any later one may know it."""


def first(now_s: float) -> ApiAuthority:
    key = Key.generate()
    certificate = certificates.api_authority(key, now_s + LIFE_S)
    return ApiAuthority(seed=key.seed, certificate=certificate, chain=(), made_s=now_s, revoked_members=())


def current(held: ApiAuthority, roster: Roster, now_s: float) -> ApiAuthority:
    """`held`, or its successor if one is due."""
    revoked = tuple(sorted(each.node.id for each in roster.revoked if each.node.role is Role.MEMBER))
    if revoked == held.revoked_members and now_s < held.made_s + IN_USE_S:
        return held
    successor = first(now_s)
    link = certificates.api_successor(Key(held.seed), Key(successor.seed), held.made_s + LIFE_S)
    chain = (link, *held.chain)
    unexpired = (each for each in chain[_ALWAYS_KEPT:] if certificates.expiry_s(each) > now_s)
    return successor.but(chain=(*chain[:_ALWAYS_KEPT], *unexpired), revoked_members=revoked)
