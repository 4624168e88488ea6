import hashlib
import os
import shutil

import pytest

from baton_agent.errors import BatonError
from baton_agent.verification.files import check_release
from tests.agent.verification.releases import write_release

MODULE = "runtime/lib/é é.py"


@pytest.fixture
def release(tmp_path):
    return write_release(tmp_path / "release")


def differences(release):
    return [str(difference) for difference in check_release(release).differences]


def test_an_intact_release_has_no_difference_and_gives_its_manifests_hash(release):
    shown = []
    report = check_release(release, lambda label, done, total: shown.append((done, total)))
    assert (report.differences, report.listed_files, report.listed_bytes) == ((), 5, 19)
    assert report.manifest_sha256 == hashlib.sha256((release / "manifest.json").read_bytes()).hexdigest()
    assert shown[-1] == (19, 19)


def test_every_changed_missing_and_added_file_is_named(release):
    (release / MODULE).write_bytes(b"x = 2\n")
    (release / "runtime/bin/python3.12").write_bytes(b"")
    shutil.rmtree(release / "agent")
    (release / "runtime/lib/.hidden").mkdir()
    (release / "runtime/lib/.hidden/manifest.json").touch()
    assert differences(release) == [
        "missing: agent/baton",
        "changed: runtime/bin/python3.12 (it has 0 bytes, and should have 3)",
        "added: runtime/lib/.hidden/manifest.json",
        f"changed: {MODULE} (its content differs)",
    ]


def test_a_link_or_a_mode_that_changed_is_named(release):
    (release / "runtime/bin/python").unlink()
    (release / "runtime/bin/python").symlink_to("python3.11")
    (release / "agent/baton").chmod(0o644)
    assert differences(release) == [
        "changed: agent/baton (it should be executable)",
        "changed: runtime/bin/python (it should be a link to python3.12)",
    ]


def test_a_link_to_equal_content_or_a_pipe_does_not_pass_for_a_file(release, tmp_path):
    (release / MODULE).rename(tmp_path / "copy")
    (release / MODULE).symlink_to(tmp_path / "copy")
    (release / "agent/baton").unlink()
    os.mkfifo(release / "agent/baton")
    assert differences(release) == [f"changed: {name} (it should be a plain file)" for name in ("agent/baton", MODULE)]


def test_a_folder_moved_behind_a_link_is_not_followed(release, tmp_path):
    (release / "agent").rename(tmp_path / "elsewhere")
    (release / "agent").symlink_to(tmp_path / "elsewhere")
    assert differences(release) == ["added: agent", "missing: agent/baton"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "is missing"),
        (b'{"format": 1, "fil', "is damaged"),
        (b'{"format": 1, "files": {"a": {}}}', "is damaged"),
        (b"[]", "is damaged"),
        (b'{"format": 2}', "has format 2"),
    ],
)
def test_without_a_sound_manifest_nothing_is_called_intact(release, content, words):
    (release / "manifest.json").unlink()
    if content:
        (release / "manifest.json").write_bytes(content)
    with pytest.raises(BatonError, match=words):
        check_release(release)
