"""What becomes of a deployment and its requests when a worker misbehaves."""

import asyncio
import os
import re
import signal
from dataclasses import replace

import psutil
import pytest

from baton_agent.node.logfiles import writer
from tests.agent.coordinator.rig import QUICK_HANGS, counted, eventually
from tests.killing import small_memory

pytestmark = pytest.mark.anyio


def starts(rig):
    assert writer.flush(60)
    return sum(log.read_text().count("started as process") for log in rig.state.logs.iterdir())


async def last_exit_after(rig, act, name="alpha"):
    """One slice acts up once. The answer must come all the same."""
    assert (await rig.answer(f"once {act}", name)).startswith("0")
    return (await rig.column("last_exit", name))[-1]


async def test_a_crash_takes_down_one_worker_and_answers_in_progress_go_on(rig):
    await rig.deploy(slices=3)
    await rig.deploy("beta")
    assert await rig.answer() == "0 2 4"  # in order, and without the stale frames that each slice also sends
    before, bystander = await rig.column("pid"), asyncio.create_task(rig.answer("count 20"))
    await asyncio.sleep(0.3)

    assert await rig.answer("once 2:crash") == "0 2 4"

    assert await bystander == counted(20)
    assert [old == new for old, new in zip(before, await rig.column("pid"), strict=True)] == [True, False, True]
    assert (await rig.column("restarts"), await rig.column("restarts", "beta")) == ([0, 1, 0], [0])
    _, reason, _ = await rig.column("last_exit")
    assert reason.startswith("The worker for layers 2-3 of alpha exited with status 1. Its last lines:")
    assert "it broke" in reason
    assert writer.flush(60)
    assert re.search("it broke.*exited with status 1", (rig.state.logs / "alpha.layers-2-3.log").read_text(), re.DOTALL)


@pytest.mark.parametrize("where", ["0", "tokenizer"], ids=["in a step", "before it is accepted"])
async def test_a_request_that_kills_its_worker_every_time_fails_with_the_exit_and_the_model_returns(rig, where):
    await rig.deploy()
    error = await rig.failure(f"{where}:illegal instruction")
    assert re.match("The request was cut off 3 times.*killed by SIGILL .an illegal instruction", str(error))
    assert not error.temporary
    assert await rig.answer() == "0"
    assert await rig.column("restarts") == [3]


async def test_workers_that_are_killed_together_all_come_back(rig):
    await rig.deploy(slices=3)
    for pid in await rig.column("pid"):
        os.kill(pid, signal.SIGKILL)
    assert await rig.answer() == "0 2 4"
    assert all("killed by SIGKILL (another program or a person" in each for each in await rig.column("last_exit"))


async def test_a_worker_that_dies_while_a_frame_is_written_to_it_takes_no_other_with_it(rig):
    await rig.deploy(slices=2)
    first, second = await rig.column("pid")
    os.kill(second, signal.SIGSTOP)
    answer = asyncio.create_task(rig.answer("once " + "x" * 3_000_000))  # more than a socket holds
    await asyncio.sleep(1)
    os.kill(second, signal.SIGKILL)
    assert await answer == "0 3"
    assert (await rig.column("pid"))[0] == first
    assert "killed by SIGKILL" in (await rig.column("last_exit"))[1]


async def test_a_worker_that_dies_while_another_loads_is_replaced_before_the_ring_forms(rig):
    rig.script({"load 3": "advance slowly"})
    rollout = rig.begin(slices=2)
    await rig.until("loading")

    async def first_has_loaded():
        return (await rig.column("compute"))[0]

    await eventually(first_has_loaded)
    os.kill((await rig.column("pid"))[0], signal.SIGKILL)
    assert await rollout is None
    assert await rig.column("restarts") == [1, 0]


@pytest.fixture
def small_cgroup():
    with small_memory(64 * 2**20) as confine:
        yield confine


async def test_a_kill_for_memory_is_told_in_words(small_cgroup, rig):
    await rig.deploy(slices=2)
    small_cgroup((await rig.column("pid"))[1])
    assert "killed by SIGKILL (out of memory" in await last_exit_after(rig, "3:eat memory")


