"""A store on another volume. The volumes are real file systems, which are really unmounted."""

import asyncio
import contextlib
import os
import shutil
import subprocess

import pytest

from baton_agent.diagnostics.checks.host import check_host
from baton_agent.diagnostics.events import DiskChanged
from baton_agent.diagnostics.journal import Journal
from baton_agent.diagnostics.watching import watch_store
from baton_agent.errors import BatonError
from baton_agent.models.files import quietly, require_space, writing_to
from baton_agent.models.store import Store
from baton_agent.state import backup, contents, formats, moving, volume
from baton_agent.state.volume import StoreMissing
from baton_agent.waiting import race
from tests.agent.models.fakes import store_model
from tests.harness import Node, wait_for
from tests.killing import killable, small_disk

MB = 10**6


@pytest.fixture
def leave(tmp_path):
    with small_disk(tmp_path / "device", 8 * MB) as leave:
        yield leave


@pytest.fixture
def disk(tmp_path, leave):
    """A mount point. Its file system is kept in a second place too, so that it outlasts being unmounted."""
    (disk := tmp_path / "a disk").mkdir()
    mount(disk)
    yield disk
    subprocess.run(["umount", disk], check=True)


def mount(disk):
    subprocess.run(["mount", "--bind", disk.with_name("device"), disk], check=True)


@contextlib.contextmanager
def unmounted(disk):
    subprocess.run(["umount", disk], check=True)
    try:
        yield
        assert not any(disk.iterdir()), "something was written under the bare mount point"
    finally:
        mount(disk)


@pytest.fixture
def full(state):
    """With something in each of the store's folders, and a sparse file that is larger than the volume."""
    for name in (f"copies/{'a' * 64}/files/sparse", "training/ftjob-1/job.json", f"uploads/{'b' * 28}.data"):
        (path := state.root / name).parent.mkdir(parents=True)
        with path.open("wb") as file:
            file.seek(9 * MB if "sparse" in name else 0)
            file.write(name.encode())
    return state


@pytest.fixture
def moved(full, disk):
    moving.move(full, disk / "store", quietly)
    return full


def ending(path):
    with path.open("rb") as file:
        return os.pread(file.fileno(), 1000, max(0, path.stat().st_size - 1000))


def held(root):
    """By the paths that the rest of Baton uses: each file's size, time and last bytes."""
    paths = (path for name in volume.FOLDERS for path in (root / name).rglob("*") if path.is_file())
    return {str(path.relative_to(root)): (path.stat().st_size, path.stat().st_mtime_ns, ending(path)) for path in paths}


def test_a_store_moves_to_a_volume_on_to_another_and_back_with_nothing_lost_or_left(full, disk, tmp_path, locate):
    before, model, former = held(full.root), Store(full.models).get("alpha"), None
    for place in (disk / "store", disk / "beside it", tmp_path / "elsewhere", disk, full.root):
        moving.move(full, place, quietly)
        assert locate(full.root).store == place and held(full.root) == before == held(place)
        assert Store(full.models).get("alpha", lambda *_: pytest.fail("it was hashed again")) == model
        assert former is None or not former.exists() or not any(former.iterdir())
        assert not list(full.root.glob(".*"))
        former = place
    assert not any(path.is_symlink() or path.name == volume.RECORD for path in full.root.iterdir())


@pytest.mark.parametrize("is_return", [False, True])
def test_a_move_that_is_killed_at_any_point_loses_nothing_and_can_be_finished(full, disk, locate, is_return):
    start, goal = (disk / "store", full.root) if is_return else (full.root, disk / "store")
    before, seen = held(full.root), set()
    with killable("tests.agent.state.moves") as run:
        moving.move(full, start, quietly)
        for point in range(0, run("move", full.root, goal), 3):
            moving.move(full, start, quietly)
            assert run("move", full.root, goal, point=point) is None
            seen.add(locate(full.root).store)
            assert Store(full.models).names() == ["alpha"] and held(full.root) == before
            moving.move(full, goal, quietly)
            assert held(goal) == before and not (is_return and held(start))
            assert not list(full.root.glob(".baton-[al]*"))
    assert seen == {start, goal}


def test_what_one_move_could_not_delete_does_not_stop_the_next(full, tmp_path):
    (busy := full.uploads / "busy").mkdir()
    before = held(full.root)
    subprocess.run(["mount", "-t", "tmpfs", "none", busy], check=True)
    try:
        for place in (tmp_path / "first", tmp_path / "second"):
            moving.move(full, place, quietly)
            assert held(place) == before
        assert not held(tmp_path / "first")
    finally:
        subprocess.run(["umount", *full.root.glob(".*/busy")], check=True)


