import io
import shutil
import subprocess
import sys

import pytest

from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.verification.parity import log_file
from tests.agent.installation.packages import builds, install, make_package, node, release, rollback, running, uninstall
from tests.agent.models.fakes import store_model
from tests.killing import small_disk


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def use(state):
    """Leaves some of all that a node leaves."""
    folder = StateFolder.locate()
    folder.key()
    store_model(folder, "alpha")
    for name in ("logs/alpha.layers-0-5.log", f"copies/{'a' * 64}/ledger.json", "mesh/names", "scratch/x", "kernels/k"):
        (state / name).parent.mkdir(exist_ok=True, parents=True)
        (state / name).touch()


def test_a_rollback_returns_to_the_previous_release_and_says_what_to_restart(tmp_path, prefix, capsys):
    install(make_package(tmp_path / "new", "new"), prefix)
    with node(prefix) as build_of_node:
        rollback(prefix)
        assert (running(prefix), build_of_node()) == ("old", "new")
        said = capsys.readouterr().err
        assert f"1.0-cpu-new is in use by process {build_of_node.pid} " in said
        assert "restart" in said
    with pytest.raises(BatonError, match="no earlier version"):
        rollback(prefix)
    install(make_package(tmp_path / "third", "third"), prefix)
    assert builds(prefix) == ["old", "third"]


def test_a_rollback_works_on_a_full_disk(tmp_path):
    with small_disk(tmp_path / "disk", 8 << 20) as leave:
        for build in ("old", "new"):
            install(make_package(tmp_path / build, build), tmp_path / "disk")
        leave(0)
        rollback(tmp_path / "disk")
        assert running(tmp_path / "disk") == "old"


def test_a_damaged_release_is_not_returned_to(tmp_path, prefix):
    library = release(prefix) / "runtime/lib/library"
    install(make_package(tmp_path / "new", "new"), prefix)
    library.unlink()
    with pytest.raises(BatonError, match="missing: runtime/lib/library"):
        rollback(prefix)
    assert running(prefix) == "new"


def test_an_uninstall_removes_every_release_and_keeps_the_data_and_what_is_not_batons(tmp_path, prefix, state, capsys):
    install(make_package(tmp_path / "new", "new"), prefix)
    (prefix / "bin/other").touch()
    use(state)
    before = tree(state)
    uninstall(prefix)
    assert (tree(prefix), tree(state)) == (["bin", "bin/other", "lib"], before)
    assert str(state) in capsys.readouterr().err
    with pytest.raises(BatonError, match="not installed in"):
        uninstall(prefix)


def test_an_uninstall_that_was_cut_short_can_be_finished(prefix):
    release(prefix).rename(prefix / "lib/baton/.work")
    uninstall(prefix)
    assert tree(prefix) == ["bin", "lib"]


def test_nothing_is_removed_from_under_a_running_node(prefix, state):
    use(state)
    before = tree(prefix)
    with node(prefix) as build_of_node, pytest.raises(BatonError, match=f"process {build_of_node.pid} "):
        uninstall(prefix, purge=True, yes=True)
    with StateFolder(state).claim(), pytest.raises(BatonError, match="A node is running"):
        uninstall(prefix, purge=True, yes=True)
    assert tree(prefix) == before
    assert (state / "api-key").exists()


def test_a_purge_does_not_even_ask_while_a_rented_machine_may_bill(prefix, state):
    use(state)
    (state / "rentals").mkdir()
    (state / "rentals/record.json").write_text('{"machines": [{"label": "baton-a", "phase": "doomed"}]}')
    with pytest.raises(BatonError, match="baton rent down"):
        uninstall(prefix, purge=True)
    assert (running(prefix), (state / "api-key").exists()) == ("old", True)


def test_a_purge_asks_first(prefix, state, monkeypatch):
    use(state)
    log_file(StateFolder(state)).touch()
    for answer in ("", "\n", "no\n"):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        with pytest.raises(BatonError, match="Nothing was removed"):
            uninstall(prefix, purge=True)
    assert (running(prefix), (state / "api-key").exists()) == ("old", True)
    monkeypatch.setattr("sys.stdin", io.StringIO("Yes\r\n"))
    uninstall(prefix, purge=True)
    assert not state.exists()


def test_a_purge_leaves_the_operators_files_even_in_folders_with_batons_names(tmp_path, prefix, state):
    for name in ("thesis.txt", "models/mine/model.gguf", "scratch/x", "logs/web.log", "mesh/teapot.obj", "copies/a"):
        (state / name).parent.mkdir(parents=True, exist_ok=True)
        (state / name).touch()
    theirs = shutil.copytree(state, tmp_path / "theirs")
    use(state)
    uninstall(prefix, purge=True, yes=True)
    assert tree(state) == tree(theirs)


@pytest.mark.parametrize("command", ["rollback", "uninstall"])
def test_an_installed_command_finds_its_prefix_and_does_not_count_itself_as_a_user(tmp_path, prefix, command):
    install(make_package(tmp_path / "new", "new"), prefix)
    program = (
        "import sys; from baton_agent.cli.main import main\nsys.frozen, sys.executable = True, sys.argv.pop(1)\nmain()"
    )
    arguments = [sys.executable, "-c", program, prefix / "bin/baton", command]
    assert "in use" not in subprocess.run(arguments, capture_output=True, text=True, check=True).stderr
    assert running(prefix) == "old" if command == "rollback" else not builds(prefix)
