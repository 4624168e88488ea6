"""Several real agents on a real mesh, and what becomes of a deployment when one of them goes."""

import asyncio
import dataclasses
import os
import re
import signal

import pytest

from baton_agent.coordinator import orders
from baton_agent.coordinator.census import Census
from baton_agent.coordinator.listings import Listings
from baton_agent.coordinator.orders import Order
from baton_agent.errors import BatonError
from baton_agent.keys.service import PULL
from baton_agent.mesh.streams import StreamError
from baton_agent.models.store import Store
from baton_agent.node import reports, status
from baton_agent.node.entries import generate_at
from baton_agent.node.pipeline import Interrupted
from baton_agent.node.ring import LINK, Seat
from baton_contract.worker_pb2 import GenerateRequest
from tests.agent.coordinator.rig import ALL, HALF, MB, NOTHING, counted, eventually, failure_of, midway

pytestmark = pytest.mark.anyio


async def pids_by_node(rig):
    return dict(zip(await rig.column("node"), await rig.column("pid"), strict=True))


async def test_a_model_stored_on_any_node_is_spread_over_the_fewest_and_every_member_serves_it(cluster):
    a, b, c = await cluster(HALF, HALF, HALF, store="c")
    await b.deploy()
    assert len(set(await a.column("node"))) == 2
    for rig in (a, b, c):
        await rig.until("ready")
        assert (await rig.answer(), rig.agent.key) == ("0 3", a.state.key())
    (model,) = (await status.models(b.agent.cluster))["models"]
    assert (model["nodes"], model["deployed"]) == (["c"], True)

    with pytest.raises(BatonError, match="alpha is deployed"):
        await c.order(orders.REMOVE, Order("alpha"))
    await c.undeploy()
    assert await b.order(orders.REMOVE, Order("alpha")) == []
    assert await status.models(a.agent.cluster) == {"models": [], "unasked": []}
    assert not [path for rig in (a, b, c) for path in rig.state.root.rglob("weights")]


async def test_a_workers_exit_on_any_node_shows_at_the_coordinator(cluster, caplog):
    a, _ = await cluster(NOTHING, ALL)
    await a.deploy()
    answer = await midway(a, 10)
    os.kill((await a.column("pid"))[0], signal.SIGSEGV)
    assert await answer == counted(10)
    assert (await a.column("last_exit"))[0].startswith("The worker for layers 0-5 of alpha on b was killed by SIGSEGV")

    async def logged_by_the_coordinator():
        return any(record.name.endswith("tending") and "SIGSEGV" in record.getMessage() for record in caplog.records)

    await eventually(logged_by_the_coordinator)


@pytest.mark.parametrize(("how", "state"), [("crash", "dead"), ("stop", "left"), ("revoke", None)])
async def test_an_answer_goes_on_when_a_node_goes_and_the_other_slices_keep_their_workers(cluster, how, state):
    a, b, c = await cluster(ALL, ALL, ALL)
    await a.deploy(slices=3)
    await b.until("ready")
    before, answer = await pids_by_node(a), await midway(b)

    await (b.order(orders.REVOKE, Order("c")) if how == "revoke" else getattr(c, how)())

    assert await answer == counted(40)
    assert "c" not in await b.column("node")
    assert {before["a"], before["b"]} < set(await b.column("pid"))
    assert (await b.nodes()).get("c", {}).get("state") == state
    assert "Node c " in (await b.status())["rebuilt"]
    if how == "revoke":
        with pytest.raises(BatonError, match="was revoked"):
            await c.life


async def test_a_model_that_no_longer_fits_says_so_and_returns_with_the_node(cluster):
    a, b = await cluster(HALF, HALF)
    await a.deploy()
    kept, stream = (await pids_by_node(a))["a"], await a.open_stream()
    await b.stop()

    error = await failure_of(stream)
    assert error.temporary
    assert re.search("Node b has left.* fit", str(error))
    assert (await a.status())["state"] == "waiting"

    await b.boot(HALF)
    await a.until("ready")
    assert (await a.answer(), (await pids_by_node(a))["a"]) == ("0 3", kept)


async def test_losing_the_only_copy_of_some_layers_says_so_and_the_model_returns_with_the_node(cluster, monkeypatch):
    monkeypatch.setattr("baton_agent.coordinator.spares.margin_bytes", lambda volume_bytes: volume_bytes)  # no spares
    a, b = await cluster(ALL, ALL, store="b")
    await a.deploy(slices=2)
    await b.stop()
    assert "The only copy is on a node that is not there (b)" in str(await a.failure())
    await b.boot(ALL)
    await a.until("ready")


async def test_without_the_coordinator_serving_and_restarts_go_on_and_it_adopts_what_runs(cluster):
    a, b, c = await cluster(NOTHING, HALF, HALF)
    await a.deploy()
    await b.until("ready")
    answer = await midway(b, 10)
    await a.stop()
    await b.until_sees(a, "left")
    await c.until_sees(a, "left")
    os.kill((await b.column("pid"))[1], signal.SIGKILL)

    assert (await answer, await c.answer()) == (counted(10), "0 3")
    assert "Nothing was changed, because that takes the coordinator, and a has left" in await c.try_deploy(slices=3)
    pids = await b.column("pid")

    await a.boot(NOTHING)
    await a.until("ready")
    assert (await a.column("pid"), await a.answer()) == (pids, "0 3")


