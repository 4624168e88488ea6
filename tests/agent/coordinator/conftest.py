import asyncio

import pytest

from tests.agent.coordinator.rig import Rig, live_workers


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def rigs(caplog):
    """Those that a test has made. They must all stop cleanly."""
    rigs = []
    yield rigs
    await asyncio.wait_for(asyncio.gather(*(rig.stop() for rig in rigs)), 60)
    assert not live_workers()
    assert not [record for record in caplog.get_records("call") if record.exc_info or record.name == "asyncio"]


@pytest.fixture
async def rig(tmp_path, rigs):
    rigs.append(rig := Rig(tmp_path))
    await rig.boot()
    return rig
