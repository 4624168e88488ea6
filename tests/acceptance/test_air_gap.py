"""An operator follows docs/operating.md on a minimal Debian with no network, Python or compiler. It needs root.

These are the sections that test_walk.py leaves out.
"""

import pytest

from baton_build.dist import SIGNATURE
from tests.acceptance.debian import debian_host
from tests.acceptance.later_release import VERSION
from tests.acceptance.operating import FIRST, STICK, Operator, manual, pull_model, sticks
from tests.build_stages.test_dist import keyring  # noqa: F401 (a fixture)

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return pull_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def carried(parts, keyring, tmp_path):  # noqa: F811
    return sticks(tmp_path, keyring, parts)


def assert_answers(ann, version):
    """From two workers of that version."""
    (deployment,) = ann.settled().values()
    assert ann.versions(part["pid"] for part in deployment["slices"]) == [version] * 2
    assert "Paris" in ann.follow("Serve", 2).stdout


def test_an_ordinary_user_restores_a_lost_disk_and_uninstalls(carried, tmp_path):
    with debian_host(tmp_path / "host", carried=carried) as host:
        assert host.run("ls /sys/class/net").stdout == "lo\n"
        ann = Operator(host)
        ann.insert("first")
        host.run(f"mount --bind /media/later/{SIGNATURE} {STICK}/{SIGNATURE}")
        assert "BAD signature" in (refused := ann.follow("Check the carried files", check=False)).stderr
        assert refused.returncode != 0
        ann.follow("Install")
        ann.follow("Carry a model in", 1)
        with ann.serving():
            key = ann.follow("Serve", 1).stdout.splitlines()[-1]
            ann.follow("Back up and restore")

        ann.type(f"baton export smol -o saved.tar\nrm -r {ann.state}")
        assert "smol" in ann.follow("Back up and restore", 1).stderr
        ann.type("baton import saved.tar")
        with ann.serving():
            assert_answers(ann, FIRST)
            assert ann.type("baton key").stdout.strip() == key

        stored = ann.weights()
        ann.follow("Uninstall")
        assert host.run("find /home/ann/.local/bin /home/ann/.local/lib -mindepth 1").stdout == ""
        assert ann.weights() == stored


def test_the_service_upgrades_verifies_and_rolls_back_through_sudo(carried, tmp_path):
    with debian_host(tmp_path / "host", systemd=True, carried=carried) as host:
        ann = Operator(host, sudo=True)
        ann.insert("first")
        ann.follow("Install as a service")
        host.run("cat >>/etc/baton/baton.conf && systemctl restart baton", input=manual("Install as a service", 2))
        ann.follow("Carry a model in", 1)
        key = ann.follow("Serve", 1).stdout.splitlines()[-1]
        stored, first_format = ann.weights(), ann.state_format()

        ann.insert("later")
        assert "The service is running" in ann.follow("Install as a service").stderr
        assert_answers(ann, VERSION)
        assert (ann.weights(), ann.state_format()) == (stored, first_format + 1)
        ann.assert_verifies()
        assert "smol agrees with" in ann.follow("Verify the deployment").stdout

        assert "The service is running" in ann.follow("Roll back").stderr
        assert_answers(ann, FIRST)
        assert (ann.weights(), ann.state_format()) == (stored, first_format)
        assert ann.type("baton key").stdout.strip() == key
        assert "API: https://" in ann.type("baton status").stdout
        assert host.run(f"find {ann.state} ! -user baton").stdout == ""
