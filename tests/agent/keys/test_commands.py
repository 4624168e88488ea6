import asyncio
import json
import re

import pytest
from typer.testing import CliRunner

from baton_agent.cli.main import _application
from baton_agent.errors import BatonError
from tests.agent.coordinator.rig import ALL
from tests.agent.keys.doors import listening, status_for

pytestmark = pytest.mark.anyio


@pytest.fixture
def baton_key(monkeypatch):
    async def run(rig, *arguments):
        monkeypatch.setenv("BATON_STATE", str(rig.state.root))
        line = ["key", *arguments]
        return await asyncio.to_thread(CliRunner().invoke, _application(line), line, catch_exceptions=False)

    return run


async def test_a_key_is_printed_once_listed_without_itself_and_revoked(rig, baton_key):
    async with listening(rig) as web:
        assert "There are no named keys" in (await baton_key(rig, "list")).stderr
        (key,) = (await baton_key(rig, "create", "ada", "--max-in-flight", "7")).stdout.splitlines()
        assert await status_for(web, key) == 200
        (listed,) = json.loads((await baton_key(rig, "list", "--json")).stdout)["keys"]
        assert list(listed) == ["name", "id", "created_at", "max_in_flight"]
        assert re.search(rf"\nada +{listed['id']} +20\S+Z +7\n", (await baton_key(rig, "list")).stdout)
        assert (await baton_key(rig, "create", "bob", "--max-in-flight", "0")).exit_code == 2
        with pytest.raises(BatonError, match="No key has that name") as refusal:
            await baton_key(rig, "revoke", key)
        assert key not in str(refusal.value)
        assert (await baton_key(rig, "revoke", "ADA")).stdout == "The key named ADA is revoked.\n"
        assert await status_for(web, key) == 401


async def test_replacing_the_clusters_key_names_the_member_that_still_has_the_old_one(cluster, baton_key):
    a, b = await cluster(ALL, ALL, store="")
    await b.stop()
    await a.until_sees(b, "left")
    async with listening(a) as web:
        former, replaced = (await baton_key(a)).stdout, await baton_key(a, "replace")
        assert (await baton_key(a)).stdout == replaced.stdout
        assert [await status_for(web, key.strip()) for key in (former, replaced.stdout)] == [401, 200]
        assert "Node b may still accept the former key for now: b has left." in replaced.stderr
