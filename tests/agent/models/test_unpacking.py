import dataclasses
import os
import tarfile

import pytest

from baton_agent.errors import BatonError
from baton_agent.models.files import Meter, quietly
from baton_agent.models.importing import import_model
from baton_agent.models.packing import Output, export_model
from baton_agent.models.parts import DamagedPart, check_part, parcel_of
from baton_agent.models.pull import pull_to_file
from baton_agent.models.unpacking import import_path
from tests.agent.models.conftest import bytes_held, contents, flip
from tests.agent.models.mock_hub import FIRST, MODEL, SECOND, WANTED

pytestmark = pytest.mark.usefixtures("inspected")


@pytest.fixture
def output(tmp_path):
    (tmp_path / "a stick").mkdir()
    return Output(tmp_path / "a stick/tiny.tar", 800_000)


@pytest.fixture
def parts(hub, output):
    """The second has the end of the first shard and the start of the other."""
    return pull_to_file(output, WANTED)


def refusal(store, path):
    with pytest.raises(BatonError) as refused:
        import_path(store, path)
    assert store.names() == []
    return str(refused.value)


def test_any_part_or_their_folder_or_their_common_name_gives_the_model(store, parts, output):
    for path in (parts[2], output.path, output.path.parent):
        model = import_path(store, path)
        assert (model.name, contents(model.path)) == ("Tiny", MODEL)
        assert bytes_held(store) < 1.01 * model.size_bytes
        store.remove("Tiny")


def test_parts_are_found_under_any_names(store, parts):
    for path, name in zip(parts, ("TINY.TAR.001", "TINYTA~1.002", "tiny.tar (1).003"), strict=True):
        given = path.rename(path.with_name(name))
    given.with_name("._TINY.TAR.001").write_bytes(b"from a Mac")
    os.mkfifo(given.with_name("pipe"))
    assert contents(import_path(store, given, "other").path) == MODEL


def from_another_pull(path, hub):
    hub.commit = "d" * 40
    pull_to_file(Output(path.with_name("other"), 800_000, [2]), WANTED)[0].replace(path)
    hub.commit = "c" * 40


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path, _: path.unlink(), f"is missing from FOLDER. It should hold {FIRST}, {SECOND}."),
        (lambda path, _: os.truncate(path, 500_000), f"has 500,000 of its SIZE bytes, which hits {SECOND}."),
        (lambda path, _: os.truncate(path, 0), "(tiny.tar.002) is damaged at its start, or empty"),
        (lambda path, _: flip(path, 3), "(tiny.tar.002) is damaged at its start"),
        (lambda path, _: flip(path, 600), "has a changed byte at offset 600, outside the model's files"),
        (lambda path, _: flip(path, 100_000), f"has a changed byte in {FIRST}, or"),
        (lambda path, _: flip(path, 700_000), f"has a changed byte in {SECOND}, or"),
        (lambda path, _: path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n")), "not copied as it is"),
        (from_another_pull, "is from another pull than tiny.tar.001, of Tiny at commit dddddddddddd"),
    ],
)
def test_damage_is_named_and_only_that_part_is_carried_again(store, parts, hub, output, damage, words):
    words = words.replace("FOLDER", str(output.path.parent)).replace("SIZE", f"{parts[1].stat().st_size:,}")
    damage(parts[1], hub)
    message = refusal(store, parts[0])
    assert [line[:13] for line in message.splitlines() if line.startswith("  Part")] == ["  Part 2 of 3"]
    assert words in message
    assert message.endswith(f"pull org/Tiny --revision {hub.commit} --name Tiny -o FILE --part-size 800000B --part 2")
    for path in parts:
        path.unlink(missing_ok=True)
    (again,) = pull_to_file(dataclasses.replace(output, only=[2]), WANTED)
    assert contents(import_path(store, again).path) == MODEL


def test_every_bad_part_is_named_at_once_even_the_one_that_was_given(store, parts):
    parts[0].write_bytes(bytes(parts[0].stat().st_size))
    flip(parts[2], 9000)
    message = refusal(store, parts[0])
    assert "Part 1 of 3" in message and "Part 3 of 3" in message and message.endswith("--part 1,3")
    store.remove("Tiny")
    assert bytes_held(store) == 0