def test_a_volume_that_is_too_small_or_fills_up_leaves_all_as_it_was(full, disk, leave):
    (full.uploads / f"{'c' * 28}.data").write_bytes(bytes(2 * MB))
    before = held(full.root)
    leave(2 * MB)
    with pytest.raises(BatonError, match=r"The store holds 3\.\d+ MB, and .*store has .* free\. Nothing was moved"):
        moving.move(full, disk / "store", quietly)
    leave(7 * MB)
    with pytest.raises(BatonError, match="is full"):
        moving.move(full, disk / "store", lambda *_: leave(0))
    assert held(full.root) == before and full.store == full.root and list(disk.iterdir()) == [disk / "ballast"]


def test_a_copy_that_the_volume_spoils_is_not_committed_to(full, disk):
    def spoil(*_):
        for path in disk.rglob("*.data"):
            with path.open("r+b") as file:
                file.write(b"!")

    (full.uploads / f"{'b' * 28}.data").write_bytes(bytes(2 * MB))
    with pytest.raises(BatonError, match="did not read back as it was written"):
        moving.move(full, disk / "store", spoil)
    assert full.store == full.root and not any(disk.iterdir())


def test_a_store_is_not_moved_under_a_node_or_a_command_nor_changed_while_it_moves(full, disk):
    with full.claim(), pytest.raises(BatonError, match="A node is running"):
        moving.move(full, disk / "store", quietly)
    with Store(full.models).changing("beta", quietly), pytest.raises(BatonError, match="changing the store"):
        moving.move(full, disk / "store", quietly)
    with pytest.raises(BatonError, match="Another command is moving the store"):
        moving.move(full, disk / "store", lambda *_: Store(full.models).remove("alpha"))
    assert Store(full.models).names() == ["alpha"] and not any(disk.iterdir())


def test_a_place_that_cannot_be_meant_is_refused(full, tmp_path, monkeypatch):
    (tmp_path / "home/models").mkdir(parents=True)
    (tmp_path / "bare point").mkdir()
    (table := tmp_path / "fstab").write_text(f"# disks\n\nLABEL=big {tmp_path}/bare\\040point ext4 nofail 0 2\na / b\n")
    monkeypatch.setattr(moving, "FSTAB", table)
    for place, words in {
        full.models / "inner": "lies inside the store",
        tmp_path / "mistyped/store": "is not a folder, nor a new name in one",
        table: "is not a folder",
        tmp_path / "home": "is no store",
        tmp_path / "bare point/store": "bare point, which is not mounted",
    }.items():
        with pytest.raises(BatonError, match=words):
            moving.move(full, place, quietly)
    assert full.store == full.root and not any((tmp_path / "bare point").iterdir())


def test_the_setting_places_an_empty_store_is_remembered_and_moves_no_full_one(tmp_path, disk, locate, monkeypatch):
    monkeypatch.setenv("BATON_STORE", str(disk))
    store_model(state := locate(tmp_path / "state"), "alpha")
    assert (disk / "models/alpha/record.json").is_file()
    monkeypatch.setenv("BATON_STORE", str(tmp_path / "other"))
    with pytest.raises(BatonError, match=r"The store is in .*a disk, and holds .* Move it there with `baton store "):
        locate(state.root)
    monkeypatch.delenv("BATON_STORE")
    assert Store(locate(state.root).models).names() == ["alpha"]


def test_disk_checks_look_at_the_volume(moved, disk, leave):
    leave(2 * MB)
    with pytest.raises(BatonError, match=f"Not enough disk space in {disk}/store/models"):
        require_space(moved.models, 2 * MB)
    (outcome,) = (each for each in check_host("first", moved) if each.check == "disk")
    assert outcome.figures["free_bytes"] < 3 * MB


@pytest.mark.anyio
async def test_the_journal_says_when_the_volume_fills(moved, disk, leave):
    records = []
    (journal := Journal()).subscribe(records.append)
    leave(0)
    await race(watch_store(moved.root, journal), asyncio.to_thread(wait_for, lambda: records))
    assert [each.event for each in records] == [DiskChanged("full", str(disk / "store"), 0)]


