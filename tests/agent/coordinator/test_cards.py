"""Real agents with made-up cards. Their workers follow a script, so this ends where a card would be opened."""

import psutil
import pytest

from baton_agent.node import cards, resources
from baton_agent.node.resources import Card
from baton_contract.cards import CudaSupport
from tests.agent.coordinator.rig import MB
from tests.agent.models.fakes import store_model

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def two_cards_on_each_node(monkeypatch):
    """They hold one layer and two. Node a has the cpu package, and the others the cuda package."""

    def ask_backends(state, _):
        support = CudaSupport(is_built_in=False) if state.root.name == "a" else CudaSupport(True, 12090, ["sm_80"])
        return dict.fromkeys(cards.BACKENDS, support)

    installed = tuple(Card(f"GPU-{size}", "Card", size * MB, 900e9, 80, 12090) for size in (12, 24))
    monkeypatch.setattr(resources, "own_cards", lambda: (installed, None))
    monkeypatch.setattr(cards, "_ask_backends", ask_backends)


async def test_a_cpu_node_and_a_divided_cuda_node_share_a_pipeline_and_each_worker_sees_only_its_card(cluster):
    a, _ = await cluster(24 * MB, 12 * MB, store="", compute="b")
    store_model(a.state, "alpha", for_cards=True)
    await a.deploy()
    seen = [psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in await a.column("pid")]
    assert list(zip(await a.column("node"), seen, strict=True)) == [
        ("a", ""),
        ("b", ""),
        ("b", "GPU-12"),
        ("b", "GPU-24"),
    ]
    assert await a.answer() == "0 2 3 4"
    assert "it was built without CUDA. Install Baton's cuda package" in await a.try_deploy(context=320)
