import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from baton_agent.errors import BatonError
from baton_agent.models.importing import import_model
from baton_agent.models.store import Store
from baton_agent.release import build_name
from tests.agent.models.conftest import MB, bytes_held, contents, fill_up

pytestmark = pytest.mark.usefixtures("inspected")

STOPS_HALFWAY = """
import sys
from pathlib import Path
from baton_agent.models.importing import import_model
from baton_agent.models.store import Store
from baton_agent.node import runtime
from baton_agent.release import build_name
from tests.agent.models.conftest import light_command

def progress(label, done, total):
    if total and done > total / 2:
        print("halfway", flush=True)
        sys.stdin.read()

runtime.command = light_command
import_model(Store(Path(sys.argv[1])), Path(sys.argv[2]), "slow", progress)
"""


def model_files(source):
    return {name: data for name, data in contents(source).items() if name != "README.md"}


def halfway(action):
    """A progress callback that acts once the copy is half done."""
    return lambda label, done, total: action() if total and done > total / 2 else None


def overwrite_start(path):
    with path.open("r+b") as file:
        file.write(b"other")


def edit_record(store, **changes):
    path = store.folder / "Tiny/record.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_only_the_manifests_files_are_stored_with_their_hashes(store, source):
    expected = model_files(source)
    imported = import_model(store, source)
    shutil.rmtree(source)
    assert Store(store.folder).get("Tiny") == imported
    assert (contents(imported.path), imported.size_bytes) == (expected, 3 * MB + 2)
    recorded = json.loads((store.folder / "Tiny/record.json").read_text())["files"]
    assert {name: facts["sha256"] for name, facts in recorded.items()} == {
        name: hashlib.sha256(data).hexdigest() for name, data in expected.items()
    }


def test_a_read_only_cache_snapshot_of_links_is_copied_under_the_repositorys_name(store, source, tmp_path):
    snapshot = tmp_path / "mes modèles/models--org--Linked/snapshots/abc123"
    snapshot.mkdir(parents=True)
    for file in source.iterdir():
        file.chmod(0o444)
        (snapshot / file.name).symlink_to(file)
    snapshot.chmod(0o555)
    expected, model = model_files(source), import_model(store, snapshot)
    shutil.rmtree(source)
    assert (model.name, contents(model.path)) == ("Linked", expected)


def test_an_unchanged_source_is_neither_inspected_nor_read_again(store, source, inspected):
    first, reports = import_model(store, source), []
    assert import_model(store, source, progress=lambda *report: reports.append(report)) == first
    assert (inspected, {label for label, *_ in reports}) == ([source], {"Checking Tiny"})
    assert import_model(store, source, progress=pytest.fail, trusts_times=True) == first


def test_the_same_content_from_another_place_changes_nothing(store, source, tmp_path):
    first = import_model(store, source)
    inode = (first.path / "model.safetensors").stat().st_ino
    assert import_model(store, shutil.copytree(source, tmp_path / "copy"), "Tiny") == first
    assert (first.path / "model.safetensors").stat().st_ino == inode


@pytest.mark.parametrize(
    "change",
    [
        lambda source: overwrite_start(source / "model.safetensors"),
        lambda source: (source / "config.json").write_text("{ }"),
        lambda source: (source / "chat_template.jinja").write_text("new"),
    ],
)
def test_different_content_under_a_taken_name_is_refused(store, source, change):
    import_model(store, source)
    before, times = contents(store.folder), (source / "model.safetensors").stat()
    change(source)
    os.utime(source / "model.safetensors", ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(BatonError, match=r"different model named Tiny .*--name.*baton remove Tiny"):
        import_model(store, source)
    assert contents(store.folder) == before


def test_letter_case_does_not_make_a_second_model(store, source):
    import_model(store, source)
    assert import_model(store, source, "TINY").name == store.get("tiny").name == "Tiny"
    assert store.names() == ["Tiny"]
    store.remove("tINY")
    assert (store.names(), bytes_held(store)) == ([], 0)


@pytest.mark.parametrize("name", ["other", "..", "../state", ".staging", ""])
def test_an_unknown_name_lists_those_that_exist(store, name):
    (store.folder / "Tiny").mkdir(parents=True)
    (store.folder / ".staging").mkdir()
    for action in (store.get, store.remove):
        with pytest.raises(BatonError, match=r"no model named .* It has Tiny\."):
            action(name)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (Path.unlink, "model.safetensors is missing"),
        (lambda path: os.truncate(path, 10), "model.safetensors has 10 bytes where it had 3,000,000"),
        (overwrite_start, "model.safetensors has changed"),
        (lambda path: shutil.rmtree(path.parent), "config.json is missing"),
        (lambda path: os.truncate(path.parent.parent / "record.json", 30), "record.json is missing or damaged"),
    ],
)
def test_damage_is_named_and_importing_again_repairs_it(store, source, damage, words):
    weights = import_model(store, source).path / "model.safetensors"
    damage(weights)
    with pytest.raises(BatonError, match=rf"{words}.*Import or pull"):
        store.get("Tiny")
    assert contents(import_model(store, source).path) == model_files(source)


