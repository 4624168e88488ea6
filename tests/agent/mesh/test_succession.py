"""Who is the coordinator: first with credentials alone, and then between real nodes."""

import base64
import itertools
import shutil
from random import Random

import pytest

from baton_agent.errors import BatonError
from baton_agent.mesh import authority, certificates, credentials, succession
from baton_agent.mesh.credentials import Credentials, Heritage
from baton_agent.mesh.keys import Key
from baton_agent.mesh.notices import Claim, Renewal, Revoked
from baton_agent.mesh.roster import Node, Role, Roster
from tests.agent.mesh.cluster import ask, free_address, in_cluster, parted, until

POINT = certificates.api_point(Key(bytes(32)))


class World:
    """Nodes' credentials, by name. A node that learns of its revocation is gone."""

    def __init__(self, random, members="", compute=""):
        self.random, self.nodes = random, {}
        self.nodes["a"] = authority.found(self._key(), self._request("a"), None, None)
        for name in members + compute:
            self.join("a", name, Role.MEMBER if name in members else Role.COMPUTE)
        self.meet(*self.nodes)

    def __getitem__(self, name):
        return self.nodes[name]

    def join(self, coordinator, name, role=Role.MEMBER):
        key, request = self._key(), self._request(name)
        state, grant = authority.certify(self[coordinator], key.public, role, request, 0)
        heritage = Heritage(authority=state.authority, reign=state.roster.reign, made_s=0)
        self.nodes[coordinator] = state
        self.nodes[name] = Credentials(
            seed=key.seed,
            link_authority=state.link_authority,
            claim=request.claim,
            grant=grant,
            listener=None,
            advertise=None,
            heritage=heritage if role is Role.MEMBER else None,
        )

    def promote(self, name, followers=1):
        self.nodes[name] = succession.promoted(self[name], followers)

    def revoke(self, coordinator, name):
        self.nodes[coordinator] = authority.revoke(self[coordinator], name, 0)

    def meet(self, *names):
        """They show each other their rosters until nothing changes."""
        for _ in range(10):
            before = dict(self.nodes)
            for giver, taker in itertools.permutations(names, 2):
                for signed in self[giver].rosters if giver in self.nodes else ():
                    self._show(taker, signed)
            if self.nodes.keys() == before.keys() and all(self[name] is before[name] for name in before):
                return
        pytest.fail("The rosters never settle.")

    def coordinators(self):
        return [name for name, state in self.nodes.items() if state.authority]

    def followed(self):
        return {state.roster.get(state.roster.coordinator).name for state in self.nodes.values()}

    def _show(self, name, signed):
        offered = Roster.read(signed)
        if name in self.nodes and self[name].roster.trusts(offered.lineage):
            if offered.revocation(self[name].key.id):
                del self.nodes[name]
            else:
                self.nodes[name] = succession.shown(self[name], signed, 0)

    def _key(self):
        return Key(self.random.randbytes(32))

    def _request(self, name):
        return Renewal(claim=Claim(name=name, endpoints=(), hosts=(), api_point=POINT), clock_s=0)


def names(roster):
    return "".join(sorted(node.name for node in roster.nodes))


@pytest.mark.parametrize("seed", range(10))
def test_after_any_promotions_joins_and_partitions_there_is_one_coordinator_and_no_news_is_lost(seed):
    world = World(random := Random(seed), "bc", "xy")
    newcomers, revoked = iter("defghijklmnopq"), set()
    for _ in range(14):
        coordinator = random.choice(world.coordinators())
        match random.choice(["promote", "promote", "join", "revoke", "meet", "meet"]):
            case "promote":
                heirs = [name for name, state in world.nodes.items() if state.heritage]
                if heirs:
                    world.promote(random.choice(heirs), random.randint(1, 2))
            case "join" if len(world.nodes) < 8:
                world.join(coordinator, next(newcomers))
            case "revoke" if world[coordinator].roster.named(name := random.choice("xy")):
                world.revoke(coordinator, name)
                revoked.add(name)
            case "meet":
                world.meet(*random.sample(sorted(world.nodes), 3))
    expected = "".join(sorted(world.nodes.keys() - revoked))
    highest = max(state.roster.reign for state in world.nodes.values())
    world.meet(*world.nodes)
    (winner,) = world.coordinators()
    assert {state.rosters for state in world.nodes.values()} == {world[winner].rosters}
    assert (names(world[winner].roster), world[winner].roster.reign) == (expected, highest)


@pytest.mark.parametrize(("winner", "loser"), ["bc", "cb"])
def test_of_two_promotions_the_one_that_reached_more_nodes_prevails(winner, loser):
    world = World(Random(0), "bc")
    world.promote(winner, followers=2)
    world.promote(loser, followers=1)
    for name in "def":
        world.join(loser, name)
    world.meet(*world.nodes)
    assert (world.coordinators(), names(world[winner].roster)) == ([winner], "abcdef")


def test_a_coordinator_steps_down_on_a_third_nodes_word_and_its_revocations_hold_meanwhile():
    world = World(Random(0), "bcd")
    world.promote("b")
    world.meet("b", "c")
    world.revoke("a", "d")
    world.meet("a", "c")
    assert not world["a"].authority
    assert names(world["a"].roster) == names(world["c"].roster) == "abc"
    # It survives a successor that never heard of it.
    world.promote("c")
    assert (names(Roster.read(world["c"].grant.roster)), world["c"].unmerged) == ("abc", ())


def test_a_node_that_was_off_follows_a_coordinator_that_joined_under_others_it_never_knew():
    world = World(Random(0), "b", "x")
    for earlier, later in ("ac", "cd", "de"):
        world.join(earlier, later)
        world.promote(later)
        world.revoke(later, earlier)
    world.meet("e", "b", "x")
    assert world["b"].roster == world["x"].roster == world["e"].roster
    assert names(world["b"].roster) == "bex"


