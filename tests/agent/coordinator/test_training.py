"""A job's ring, from its plan to its frames, on scripted workers."""

import asyncio

import pytest

from baton_agent.coordinator import orders
from baton_agent.coordinator.census import find_model
from baton_agent.coordinator.orders import Order
from baton_agent.coordinator.plan import DoesNotFit
from baton_agent.coordinator.training import TrainingOrder
from baton_agent.errors import BatonError
from baton_agent.models.importing import import_model
from baton_agent.models.store import Store
from baton_agent.node import ring as ring_module
from baton_agent.node.pipeline import Interrupted, SliceFailed
from baton_agent.training.queue import Queue
from baton_contract.worker_pb2 import Example, Train, TrainingSizes
from tests.agent.coordinator.rig import ALL, MB, eventually, live_workers
from tests.agent.models.fakes import LAYERS, Told

pytestmark = pytest.mark.anyio

# A slice that trains needs 101 MB for its libraries, and 10 MB for each layer.
ROOMY = 400 * MB
NAME = "training@job"


@pytest.fixture(autouse=True)
def without_the_queue(monkeypatch):
    """The tests take its part. It would release a ring that belongs to none of its jobs."""
    monkeypatch.setattr(Queue, "run", lambda _: asyncio.Event().wait())


def rings(rig):
    return rig.agent._coordinator.training


async def order(rig, **choices):
    store = Store(rig.state.models)
    if not store.find("pupil"):
        manifest = (alpha := store.get("alpha")).manifest
        manifest.training.CopyFrom(TrainingSizes(layer_values_per_rank=[10] * LAYERS, layer_values=[MB] * LAYERS))
        import_model(Told(rig.state.models, manifest), alpha.path, "pupil")
    return TrainingOrder("job", await find_model(rig.agent.cluster, "pupil"), 4, 7, 100, **choices)


async def held(rig, **choices):
    await rings(rig).hold(await order(rig, **choices))
    return await ready(rig)


async def ready(rig):
    return await asyncio.wait_for(rings(rig).ready("job"), 90)


async def step(ring, prompt=""):
    """The first layers of the slices that it passed, and how many steps the first worker has taken."""
    trained = await ring.train(Train(examples=[Example(counted=prompt.encode())]))
    return f"0{trained.loss:.0f}", trained.counted_tokens


async def test_a_job_runs_beside_a_deployment_and_is_no_model_to_anyone(rig):
    await rig.deploy()
    ring = await held(rig, slices=3)
    assert await step(ring) == ("0242", 1)
    assert await rig.answer() == "0"
    loads = [part.supervisor._assignment.load for part in rig.agent._slices.live()][1:]
    assert {(load.training.rank, load.training.seed, load.context_tokens) for load in loads} == {(4, 7, 100)}

    shown = await rig.status(NAME)
    assert [shown[key] for key in ("kind", "job", "base", "state")] == ["training", "job", "pupil", "ready"]
    assert [model.name for model in rig.agent.router.deployed()] == ["alpha"]
    for call, name in [(orders.REMOVE, "PUPIL"), (orders.UNDEPLOY, NAME), (orders.PLAN, NAME)]:
        with pytest.raises(BatonError, match="baton jobs cancel job"):
            await rig.order(call, Order(name))
    await rings(rig).hold(await order(rig, slices=3))
    assert (rings(rig).held(), await ready(rig)) == (["job"], ring)

    await rings(rig).release("job")
    assert (rings(rig).held(), list(await rig.statuses()), len(live_workers())) == ([], ["alpha"], 1)


async def test_a_step_is_asked_once_and_never_of_a_later_epoch(rig):
    first = await held(rig, slices=2)
    workers = rig.agent.ring.worker
    assert [workers(seat).pid for seat in first.seats] == await rig.column("pid", NAME)
    with pytest.raises(Interrupted, match="it broke"):
        await step(first, "3:crash")
    second = await ready(rig)
    assert await first.is_over()
    with pytest.raises(Interrupted, match="it broke"):
        await step(first)
    with pytest.raises(Interrupted):
        workers(first.seats[1])
    assert await step(second) == ("03", 1)

    async def is_under_way():
        return (await workers(second.seats[1]).pulse(5)).busy

    given_up = asyncio.create_task(step(second, "3:deadlock"))
    await eventually(is_under_way)
    given_up.cancel()

    async def is_another_ready():
        return (await ready(rig)).epoch != second.epoch

    await eventually(is_another_ready)


async def test_a_ring_that_cannot_load_fails_with_the_cause(rig):
    rig.script({"load": "refuse"})
    with pytest.raises(SliceFailed, match=r"lm_head.weight is missing"):
        await held(rig)


async def test_gradients_cross_the_mesh_and_a_lost_node_gives_another_split(cluster, monkeypatch):
    monkeypatch.setattr(ring_module, "_PIECE_BYTES", 7)
    a, *others = await cluster(ROOMY, ROOMY, ROOMY)
    ring = await held(a, slices=3)
    assert sorted(await a.column("node", NAME)) == ["a", "b", "c"]
    for length in range(7):
        assert await step(ring, "x" * length) == ("0242", length + 1)

    await others[0].stop()
    await a.until_sees(others[0], "left")
    with pytest.raises(Interrupted, match=r"^Node b has left\.$"):
        await step(ring)
    assert (await step(await ready(a)))[0].startswith("0")
    assert set(await a.column("node", NAME)) == {"a", "c"}


async def test_after_a_restart_a_deployment_has_the_memory_before_an_older_job(rig):
    await held(rig)
    await rig.deploy()
    await rig.boot(200 * MB)
    await rig.until("ready")
    assert "`baton undeploy alpha` would free" in (await rig.until("waiting", NAME))["reason"]
    await rig.undeploy()
    assert await step(await ready(rig)) == ("00", 1)
    assert "A fine-tuning job has" in await rig.try_deploy()


async def test_a_job_gives_way_to_a_deployment_that_has_lost_its_node(cluster):
    a, b = await cluster(200 * MB, ALL)
    await held(a)
    await a.deploy()
    assert (await a.column("node"), await a.column("node", NAME)) == (["b"], ["a"])
    await b.stop()
    assert (await a.answer(), await a.column("node")) == ("0", ["a"])
    await a.until("waiting", NAME)
    await a.undeploy()
    assert await step(await ready(a)) == ("00", 1)


async def test_a_compute_node_sees_no_data_unless_it_is_asked_to(cluster):
    a, _ = await cluster(130 * MB, ROOMY, compute="b")
    with pytest.raises(DoesNotFit, match="would fit with --on-compute-nodes"):
        await rings(a).hold(await order(a))
    assert (rings(a).held(), await a.statuses()) == ([], {})
    plan = await rings(a).plan(await order(a, on_compute_nodes=True))
    assert list(map(a.agent.cluster.name, plan.nodes)) == ["a", "b"]
