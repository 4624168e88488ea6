"""The coordinator's decisions. Each takes its credentials and returns the next ones, for the caller to store."""

import itertools
from datetime import UTC, datetime
from typing import Any

from baton_agent.errors import BatonError
from baton_agent.mesh import certificates, deeds, rollover
from baton_agent.mesh.addresses import MOST_ENDPOINTS, Address
from baton_agent.mesh.credentials import Authority, Credentials, Listener, Ticket
from baton_agent.mesh.invites import Invite
from baton_agent.mesh.keys import Key, node_id
from baton_agent.mesh.notices import PROTOCOL, Claim, Grant, Join, Renewal, mismatch
from baton_agent.mesh.roster import Node, Role, Roster

DAY_S = 24 * 3600
API_CERTIFICATE_S = 365 * DAY_S
CLOCK_TOLERANCE_S = 300
GUEST = "guest"
REVOKED = "This node was revoked from its cluster. To bring it back, start it with --join and a new invite."
_ANOTHER = "Run `baton invite` on a member for a new one."


def moment(clock_s: float) -> str:
    return datetime.fromtimestamp(clock_s, UTC).strftime("%Y-%m-%d %H:%M UTC")


def coordinator_of(roster: Roster) -> Node:
    if (coordinator := roster.get(roster.coordinator)) is None:
        raise BatonError("The coordinator was revoked. Run `baton promote` on a member.")
    return coordinator


def held(state: Credentials) -> Authority:
    if state.authority is None:
        raise BatonError(f"Only the coordinator, {coordinator_of(state.roster).name}, can do that.")
    return state.authority


def found(key: Key, request: Renewal, listener: Listener | None, advertise: Address | None) -> Credentials:
    link = Key.generate()
    authority = Authority(link_seed=link.seed, api=rollover.first(request.clock_s))
    node = Node(key=key.public, name=request.claim.name, role=Role.MEMBER, endpoints=request.claim.endpoints)
    roster = Roster(
        cluster=key.id,
        version=1,
        coordinator=key.id,
        nodes=(node,),
        deeds=(deeds.admission(node, key, key.id),),
        api_authority=Key(authority.api.seed).id,
    )
    return Credentials(
        seed=key.seed,
        link_authority=certificates.link_authority(link),
        claim=request.claim,
        grant=_grant(authority, roster.signed(key), node, request.claim, request.clock_s),
        deeds=roster.deeds,
        listener=listener,
        advertise=advertise,
        authority=authority,
    )


def invite(
    state: Credentials, role: Role, relay: Address | None, expires_s: int, extra: tuple[Address, ...], asker: str
) -> tuple[Credentials, Invite]:
    roster, guest, link = state.roster, Key.generate(), Key(held(state).link_seed)
    others = [endpoint for node in roster.nodes for endpoint in node.endpoints]
    endpoints = [*dict.fromkeys([*roster.relays, *extra, *state.node.endpoints, *others])]
    made = Invite(
        authority=state.link_authority,
        cluster=roster.cluster,
        coordinator=state.key.public,
        seed=guest.seed,
        certificate=certificates.for_link(link, GUEST, guest.public, [relay.host] if relay else []),
        role=role,
        expires_s=expires_s,
        endpoints=tuple(endpoint for endpoint in endpoints if endpoint != relay)[:MOST_ENDPOINTS],
        relay=relay,
    )
    state = _noted(state, guest.id, Ticket(role=role, expires_s=expires_s, relay=relay, asker=asker))
    return (_amended(state, relays=tuple(sorted({*roster.relays, relay}))) if relay else state), made


def admit(state: Credentials, key: bytes, join: Join, now_s: float) -> tuple[Credentials, Grant]:
    """Raises `BatonError`, in words meant for the newcomer. A refusal does not use the invite up."""
    if join.protocol != PROTOCOL:
        raise BatonError(mismatch("This machine", join.protocol, "the cluster", PROTOCOL))
    if state.authority is None:
        raise BatonError(f"The invite is from {state.node.name}, which is no longer the coordinator. {_ANOTHER}")
    identifier, ticket_id = node_id(key), Key(join.seed).id
    ticket = state.authority.tickets.get(ticket_id)
    if state.roster.revocation(identifier):
        raise BatonError(REVOKED)
    if ticket is None:
        raise BatonError(f"This cluster's coordinator did not make that invite. {_ANOTHER}")
    is_repeated = ticket.used_by == identifier and state.roster.get(identifier)
    if ticket.used_by is not None and not is_repeated:
        raise BatonError(f"The invite was already used, and each works once. {_ANOTHER}")
    if ticket.used_by is None and not state.roster.get(ticket.asker):
        raise BatonError(f"The invite was made on a member that has since been revoked. {_ANOTHER}")
    if ticket.used_by is None and now_s > ticket.expires_s:
        clocks = (
            f" The coordinator's clock reads {moment(now_s)} and this machine's {moment(join.clock_s)}: one is wrong."
            if abs(now_s - join.clock_s) > CLOCK_TOLERANCE_S
            else ""
        )
        raise BatonError(f"The invite expired at {moment(ticket.expires_s)}.{clocks} {_ANOTHER}")
    name = join.claim.name
    if join.any_name:
        numbered = itertools.chain([name], (f"{name[:56]}-{number}" for number in itertools.count(2)))
        name = next(name for name in numbered if _is_free(state.roster, name, key))
    request = Renewal(claim=join.claim.but(name=name), clock_s=join.clock_s)
    if not state.roster.get(identifier):
        node = Node(key=key, name=name, role=ticket.role, endpoints=join.claim.endpoints)
        _require_free(state.roster, name, key)
        joined = (*state.deeds, deeds.admission(node, state.key, ticket.asker))
        state = _amended(state, nodes=(*state.roster.nodes, node), deeds=joined)
    return certify(_noted(state, ticket_id, ticket.but(used_by=identifier)), identifier, request, now_s)