@pytest.mark.parametrize("has_moved", [False, True])
def test_importing_again_repairs_decay_that_left_a_files_time_alone(store, source, has_moved):
    weights = import_model(store, source).path / "model.safetensors"
    times = weights.stat()
    overwrite_start(weights)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    source = source.rename(source.with_name("moved")) if has_moved else source
    assert contents(import_model(store, source, "Tiny").path) == model_files(source)


def test_a_damaged_model_is_not_repaired_from_another(store, source):
    (import_model(store, source).path / "model.safetensors").unlink()
    overwrite_start(source / "model.safetensors")
    with pytest.raises(BatonError, match="different model"):
        import_model(store, source)


def test_a_file_that_was_only_touched_is_hashed_once(store, source):
    model, first, second = import_model(store, source), [], []
    os.utime(model.path / "config.json", (1, 1))
    assert store.get("Tiny", lambda *report: first.append(report)) == model
    store.get("Tiny", lambda *report: second.append(report))
    assert (first, second) == ([("Checking Tiny", 2, 2)], [])


def test_a_newer_record_is_refused_untouched(store, source):
    import_model(store, source)
    edit_record(store, version=2, files="in a new shape")
    before = contents(store.folder)
    for action in (lambda: store.get("Tiny"), lambda: store.remove("Tiny"), lambda: import_model(store, source)):
        with pytest.raises(BatonError, match=r"newer Baton.*Upgrade"):
            action()
    assert contents(store.folder) == before


def test_another_releases_manifest_is_made_again_once(store, source, inspected):
    (source / "weights.gguf").write_bytes(b"GGUF")
    model = import_model(store, source / "weights.gguf", "Tiny")
    edit_record(store, release="0.0.1", serialised_manifest="")
    assert store.get("Tiny") == store.get("Tiny") == model
    assert inspected[1:] == [model.path / "weights.gguf"]


def test_a_manifest_follows_the_build_through_an_upgrade_and_a_rollback(store, source, inspected, monkeypatch):
    model, first = import_model(store, source), build_name()
    for count, build in enumerate([f"{first}.other", first], start=2):
        monkeypatch.setattr("baton_agent.models.store.build_name", lambda build=build: build)
        assert store.get("Tiny") == store.get("Tiny") == model
        assert len(inspected) == count


def test_a_source_that_changes_during_the_copy_is_not_stored(store, source):
    with pytest.raises(BatonError, match=r"model\.safetensors changed during the import"):
        import_model(store, source, progress=halfway(lambda: overwrite_start(source / "model.safetensors")))
    assert (store.names(), bytes_held(store)) == ([], 0)


def test_a_pipe_among_the_files_is_refused_without_waiting_on_it(store, source):
    os.mkfifo(source / "extra.json")
    with pytest.raises(BatonError, match=r"extra\.json is missing, or is not a regular file"):
        import_model(store, source)


def test_staging_is_swept_after_a_kill_but_not_before(store, source):
    command = [sys.executable, "-c", STOPS_HALFWAY, store.folder, source]
    root = Path(__file__).parents[3]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=root) as slow:
        assert slow.stdout.readline() == b"halfway\n"
        import_model(store, source)
        assert bytes_held(store) > 4 * MB
        slow.kill()
    assert store.names() == ["Tiny"]
    store.remove("Tiny")
    assert bytes_held(store) == 0


def test_imports_of_one_name_at_once_make_one_model(store, source, inspected):
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(lambda _: import_model(store, source), range(4)))
    assert models == [store.get("Tiny")] * 4
    assert len(inspected) == 1


def test_a_model_larger_than_the_disk_is_refused_before_the_copy(small_store, source):
    os.truncate(source / "model.safetensors", 20 * MB)
    with pytest.raises(BatonError, match=r"Not enough disk space.*needs 21.1 MB, and 8 MB is free"):
        import_model(small_store, source, progress=halfway(pytest.fail))
    assert bytes_held(small_store) == 0


def test_a_disk_that_fills_during_the_copy_loses_nothing_and_can_be_cleared(small_store, source):
    def fill():
        fill_up(small_store.folder.parent)

    kept = import_model(small_store, source)
    before = contents(small_store.folder)
    with pytest.raises(BatonError, match=r"disk that holds .* is full"):
        import_model(small_store, source, "second", halfway(fill))
    assert contents(small_store.folder) == before | {".locks/second": b""}
    fill()
    os.utime(kept.path / "config.json", (1, 1))
    assert small_store.get("Tiny") == kept
    small_store.remove("Tiny")
    assert bytes_held(small_store) == 0
