from concurrent.futures import ThreadPoolExecutor

import pytest

from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder


def test_the_folder_and_its_key_are_private(monkeypatch, tmp_path):
    tmp_path.chmod(0o755)
    monkeypatch.setenv("BATON_STATE", str(tmp_path))
    StateFolder.locate().key()
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "api-key", *tmp_path.iterdir())} == {0o600}
    assert tmp_path.stat().st_mode & 0o777 == 0o700


def test_a_folder_with_other_uses_keeps_its_mode(monkeypatch, tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / "someone else's").touch()
    monkeypatch.setenv("BATON_STATE", str(tmp_path))
    StateFolder.locate()
    assert tmp_path.stat().st_mode & 0o777 == 0o755


def test_the_default_folder_is_the_platforms(monkeypatch, tmp_path):
    monkeypatch.setenv("BATON_STATE", "")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert StateFolder.locate().root == tmp_path / "baton"


def test_a_folder_that_cannot_be_made_is_named_with_the_remedy(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("BATON_STATE", str(tmp_path / "file"))
    with pytest.raises(BatonError, match=r"file as the state folder.*Set BATON_STATE"):
        StateFolder.locate()


def test_commands_that_race_for_the_key_all_get_the_same(tmp_path):
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(StateFolder.key, [StateFolder(tmp_path)] * 16))) == 1


def test_a_key_saved_by_a_windows_editor_is_read(tmp_path):
    (tmp_path / "api-key").write_bytes(b"\xef\xbb\xbfmy-key\r\n")
    assert StateFolder(tmp_path).key() == "my-key"


@pytest.mark.parametrize("content", [b"", b"\n", b"two words", b"\xff\xfek\0"])
def test_a_key_that_no_header_could_carry_is_refused(tmp_path, content):
    (tmp_path / "api-key").write_bytes(content)
    with pytest.raises(BatonError, match="api-key must hold one word"):
        StateFolder(tmp_path).key()
