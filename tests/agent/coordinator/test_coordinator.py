import asyncio
import random

import pytest

from baton_agent.coordinator.offline import is_deployed
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from tests.agent.coordinator.rig import MB, counted, failure_of, live_workers

pytestmark = pytest.mark.anyio

# With the rig's default context of 160, a model needs 69.6 MB.
ROOM_FOR_ONE = 100 * MB


def stored_contexts(rig):
    return {name: desire.wishes.context for name, desire in DesiredState(rig.state).all().items()}


async def test_deploying_the_same_again_changes_nothing_in_any_letter_case(rig):
    await rig.deploy(slices=2)
    pids = await rig.column("pid")
    await rig.deploy("ALPHA", slices=2)
    assert await rig.column("pid") == pids
    await rig.undeploy("Alpha")
    assert (await rig.statuses(), stored_contexts(rig), live_workers()) == ({}, {}, set())


async def test_a_deploy_reports_its_plan_and_its_progress(rig):
    rig.script({"load": "advance slowly"})
    events = [event async for event in rig.events(slices=2) if "waiting" not in event]
    assert [part["layers"] for part in events[0]["plan"]["slices"]] == [[0, 3], [3, 6]]
    assert {"loaded": 0.5} in events
    assert events[-2:] == [{"loaded": 1.0}, {"ready": "alpha"}]


async def test_a_failed_deploy_leaves_nothing(rig):
    rig.script({"load 3": "refuse"})
    assert "lm_head" in await rig.try_deploy(slices=2)
    assert (await rig.statuses(), is_deployed(rig.state, "alpha"), live_workers()) == ({}, False, set())
    assert "no model named 'gamma'" in await rig.try_deploy("gamma")


async def test_memory_promised_to_one_deployment_is_not_given_to_another(rig):
    await rig.boot(ROOM_FOR_ONE)
    first, second = rig.begin("alpha"), rig.begin("beta")
    assert await first is None
    error = await second
    assert "needs 69.6 MB" in error
    assert "30.4 MB is free" in error
    assert error.endswith("--memory limits this node to 100 MB. `baton undeploy alpha` would free 69.6 MB.")
    await rig.undeploy("alpha")
    await rig.deploy("beta")


async def test_a_refused_or_failed_redeploy_does_not_disturb_a_model_that_there_is_room_beside(rig):
    await rig.boot(200 * MB)
    await rig.deploy()
    pids, _stream = await rig.column("pid"), await rig.open_stream()
    rig.script({"load context 320": "refuse"})

    assert "does not fit" in await rig.try_deploy(context=4096)
    assert "lm_head" in await rig.try_deploy(context=320)

    assert (await rig.column("pid"), await rig.column("sequences")) == (pids, [1])
    assert stored_contexts(rig) == {"alpha": 160}


async def test_a_failed_redeploy_that_needed_the_old_memory_brings_the_old_settings_back(rig):
    await rig.boot(ROOM_FOR_ONE)
    await rig.deploy()
    rig.script({"load context 320": "refuse"})
    assert "lm_head" in await rig.try_deploy(context=320)
    assert ((await rig.status())["context"], stored_contexts(rig)) == (160, {"alpha": 160})
    assert await rig.answer() == "0"


@pytest.mark.parametrize(("cap_bytes", "most_workers"), [(ROOM_FOR_ONE, 2), (2 * ROOM_FOR_ONE, 3)])
async def test_a_redeploy_overlaps_with_the_old_workers_only_if_both_fit(rig, cap_bytes, most_workers):
    await rig.boot(cap_bytes)
    await rig.deploy()
    answer, counts = asyncio.create_task(rig.answer("count 60")), set()
    rollout = rig.begin(slices=2, context=320)
    while not rollout.done():
        counts.add(len(live_workers()))
        await asyncio.sleep(0.02)
    assert (await rollout, max(counts)) == (None, most_workers)
    assert await answer == counted(60)
    assert (await rig.answer(), stored_contexts(rig)) == ("0 3", {"alpha": 320})
    assert live_workers() == set(await rig.column("pid"))


