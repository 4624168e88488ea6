"""Real agents, whose coordinator is replaced while they serve."""

import asyncio

import pytest

from baton_agent.coordinator import orders
from baton_agent.coordinator.copies import Copy, left_out, newest
from baton_agent.coordinator.orders import Order
from baton_agent.coordinator.seat import Seat
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.membership import carryover
from baton_agent.membership.names import Entry
from baton_agent.mesh import credentials
from baton_agent.node.reports import REPORT
from tests.agent.coordinator.rig import ALL, HALF, NOTHING, counted, eventually
from tests.agent.coordinator.test_adapters import attach, store_adapter
from tests.agent.mesh.cluster import parted, until
from tests.agent.models.fakes import store_model

pytestmark = pytest.mark.anyio


def mesh(rig):
    return rig.agent.cluster.mesh


async def epochs_on(rig):
    """An answer in progress lasts for as long as its ring's epoch."""
    return (await REPORT.ask(mesh(rig), mesh(rig).node.id, False)).epochs


async def copied(rig, *names):
    await until(lambda: tuple(DesiredState(rig.state).all()) == names)


async def settled(coordinator, *others):
    """Each has the coordinator's table, and nothing from an earlier one."""
    table = coordinator.agent.cluster.membership.names
    await until(lambda: carryover.CARRIED in table and all(each.agent.cluster.names == table for each in others))
    assert coordinator.agent.seat.coordinator
    await until(lambda: not any(each.agent.seat and each.agent.seat.coordinator for each in others))


async def test_a_member_replaces_a_coordinator_that_imported_the_model_and_held_a_slice(cluster):
    a, b, c = await cluster(HALF, HALF, NOTHING, store="ab", compute="c")
    await a.deploy()
    assert sorted(await a.column("node")) == ["a", "b"]
    await c.boot(HALF)
    await c.until_sees(b, "alive")
    await b.until_sees(c, "alive")
    for rig, words in [(a, "coordinator already"), (b, "a, is alive"), (c, "only a member")]:
        with pytest.raises(BatonError, match=words):
            await rig.agent.promotion.promote()
    await copied(b, "alpha")
    await a.stop()
    with pytest.raises(BatonError, match="baton promote"):
        await b.undeploy()

    prospect = await b.agent.promotion.promote()
    assert (prospect.lost, prospect.reached, prospect.deployments) == ("a", ["b", "c"], ["alpha"])
    assert await b.answer("count 5") == counted(5)
    assert sorted(await b.column("node")) == ["b", "c"]
    assert not c.state.database.exists() and not mesh(c).heritage
    await until(lambda: any((b.state.collected / c.agent.cluster.id).glob("*.jsonl")))

    # Its first order waits for the news, and goes to its successor.
    await a.boot(HALF)
    await a.undeploy()
    await settled(b, a, c)
    assert not await a.statuses() and not DesiredState(b.state).all()


async def test_nothing_restarts_and_a_coordinator_that_was_only_cut_off_loses_its_later_deploys(cluster, caplog):
    a, b = await cluster(NOTHING, 2 * ALL, store="b")
    await a.deploy(replicas=2)
    store_adapter(b, "A")
    await attach(b, "A")
    await copied(b, "alpha", "alpha#2", "A")
    pids, epochs = await b.column("pid"), await epochs_on(b)
    assert len(pids) == len(epochs) == 2
    store_model(a.state, "beta")
    await a.boot(ALL)
    await b.until_sees(a, "alive")
    with parted([mesh(a)], [mesh(b)]):
        prospect, _ = await asyncio.gather(b.agent.promotion.promote(), a.until_sees(b, "dead"))
        await a.undeploy("A")
        await a.undeploy()
        await a.deploy("beta")
    await settled(b, a)
    await copied(a, "alpha", "alpha#2", "A")
    assert {name: each["ready_replicas"] for name, each in (await a.statuses()).items()} == {"alpha": 2, "A": 2}
    assert await a.column("pid") == pids and await epochs_on(b) == epochs
    assert await a.answer(name="A") == "0A"
    assert "beta is no longer deployed, since the new coordinator does not know of it." in caplog.messages
    assert (prospect.deployments, prospect.stopped) == (["alpha", "A"], [])
    copy = a.agent.seat.copies.held()
    assert left_out(["alpha#3", "gamma#2", "gamma#3"], copy) == ["gamma"]
    of_a_stranger = Copy(heritage=copy.heritage.but(reign=(99, 9, "revoked"), deployments=0), desires=())
    assert newest([of_a_stranger, copy], mesh(a).roster) == copy


async def test_a_stale_member_takes_the_newest_copy_and_a_kill_in_mid_promotion_loses_nothing(cluster, monkeypatch):
    a, b, c = await cluster(NOTHING, NOTHING, ALL, store="c")
    await b.stop()
    await a.deploy()
    await copied(c, "alpha")
    pids = await c.column("pid")
    await until(lambda: mesh(c).heritage.deployments == 1)
    await a.stop()
    await b.boot(NOTHING)
    await b.until("ready")
    assert not DesiredState(b.state).all()
    # As if it had had the last copy of all, and then lost its database.
    mesh(b).inherit(mesh(c).heritage.but(made_s=mesh(c).heritage.made_s + 1))

    # It stops after the one write that promotes it, and before it has signed anything else.
    with monkeypatch.context() as patch:
        patch.setattr(Seat, "_take", lambda *_, **__: None)
        await b.agent.promotion.promote()
        await b.stop()
    assert credentials.load(b.state.mesh).authority
    assert await c.answer("count 3") == counted(3)
    await b.boot(NOTHING)
    await settled(b, c)
    assert await b.column("pid") == pids

    await c.invite()
    await c.order(orders.REVOKE, Order("a"))
    *_, ticket = mesh(b).heritage.authority.tickets.values()
    assert ticket.asker == mesh(b).roster.revoked[-1].asker == mesh(c).node.id

    async def is_gone():
        return "a" not in await c.nodes()

    await eventually(is_gone)


@pytest.mark.parametrize(("answer", "cause"), [(b"+{}", "another release"), (b"-Its disk failed.", "Its disk failed")])
async def test_a_member_that_is_sent_no_copy_that_it_can_read_says_why_and_goes_on(cluster, caplog, answer, cause):
    a, b = await cluster(NOTHING, NOTHING, store="")

    async def send(stream):
        await stream.receive()
        await stream.send(answer)

    mesh(a).serve("coordinator/copy", send)
    mesh(a).drop(mesh(b).node.id, "it is to ask again")
    await until(lambda: b.life.done() or any("out of date" in each and cause in each for each in caplog.messages))
    assert not b.life.done()


def test_an_earlier_name_holds_until_it_is_signed_afresh_or_known_to_be_left_out():
    earlier = [Entry("kept", 9, b"1"), Entry("dropped", 9, b"2"), Entry("deleted", 9, None)]
    seal = {carryover.CARRIED: Entry(carryover.CARRIED, 1, carryover.listed(["kept"]))}
    assert carryover.awaited(earlier, {}, term=2).keys() == {"kept", "dropped"}
    assert carryover.awaited(earlier, seal, term=2).keys() == {"kept"}
    assert not carryover.awaited(earlier, seal | {"kept": Entry("kept", 1, None)}, term=2)
    assert not carryover.awaited(earlier, {}, term=1)
