"""Replicas on real agents, with scripted workers."""

import asyncio
import os
import signal
from types import SimpleNamespace

import pytest

from baton_agent.api.recovery import Router
from baton_agent.cache_type import CacheType
from baton_agent.cli.shell import _find_stage
from baton_agent.cli.status import _details
from baton_agent.coordinator import awaiting, offline, orders, redeploying
from baton_agent.coordinator.listings import Listing, Listings
from baton_agent.coordinator.orders import Order
from baton_agent.coordinator.plan import Wishes
from baton_agent.diagnostics.events import DeploymentChanged
from baton_agent.errors import BatonError
from baton_agent.models.store import Store
from tests.agent.coordinator.rig import ALL, MB, NOTHING, counted, eventually, live_workers, midway
from tests.agent.coordinator.test_adapters import attach, store_adapter
from tests.agent.diagnostics.test_metrics import scrape

pytestmark = pytest.mark.anyio


async def until_answering(rig, count):
    async def reached():
        return (found := await rig.status())["ready_replicas"] == count and found

    return await eventually(reached)


async def test_replicas_whose_stores_spell_the_name_in_other_case_are_one_deployment():
    names = {}
    cluster = SimpleNamespace(names=names)
    cluster.publish = lambda key, value: names.update({key: SimpleNamespace(key=key, value=value)})
    for name in ("Alpha#2", "beta", "alpha"):
        Listings(cluster).put(Listing(name=name))
    assert [model.name for model in Router(cluster).deployed()] == ["alpha", "beta"]


def test_advice_to_deploy_again_has_every_option_that_was_given():
    wishes = Wishes(2, 8192, draft="small", speculation=False, cache=CacheType.Q8_0)
    options = "--slices 2 --context 8192 --draft small --no-speculation --cache q8_0"
    assert redeploying.command("alpha", wishes) == f"baton deploy alpha {options}"
    assert redeploying.command("alpha", Wishes()) == "baton deploy alpha"


async def test_replicas_come_and_go_beside_those_that_stay_and_outlive_the_coordinator(rig):
    await rig.boot(230 * MB)
    await rig.deploy()
    (first,) = live_workers()
    assert "There is room for 3, with a context of 160 tokens. Use --replicas 3" in await rig.try_deploy(replicas=4)
    await rig.deploy(replicas=2)
    assert first in await rig.column("pid") and await rig.column("replica") == [1, 2]
    assert [(model.name, model.parallel) for model in rig.agent.router.deployed()] == [("alpha", 2)]
    planned = await rig.order(orders.PLAN, Order("alpha", Wishes(None, 160, 1)))
    assert (planned["replicas"], planned["notes"]) == (2, [f"The loss of {rig.name} would take 2 of the 2 replicas."])
    assert _find_stage({"deployments": [await rig.status()]}, "alpha", 1)[1] == "alpha#2.layers-0-5"
    with pytest.raises(BatonError, match="`baton deploy alpha --replicas N`"):
        await rig.undeploy("alpha#2")

    rig.script({"load": "refuse"})
    assert "lm_head.weight is missing" in await rig.try_deploy(replicas=3)
    rig.script()
    store_adapter(rig, "A")
    await rig.boot(230 * MB)
    assert (await attach(rig, "A"), (await rig.status("A"))["ready_replicas"]) == ({"ready": "A"}, 2)
    streams = [await rig.open_stream("A") for _ in range(2)]
    seen = await scrape(rig)
    assert [seen("requests_running", deployment="alpha", replica=number) for number in "12"] == [[1], [1]]
    for stream in streams:
        await stream.aclose()

    before, answers = live_workers(), [await midway(rig, 12) for _ in range(2)]
    await rig.deploy(replicas=1)
    assert await asyncio.gather(*answers) == [counted(12)] * 2
    assert len(live_workers()) == 1 and live_workers() < before
    planned = offline.plan(rig.state, Store(rig.state.models).get("alpha"), Wishes(), count=2)
    assert (planned["replicas"], planned["context"]) == (2, 160)


