import shutil
import subprocess
import tempfile

import pytest

from baton_build.dist import SIGNATURE, SUMS, check_key, publish, withdraw
from baton_build.shell import BuildError
from tests.build_stages.test_package import tree

KEY = "builder@example.org"


@pytest.fixture
def dist(tmp_path):
    return tmp_path / "dist"


@pytest.fixture
def keyring(tmp_path, monkeypatch):
    """The builder has a key. This is its public half, as the operator holds it."""
    if not shutil.which("gpg"):
        pytest.skip("Install gpg and gpgv.")
    with tempfile.TemporaryDirectory() as home:  # short, since gpg puts sockets in it
        monkeypatch.setenv("GNUPGHOME", home)
        subprocess.run(["gpg", "--batch", "--passphrase=", "--quick-generate-key", KEY, "ed25519"], check=True)
        subprocess.run(["gpg", "--output", tmp_path / "builder.gpg", "--export", KEY], check=True)
        yield tmp_path / "builder.gpg"
        subprocess.run(["gpgconf", "--kill", "gpg-agent"], check=True)


def build(dist, name, key=""):
    files = {f"{name}.json": "papers", f"{name}.tar": name}
    withdraw([dist / file for file in files])
    publish(tree(dist.parent / "stage", files), [dist / file for file in files], key)


def passes(dist, *command):
    return subprocess.run(command, cwd=dist, check=False).returncode == 0


def test_the_sums_cover_every_flavour_and_never_vouch_for_a_file_that_changed(dist):
    build(dist, "cpu")
    build(dist, "cuda")
    assert (dist / SUMS).read_text().split()[1::2] == ["cpu.json", "cpu.tar", "cuda.json", "cuda.tar"]
    assert passes(dist, "sha256sum", "--check", "--strict", SUMS)
    (dist / "cpu.tar").write_text("changed")
    build(dist, "cuda")
    assert not passes(dist, "sha256sum", "--check", SUMS)


def test_gpgv_accepts_the_signature_until_the_sums_change(dist, keyring):
    build(dist, "cpu", KEY)
    assert passes(dist, "gpgv", "--keyring", keyring, SIGNATURE, SUMS)
    (dist / SUMS).write_text((dist / SUMS).read_text().replace("cpu", "gpu"))
    assert not passes(dist, "gpgv", "--keyring", keyring, SIGNATURE, SUMS)
    build(dist, "cuda")
    assert not (dist / SIGNATURE).exists()


def test_a_key_that_cannot_sign_is_named_and_nothing_is_published(dist, keyring):
    with pytest.raises(BuildError, match="Could not sign as 'nobody'"):
        check_key("nobody", dist.parent)
    with pytest.raises(BuildError, match="Could not sign"):
        build(dist, "cpu", "nobody")
    assert list(dist.iterdir()) == []


def test_a_move_that_fails_half_way_leaves_nothing(dist):
    (dist / ".cpu.tar.partial/cpu.tar").mkdir(parents=True)
    with pytest.raises(OSError, match="partial"):
        build(dist, "cpu")
    assert [path.name for path in dist.iterdir()] == [".cpu.tar.partial"]