def test_an_unmounted_volume_is_never_taken_for_an_empty_store_or_written_under(moved, disk, locate, tmp_path):
    store, before = Store(moved.models), held(moved.root)
    with unmounted(disk):
        assert locate(moved.root).key()  # status, logs and keys need no store
        for action in (
            store.names,
            lambda: store.get("alpha"),
            lambda: store.remove("alpha"),
            store.changing("beta", quietly).__enter__,
            lambda: moving.move(moved, tmp_path / "elsewhere", quietly),
            lambda: moving.move(moved, disk / "store", quietly),
            lambda: backup.back_up(moved, None, quietly, with_models=False),
            lambda: formats.set_aside(moved.root, "rollback"),
            lambda: contents.purge(moved.root),
        ):
            with pytest.raises(StoreMissing, match=f"The store is in {disk}/store, and is not there now. Mount"):
                action()
        for name in volume.FOLDERS:
            with pytest.raises(BatonError, match="Mount its volume"), writing_to(moved.root / name / "x"):
                (moved.root / name / "x").mkdir(parents=True, exist_ok=True)
        assert "Mount its volume" in str(check_host("first", moved))
    assert held(locate(moved.root).root) == before and moved.key_file.exists()


def test_a_volume_that_is_mounted_elsewhere_is_found_and_one_that_is_lost_is_given_up(moved, disk, tmp_path):
    with pytest.raises(BatonError, match="is not missing"):
        moving.forget(moved)
    with unmounted(disk):
        moving.move(moved, tmp_path / "device/store", quietly)
        assert Store(moved.models).names() == ["alpha"]
    (disk / "store").rename(disk / "lost")
    moving.forget(moved)
    assert Store(moved.models).names() == [] and (disk / "lost/models/alpha").is_dir()


def test_two_nodes_share_no_store_but_one_may_take_over_from_another(moved, disk, tmp_path, locate):
    second, place = locate(tmp_path / "second"), disk / "store"
    with pytest.raises(BatonError, match=f"is the store of the node in {moved.root} on .*two nodes cannot share"):
        moving.choose(second, place)
    with moved.claim(), pytest.raises(BatonError, match=f"A node is running in {moved.root}"):
        moving.move(second, place, quietly, takes_over=True)
    store_model(second, "beta")
    with pytest.raises(BatonError, match="Two cannot be merged"):
        moving.move(second, place, quietly, takes_over=True)
    Store(second.models).remove("beta")
    moving.move(second, place, quietly, takes_over=True)
    assert Store(second.models).get("alpha")
    with pytest.raises(StoreMissing, match=f"now holds that of the node in {second.root}"):
        Store(locate(moved.root).models).names()


def test_a_state_folder_keeps_its_store_when_it_moves_and_a_copy_of_it_gets_none(moved, tmp_path, locate):
    root = moved.root.rename(tmp_path / "renamed")
    assert Store(locate(root).models).names() == ["alpha"]
    copy = locate(shutil.copytree(root, tmp_path / "copy", symlinks=True))
    for action in (Store(copy.models).names, lambda: contents.purge(copy.root)):
        with pytest.raises(StoreMissing, match="is a copy of the state folder"):
            action()
    moving.forget(copy)
    assert (Store(copy.models).names(), Store(locate(root).models).names()) == ([], ["alpha"])


def test_a_backup_takes_models_from_one_volume_and_a_restore_puts_them_in_its_own_store(moved, disk, tmp_path, locate):
    with (tmp_path / "backup.tar").open("wb") as file:
        backup.back_up(moved, file, quietly, with_models=True)
    moving.choose(second := locate(tmp_path / "second"), disk / "second")
    backup.restore(second, tmp_path / "backup.tar", quietly, replaces=False)
    assert Store(second.models).get("alpha").path.resolve() == disk / "second/models/alpha/files"
    assert Store(moved.models).get("alpha").path.resolve() == disk / "store/models/alpha/files"


def test_a_purge_empties_the_volume_of_all_that_is_batons(moved, disk):
    (disk / "store/models/mine.txt").touch()
    assert contents.purge(moved.root) == [disk / "store/models"]
    assert not moved.root.exists() and [path.name for path in disk.rglob("*.*")] == ["mine.txt"]


def test_the_commands_move_the_store_and_a_node_does_not_start_without_it(full, disk):
    node = Node(full.root)
    assert node.run("store", disk / "store").stdout == f"{disk}/store\n"
    with unmounted(disk):
        ended = node.run("serve", "--store", disk / "store", "--listen", "127.0.0.1:0", check=False)
        # Not the status of a wrong setting, after which systemd would not try again.
        assert ended.returncode == 1 and "Mount its volume" in ended.stderr
