"""Real members on a real mesh."""

import asyncio
import logging
import shutil

import pytest

from baton_agent.keys import service
from baton_agent.keys.ledger import digest_of
from baton_agent.mesh.streams import StreamError
from baton_agent.models.files import quietly
from baton_agent.node import status
from baton_agent.state.backup import restore
from baton_agent.state.formats import bring_up_to_date
from tests.agent.coordinator.rig import ALL, eventually
from tests.agent.keys.doors import listening, status_for
from tests.agent.state.test_restored_cluster import restored, take_backup

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """On a busy host, no test may pass or fail by a member's giving up on another."""
    monkeypatch.setattr(service, "CATCH_UP_S", 60)


def accepts(rig, key):
    return rig.agent.keys.ledger.accepted(digest_of(key.encode())) is not None


def files_with(rig, text):
    return [path.name for path in rig.state.root.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


async def test_every_member_has_a_change_when_it_returns_and_no_key_goes_where_it_need_not(cluster, caplog):
    caplog.set_level(logging.DEBUG)
    a, b, c = await cluster(ALL, ALL, ALL, store="", compute="c")
    made = await b.agent.keys.create("ada", 1)
    key, digest = made.key, digest_of(made.key.encode())
    assert (made.behind, accepts(a, key), accepts(b, key)) == ({}, True, True)
    assert [files_with(rig, digest) for rig in (a, b, c)] == [["key-ledger.json"], ["key-ledger.json"], []]
    assert [files_with(rig, key) for rig in (a, b, c)] == [[], [], []]
    with pytest.raises(StreamError, match="c is a compute node, which may not"):
        await service.PUSH.ask(c.agent.cluster.mesh, a.agent.cluster.id, b.agent.keys.keyring.known)

    former = a.state.key()
    replaced = await b.agent.keys.replace_cluster_key()
    assert (replaced.behind, a.state.key(), b.state.key()) == ({}, replaced.key, replaced.key)
    assert (accepts(a, former), accepts(a, replaced.key), accepts(a, key)) == (False, True, True)
    assert [files_with(rig, replaced.key) for rig in (a, b, c)] == [["api-key"], ["api-key"], []]

    key_id = a.agent.keys.ledger.accepted(digest).id
    assert ((await a.agent.keys.revoke("ada")).behind, accepts(b, key)) == ({}, False)
    assert [b.agent.keys.is_revoked(each) for each in (key_id, "admin", "key-unknown")] == [True, False, False]
    shown = caplog.text + str(await status.status(a.agent.cluster))
    assert "The API key named ada is revoked" in shown
    assert not [secret for secret in (key, digest, former, replaced.key) if secret in shown]


async def test_keys_change_without_the_coordinator_and_its_old_backup_revives_none(cluster):
    a, b = await cluster(ALL, ALL, store="")
    leaked, former = (await a.agent.keys.create("leaked", 1)).key, a.state.key()
    backup = take_backup(a.state.root)
    await a.stop()
    await b.until_sees(a, "left")
    assert (await b.agent.keys.revoke("leaked")).behind == {"a": "a has left"}
    later, current = (await b.agent.keys.create("later", 1)).key, (await b.agent.keys.replace_cluster_key()).key
    await b.boot(ALL)
    assert [accepts(b, key) for key in (leaked, former, later, current)] == [False, False, True, True]

    shutil.rmtree(a.state.root)
    restored(backup, a.state.root)
    await a.boot(ALL)
    assert accepts(a, leaked)  # it has yet to hear, and yet its very first request is judged rightly
    async with listening(a) as web:
        assert [await status_for(web, key) for key in (leaked, former, later, current)] == [401, 401, 200, 200]

    async def has_saved():
        return a.state.key() == current

    await eventually(has_saved)
    assert not accepts(b, leaked)


async def test_a_lone_node_that_is_restored_over_itself_keeps_its_revocations(rig):
    kept, leaked = [(await rig.agent.keys.create(name, 1)).key for name in ("kept", "leaked")]
    former, backup = rig.state.key(), take_backup(rig.state.root)
    await rig.agent.keys.revoke("leaked")
    current = (await rig.agent.keys.replace_cluster_key()).key
    await rig.stop()
    bring_up_to_date(rig.state)
    restore(rig.state, backup, quietly, replaces=True)
    await rig.boot()
    assert [accepts(rig, key) for key in (kept, leaked, former, current)] == [True, False, False, True]
    assert rig.state.key() == current


async def test_a_member_that_is_frozen_or_cannot_save_is_named_and_catches_up_by_itself(cluster, monkeypatch):
    a, b = await cluster(ALL, ALL, store="")
    key = (await a.agent.keys.create("ada", 1)).key
    b.state.key_ledger.unlink()
    b.state.key_ledger.mkdir()
    change = await a.agent.keys.revoke("ada")
    assert change.behind == {"b": "it has the change only until it stops, as it cannot save it: Is a directory"}
    assert not accepts(b, key)
    b.state.key_ledger.rmdir()

    async def has_saved():
        return b.state.key_ledger.exists()

    await eventually(has_saved)

    with monkeypatch.context() as patch:
        patch.setattr(service, "_ANSWER_S", 0.2)
        service.PULL.serve(b.agent.cluster.mesh, lambda _: asyncio.Future())
        change = await a.agent.keys.create("bob", 1)
    assert (change.behind["b"], accepts(b, change.key)) == ("it gave no answer in 0.2 s", False)
    service.PULL.serve(b.agent.cluster.mesh, b.agent.keys._answer_pull)

    async def has_learnt():
        return accepts(b, change.key)

    await eventually(has_learnt)
