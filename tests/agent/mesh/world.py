"""A cluster of credentials alone, on which any history can be played."""

import itertools

import pytest

from baton_agent.mesh import authority, certificates, succession
from baton_agent.mesh.credentials import Credentials, Heritage
from baton_agent.mesh.keys import Key
from baton_agent.mesh.notices import PROTOCOL, Claim, Join, Renewal
from baton_agent.mesh.roster import Role, Roster

POINT = certificates.api_point(Key(bytes(32)))


def claim(name):
    return Claim(name=name, endpoints=(), hosts=(), api_point=POINT)


def with_newcomer(state, key, name, role, asker):
    """The coordinator's credentials after an invite and its use, and the newcomer's grant."""
    state, invite = authority.invite(state, role, None, 1, (), asker)
    request = Join(claim=claim(name), clock_s=0, protocol=PROTOCOL, attempt=b"", seed=invite.seed, any_name=False)
    return authority.admit(state, key.public, request, 0)


def names(roster):
    return "".join(sorted(node.name for node in roster.nodes))


def revoked(roster):
    return {each.node.name for each in roster.revoked}


class World:
    """Nodes' credentials, by name. A node that learns of its revocation is gone."""

    def __init__(self, random, members="", compute=""):
        self.random, self.nodes = random, {}
        self.nodes["a"] = authority.found(self._key(), Renewal(claim=claim("a"), clock_s=0), None, None)
        for name in members + compute:
            self.join("a", name, Role.MEMBER if name in members else Role.COMPUTE)
        self.meet(*self.nodes)

    def __getitem__(self, name):
        return self.nodes[name]

    def join(self, coordinator, name, role=Role.MEMBER, asker=None):
        key = self._key()
        state, grant = with_newcomer(self[coordinator], key, name, role, self[asker or coordinator].key.id)
        heritage = Heritage(authority=state.authority, reign=state.roster.reign, made_s=0)
        self.nodes[coordinator] = state
        self.nodes[name] = Credentials(
            seed=key.seed,
            link_authority=state.link_authority,
            claim=claim(name),
            grant=grant,
            deeds=Roster.read(grant.roster).deeds,
            listener=None,
            advertise=None,
            heritage=heritage if role is Role.MEMBER else None,
        )

    def promote(self, name, followers=1):
        self.nodes[name] = succession.promoted(self[name], followers)

    def revoke(self, coordinator, name, asker=None):
        self.nodes[coordinator] = authority.revoke(self[coordinator], name, self[asker or coordinator].key.id, 0)

    def show(self, name, news):
        if name in self.nodes:
            self.nodes[name] = succession.shown(self[name], news, 0)
            if self[name].revoked:
                del self.nodes[name]

    def meet(self, *names):
        """They show each other what they know until nothing changes."""
        for _ in range(10):
            before = dict(self.nodes)
            for giver, taker in itertools.permutations(names, 2):
                if giver in self.nodes:
                    self.show(taker, self[giver].news)
            if self.nodes.keys() == before.keys() and all(self[name] is before[name] for name in before):
                return
        pytest.fail("The rosters never settle.")

    def coordinators(self):
        return [name for name, state in self.nodes.items() if state.authority]

    def followed(self):
        return {state.roster.get(state.roster.coordinator).name for state in self.nodes.values()}

    def _key(self):
        return Key(self.random.randbytes(32))
