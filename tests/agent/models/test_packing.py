import os
import subprocess

import pytest

from baton_agent.errors import BatonError
from baton_agent.models import packing
from baton_agent.models.hub import want
from baton_agent.models.importing import import_model
from baton_agent.models.packing import Output, export_model
from baton_agent.models.pull import pull_model, pull_to_file
from baton_agent.models.unpacking import import_path
from tests.agent.models.conftest import MB, contents, fill_up, flip
from tests.agent.models.mock_hub import FIRST, GGUFS, MODEL, REPOSITORY, SECOND, WANTED

pytestmark = pytest.mark.usefixtures("inspected")


@pytest.fixture
def output(tmp_path):
    """Three parts. The second has the end of the first shard and the start of the other."""
    (tmp_path / "stick").mkdir()
    return Output(tmp_path / "stick/tiny.tar", 800_000)


def weights_sent(hub):
    sent, hub.sent = [each for each in hub.sent if each[0] in (FIRST, SECOND)], []
    return sent


def stop_in_part_2(label, done, total):
    if label == "Writing Tiny, part 2 of 3" and done > 0.5 * MB:
        raise KeyboardInterrupt


def test_stock_tools_check_and_open_the_parts(hub, output):
    assert [path.name for path in pull_to_file(output, WANTED)] == [f"tiny.tar.00{number}" for number in (1, 2, 3)]
    script = """
        for part in tiny.tar.*; do tar xf "$part"; done
        sha256sum -c baton/*.sha256
        for first in Tiny/*.0??; do cat "$first" >> "${first%.*}"; rm "$first"; done
    """
    run = subprocess.run(["sh", "-ec", script], cwd=output.path.parent, capture_output=True, check=True)
    assert not run.stderr
    assert contents(output.path.parent / "Tiny") == MODEL


def test_one_file_needs_room_for_one_copy_only_and_a_lack_of_it_is_found_first(hub, small_store):
    hub.files[FIRST], disk = bytes(5 * MB), small_store.folder.parent
    assert pull_to_file(Output(disk / "one"), WANTED) == list(disk.iterdir()) == [disk / "one"]
    weights_sent(hub)
    with pytest.raises(BatonError, match="Not enough disk space"):
        pull_to_file(Output(disk / "two"), WANTED)
    assert weights_sent(hub) == []


def test_a_pull_goes_on_after_the_disk_has_filled(hub, small_store, store):
    disk = small_store.folder.parent

    def fill(label, done, total):
        if label.startswith("Writing") and done > 1.2 * MB and not (disk / "filler").exists():
            fill_up(disk)

    with pytest.raises(BatonError, match=r"No space left.*which resumes"):
        pull_to_file(Output(disk / "one"), WANTED, progress=fill)
    (disk / "filler").unlink()
    weights_sent(hub)
    (path,) = pull_to_file(Output(disk / "one"), WANTED)
    ((file, start),) = weights_sent(hub)
    assert file == SECOND and start > 0
    assert contents(import_path(store, path).path) == MODEL


def test_an_interrupted_pull_resumes_inside_a_part_and_at_its_own_commit(hub, output, store):
    with pytest.raises(KeyboardInterrupt):
        pull_to_file(output, WANTED, progress=stop_in_part_2)
    with pytest.raises(BatonError, match=r"Part 2 of 3 \(tiny.tar.002.partial\) is cut short.*did not finish"):
        import_path(store, output.path)
    hub.latest = "d" * 40
    weights_sent(hub)
    pull_to_file(output, WANTED)
    assert all(file == SECOND and start > 0.25 * MB for file, start in weights_sent(hub))
    assert contents(import_path(store, output.path).path) == MODEL


def test_a_draft_cut_at_any_point_is_finished_to_the_same_bytes(store, source, output):
    (source / "model.safetensors").write_bytes(b"weights")
    import_model(store, source)
    (path,) = export_model(store, "Tiny", Output(output.path))
    whole = path.read_bytes()
    for size_bytes in [*range(0, len(whole), 311), len(whole)]:
        os.truncate(path.rename(f"{path}.partial"), size_bytes)
        export_model(store, "Tiny", Output(path))
        assert contents(path.parent) == {path.name: whole}


def test_pulling_again_fetches_only_a_damaged_part(hub, output):
    first, _, third = pull_to_file(output, WANTED)
    before = contents(first.parent)
    flip(third, 50_000)
    weights_sent(hub)
    pull_to_file(output, WANTED)
    assert [file for file, _ in weights_sent(hub)] == [SECOND]
    assert contents(first.parent) == before


def test_dropped_connections_and_ignored_ranges_give_the_same_parts(hub, output):
    paths = pull_to_file(output, WANTED)
    expected = contents(output.path.parent)
    for honours_ranges, alter in ((True, lambda body: body[:150_000]), (False, lambda body: body)):
        hub.honours_ranges, hub.alter = honours_ranges, alter
        paths[1].unlink()
        pull_to_file(output, WANTED)
        assert contents(output.path.parent) == expected


def test_a_file_that_arrives_damaged_leaves_no_part_that_holds_it(hub, output):
    hub.alter = lambda body: body[::-1] if len(body) > 1000 and MODEL[SECOND].endswith(body) else body
    with pytest.raises(BatonError, match=f"{SECOND} arrived damaged"):
        pull_to_file(output, WANTED)
    assert list(contents(output.path.parent)) == ["tiny.tar.001"]


def test_no_other_file_is_ever_overwritten(hub, output):
    output.path.write_text("Notes")
    with pytest.raises(BatonError, match="already exists"):
        pull_to_file(Output(output.path), WANTED)
    pull_to_file(output, WANTED)
    before = contents(output.path.parent)
    with pytest.raises(BatonError, match="is from another pull"):
        pull_to_file(output, WANTED, "other-name")
    assert contents(output.path.parent) == before


def test_a_file_too_large_for_fat32_is_refused_before_it_is_fetched(hub, output, monkeypatch):
    monkeypatch.setattr(packing, "FAT32_LIMIT_BYTES", MB)
    monkeypatch.setattr(packing, "_file_system", lambda folder: "vfat")
    with pytest.raises(BatonError, match="Add --part-size 4GB"):
        pull_to_file(Output(output.path), WANTED)
    assert weights_sent(hub) == []


def test_one_quantisation_is_carried_with_all_its_files(hub, output, store):
    hub.files = dict.fromkeys(GGUFS, b"GGUF")
    (path,) = pull_to_file(output, want(REPOSITORY, gguf="q8_0"))
    assert {file for file, _ in hub.sent} == set(GGUFS[3:])
    assert [f"Q8/{file}" for file in import_path(store, path).manifest.files] == GGUFS[3:]


def test_an_exported_model_is_the_same_model_on_the_other_host(store, source, output):
    model = import_model(store, source)
    paths = export_model(store, "tiny", output)
    store.remove("Tiny")
    assert import_path(store, paths[-1]).digest == model.digest


def test_the_folders_of_a_models_modules_survive_a_pull_and_a_trip(hub, output, store, tmp_path):
    modules = {"modules.json": b"[]", "1_Pooling/config.json": b"mean", "2_Dense/model.safetensors": bytes(900_000)}
    hub.files |= modules | {"2_Dense/pytorch_model.bin": b"clutter", "openvino/config.json": b"clutter"}
    assert contents(pull_model(store, WANTED).path) == MODEL | modules
    exported = export_model(store, "Tiny", Output(tmp_path / "exported.tar"))
    for name, parts in (("pulled", pull_to_file(output, WANTED)), ("exported", exported)):
        assert contents(import_path(store, parts[0], name).path) == MODEL | modules
