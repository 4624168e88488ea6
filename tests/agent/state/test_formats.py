"""This source tree, and a later one that stores its state in another format."""

import itertools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import baton_agent
from baton_agent.cli.backup import backup
from baton_agent.cli.install import rollback
from baton_agent.coordinator import state as desired
from baton_agent.errors import BatonError
from baton_agent.membership.names import save_names
from baton_agent.mesh import credentials
from baton_agent.models import catalogue, record
from baton_agent.models.store import Store
from baton_agent.node.folder import StateFolder
from baton_agent.state import formats
from tests.agent.installation.packages import install, make_package, running
from tests.agent.models.fakes import store_model
from tests.agent.state import nodes
from tests.agent.state.conftest import stored
from tests.agent.state.later import give_another_format
from tests.harness import Node
from tests.killing import killable, points, small_disk


@pytest.fixture(scope="module")
def later_tree(tmp_path_factory):
    """The environment that runs it."""
    tree = shutil.copytree(Path(baton_agent.__file__).parent, tmp_path_factory.mktemp("later") / "baton_agent")
    give_another_format(tree)
    return {"PYTHONPATH": str(tree.parent)}


@pytest.fixture(scope="module")
def later(later_tree):
    with killable(nodes.__name__, later_tree) as run:
        yield run


@pytest.fixture
def upgraded(tmp_path, later):
    """A prefix in which the later release has replaced this one."""
    install(make_package(tmp_path / "old", "old"), tmp_path / "prefix")
    later("install", make_package(tmp_path / "new", "new"), tmp_path / "prefix")
    return tmp_path / "prefix"


def test_no_file_changes_its_version_unless_the_state_does():
    versions = (desired.VERSION, credentials.FORMAT, record.VERSION, catalogue.VERSION, save_names([])[:13])
    assert versions == {1: (1, 1, 1, 1, b"baton names 1")}[formats.FORMAT]


def test_an_upgrade_migrates_and_a_rollback_brings_all_back_without_copying_a_model(state, upgraded, later_tree):
    before, key = stored(state.root), state.key()
    weights = (state.models / "alpha/files/weights").stat()
    node = Node(state.root, environment=later_tree)
    assert node.run("key").stdout == f"{key}\n"
    assert not state.key_file.exists()
    (state.mesh / "api-key").write_text("newer")

    said = node.run("rollback", "--prefix", upgraded).stderr
    assert "What changed since is lost" in said
    assert (running(upgraded), stored(state.root)) == ("old", before)
    (aside,) = state.root.glob("set-aside/before-rollback-*")
    assert str(aside) in said
    assert (aside / "mesh/api-key").read_text() == "newer"
    assert [path.stat().st_ino for path in state.root.rglob("weights")] == [weights.st_ino]


def test_newer_state_is_refused_untouched_and_can_be_taken_back(state, later, locate):
    def everything():
        return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in state.root.parent.rglob("*")}

    before = stored(state.root)
    later("locate", state.root)
    migrated = everything()
    environment = {"BATON_STATE": str(state.root)}
    serve = subprocess.run(
        [sys.executable, "-m", "baton_agent", "serve"], env=environment, capture_output=True, check=False
    )
    assert b"newer Baton (format 2; this one reads 1)" in serve.stderr
    assert b"baton rollback --state-only" in serve.stderr
    assert everything() == migrated
    rollback(state_only=True)
    assert stored(locate(state.root).root) == before


def test_a_rollback_is_remembered_through_another_upgrade_until_the_node_has_caught_up(state, later):
    later("locate", state.root)
    assert formats.behind_since_s(state.root) is None
    formats.revert(state, 1)
    assert (since_s := formats.behind_since_s(state.root))
    later("locate", state.root)
    assert formats.behind_since_s(state.root) == since_s
    formats.note_caught_up(state.root)
    assert formats.behind_since_s(state.root) is None