def test_a_revoked_member_gains_nothing_by_promoting_itself_or_a_node_of_its_own():
    world = World(Random(0), "bc", "x")
    world.revoke("a", "b")
    world.meet("a", "c")
    world.promote("b", followers=99)
    world.revoke("b", "a")
    world.join("b", "p")
    world.promote("p")
    assert not any(world[name].roster.trusts(world[rogue].roster.lineage) for name in "ac" for rogue in "bp")


def test_nodes_that_followed_a_revoked_member_return_when_they_hear_of_the_revocation():
    world = World(Random(0), "bc", "x")
    world.revoke("a", "b")
    world.promote("b", followers=99)
    world.join("b", "p")
    world.promote("p")
    world.meet("p", "x", "c")
    assert world["x"].roster.coordinator == world["p"].key.id
    world.meet("a", "x", "c")
    assert world["x"].roster == world["c"].roster == world["a"].roster
    assert names(world["x"].roster) == "acx"


def test_a_compute_node_can_make_no_coordinator_of_itself_or_of_another_key():
    world = World(Random(0), "b", "x")
    state, puppet = world["x"], Key.generate()
    as_member = state.node.but(role=Role.MEMBER)
    nodes = (world["a"].node, as_member, Node(key=puppet.public, name="p", role=Role.MEMBER, endpoints=()))
    own = Roster.read(state.roster.but(term=2, coordinator=state.key.id, nodes=nodes).signed(state.key))
    puppets = Roster.read(own.but(term=3, coordinator=puppet.id).signed(puppet))
    misnamed = puppets.lineage.vouchers[0].but(sponsor=world["a"].key.public)
    for lineage in (own.lineage, puppets.lineage, puppets.lineage.but(vouchers=(misnamed,))):
        assert not world["b"].roster.trusts(lineage)
    with pytest.raises(ValueError, match="signature"):
        Roster.read(state.roster.but(version=99).signed(state.key))


def test_a_backup_from_before_a_promotion_takes_up_the_role_again():
    world = World(Random(0), "bc")
    backup = world["b"]
    world.promote("b")
    world.meet(*world.nodes)
    world.nodes["b"] = backup
    world.meet(*world.nodes)
    assert (world.coordinators(), world.followed()) == (["b"], {"b"})


def promote(mesh, coordinator, followers=1):
    mesh.inherit(coordinator.heritage)
    mesh.promote(followers)


async def agree(coordinator, *others):
    await until(lambda: all(each.signed_rosters == coordinator.signed_rosters for each in others))
    assert coordinator.is_coordinator and not any(each.is_coordinator for each in others)


@in_cluster
async def test_members_compute_nodes_and_relays_follow_and_so_does_a_restored_coordinator(cluster):
    a, b = await cluster.pair()
    x = await cluster.add(a, "x", Role.COMPUTE)
    open_invite, signature = await a.invite(), a.sign(b"name")
    await agree(a, b, x)
    await cluster.stop(a)
    shutil.copytree(cluster.root / "a", cluster.root / "backup")
    promote(b, a)
    await agree(b, x)
    assert x.verify(b"name", b.sign(b"name")) and not x.verify(b"name", signature)
    address = free_address()
    relay = await cluster.start("r", invite=await b.invite(relay=address), listen=address, is_relay=True)

    a = await cluster.start("backup", name="a")
    await agree(b, a, x, relay)
    with pytest.raises(BatonError, match="Only the coordinator, b,"):
        a.revoke("x")
    with pytest.raises(BatonError, match="from a, which is no longer the coordinator"):
        await cluster.start("late", invite=open_invite)
    promote(a, b)
    await agree(a, b, x, relay)
    with pytest.raises(BatonError, match="already used"):
        await cluster.start("late", invite=open_invite)

    held = a.heritage.authority
    seeds = (held.link_seed, held.api.seed, a._board.state.seed)
    secrets = [base64.urlsafe_b64encode(seed).rstrip(b"=") for seed in seeds]
    known = {name: [each in credentials.load(cluster.root / name).encode() for each in secrets] for name in "bxr"}
    assert known == {"b": [True, True, False], "x": [False] * 3, "r": [False] * 3}


@in_cluster
async def test_when_a_partition_heals_one_coordinator_is_left_with_the_news_of_both(cluster):
    a, b = await cluster.pair()
    c, x = await cluster.add(a, "c"), await cluster.add(a, "x", Role.COMPUTE)
    await agree(a, b, c, x)
    with parted([a, x], [b, c]):
        promote(b, a, followers=2)
        await agree(b, c)
        a.revoke("x")
        await a.invite(relay=free_address())
        assert a.is_coordinator and a.roster.version > b.roster.version
    await until(lambda: names(b.roster) == "abc")
    await agree(b, a, c)
    assert await ask(a, b) == b"hello"


@in_cluster
async def test_a_member_that_was_revoked_unawares_is_stopped_and_its_followers_return(cluster):
    a, b = await cluster.pair()
    x = await cluster.add(a, "x", Role.COMPUTE)
    await agree(a, b, x)
    b.inherit(a.heritage)
    with parted([a], [b, x]):
        a.revoke("b")
        b.promote(2)
        await agree(b, x)
        key = b._board.state.key
        a._board._heed(x.node.key, Revoked(proof=key.sign("revoked", a.node.key), signer=b.roster.lineage))
        assert not a.offer_roster(b.signed_rosters[0]) and not a._board.ending
    with pytest.raises(BatonError, match="revoked"):
        await b.ended()
    await agree(a, x)
    assert names(x.roster) == "ax"
