import asyncio

import pytest

from baton_agent.mesh.roster import Role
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


@pytest.fixture
def cluster(tmp_path, rigs):
    async def make(*caps, store="a", compute=""):
        """Nodes a, b and so on, with these limits on memory. The first is the coordinator."""
        for name, cap_bytes in zip("abcd", caps, strict=False):
            rig = Rig(tmp_path / name, models=["alpha"] * (name in store))
            inviter = next((each for each in reversed(rigs) if each.name not in compute), None)
            invite = inviter and await inviter.invite(Role.COMPUTE if name in compute else Role.MEMBER)
            rigs.append(rig)
            await rig.boot(cap_bytes, invite=invite, listens=True)
        for rig in rigs:
            await rigs[0].until_sees(rig, "alive")
        return rigs

    return make
