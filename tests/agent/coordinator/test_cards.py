"""Real agents with made-up cards. Their workers follow a script, so this ends where a card would be opened."""

import psutil
import pytest

from baton_agent.node import cards, resources
from baton_agent.node.resources import Card
from baton_contract.cards import CudaSupport
from tests.agent.coordinator.rig import HALF, MB, Rig
from tests.agent.models.fakes import store_model

pytestmark = pytest.mark.anyio

CUDA = CudaSupport(True, 12090, ["sm_80"])


@pytest.fixture
def with_cards(tmp_path, rigs, monkeypatch):
    async def boot(support, cap_bytes):
        installed = tuple(Card(f"GPU-{size}", "Card", size * MB, 900e9, 80, 12090) for size in (12, 24))
        monkeypatch.setattr(resources, "own_cards", lambda: (installed, None))
        monkeypatch.setattr(cards, "_ask_backends", lambda *_: dict.fromkeys(cards.BACKENDS, support))
        rigs.append(rig := Rig(tmp_path, models=[]))
        store_model(rig.state, "alpha", for_cards=True)
        await rig.boot(cap_bytes)
        return rig

    return boot


async def test_each_worker_of_a_divided_node_sees_only_its_own_card(with_cards):
    rig = await with_cards(CUDA, HALF)
    await rig.deploy()
    assert await rig.column("layers") == [[0, 3], [3, 4], [4, 6]]
    seen = [psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"] for pid in await rig.column("pid")]
    assert seen == ["", "GPU-12", "GPU-24"]
    assert await rig.answer() == "0 3 4"


async def test_a_cpu_package_plans_as_if_its_cards_were_not_there(with_cards):
    rig = await with_cards(CudaSupport(is_built_in=False), HALF)
    assert "it was built without CUDA. Install Baton's cuda package" in await rig.try_deploy()
    await rig.boot()
    await rig.deploy()
    assert await rig.column("cards") == [[]]
