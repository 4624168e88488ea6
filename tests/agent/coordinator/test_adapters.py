"""Adapters on their base's pipeline. A scripted worker answers with its first layer and its adapter's text."""

import asyncio
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from baton_agent.cli.backup import backup, restore
from baton_agent.coordinator import offline, orders
from baton_agent.coordinator.orders import Order
from baton_agent.coordinator.plan import Wishes
from baton_agent.errors import BatonError
from baton_agent.models.importing import store_trained
from baton_agent.models.record import Base
from baton_agent.models.store import Store
from baton_agent.node import adapting
from baton_contract.worker_pb2 import FORMAT_SAFETENSORS, Adapter, Manifest
from tests.agent.coordinator.rig import ALL, HALF, MB, failure_of, live_workers
from tests.agent.models.fakes import LAYERS, Told

pytestmark = pytest.mark.anyio


def store_adapter(rig, name, text=None, layer_bytes=1000, base=None):
    base = base or Base(name="alpha", content=Store(rig.state.models).get("alpha").content)
    manifest = Manifest(
        format=FORMAT_SAFETENSORS, files=["weights"], adapter=Adapter(layer_bytes=[layer_bytes] * LAYERS)
    )
    store = Told(rig.state.models, manifest)
    if store.find(name):
        store.remove(name)  # as on a node that was stopped, and had missed the deploy
    with tempfile.TemporaryDirectory(dir=rig.state.root) as folder:
        Path(folder, "weights").write_text(text or name)
        store_trained(store, Path(folder), name, base=base)


async def attach(rig, name):
    """Deploys it with no options, and gives the last event."""
    return [event async for event in orders.follow(rig.agent.cluster, orders.DEPLOY, Order(name))][-1]


async def answers(rig, *names):
    return await asyncio.gather(*(rig.answer(name=name) for name in names))


async def test_adapters_come_and_go_on_the_workers_of_their_base(rig):
    await rig.deploy(slices=2)
    pids, bare_bytes = live_workers(), await rig.column("estimated_bytes")
    base_stream = await rig.open_stream()
    for name in ("A", "B"):
        store_adapter(rig, name)
        assert await attach(rig, name.lower()) == {"ready": name}
    assert await answers(rig, "A", "B", "alpha") == ["0A 3A", "0B 3B", "0 3"]
    assert await rig.column("estimated_bytes") == [size + 6000 for size in bare_bytes]
    shown = await rig.status("A")
    assert [shown[key] for key in ("kind", "base", "state", "adapter_bytes")] == ["adapter", "alpha", "ready", 6000]

    for call, name, words in [
        (orders.UNDEPLOY, "alpha", "Run `baton undeploy A` and `baton undeploy B` first"),
        (orders.REMOVE, "A", "A is deployed"),
    ]:
        with pytest.raises(BatonError, match=words):
            await rig.order(call, Order(name))
    assert "first give them to `baton deploy alpha`" in await rig.try_deploy("A", slices=3)

    old_stream = await rig.open_stream("A")
    store_adapter(rig, "A", "again")
    assert await attach(rig, "A") == {"ready": "A"}
    assert "replaced by another model in mid-answer" in str(await failure_of(old_stream))
    assert await answers(rig, "A", "B") == ["0again 3again", "0B 3B"]

    stream = await rig.open_stream("B")
    assert await rig.order(orders.UNDEPLOY, Order("B")) == "alpha"
    assert "B was undeployed" in str(await failure_of(stream))
    await rig.undeploy("A")
    assert (live_workers(), await rig.column("estimated_bytes")) == (pids, bare_bytes)
    assert rig.agent.router.in_flight == 1
    await base_stream.aclose()
    await rig.undeploy()
    with pytest.raises(BatonError, match="alpha is the base of A, B"):
        await rig.order(orders.REMOVE, Order("alpha"))


