"""Spare copies and deleting, on real agents with scripted workers."""

import asyncio
import os
import shutil
from dataclasses import replace

import pytest

from baton_agent.cli import retrieval as command
from baton_agent.cli.status import _details
from baton_agent.coordinator import awaiting, disks, orders
from baton_agent.coordinator.orders import Order
from baton_agent.coordinator.plan import Wishes
from baton_agent.errors import BatonError
from baton_agent.models.files import quietly
from baton_agent.models.store import Store
from baton_agent.node import damage, keeping, retrieval, status, stock
from tests.agent.coordinator.rig import ALL, HALF, NOTHING, counted, eventually, midway
from tests.agent.coordinator.test_adapters import attach, store_adapter
from tests.agent.models.conftest import contents
from tests.agent.models.fakes import layer_bounds, store_model
from tests.agent.models.test_library import spoil

pytestmark = pytest.mark.anyio

EVERY = set(range(6))
LAYER_BYTES = 1 << 20


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name, seconds in [("SOON_S", 0.3), ("AT_REST_S", 1.0), ("UNUSED_S", 0.1)]:
        monkeypatch.setattr(keeping, name, seconds)


def keeper(rig):
    return rig.agent._slices.keeper


def layers(rig, digest):
    share = rig.agent._slices.library.share(digest)
    return set(share.layers) if share else set()


def disk_bytes(rig):
    return sum(512 * path.stat().st_blocks for path in rig.state.copies.glob("*/files/weights"))


async def until(condition):
    async def holds():
        return condition()

    await eventually(holds)


async def until_short(rig, *causes):
    """Of every deployment together."""

    async def reached():
        found = [each for shown in (await rig.statuses()).values() for each in shown["copies"]["short"]]
        if {each["cause"] for each in found} == {*causes}:
            return [found]
        await asyncio.sleep(0.2)  # a status is costly
        return None

    return (await eventually(reached))[0]


async def rounds(*nodes):
    """Enough to delete whatever would be deleted."""
    for _ in range(3):
        await asyncio.gather(*(keeper(rig)._round() for rig in nodes))
        await asyncio.sleep(keeping.UNUSED_S)


async def test_a_model_its_draft_and_its_adapter_outlive_their_importer_and_an_undeploy(cluster, monkeypatch):
    a, b, c = await cluster(NOTHING, NOTHING, 3 * ALL, store="c")
    store_model(c.state, "beta")
    store_adapter(c, "A")
    adapter = Store(c.state.models).get("A")
    drafted = Order("alpha", Wishes(None, 160, 1, draft="beta"))
    assert [each async for each in orders.follow(a.agent.cluster, orders.DEPLOY, drafted)][-1] == {"ready": "alpha"}
    assert await attach(a, "A") == {"ready": "A"}
    assert await a.column("node") == ["c"]
    await until_short(a)

    await a.order(orders.REVOKE, Order("c"))
    await until_short(a)
    await a.boot(3 * ALL)
    await a.until("ready", "A")
    assert (await a.answer(name="A"), await a.column("without_draft")) == ("0A", [None])

    await a.undeploy("A")
    await a.undeploy()
    await rounds(a, b)
    listed = (await status.models(a.agent.cluster))["models"]
    assert [(each["name"], each["only_copies"], sorted(each["nodes"])) for each in listed] == [
        (name, True, ["a", "b"]) for name in ("A", "alpha", "beta")
    ]
    with pytest.raises(BatonError, match=r"only copied layers of ALPHA.*`baton import ALPHA --from-cluster`"):
        Store(b.state.models).get("ALPHA")
    gathering = retrieval.gather_model(
        b.agent.cluster, Store(b.state.models), b.agent.library, retrieval.Wanted(name="a")
    )
    *_, found = [each async for each in gathering]
    with monkeypatch.context() as patch:  # these nodes have no control socket, and the adapter no real files
        patch.setattr(command, "_gather", lambda *_: found)
        patch.setattr(Store, "inspect", lambda *_: adapter.manifest)
        again = command.import_from_cluster(b.state, "a", quietly)
    assert replace(again, path=adapter.path) == adapter and contents(again.path) == contents(adapter.path)
    await a.deploy(slices=2, context=128, replicas=2)
    assert await b.answer() == "0 3"
    await a.undeploy()
    for name in ("A", "alpha", "beta"):
        await b.order(orders.REMOVE, Order(name))
    assert [*a.state.copies.iterdir(), *b.state.copies.iterdir()] == []


