"""Who is the coordinator: first with credentials alone, and then between real nodes."""

import base64
import shutil
from random import Random

import pytest

from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.mesh import authority, credentials, deeds, transport
from baton_agent.mesh.keys import Key
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.notices import News, Renewal, Revoked
from baton_agent.mesh.roster import Node, Role, Roster
from baton_agent.mesh.settings import Settings
from tests.agent.mesh.cluster import ask, free_address, in_cluster, parted, until
from tests.agent.mesh.world import World, claim, names, revoked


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
    assert (names(Roster.read(world["c"].grant.roster)), world["c"].news.deeds) == ("abc", ())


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
    before = world["a"], world["c"]
    world.meet(*"abcp")
    assert (world["a"], world["c"]) == before


@pytest.mark.parametrize("way", ["it is still in office", "its old roster is replayed", "it is promoted"])
@pytest.mark.parametrize("by_order", [False, True], ids=["signed", "asked for"])
def test_a_former_coordinator_that_was_away_cannot_be_made_to_act_for_a_revoked_member(way, by_order):
    world = World(Random(0), "bcr", "x")
    old = world["a"].news
    world.promote("b")
    world.meet(*"bcrx" + "a" * (way != "it is still in office"))
    world.revoke("b", "r")
    world.meet(*"bcx")

    def misdeeds(coordinator):
        world.join(coordinator, "p", asker="r")
        world.revoke(coordinator, "c", asker="r")

    world.promote("r")
    if not by_order:
        misdeeds("r")
    # A roster of no rank is not followed, unless it revokes the coordinator.
    if way == "its old roster is replayed":
        world.revoke("r", "b")
    world.show("a", News(signed=world["r"].roster.but(term=0).signed(world["r"].key)))
    world.show("a", old)
    if way == "it is promoted":
        world.promote("a", followers=9)
    if by_order:
        misdeeds("a")
    assert world["a"].authority and "p" in names(world["a"].roster) and "c" in revoked(world["a"].roster)
    world.nodes["a"], _ = authority.certify(world["a"], world["p"].key.id, Renewal(claim=claim("p"), clock_s=0), 0)
    world.promote("p", followers=99)

    for name in "bcx":
        for rogue in "arp":
            world.show(name, world[rogue].news)
        assert (names(world[name].roster), world[name].roster.coordinator) == ("abcx", world["b"].key.id)
    world.meet(*"abcx")
    assert world["b"].roster == world["c"].roster == world["x"].roster and names(world["b"].roster) == "abcx"
    assert (world["a"].roster == world["b"].roster) == (way != "its old roster is replayed")


def test_a_second_revocation_by_a_misled_coordinator_upholds_no_more_than_the_first():
    world = World(Random(0), "br")
    world.promote("b")
    world.revoke("b", "r")
    world.join("a", "p", asker="r")
    world.revoke("a", "r")
    world.meet("a", "b")
    assert names(world["a"].roster) == names(world["b"].roster) == "ab"


def test_what_a_member_did_before_its_revocation_stands_and_its_open_invites_do_not():
    world = World(Random(0), "bc", "xy")
    world.join("a", "d", asker="c")
    world.revoke("a", "x", asker="c")
    with pytest.raises(BatonError, match="c cannot revoke itself"):
        world.revoke("a", "c", asker="c")
    world.revoke("a", "c")
    world.meet("a", "b")
    assert (names(world["b"].roster), revoked(world["b"].roster)) == ("abdy", {"c", "x"})
    with pytest.raises(BatonError, match="made on a member that has since been revoked"):
        world.join("a", "e", asker="c")


def test_nodes_that_followed_a_revoked_member_return_when_they_hear_of_the_revocation():
    world = World(Random(0), "bc", "x")
    world.revoke("a", "b")
    world.promote("b", followers=99)
    world.join("b", "p")
    world.promote("p")
    world.join("p", "q")
    world.meet("p", "x", "c")
    assert world["x"].roster.coordinator == world["p"].key.id
    world.meet("a", "x", "c")
    assert world["x"].roster == world["c"].roster == world["a"].roster
    assert names(world["x"].roster) == "acx"


