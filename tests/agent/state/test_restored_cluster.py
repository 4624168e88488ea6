"""A coordinator that is restored from a backup, among members that kept running."""

import contextlib
import shutil

import pytest

from baton_agent.errors import BatonError
from baton_agent.mesh import credentials
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.settings import Settings
from baton_agent.mesh.streams import StreamError
from baton_agent.models.files import quietly
from baton_agent.node.folder import StateFolder
from baton_agent.state.backup import back_up, restore
from tests.agent.coordinator.conftest import anyio_backend, cluster, rigs  # noqa: F401
from tests.agent.coordinator.rig import ALL, NOTHING, Rig, counted, eventually
from tests.agent.coordinator.test_promotion import copied
from tests.agent.mesh.cluster import ask, in_cluster, until
from tests.agent.models.fakes import store_model


def take_backup(root):
    path = root.parent / "backup"
    with path.open("wb") as file:
        back_up(StateFolder(root), file, quietly, with_models=False)
    return path


def restored(backup, root):
    root.mkdir(parents=True, exist_ok=True)
    return restore(StateFolder(root), backup, quietly, replaces=False)


@pytest.mark.anyio
@pytest.mark.parametrize("later", [True, False], ids=["a later copy is taken", "an earlier one is not"])
async def test_members_accept_it_with_its_key_and_the_newest_deployments_go_on(cluster, rigs, tmp_path, later):  # noqa: F811
    a, b = await cluster(NOTHING, ALL) if later else await cluster(ALL, NOTHING)
    store_model(a.state, "beta")
    if not later:
        await b.stop()
    await a.deploy()
    key, backup = a.state.key(), take_backup(a.state.root)
    await a.undeploy()
    await a.deploy("beta")
    if later:
        await copied(b, "beta")
        pids = await b.column("pid", "beta")
    await a.crash()
    shutil.rmtree(a.state.root)
    if not later:
        await b.boot(NOTHING)

    assert restored(backup, tmp_path / "fresh").absent_models == ["alpha", "beta"]
    rigs.append(again := Rig(tmp_path / "fresh", models=["alpha"]))
    again.name = "a"
    await again.boot(NOTHING if later else ALL, listens=True)
    name = "beta" if later else "alpha"

    async def is_ready_everywhere():
        views = [await rig.statuses() for rig in (again, b)]
        return all({name: each["state"] for name, each in view.items()} == {name: "ready"} for view in views)

    await eventually(is_ready_everywhere)
    await copied(again, name)
    await copied(b, name)
    assert await b.answer("count 5", name=name) == counted(5)
    assert not later or await b.column("pid", name) == pids
    assert credentials.load(again.state.mesh).restored_s is None
    assert again.agent.key == b.agent.key == key


def names(mesh):
    return sorted(node.name for node in mesh.roster.nodes), [each.node.name for each in mesh.roster.revoked]


@pytest.mark.parametrize("changes_meanwhile", [1, 2], ids=["the same version", "a higher one"])
@in_cluster
async def test_it_learns_of_the_joins_and_revocations_since_whatever_version_it_has_reached(nodes, changes_meanwhile):
    a = await nodes.start("a/mesh", name="a")
    b, c = await nodes.add(a, "b"), await nodes.add(a, "c")
    open_invite, backup = await a.invite(), take_backup(nodes.root / "a")
    await nodes.stop(c)
    a.revoke("c")
    d = await nodes.start("d", invite=open_invite)
    await until(lambda: names(b) == names(d) == (["a", "b", "d"], ["c"]))
    await nodes.stop(a)

    restored(backup, nodes.root / "fresh")
    # Each start under another name is a version of the roster that nobody else hears of.
    for number in range(changes_meanwhile):
        await Mesh.load(nodes.root / "fresh/mesh", Settings(f"a{number}", relays=()))
    a = await nodes.start("fresh/mesh", name="a")
    await until(lambda: a.roster == b.roster == d.roster and a.roster.named("d"))
    assert names(a) == names(b) == (["a", "b", "d"], ["c"])
    for member in (b, d):
        with contextlib.suppress(StreamError):  # it may not have finished telling the new run from a copy
            await ask(member, a)
        assert await ask(member, a) == b"hello"


@in_cluster
async def test_an_invite_that_was_open_at_the_backup_cannot_be_used_again(nodes):
    a = await nodes.start("a/mesh", name="a")
    invite, backup = await a.invite(), take_backup(nodes.root / "a")
    await nodes.stop(a)
    restored(backup, nodes.root / "fresh")
    a = await nodes.start("fresh/mesh", name="a")
    with pytest.raises(BatonError, match="already used"):
        await nodes.start("b", invite=invite)
    assert (await nodes.add(a, "c")).roster.named("c")