async def test_unused_layers_give_their_space_back_but_not_while_a_member_is_away(cluster):
    a, b, c, d = await cluster(ALL, ALL, ALL, NOTHING, store="", compute="d")
    digest = store_model(a.state, "alpha", LAYER_BYTES).digest
    await a.deploy(slices=3)
    await until_short(a)
    before = [layers(rig, digest) for rig in (b, c)]
    assert (before[0] | before[1], before[0] & before[1], layers(d, digest)) == (EVERY, set(), set())

    a.script({"load": "refuse"})
    assert "lm_head" in await a.try_deploy(slices=3, context=128)
    a.script()
    await a.boot(ALL)
    await a.until("ready")
    await rounds(b, c)
    assert [layers(rig, digest) for rig in (b, c)] == before

    await b.agent._slices.library.add_spare(digest, range(6), lambda: [a.agent.cluster.id])
    await until(lambda: len(layers(b, digest)) + len(layers(c, digest)) == 6)
    assert layers(b, digest) | layers(c, digest) == EVERY
    await until(lambda: disk_bytes(b) + disk_bytes(c) < 6.5 * LAYER_BYTES)
    assert await a.answer() == "0 2 4"

    await c.stop()
    await a.undeploy()
    await rounds(b)
    assert disk_bytes(b)
    await c.boot(ALL)
    await until(lambda: not [*b.state.copies.iterdir(), *c.state.copies.iterdir()])
    assert Store(a.state.models).get("alpha").digest == digest


async def test_spares_leave_a_margin_and_give_way_to_a_slice_but_a_last_copy_does_not(cluster, monkeypatch):
    a, b = await cluster(ALL, ALL, store="")
    alpha = store_model(a.state, "alpha", LAYER_BYTES).digest
    store_model(a.state, "beta", LAYER_BYTES // 2)
    measure, total_bytes = shutil.disk_usage, int(5.3 * LAYER_BYTES)

    def usage(path):
        found = measure(path)
        is_small = path.is_relative_to(b.state.root)
        return found._replace(total=total_bytes, free=total_bytes - disk_bytes(b)) if is_small else found

    monkeypatch.setattr(shutil, "disk_usage", usage)
    await a.deploy()
    (short,) = await until_short(b, "disk")
    assert (short["layers"], short["nodes"], layers(b, alpha)) == ([[4, 6]], ["a"], {0, 1, 2, 3})
    words = "There is only one copy of layers 4-5 of alpha, on a. There is too little disk space for another on b."
    assert list(_details(await b.status()))[-1] == words

    await until(lambda: keeper(b).yielding_bytes >= 4 * LAYER_BYTES)
    monkeypatch.setattr(disks, "copy_bytes", lambda *_: 3 * LAYER_BYTES)  # a fake's manifest overstates its files
    await a.deploy("beta")
    assert (await a.column("node", "beta"), len(layers(b, alpha))) == (["b"], 1)

    await a.stop()
    await b.until_sees(a, "left")
    assert not await keeper(b).give_way(1)
    assert len(layers(b, alpha)) == 1


async def test_two_nodes_that_each_count_on_the_others_copy_do_not_both_delete(cluster, monkeypatch):
    a, b, c = await cluster(ALL, NOTHING, NOTHING)
    digest = Store(a.state.models).get("alpha").digest
    monkeypatch.setattr(keeping, "UNUSED_S", 3600)
    await a.deploy()
    for rig in (b, c):
        await rig.until("ready")
        await rig.agent._slices.library.obtain(digest, range(6), lambda: [a.agent.cluster.id], lambda *_: None)
    copies = [rig.agent._slices.library.copies.find(digest) for rig in (b, c)]
    await asyncio.gather(*(keeper(rig)._delete(copy, EVERY, 2, "") for rig, copy in zip((b, c), copies, strict=True)))
    assert EVERY in (layers(b, digest), layers(c, digest))


async def test_a_node_is_waited_for_while_requests_pause_if_its_layers_would_take_long_to_copy(cluster, monkeypatch):
    monkeypatch.setattr(awaiting, "USUAL_BYTES_PER_S", 1000)
    a, used, idle = await cluster(HALF, HALF, NOTHING)
    digest = Store(a.state.models).get("alpha").digest
    await a.deploy()
    await until_short(a)
    await idle.boot(HALF)
    await a.until_sees(idle, "alive")
    nodes, spare, answer = await a.column("node"), layers(idle, digest), await midway(a, 20)

    async def waiting():
        await asyncio.sleep(0.2)
        return (shown := await a.status())["waits_until"] and shown

    await used.stop()
    shown = await eventually(waiting)
    assert (shown["state"], f"Baton waits until {shown['waits_until']}" in shown["reason"]) == ("restarting", True)
    assert f"unless {used.name} returns first" in (await until_short(a, "waiting"))[0]["reason"]
    await rounds(a, idle)
    await used.boot(HALF)
    assert await answer == counted(20)
    assert (await a.column("node"), layers(idle, digest), len(spare)) == (nodes, spare, 3)

    def not_yet(_):
        raise BatonError("It has only just started.")

    with monkeypatch.context() as starting:  # it is listed as alive before it says what it holds
        starting.setattr(stock, "AFTER_DEATH_S", 0)
        starting.setattr(used.agent._slices.library, "share", not_yet)
        await rounds(idle)
    assert layers(idle, digest) == spare

    await used.stop()
    await eventually(waiting)
    await a.order(orders.REVOKE, Order(used.name))
    assert await a.answer() == "0 3"
    assert (sorted(await a.column("node")), (await a.status())["waits_until"]) == (["a", idle.name], None)


async def test_a_worker_whose_weights_change_on_disk_is_ended_and_they_are_fetched_again(cluster, monkeypatch):
    monkeypatch.setattr(damage, "EVERY_S", 0.05)
    a, b = await cluster(NOTHING, ALL)
    await a.deploy()
    (path,) = b.state.copies.glob("*/files/weights")
    right, answer = path.read_bytes(), await midway(a)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"spoilt", layer_bounds(2, 1000)[0])
    await until(lambda: path.read_bytes() == right)
    assert await answer == counted(40)
    (cause,) = await a.column("last_exit")
    assert "the weights of layer 2 have changed on disk" in cause

    stored = Store(a.state.models).get("alpha").path / "weights"
    with stored.open("r+b") as file:
        os.pwrite(file.fileno(), b"spoilt", layer_bounds(4, 1000)[0])
    (short,) = await until_short(b, "failing")
    assert short["reason"] == (
        "There is only one copy of layer 4 of alpha, on b. The model in the store of a is damaged. "
        "Run `baton import alpha --from-cluster` there, or import it again."
    )


