"""`--draft`, from the plan to the worker's orders."""

import asyncio
import shutil

import pytest

from baton_agent.coordinator import orders
from baton_agent.coordinator.orders import Order
from baton_agent.coordinator.plan import Wishes
from baton_agent.errors import BatonError
from baton_agent.node import slices
from tests.agent.coordinator.rig import NOTHING
from tests.agent.models.fakes import store_model
from tests.harness import Node

pytestmark = pytest.mark.anyio

DRAFTED = Wishes(2, 160, 1, draft="BETA")


async def deploy(rig, wishes):
    return [event async for event in orders.follow(rig.agent.cluster, orders.DEPLOY, Order("alpha", wishes))][-1]


def loads(rig):
    return [part.supervisor._assignment.load for part in rig.agent._slices.live()]


async def test_the_first_slice_alone_holds_the_draft_and_its_memory(rig):
    plain, drafted = [await rig.order(orders.PLAN, Order("alpha", each)) for each in (Wishes(2, 160, 1), DRAFTED)]
    alone = await rig.order(orders.PLAN, Order("beta", Wishes(1, 160, 1)))
    for figure in ("weights_bytes", "cache_bytes"):
        added = sum(part[figure] for part in drafted["slices"]) - sum(part[figure] for part in plain["slices"])
        assert added >= alone["slices"][0][figure]
    assert drafted["slices"][0]["weights_bytes"] > alone["slices"][0]["weights_bytes"]

    assert await deploy(rig, DRAFTED) == {"ready": "alpha"}
    first, second = loads(rig)
    assert ("/beta/" in first.draft.path, first.speculation, second.HasField("draft")) == (True, True, False)
    assert (await rig.status())["draft"] == "beta"
    with pytest.raises(BatonError, match="beta is the draft of alpha"):
        await rig.order(orders.REMOVE, Order("beta"))

    await rig.boot()
    await rig.until("ready")
    # This rig has no control socket, so the command goes by the state folder, as when no node runs.
    assert "beta is the draft of alpha" in await asyncio.to_thread(Node(rig.state.root).refusal, "remove", "beta")
    assert loads(rig)[0].HasField("draft")
    await deploy(rig, Wishes(2, 160, 1, speculation=False))
    assert [(load.HasField("draft"), load.speculation) for load in loads(rig)] == [(False, False)] * 2


@pytest.mark.parametrize(
    ("wishes", "words"),
    [(Wishes(draft="gamma"), "no model named 'gamma'"), (Wishes(draft="beta", speculation=False), "Leave one out")],
)
async def test_a_draft_that_cannot_be_is_refused(rig, wishes, words):
    assert words in (await deploy(rig, wishes))["error"]


async def test_a_model_runs_without_a_draft_that_is_out_of_reach_and_status_says_so(cluster, monkeypatch):
    monkeypatch.setattr(slices, "_DRAFT_PATIENCE_S", 0.5)
    first, holder = await cluster(None, NOTHING)
    store_model(holder.state, "beta")
    assert await deploy(first, DRAFTED) == {"ready": "alpha"}
    assert loads(first)[0].draft.path.startswith(str(first.state.copies))

    await holder.stop()
    await first.stop()
    shutil.rmtree(first.state.copies)
    await first.boot(listens=True)
    assert "without its draft, beta" in (await first.until("ready"))["slices"][0]["without_draft"]