async def test_a_frozen_worker_is_replaced_while_a_long_step_beside_it_finishes(rig):
    await rig.boot(hangs=QUICK_HANGS)
    await rig.deploy(slices=2)
    await rig.deploy("beta", slices=2)
    frozen = (await rig.column("pid", "beta"))[1]
    os.kill(frozen, signal.SIGSTOP)

    answer, reason = await asyncio.gather(rig.answer("3:compute in silence"), last_exit_after(rig, "", "beta"))

    assert answer == "0 3"
    assert await rig.column("restarts") == [0, 0]
    assert "layers 3-5 of beta hung and was killed: it did not answer and did no work for" in reason
    assert not psutil.pid_exists(frozen)


async def test_long_loads_are_not_hangs(rig):
    await rig.boot(hangs=QUICK_HANGS)
    rig.script({"load 0": "compute in silence", "load 3": "advance slowly"})
    await rig.deploy(slices=2)
    assert await rig.column("restarts") == [0, 0]


async def test_a_deadlock_is_a_hang_although_pulses_are_answered(rig):
    await rig.boot(hangs=QUICK_HANGS)
    await rig.deploy(slices=2)
    assert "hung and was killed: it made no progress and did no work" in await last_exit_after(rig, "3:deadlock")


async def test_an_endless_loop_is_a_hang_after_the_long_limit(rig):
    await rig.boot(hangs=replace(QUICK_HANGS, stalled_s=1.5, slowest_bytes_per_s=1e12))
    await rig.deploy()
    assert "hung and was killed: it kept working but did not answer" in await last_exit_after(rig, "0:spin")


async def test_a_worker_that_never_listens_is_a_hang(rig):
    await rig.boot(hangs=QUICK_HANGS, tries=1)
    rig.script({"start": "deadlock"})
    assert "hung and was killed: it did not answer" in await rig.try_deploy()


async def test_a_live_worker_that_drops_its_link_is_replaced(rig):
    await rig.deploy(slices=2)
    assert "layers 3-5 of alpha could not keep its link: something odd" in await last_exit_after(rig, "3:error")
    assert "layers 3-5 of alpha closed its link" in await last_exit_after(rig, "3:hang up")


@pytest.mark.parametrize(
    ("acts", "words"),
    [
        ({"hello": 99}, "speaks version 99 of the worker contract, and this agent speaks version 2. Install"),
        ({"load": "refuse"}, "could not load: The tensor lm_head.weight is missing."),
    ],
)
async def test_a_hopeless_start_is_refused_in_words_and_not_tried_again(rig, acts, words):
    rig.script(acts)
    assert words in await rig.try_deploy()
    assert starts(rig) == 1


@pytest.mark.parametrize(
    ("acts", "words"),
    [
        ({"start": "crash"}, "it broke"),
        ({"load 3": "error"}, "could not load: something odd"),
        ({"link 3": "crash"}, "exited with status 1"),
        ({"step 3": "illegal instruction"}, "an illegal instruction"),
    ],
)
async def test_a_start_that_keeps_failing_is_given_up_with_its_reason(rig, acts, words):
    await rig.boot(tries=2)
    rig.script(acts)
    error = await rig.try_deploy(slices=2)
    assert error.startswith("Gave up after 2 tries. The worker for layers")
    assert words in error


async def test_a_missing_runtime_is_named(rig):
    await rig.boot(program=[str(rig.state.root / "runtime/bin/python")])
    assert re.search("could not be started: .*No such file.*runtime/bin/python", await rig.try_deploy())


async def test_restarts_back_off_and_then_stop_until_the_next_deploy(rig, caplog):
    await rig.deploy(slices=2)
    survivor = (await rig.column("pid"))[0]
    rig.script({"load": "crash"})
    assert "it broke" in str(await rig.failure("3:crash"))

    status = await rig.until("failed")

    assert re.findall(r"starts again in (\S+) s", caplog.text) == ["0.05", "0.1", "0.2"]
    assert status["reason"].startswith("Gave up after 3 tries.")
    await eventually(lambda: asyncio.to_thread(lambda: not psutil.pid_exists(survivor)))
    assert not (await rig.failure()).temporary
    rig.script()
    await rig.deploy(slices=2)
    assert await rig.answer() == "0 3"


async def test_closing_or_cancelling_a_request_reaches_the_worker(rig):
    await rig.deploy()
    closed, cancelled = await rig.open_stream(), await rig.open_stream()
    reader = asyncio.create_task(anext(cancelled))
    assert await rig.column("sequences") == [2]
    await closed.aclose()
    reader.cancel()
    await asyncio.wait([reader])
    assert reader.cancelled()
    async with asyncio.timeout(60):
        while await rig.column("sequences") != [0]:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
