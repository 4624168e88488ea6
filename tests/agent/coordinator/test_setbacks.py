"""Full disks, odd answers and unlucky timing, on real agents."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from baton_agent.coordinator import orders, tending
from baton_agent.coordinator.listings import Listing, Listings
from baton_agent.coordinator.orders import Order
from baton_agent.coordinator.plan import Wishes
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.mesh.keys import Key
from baton_agent.mesh.roster import Role
from baton_agent.node import pipeline, reports
from tests.agent.coordinator.rig import ALL, MB, NOTHING, Rig, eventually, failure_of, live_workers
from tests.agent.mesh.world import with_newcomer

pytestmark = pytest.mark.anyio


@pytest.fixture
def full_disks(monkeypatch):
    """The rigs in this list have no free disk space."""
    full, measure = [], shutil.disk_usage

    def usage(path):
        found = measure(path)
        return found._replace(free=0) if any(path.is_relative_to(rig.state.root) for rig in full) else found

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return full


async def stop_unannounced(rig):
    """As a crash, without the wait for its links to time out."""
    rig.agent.cluster.leave = lambda: asyncio.sleep(0)
    await rig.stop()


async def test_a_node_with_a_full_disk_is_passed_over_and_named(cluster, full_disks):
    a, b, c = await cluster(NOTHING, ALL, ALL)
    full_disks += [b, c]
    assert "b is given no new layers, because its disk has 0" in await a.try_deploy()
    full_disks.remove(c)
    await a.deploy()
    assert await a.column("node") == ["c"]

    await c.stop()
    assert "b is given no new layers, because its disk has 0" in (await a.until("waiting"))["reason"]
    full_disks.clear()
    a.agent.cluster.changes.notify()
    await a.until("ready")


async def test_a_slice_moves_on_if_its_disk_has_filled_since_it_was_placed(cluster, full_disks):
    a, b = await cluster(ALL, ALL)
    await a.deploy(slices=2)
    await b.until("ready")
    await stop_unannounced(b)
    shutil.rmtree(b.state.copies)
    full_disks.append(b)
    await b.boot(ALL)
    assert await a.answer() == "0 3"
    assert await a.column("node") == ["a", "a"]
    assert "b has no disk space for layers" in (await a.status())["rebuilt"]


async def test_a_node_that_refuses_or_garbles_its_answers_does_not_stop_the_others(cluster, caplog):
    a, b = await cluster(ALL, ALL, compute="b")

    async def refuse(_):
        raise BatonError("Its card has gone.")

    reports.SURVEY.serve(b.agent.cluster.mesh, refuse)
    b.agent.cluster.mesh.serve(reports.REPORT.name, lambda stream: stream.send(b"+{}"))
    await a.deploy()
    assert await a.column("node") == ["a"]
    assert "b could not answer 'survey': Its card has gone." in caplog.text


async def test_a_slice_that_failed_unseen_by_the_coordinator_answers_once_its_node_has_restarted(cluster, monkeypatch):
    monkeypatch.setattr(tending.Tending, "_tend", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr(pipeline, "_FAILED_PAUSE_S", 0.1)
    entry, other = await cluster(ALL, ALL, compute="b")
    await entry.deploy(slices=2)
    other.script({"load": "refuse"})
    assert "lm_head" in str(await entry.failure("3:crash"))
    other.script()
    await other.boot(ALL)
    await entry.until("ready")


async def test_an_answer_is_never_continued_by_another_model_of_the_same_name(rig):
    await rig.deploy()
    stream, listings = await rig.open_stream(), Listings(rig.agent.cluster)
    await rig.deploy("beta")
    # All that a node sees if it was cut off while the name was undeployed, removed, imported and deployed.
    other = listings.get("beta").current
    other = other.but(id="other", cargo=replace(other.cargo, name="alpha"))
    listings.put(listings.get("alpha").but(current=other))
    assert "replaced by another model" in str(await asyncio.wait_for(failure_of(stream), 10))


async def test_a_deploy_at_a_restart_takes_up_the_workers_that_the_restart_has_begun(rig, monkeypatch):
    await rig.deploy()
    find = tending.find_models

    async def slowly(*arguments):
        await asyncio.sleep(0.5)
        return await find(*arguments)

    monkeypatch.setattr(tending, "find_models", slowly)
    await rig.boot()
    deploy, placed = rig.begin(), set()
    while not deploy.done():
        listing = Listings(rig.agent.cluster).get("alpha")
        assert listing.next is None, "the deploy started workers of its own"
        placed.update(placement.id for placement in listing.placements)
        await asyncio.sleep(0.01)
    assert (await deploy, len(placed)) == (None, 1)


async def test_listings_that_the_coordinator_had_forgotten_are_put_right_when_they_come_back(rig):
    await rig.deploy()
    listings = Listings(rig.agent.cluster)
    running = listings.get("alpha")
    await rig.undeploy()
    for stale in (running, Listing(name="alpha", next=running.current)):
        listings.put(stale)
        await asyncio.wait_for(rig.agent.cluster.changes.until(lambda: not listings.all()), 10)

    async def no_workers():
        return not live_workers()

    await eventually(no_workers)


async def test_a_newcomer_can_be_asked_about_before_membership_has_heard_of_it(rig):
    cluster, board = rig.agent.cluster, rig.agent.cluster.mesh._board
    newcomer = Key.generate()
    board.commit(with_newcomer(board.state, newcomer, "x", Role.MEMBER, cluster.id)[0])
    assert (cluster.id in cluster.present(), cluster.absence(newcomer.id)) == (True, None)


async def test_a_node_that_joins_gives_up_its_own_key_and_deployments_and_says_so(cluster, tmp_path, rigs, caplog):
    (a,) = await cluster(ALL, store="")
    rigs.append(b := Rig(tmp_path / "b"))
    await b.boot()
    await b.deploy()
    await b.boot(invite=await a.invite(Role.COMPUTE))
    assert "alpha is no longer deployed" in caplog.text
    assert (b.state.key_file.exists(), DesiredState(b.state).all()) == (False, {})


async def test_members_follow_a_new_key_however_soon_the_coordinator_is_back(cluster):
    a, b = await cluster(ALL, ALL)
    await stop_unannounced(a)
    a.state.key_file.unlink()
    await a.boot(ALL)

    async def has_followed():
        return b.agent.key == a.agent.key

    await asyncio.wait_for(eventually(has_followed), 20)


async def test_a_member_whose_key_has_not_come_does_not_make_one_up(cluster):
    a, b = await cluster(ALL, ALL)
    await a.stop()
    b.state.key_file.unlink()
    await b.boot(ALL)
    assert not b.state.key_file.exists()


async def test_the_plan_of_a_model_that_waits_for_a_node_is_not_its_old_one(cluster):
    a, b = await cluster(NOTHING, ALL)
    await a.deploy()
    await b.stop()
    await a.until("waiting")
    with pytest.raises(BatonError, match="Node b has left"):
        await a.order(orders.PLAN, Order("alpha", Wishes(None, 160, 1)))


async def test_a_node_with_a_full_disk_keeps_its_slice_when_another_node_goes(cluster, full_disks):
    a, b, c = await cluster(50 * MB, ALL, ALL)
    await a.deploy(slices=3)
    kept = (await a.column("pid"))[(await a.column("node")).index("b")]
    full_disks.append(b)
    await c.stop()
    assert await a.answer() == "0 2 4"
    assert (sorted(await a.column("node")), kept in await a.column("pid")) == (["a", "a", "b"], True)