async def test_undeploying_and_stopping_end_streams_with_the_reason(rig):
    await rig.deploy("alpha")
    await rig.deploy("beta")
    alpha, beta = await rig.open_stream("alpha"), await rig.open_stream("beta")
    await rig.undeploy("alpha")
    error = await failure_of(alpha)
    assert (str(error), error.temporary) == ("alpha was undeployed.", False)
    with pytest.raises(BatonError, match=r"alpha is not deployed\. Deployed: beta"):
        await rig.undeploy("alpha")
    await rig.stop()
    assert str(await failure_of(beta)) == "The node is stopping."
    assert stored_contexts(rig) == {"beta": 160}


async def test_undeploy_interrupts_a_load_and_frees_the_turn(rig):
    rig.script({"load context 160": "deadlock"})
    stuck = rig.begin("alpha")
    await rig.until("loading")
    waiting = rig.events("beta", context=320)
    assert await anext(waiting) == {"waiting": True}
    assert is_deployed(rig.state, "alpha")
    assert "still loading" in str(await rig.failure())
    await rig.undeploy("alpha")
    assert (await stuck, [event async for event in waiting][-1]) == ("alpha was undeployed.", {"ready": "beta"})
    assert not is_deployed(rig.state, "alpha")


async def test_a_deploy_that_the_node_did_not_live_to_finish_is_not_resumed(rig):
    rig.script({"load": "deadlock"})
    async for event in rig.events():
        if "plan" in event:
            break
    await rig.boot()
    assert (await rig.statuses(), is_deployed(rig.state, "alpha")) == ({}, False)


async def test_a_restart_plans_for_todays_memory_and_keeps_what_cannot_start(rig):
    await rig.deploy("alpha", slices=2)
    await rig.boot(50 * MB)
    assert "does not fit" in (await rig.until("waiting"))["reason"]
    assert "does not fit" in str(await rig.failure())
    await rig.boot(3 * ROOM_FOR_ONE)
    assert await rig.answer() == "0 3"
    await rig.deploy("beta")

    (rig.state.models / "alpha/files/weights").write_bytes(b"12")
    await rig.boot(ROOM_FOR_ONE)
    assert "weights has 2 bytes" in (await rig.until("failed"))["reason"]
    await rig.until("ready", "beta")
    await rig.undeploy("alpha")
    assert stored_contexts(rig) == {"beta": 160}


async def test_after_a_restart_with_room_for_one_the_older_deployment_runs_and_the_other_waits_for_memory(rig):
    await rig.deploy("beta")
    await rig.deploy("alpha")
    await rig.boot(ROOM_FOR_ONE)
    await rig.until("ready", "beta")
    assert "`baton undeploy beta` would free" in (await rig.until("waiting"))["reason"]
    await rig.undeploy("beta")
    await rig.until("ready")


@pytest.mark.parametrize("seed", range(3))
async def test_after_any_mix_of_orders_what_runs_is_what_is_stored(rig, seed):
    chance = random.Random(seed)
    await rig.boot(chance.choice([160 * MB, 400 * MB]))
    rig.script({"load context 480": "refuse"})
    orders = []
    for _ in range(10):
        name = chance.choice(["alpha", "beta"])
        if chance.random() < 0.35:
            orders.append(asyncio.create_task(rig.undeploy(name)))
        else:
            orders.append(rig.begin(name, context=chance.choice([160, 320, 480])))
        await asyncio.sleep(chance.choice([0, 0, 0.02, 0.4]))
    outcomes = await asyncio.gather(*orders, return_exceptions=True)

    assert not [error for error in outcomes if isinstance(error, Exception) and not isinstance(error, BatonError)]
    statuses = await rig.statuses()
    assert {name: status["context"] for name, status in statuses.items()} == stored_contexts(rig)
    assert {name for name in ("alpha", "beta") if is_deployed(rig.state, name)} == statuses.keys()
    assert live_workers() == {part["pid"] for status in statuses.values() for part in status["slices"]}
    for name in statuses:
        assert await rig.answer(name=name) == "0"