def test_a_migration_killed_between_its_writes_can_be_finished_or_undone(state, later, locate, tmp_path):
    before, whole = stored(state.root), shutil.copytree(state.root, tmp_path / "whole")
    left_in = set()
    for point in points(later("locate", whole)):
        onwards = shutil.copytree(state.root, tmp_path / f"onwards-{point}")
        assert later("locate", onwards, point=point) is None
        back = shutil.copytree(onwards, tmp_path / f"back-{point}")
        left_in.add(formats.is_newer_than(back, 1))
        later("locate", onwards)
        assert stored(onwards) == stored(whole)
        formats.revert(StateFolder(back), 1)
        assert stored(locate(back).root) == before
    assert left_in == {False, True}


def test_a_rollback_killed_between_its_writes_leaves_state_that_the_command_can_use(
    state, upgraded, later, locate, tmp_path
):
    before = stored(state.root)
    later("locate", state.root)
    migrated, ran = stored(state.root), set()
    rehearsal = [
        shutil.copytree(each, tmp_path / "whole" / each.name, symlinks=True) for each in (state.root, upgraded)
    ]
    changes = later("rollback", *rehearsal)
    for point in (*points(changes), None):
        root = shutil.copytree(state.root, tmp_path / f"state-{point}")
        later("rollback", root, upgraded, point=point)
        ran.add(build := running(upgraded))
        locate(root) if build == "old" else later("locate", root)
        assert stored(root) == (before if build == "old" else migrated)
        if build == "old":
            break
    assert ran == {"new", "old"}


def test_a_migration_on_a_disk_that_fills_at_any_point_changes_nothing(state, later, tmp_path):
    before = stored(state.root)
    with small_disk(tmp_path / "disk", 1 << 20) as leave:
        root = shutil.copytree(state.root, tmp_path / "disk/state")
        for pages in itertools.count():
            leave(pages * 4096)
            later("locate_or_complain", root, complaint := tmp_path / f"complaint-{pages}")
            if not complaint.exists():
                break
            assert "No space left on device" in complaint.read_text()
            assert stored(root) == before
        assert pages > 10
        assert formats.is_newer_than(root, 1)


def test_the_state_is_not_changed_under_a_running_node(state, upgraded, later, tmp_path):
    before = stored(state.root)
    with state.claim():
        later("locate_or_complain", state.root, tmp_path / "complaint")
    assert "Stop the node" in (tmp_path / "complaint").read_text()
    assert stored(state.root) == before
    later("locate", state.root)
    with state.claim(), pytest.raises(BatonError, match="Stop the node"):
        rollback(str(upgraded))
    assert running(upgraded) == "new"


def test_a_rollback_loses_no_model_that_came_since_and_revives_none_that_went(state, upgraded, later, capsys):
    for name in ("gone", "replaced"):
        store_model(state, name)
    later("locate", state.root)
    for name in ("gone", "replaced"):
        shutil.rmtree(state.models / name)
    for name in ("replaced", "added"):
        store_model(state, name, 2000)
    rollback(str(upgraded))
    assert "may refuse them: added, replaced." in capsys.readouterr().err
    store = Store(state.models)
    sizes = {name: store.get(name).size_bytes for name in store.names()}
    assert sizes == {"added": 12_100, "alpha": 6100, "replaced": 12_100}


def test_state_that_began_in_the_newer_format_stops_a_rollback_unless_it_is_empty(upgraded, later, locate, tmp_path):
    shutil.rmtree(root := locate(tmp_path / "state").root)
    later("locate", root)
    (root / "authority.pem").touch()
    with pytest.raises(BatonError, match="no earlier copy"):
        rollback(str(upgraded))
    assert running(upgraded) == "new"
    (root / "authority.pem").unlink()
    rollback(str(upgraded))
    assert (running(upgraded), locate(root).root) == ("old", root)


def test_a_backup_is_migrated_by_the_later_release_that_restores_it(state, later_tree, tmp_path):
    backup(tmp_path / "old.tar", models=True)
    node = Node(tmp_path / "later", environment=later_tree)
    node.run("restore", tmp_path / "old.tar")
    assert (node.state / "mesh/api-key").read_text().strip() == state.key()
    assert json.loads((node.state / "models/alpha/record.json").read_text())["version"] == 2