async def test_an_adapter_brings_its_base_and_outlives_workers_and_the_coordinator(rig):
    store_adapter(rig, "A")
    wishes = Wishes(2, 160, 1)
    planned = await rig.order(orders.PLAN, Order("A", wishes))
    assert planned == offline.plan(rig.state, Store(rig.state.models).get("A"), wishes)
    events = [event async for event in rig.events("A", slices=2)]
    assert [event["plan"] for event in events if "plan" in event] == [planned]
    assert planned["notes"] == ["A is an adapter of alpha, which is not running, and so is deployed with it."]
    assert await answers(rig, "A", "alpha") == ["0A 3A", "0 3"]

    rig.script({"adapt A": "advance slowly"})
    assert await rig.answer("once 3:crash", "A") == "0A 3A"
    rig.script()
    await rig.boot()
    assert await rig.answer(name="A") == "0A 3A"
    await rig.deploy(slices=3)
    assert await rig.answer(name="A") == "0A 2A 4A"
    await rig.stop()
    with pytest.raises(BatonError, match="baton undeploy A"):
        offline.undeploy(rig.state, "alpha")


@pytest.mark.parametrize(("act", "words"), [("refuse", "lm_head.weight is missing"), ("crash", "it broke")])
async def test_an_adapter_that_cannot_load_changes_nothing(rig, act, words):
    rig.script({"adapt bad": act})
    store_adapter(rig, "A", "bad")
    assert words in await rig.try_deploy("A")
    assert (await rig.statuses(), rig.agent.seat.coordinator.holds("alpha")) == ({}, False)

    store_adapter(rig, "B")
    await rig.deploy("B")
    assert words in (await attach(rig, "A"))["error"]
    assert await answers(rig, "B", "alpha") == ["0B", "0"]
    assert sorted(await rig.statuses()) == ["B", "alpha"]


async def test_an_adapter_is_refused_without_its_own_base_or_room(rig):
    store_adapter(rig, "A", base=Base(name="alpha", content="other"))
    store_adapter(rig, "B", base=Base(name="gamma", content="other"))
    store_adapter(rig, "C", layer_bytes=4 * MB)
    store_adapter(rig, "D", layer_bytes=4 * MB)
    await rig.boot(ALL)
    await rig.deploy("C")
    assert "The stored alpha is another model" in (await attach(rig, "A"))["error"]
    assert "No member that is up stores it" in (await attach(rig, "B"))["error"]
    assert "D does not fit. It adds 24" in (await attach(rig, "D"))["error"]
    with pytest.raises(BatonError, match="a draft must be a whole model"):
        await rig.order(orders.PLAN, Order("beta", Wishes(draft="C")))
    assert sorted(await rig.statuses()) == ["C", "alpha"]


async def test_a_moved_slice_gets_the_adapter_even_on_a_compute_node_and_loses_it_by_remove(cluster):
    a, b, c = await cluster(HALF, HALF, HALF, compute="bc")
    store_adapter(a, "A")
    await a.deploy("A")
    assert await a.answer(name="A") == "0A 3A"
    used, spare = (b, c) if "b" in await a.column("node") else (c, b)
    await used.stop()
    assert await a.answer(name="A") == "0A 3A"
    assert await a.column("node") == ["a", spare.name]

    copy = spare.state.copies / Store(a.state.models).get("A").digest
    await a.undeploy("A")
    assert copy.exists()
    await a.order(orders.REMOVE, Order("A"))
    assert not copy.exists()


async def test_a_deployed_adapter_comes_back_from_a_backup(cluster, tmp_path, monkeypatch):
    (rig,) = await cluster(None)
    store_adapter(rig, "A")
    await rig.deploy("A")
    monkeypatch.setenv("BATON_STATE", str(rig.state.root))
    backup(tmp_path / "node.backup", models=True)
    await rig.stop()
    shutil.rmtree(rig.state.root)
    restore(tmp_path / "node.backup")
    rig.script()
    await rig.boot()
    assert await answers(rig, "A", "alpha") == ["0A", "0"]
    assert Store(rig.state.models).get("A").base.name == "alpha"


async def test_an_adapter_whose_files_are_gone_is_never_answered_by_others(rig, monkeypatch):
    monkeypatch.setattr(adapting, "_PATIENCE_S", 0.05)
    store_adapter(rig, "A")
    await rig.deploy("A")
    store_adapter(rig, "A", "again")
    os.kill(*live_workers(), signal.SIGKILL)
    assert "`baton deploy A` serves the new one" in (await rig.until("waiting", "A"))["reason"]
    assert ((await rig.failure(name="A")).temporary, await rig.answer()) == (True, "0")
    await attach(rig, "A")
    assert await rig.answer(name="A") == "0again"
