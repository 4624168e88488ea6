import asyncio
import random
import shutil
import sqlite3
import subprocess
import tarfile
import threading

import pytest

from baton_agent.cli.backup import backup, restore
from baton_agent.coordinator.state import DesiredState
from baton_agent.errors import BatonError
from baton_agent.mesh.mesh import Mesh
from baton_agent.mesh.settings import Settings
from baton_agent.models.store import Store
from tests.agent.models.fakes import store_model
from tests.agent.state.conftest import stored
from tests.harness import Node
from tests.killing import small_disk

KEYS = ("api-key", "mesh/credentials.json")


@pytest.fixture
def file(state, tmp_path):
    backup(tmp_path / "node.backup", models=True)
    return tmp_path / "node.backup"


def test_a_running_node_is_backed_up_and_comes_back_elsewhere_as_itself(state, tmp_path):
    file, fresh = tmp_path / "l'été.tar", Node(tmp_path / "fresh")
    with Node(state.root).running() as node:
        assert "not in it, unless you add --models: alpha" in node.run("backup", "-o", file).stderr
    assert file.stat().st_mode & 0o777 == 0o600
    said = fresh.run("restore", file).stderr
    assert "Restored the coordinator first" in said
    assert "`baton import PATH --name NAME`: alpha" in said
    assert stored(fresh.state).items() > {name: stored(state.root)[name] for name in KEYS}.items()
    assert not [path for path in (fresh.state / name for name in KEYS) if path.stat().st_mode & 0o077]


def test_models_come_back_if_they_were_asked_for(state, file, locate, tmp_path):
    fresh = locate(tmp_path / "fresh")
    restore(file)
    assert stored(fresh.root) == stored(state.root)
    assert Store(fresh.models).get("alpha").digest == Store(state.models).get("alpha").digest


def test_a_restore_keeps_the_record_of_rented_machines_as_it_is(state, file):
    state.rentals.mkdir()
    (record := state.rentals / "record.json").write_text("older")
    backup(file)
    record.write_text("newer")
    restore(file, replace=True)
    assert record.read_text() == "newer"


def test_stock_tools_can_check_a_backup(file, tmp_path):
    (tmp_path / "unpacked").mkdir()
    script = 'tar -xf "$0" && sha256sum --check SHA256SUMS'
    assert "weights: OK" in subprocess.check_output(["sh", "-c", script, file], cwd=tmp_path / "unpacked", text=True)


def test_the_deployments_are_those_of_one_moment_while_they_change(state):
    def change():
        with sqlite3.connect(state.database) as connection:
            connection.execute("PRAGMA synchronous = OFF")
            for number in range(1, 60):
                connection.execute("DELETE FROM deployments")
                rows = [(f"{number} {row}", str(number) * 500) for row in range(number * 5)]
                connection.executemany("INSERT INTO deployments VALUES (?, ?)", rows)
                connection.commit()
        connection.close()

    (writer := threading.Thread(target=change)).start()
    snapshots = [DesiredState(state).snapshot()]
    while writer.is_alive() and len(snapshots) < 200:
        snapshots.append(DesiredState(state).snapshot())
    writer.join()
    for snapshot in set(snapshots):
        (connection := sqlite3.connect(":memory:")).deserialize(snapshot)
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert len(connection.execute("SELECT DISTINCT desire FROM deployments").fetchall()) == 1
        connection.close()


def test_a_backup_changed_or_cut_anywhere_is_refused_and_changes_nothing(file, locate, tmp_path):
    fresh, whole, generator = locate(tmp_path / "fresh"), file.read_bytes(), random.Random(0)
    before = stored(fresh.root)
    with tarfile.open(file) as archive:
        spans = [span for each in archive for span in ((each.offset, 100), (each.offset_data, each.size))]
    for place in [0, *(start + generator.randrange(size) for start, size in spans)]:
        for damaged in (whole[:place], whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :]):
            file.write_bytes(damaged)
            with pytest.raises(BatonError, match=r"node\.backup is damaged"):
                restore(file)
            assert stored(fresh.root) == before


@pytest.mark.parametrize("field", [b'"format": ', b'"state_format": '])
def test_a_newer_backup_is_refused(file, locate, tmp_path, field):
    file.write_bytes(file.read_bytes().replace(field + b"1", field + b"2", 1))
    locate(tmp_path / "fresh")
    with pytest.raises(BatonError, match="made by a newer Baton"):
        restore(file)


def test_another_node_is_replaced_only_when_stopped_and_asked_for_and_is_then_kept(state, file, locate, tmp_path):
    other = locate(tmp_path / "other")
    key, digest = other.key(), store_model(other, "alpha", 2000).digest
    before = stored(other.root)
    with pytest.raises(BatonError, match="already holds a node"):
        restore(file)
    with other.claim(), pytest.raises(BatonError, match="A node is running"):
        restore(file, replace=True)
    assert stored(other.root) == before
    restore(file, replace=True)
    assert (other.key(), Store(other.models).get("alpha").digest) == (state.key(), digest)
    assert [path.read_text().strip() for path in other.root.glob("set-aside/*/api-key")] == [key]


def test_a_restore_that_ran_out_of_space_leaves_no_half_node_and_can_be_run_again(state, file, locate, tmp_path):
    with small_disk(tmp_path / "disk", 1 << 20) as leave:
        fresh = locate(tmp_path / "disk/fresh")
        for pages in range(100):
            leave(pages * 4096)
            try:
                restore(file)
                break
            except BatonError as error:
                assert "No space left" in str(error)
            assert not stored(fresh.root).keys() & KEYS
        assert pages > 5
        assert stored(fresh.root) == stored(state.root)


def test_a_backup_that_fails_leaves_the_earlier_one(state, file, tmp_path):
    with small_disk(tmp_path / "disk", 1 << 20) as leave:
        earlier = shutil.copy(file, tmp_path / "disk/earlier")
        leave(8192)
        with pytest.raises(BatonError, match="No space left"):
            backup(earlier, models=True)
        leave(1 << 20)
        (state.models / "alpha/files/weights").write_bytes(bytes(6100))
        with pytest.raises(BatonError, match="weights has changed"):
            backup(earlier, models=True)
        assert earlier.read_bytes() == file.read_bytes()
        assert {path.name for path in earlier.parent.iterdir()} == {"earlier", "ballast"}


def test_a_backup_overwrites_only_its_own_nodes_and_needs_a_node(state, file, locate, tmp_path):
    backup(file)
    for path in (state.key_file, tmp_path):
        with pytest.raises(BatonError, match="is not a backup"):
            backup(path)
    other, before = locate(tmp_path / "other host"), file.read_bytes()
    with pytest.raises(BatonError, match="No node has run"):
        backup(file)
    asyncio.run(Mesh.load(other.mesh, Settings("first")))
    with pytest.raises(BatonError, match="the backup of another node"):
        backup(file)
    assert file.read_bytes() == before