async def test_new_options_reach_one_replica_at_a_time_where_there_is_no_room_for_more(rig):
    await rig.boot(150 * MB)
    await rig.deploy(replicas=2)
    running = []

    def note(_):
        running.append(sum(each.current is not None for each in rig.agent.router.listings.replicas("alpha")))

    rig.agent.cluster.journal.subscribe(note)
    await rig.deploy(context=128)
    shown = await rig.status()
    assert (min(running), shown["ready_replicas"], shown["context"]) == (1, 2, 128)

    # The number of replicas changes by itself. Any other option brings back the defaults of the rest, and says so.
    planned = await rig.order(orders.PLAN, Order("ALPHA", Wishes(context=64), 1))
    assert planned["notes"][-1].startswith("This drops `--parallel 1`, which it was deployed with")
    before = live_workers()
    events = [each async for each in orders.follow(rig.agent.cluster, orders.DEPLOY, Order("alpha", Wishes(), 1))]
    assert events[-1] == {"ready": "alpha"}
    assert (await rig.status())["context"] == 128 and live_workers() < before
    await rig.undeploy()
    assert not live_workers() and not await rig.statuses()


async def test_streams_go_on_at_another_replica_and_the_lost_one_is_placed_again(cluster):
    a, b, c = await cluster(NOTHING, ALL, ALL)
    changes = []
    a.agent.cluster.journal.subscribe(lambda record: changes.append(record.event))
    await a.deploy(replicas=2)
    nodes, pids = await a.column("node"), await a.column("pid")
    assert sorted(nodes) == ["b", "c"]
    first = b if nodes[0] == "b" else c

    # Its next worker never loads, so only the other replica can end the answers.
    first.script({"load": "deadlock"})
    answers = [await midway(a, 12) for _ in range(2)]
    os.kill(pids[0], signal.SIGKILL)
    assert await asyncio.gather(*answers) == [counted(12)] * 2

    first.script()
    await first.stop()

    async def degraded():
        return any(isinstance(each, DeploymentChanged) and each.state == "degraded" for each in changes)

    await eventually(degraded)
    shown = await a.status()
    assert (shown["state"], shown["replicas"], shown["ready_replicas"]) == ("ready", 2, 1)
    assert next(_details(shown)).startswith(f"1 of 2 replicas answers. Replica 1 is waiting. Node {first.name} has")
    assert "undeploy alpha" not in shown["reason"]
    assert await a.answer() == "0"

    await a.deploy(replicas=1)
    assert (await a.column("replica"), await a.column("pid"), await a.answer()) == ([2], pids[1:], "0")
    await a.boot(ALL, listens=True)
    await a.until_sees(c if first is b else b, "alive")
    await a.deploy(replicas=2)
    assert (await a.column("node"), (await a.column("pid"))[1]) == (["a", nodes[1]], pids[1])


async def test_a_node_that_is_stopping_sends_new_requests_on_and_its_replica_moves(cluster, monkeypatch):
    monkeypatch.setattr(awaiting, "REBOOT_S", 0)
    a, b = await cluster(2 * ALL, ALL)
    await a.deploy(replicas=2)
    answers = [await midway(a, 12) for _ in range(2)]
    await b.agent.cluster.changes.until(lambda: b.agent.router.listings.all() == a.agent.router.listings.all())
    await b.agent.drain.run()
    assert await asyncio.gather(*answers) == [counted(12)] * 2
    streams = [await a.open_stream() for _ in range(2)]
    assert [each.placement.entry for each in a.agent.router.tries] == [a.agent.cluster.id] * 2
    await b.stop()
    for stream in streams:
        await stream.aclose()

    async def moved():
        return await a.column("node") == ["a", "a"]

    await eventually(moved)
    assert "Node b has left" in (await until_answering(a, 2))["rebuilt"]
