import asyncio

import pytest

from tests.agent.coordinator.rig import Rig, live_workers


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def rig(tmp_path, caplog):
    rig = Rig(tmp_path)
    await rig.boot()
    yield rig
    await asyncio.wait_for(rig.coordinator.close(), 60)
    assert not live_workers()
    assert not [record for record in caplog.get_records("call") if record.exc_info or record.name == "asyncio"]