def test_a_good_copy_of_a_part_is_taken_from_beside_a_bad_one(store, parts):
    parts[1].with_name("z again").write_bytes(parts[1].read_bytes())
    flip(parts[1], 100_000)
    assert contents(import_path(store, parts[1]).path) == MODEL


def test_no_byte_of_a_file_can_change_unnoticed(store, source, output):
    (source / "model.safetensors").write_bytes(b"weights")
    import_model(store, source)
    (path,) = export_model(store, "Tiny", output)
    (part,) = parcel_of(path).parts
    for offset in range(part.size_bytes):
        flip(path, offset)
        with pytest.raises(DamagedPart, match="changed byte"):
            check_part(path, part, Meter(quietly, "", 0), lambda _, chunks: list(chunks))
        flip(path, offset)


@pytest.mark.parametrize("offset", [0, 150, 700, 100_000, -1100, -1])
def test_a_damaged_single_file_leaves_nothing_behind(store, hub, output, offset):
    (path,) = pull_to_file(Output(output.path.with_name("tiny")), WANTED)
    flip(path, offset % path.stat().st_size)
    assert " again" in refusal(store, path)
    assert bytes_held(store) == 0


def test_a_part_that_was_written_wrongly_is_caught_by_its_sources_checksum(store, parts, hub, output):
    parts[2].unlink()
    hub.alter = lambda body: body[::-1] if len(body) > 1000 else body
    pull_to_file(dataclasses.replace(output, only=[3]), WANTED)
    message = refusal(store, parts[0])
    assert f"holds {SECOND}, which differs from its source" in message and message.endswith("--part 2,3")


def test_what_decays_between_two_trips_is_read_again(store, parts):
    aside = parts[2].rename(parts[2].parent.parent / "aside")
    refusal(store, parts[0])
    flip(next(store.folder.rglob(FIRST)), 5)
    aside.rename(parts[2])
    assert "import again" in refusal(store, parts[0])
    assert contents(import_path(store, parts[0]).path) == MODEL


def test_importing_again_repairs_the_store_and_still_names_damage(store, parts):
    flip(import_path(store, parts[0]).path / FIRST, 0)
    assert contents(import_path(store, parts[0]).path) == MODEL
    flip(parts[1], 100_000)
    with pytest.raises(BatonError, match=r"(?s)Part 2 of 3.*already in the store"):
        import_path(store, parts[0])


def test_another_model_of_that_name_is_kept(store, parts, source):
    model = import_model(store, source)
    with pytest.raises(BatonError, match="different model named Tiny"):
        import_path(store, parts[0])
    assert store.get("Tiny") == model


def test_a_lack_of_space_is_found_first(small_store, hub, output):
    hub.files[FIRST] = bytes(8 * 10**6)
    assert "Not enough disk space" in refusal(small_store, *pull_to_file(Output(output.path), WANTED))


def test_no_path_in_an_archive_is_ever_written_to(store, hub, output, tmp_path):
    (path,) = pull_to_file(Output(output.path), WANTED)
    hostile = path.with_name("hostile.tar")
    with tarfile.open(path) as honest, tarfile.open(hostile, "w", format=tarfile.GNU_FORMAT) as archive:
        for member in honest:
            if member.name == "Tiny/config.json":
                member.name = str(tmp_path / "escaped")[-99:]
            archive.addfile(member, honest.extractfile(member))
    os.truncate(hostile, path.stat().st_size)
    path.unlink()
    assert "outside the model's files" in refusal(store, hostile)
    assert not list(tmp_path.rglob("escaped"))


def test_an_ordinary_archive_is_explained(store, source, tmp_path):
    with tarfile.open(tmp_path / "model.TAR", "w") as archive:
        archive.add(source, "Tiny")
    assert "unpack it and import the folder" in refusal(store, tmp_path / "model.TAR")


def test_a_model_that_cannot_be_served_leaves_nothing_behind(store, hub, output):
    hub.files["config.json"] = b'{"model_type": "unheard-of"}'
    assert f"{output.path}.001 has an unknown architecture" in refusal(store, pull_to_file(output, WANTED)[0])
    assert bytes_held(store) == 0