async def test_a_slice_outlives_decay_in_its_store_and_a_worker_does_not_outlive_a_repair(cluster, monkeypatch):
    monkeypatch.setattr(damage, "EVERY_S", 0.05)
    for name in ("FIRST_RECHECK_S", "RECHECK_EVERY_S"):
        monkeypatch.setattr(damage, name, 0)
    a, b = await cluster(ALL, NOTHING)
    store_adapter(a, "A")
    await a.deploy()
    await until_short(a)
    stored = Store(a.state.models).get("alpha").path / "weights"
    right = stored.read_bytes()

    async def until_ended(words):
        async def ended():
            await asyncio.sleep(0.1)
            return words in ((await a.column("last_exit"))[0] or "")

        await eventually(ended)
        await a.until("ready")

    shutil.copy2(stored, a.state.root / "repaired").replace(stored)
    await until_ended("weights was replaced")

    answer = await midway(a)
    spoil(stored, 2, 1000)
    await until_ended("the weights of layer 2 have changed on disk")
    assert await answer == counted(40)
    assert [path.read_bytes() for path in a.state.copies.glob("*/files/weights")] == [right]

    assert await attach(a, "A") == {"ready": "A"}
    await eventually(lambda: asyncio.to_thread(layers, b, Store(a.state.models).get("A").digest))
    adapter = max(Store(a.state.models).get("A").path.iterdir())
    adapter.write_bytes(bytes(adapter.stat().st_size))
    await until_ended(f"have changed on disk, in {adapter.parent}")
    await a.until("ready", "A")
    assert await a.answer(name="A") == "0A"
    await a.undeploy("A")

    await a.boot(ALL)
    await a.deploy(context=128)
    assert await b.answer() == "0"