def certify(state: Credentials, identifier: str, request: Renewal, now_s: float) -> tuple[Credentials, Grant]:
    claim = request.claim
    if (known := state.roster.get(identifier)) is None:
        raise BatonError(REVOKED)
    _require_free(state.roster, claim.name, known.key)
    node = known.but(name=claim.name, endpoints=claim.endpoints)
    state = _amended(state, nodes=tuple(node if each is known else each for each in state.roster.nodes))
    # Nobody knows which clock is right, and the later one gives a certificate that is good by both.
    now_s = max(now_s, request.clock_s)
    if node.role is Role.MEMBER:
        state = rolled_over(state, now_s)
    return state, _grant(held(state), state.grant.roster, node, claim, now_s)


def revoke(state: Credentials, name: str, asker: str, now_s: float) -> Credentials:
    held(state)
    roster = state.roster
    node = roster.get(name) or roster.named(name)
    if node is None:
        raise BatonError(f"No node is named {name!r}. The nodes are {', '.join(each.name for each in roster.nodes)}.")
    if node.id == roster.coordinator:
        raise BatonError(f"{node.name} is the coordinator, and cannot revoke itself.")
    if node.id == asker:
        raise BatonError(f"{node.name} cannot revoke itself. Give this command on another member.")
    if not roster.get(asker):
        raise BatonError(REVOKED)
    standing = deeds.merged(state.deeds, [deeds.revocation(state.deeds, node, state.key, asker)])
    state = _amended(state, nodes=tuple(each for each in roster.nodes if each.id != node.id), deeds=standing)
    return rolled_over(with_current_relays(state, now_s), now_s)


def withdraw(state: Credentials, ticket_id: str, asker: str, now_s: float) -> Credentials:
    """Ends an invite, and revokes the node that used it, whatever it calls itself. Harmless a second time."""
    if (ticket := held(state).tickets.get(ticket_id)) is None:
        return state
    if ticket.used_by and state.roster.get(ticket.used_by):
        return revoke(state, ticket.used_by, asker, now_s)
    return _noted(state, ticket_id, ticket.but(used_by=ticket.used_by or ""))


def with_current_relays(state: Credentials, now_s: float) -> Credentials:
    """Lists the relays that have joined, and those whose invites are still good."""
    joined = {endpoint for node in state.roster.nodes if node.role is Role.RELAY for endpoint in node.endpoints}
    tickets = held(state).tickets.values()
    awaited = {each.relay for each in tickets if each.relay and each.used_by is None and now_s <= each.expires_s}
    return _amended(state, relays=tuple(sorted(joined | awaited)))


def rolled_over(state: Credentials, now_s: float) -> Credentials:
    """With a new authority for the API, if one is due."""
    authority = held(state)
    if (api := rollover.current(authority.api, state.roster, now_s)) is not authority.api:
        state = state.but(authority=authority.but(api=api))
    return _amended(state, api_authority=Key(api.seed).id)


def _is_free(roster: Roster, name: str, key: bytes) -> bool:
    holder = roster.named(name)
    return holder is None or holder.key == key


def _require_free(roster: Roster, name: str, key: bytes) -> None:
    if not _is_free(roster, name, key):
        raise BatonError(f"The cluster already has a node named {name}. Give another --name, or revoke that node.")


def _noted(state: Credentials, ticket_id: str, ticket: Ticket) -> Credentials:
    authority = held(state)
    return state.but(authority=authority.but(tickets=authority.tickets | {ticket_id: ticket}))


def _amended(state: Credentials, **changes: Any) -> Credentials:
    if all(getattr(state.roster, name) == value for name, value in changes.items()):
        return state
    return state.signing(state.roster.but(version=state.roster.version + 1, **changes))


def _grant(authority: Authority, roster: bytes, node: Node, claim: Claim, now_s: float) -> Grant:
    api, until_s = authority.api, now_s + API_CERTIFICATE_S
    return Grant(
        roster=roster,
        link_certificate=certificates.for_link(Key(authority.link_seed), node.id, node.key, claim.hosts),
        api_authority=api.certificate,
        api_chain=api.chain,
        api_certificate=(
            certificates.for_api(Key(api.seed), node.name, claim.api_point, claim.hosts, until_s)
            if node.role is Role.MEMBER
            else None
        ),
    )