def test_when_both_coordinators_have_been_revoked_the_nodes_hold_that_and_one_can_be_promoted():
    world = World(Random(0), "bcde")
    for revoker, coordinator in ("db", "ec"):
        world.promote(revoker)
        world.revoke(revoker, coordinator)
    world.promote("b", followers=2)
    world.promote("c", followers=3)
    world.show("a", world["b"].news)
    world.show("a", world["c"].news.but(deeds=(*world["d"].deeds, *world["e"].deeds)))
    assert names(world["a"].roster) == "ade"
    with pytest.raises(BatonError, match="The coordinator was revoked"):
        world.revoke("a", "d")
    world.promote("a")
    world.meet(*world.nodes)
    assert (world.coordinators(), world.followed()) == (["a"], {"a"})


def test_a_compute_node_can_make_no_coordinator_of_itself_or_of_another_key():
    world = World(Random(0), "b", "x")
    state, puppet, before = world["x"], Key.generate(), world["b"]
    as_member, p = state.node.but(role=Role.MEMBER), Node(key=puppet.public, name="p", role=Role.MEMBER, endpoints=())
    made = [deeds.admission(node, state.key, state.key.id) for node in (as_member, p)]
    misnamed = [each.but(signer=world["a"].key.public, asker=world["a"].key.id) for each in made]
    upgraded = [each.but(node=as_member) for each in state.deeds if each.node == state.node]
    roster = state.roster.but(term=2, nodes=(as_member, p), deeds=(*made, *misnamed, *upgraded, *state.deeds))
    for key in (state.key, puppet):
        world.show("b", News(signed=roster.but(coordinator=key.id).signed(key)))
    assert world["b"] is before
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
    await until(lambda: all(each.news == coordinator.news for each in others))
    assert coordinator.is_coordinator and not any(each.is_coordinator for each in others)


@in_cluster
async def test_members_compute_nodes_and_relays_follow_and_so_does_a_restored_coordinator(cluster, monkeypatch):
    monkeypatch.setattr(transport, "DIAL_S", 2.5)  # so that none is given up halfway, which holds the relay's port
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
        state = b._board.state
        a._board._heed(x.node.key, Revoked(proof=(deeds.revocation(state.deeds, a.node, state.key, b.node.id),)))
        assert not a.offer(b.news) and not a._board.ending
    with pytest.raises(BatonError, match="revoked"):
        await b.ended()
    await agree(a, x)
    assert names(x.roster) == "ax"


@in_cluster
async def test_a_node_whose_join_is_void_is_told_and_a_revocation_that_is_void_is_named(cluster, caplog):
    a, b = await cluster.pair()
    c, x = await cluster.add(a, "c"), await cluster.add(a, "x", Role.COMPUTE)
    await agree(a, b, c, x)
    await cluster.stop(b)
    await cluster.stop(x)
    a.revoke("x")
    late = await cluster.add(a, "late")
    await agree(a, c, late)
    view = Cluster(c, cluster.root / "names")
    assert view.absence(late.node.id) is None
    await cluster.stop(a)
    b = await Mesh.load(cluster.root / "b", Settings(relays=()))
    promote(b, a)
    b.revoke("a")
    b._board.end("it starts again")
    b = await cluster.start("b")
    with pytest.raises(BatonError, match="revoked"):
        await late.ended()
    await agree(b, c)
    assert (names(c.roster), view.absence(late.node.id)) == ("bcx", "late was revoked")
    assert any("x is back in the cluster" in each and "`baton revoke x`" in each for each in caplog.messages)


@in_cluster
async def test_a_node_that_a_revoked_member_has_turned_against_its_revoker_is_named_and_not_followed(cluster):
    a, b = await cluster.pair()
    c, r = await cluster.add(a, "c"), await cluster.add(a, "r")
    await agree(a, b, c, r)
    with parted([a, r], [b, c]):
        promote(b, a)
        b.revoke("r")
        await agree(b, c)
        a.revoke("b", asker=r.node)
    await until(lambda: any("a follows a revoked member" in each for each in c.problems()))
    assert not b.offer(a.news)
    await agree(b, c)
    assert names(c.roster) == "abc"