async def test_a_coordinator_that_hears_nobody_leaves_the_others_pipeline_alone(cluster, monkeypatch):
    a, b, c = await cluster(NOTHING, HALF, HALF)
    await a.deploy()
    await a.boot(ALL)
    await a.until("ready")
    nodes = await a.column("node")
    take = Census.take

    async def while_c_goes(*arguments):
        """Two nodes are never found to be gone at quite the same moment."""
        monkeypatch.undo()
        await c.stop()
        await a.until_sees(c, "left")
        return await take(*arguments)

    monkeypatch.setattr(Census, "take", while_c_goes)
    await b.crash()
    assert "probably the one that is cut off" in (await a.until("waiting"))["reason"]
    assert await a.column("node") == nodes


async def test_losing_the_coordinator_and_its_slice_says_so_and_the_model_returns_with_it(cluster):
    a, b = await cluster(ALL, ALL)
    await a.deploy(slices=2)
    await b.until("ready")
    stream = await b.open_stream()
    await a.stop()
    assert "Only the coordinator, a, can rebuild the pipeline, and it is down" in str(await failure_of(stream))
    await a.boot(ALL)
    await b.until("ready")
    assert await b.answer() == "0 3"


@pytest.mark.parametrize("order", ["abc", "cba"])
async def test_after_a_power_cut_the_nodes_resume_in_any_order(cluster, order):
    nodes = dict(zip("abc", await cluster(30 * MB, 30 * MB, 30 * MB), strict=True))
    await nodes["a"].deploy()
    for rig in nodes.values():
        await rig.until("ready")
    await asyncio.gather(*(rig.crash() for rig in nodes.values()))

    first, *others = (nodes[name] for name in order)
    await first.boot(30 * MB)
    await first.until("waiting")
    for rig in others:
        await rig.boot(30 * MB)

    for rig in nodes.values():
        await rig.until("ready")
        assert await rig.answer() == "0 2 4"


async def test_a_node_that_returns_with_less_memory_has_its_slice_moved_until_the_next_deploy(cluster):
    a, b = await cluster(ALL, ALL)
    await a.deploy(slices=2)
    await b.until("ready")
    await b.crash()
    await b.boot(NOTHING)
    assert await a.answer() == "0 3"
    assert await a.column("node") == ["a", "a"]

    await b.boot(ALL)
    await a.until_sees(b, "alive")
    await a.deploy(slices=2)
    assert sorted(await a.column("node")) == ["a", "b"]


async def test_a_stale_entry_can_neither_link_a_slice_nor_answer(cluster):
    a, b = await cluster(ALL, ALL)
    await a.deploy(slices=2)
    stale = Listings(a.agent.cluster).get("alpha").current
    await a.deploy(slices=2, context=320)
    current, restarts = Listings(a.agent.cluster).get("alpha").current, await a.column("restarts")
    entry, other = (a, b) if current.entry == a.agent.cluster.id else (b, a)
    answer = await midway(a, 20)

    with pytest.raises(Interrupted):
        await anext(generate_at(a.agent.cluster.mesh, stale, GenerateRequest(), set()))
    # One names a placement that is over. The other names the right one, but is not its entry.
    streams = [rig.agent.cluster.mesh.open(current.plan.slices[1].node, LINK) for rig in (entry, other)]
    for stream, placement in zip(streams, (stale, current), strict=True):
        await stream.send(Seat(placement=placement.id, index=1, epoch=7).encode())

    assert await answer == counted(20)
    assert await a.column("restarts") == restarts
    for stream in streams:
        assert not stream.flow.receiver.messages
        stream.abort("done")


async def test_a_compute_node_runs_later_slices_and_is_given_nothing_else(cluster):
    a, b = await cluster(15 * MB, ALL, compute="b")
    await a.deploy()
    assert await a.column("node") == ["a", "b"]
    assert (b.agent.key, b.state.key_file.exists()) == (None, False)
    mesh, placement = b.agent.cluster.mesh, Listings(a.agent.cluster).get("alpha").current
    for call, question in [(PULL, ""), (orders.UNDEPLOY, Order("alpha")), (reports.REPORT, False)]:
        with pytest.raises(StreamError, match="b is a compute node, which may not"):
            await call.ask(mesh, a.agent.cluster.id, question)
    with pytest.raises(Interrupted, match="b is a compute node, which may not"):
        await anext(generate_at(mesh, placement, GenerateRequest(), set()))


async def test_a_node_with_another_contract_version_is_left_out_and_told_so(cluster):
    a, b = await cluster(HALF, HALF)
    mesh = b.agent.cluster.mesh
    survey = await reports.SURVEY.ask(mesh, mesh.node.id, Store(a.state.models).get("alpha").digest)

    async def newer_survey(_):
        return dataclasses.replace(survey, contract_version=9)

    async def newer_report(_):
        return reports.NodeReport(9, {}, {})

    reports.SURVEY.serve(mesh, newer_survey)
    reports.REPORT.serve(mesh, newer_report)
    words = "b has version 9 of the worker contract, and the coordinator has version 2"
    assert words in await a.try_deploy()
    assert words in (await b.nodes())["b"]["problems"][0]


async def test_a_node_that_is_stopping_finishes_its_answers_and_takes_no_more(rig):
    await rig.deploy(slices=2)
    answer, draining = await midway(rig, 20), asyncio.create_task(rig.agent.drain.run())
    await asyncio.sleep(0)
    assert str(await rig.failure()) == "The node is stopping."
    await draining
    await rig.stop()
    assert await answer == counted(20)


async def test_a_node_that_is_stopping_does_not_wait_for_the_answers_of_a_broken_ring(cluster, monkeypatch):
    a, b = await cluster(HALF, HALF)
    b.script({"link": "keep a sequence"})
    await a.deploy()
    await a.stop()
    await b.until_sees(a, "left")
    monkeypatch.setattr("baton_agent.node.drain.HANDOVER_S", 3600)
    await asyncio.wait_for(b.agent.drain.run(), 30)
