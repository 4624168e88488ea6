"""An operator follows docs/operating.md on a minimal Debian with no network, Python or compiler. It needs root."""

import contextlib
import json
import re
import shlex
import subprocess

import pytest

from baton_build.dist import SIGNATURE, SUMS
from baton_build.emit import artifact_path
from baton_build.recipe import CHECKOUT, read_recipe
from tests.acceptance.debian import debian_host
from tests.acceptance.later_release import VERSION, later_release
from tests.build_stages.test_dist import KEY, keyring  # noqa: F401 (a fixture)
from tests.harness import BATON, wait_for

pytestmark = pytest.mark.timeout(3600)

FIRST = read_recipe().version
STICK = "/media/stick"
START_S = 600


def manual(heading, number=0):
    """A block of commands, as it stands under that heading."""
    section = (CHECKOUT / "docs/operating.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```(?:sh|ini)\n(.*?)```", section, re.DOTALL)[number]


class Operator:
    """The user ann, who types into login shells."""

    def __init__(self, host, *, sudo):
        self.host, self._sudo = host, sudo
        host.run("for tool in python python3 cc gcc; do ! command -v $tool || exit; done; useradd -m ann")
        assert host.run("ls /sys/class/net").stdout == "lo\n"
        host.run("cp /media/builder.gpg ~ && echo export PYTHONHOME=/usr PYTHONPATH=/etc >>.profile", user="ann")
        if sudo:
            host.run("echo 'ann ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ann")

    def insert(self, stick):
        self.host.run(f"mkdir -p {STICK} && mount --rbind /media/{stick} {STICK}")

    def type(self, lines, *, check=True):
        return self.host.run(self._in_login_shell(lines), user="ann", check=check)

    def follow(self, heading, number=0, *, check=True):
        return self.type(manual(heading, number), check=check)

    @contextlib.contextmanager
    def serving(self):
        line = self._in_login_shell(f"echo $$; exec {manual('Serve')}")
        with self.host.start(line, user="ann", stdout=subprocess.PIPE, text=True) as node:
            pid = int(node.stdout.readline())
            try:
                wait_for(lambda: node.poll() is not None or self.type("baton status", check=False).returncode == 0)
                yield
            finally:
                self.host.run(f"kill -INT {pid}", check=False)
        assert node.returncode == 0

    def assert_answers(self, version, deployed):
        """From two workers of that version for each model."""

        def settled():
            found = json.loads(self.type("sleep 3\nbaton status --json").stdout)["deployments"]
            return found if all(each["state"] not in ("loading", "restarting", "waiting") for each in found) else None

        deployments = wait_for(settled, START_S)
        assert {each["name"]: each["state"] for each in deployments} == dict.fromkeys(deployed, "ready")
        for deployment in deployments:
            programs = self.host.run(f"readlink {' '.join(f'/proc/{s["pid"]}/exe' for s in deployment['slices'])}")
            assert programs.stdout.count(f"/lib/baton/{version}-cpu-") == 2
            assert "Paris" in self.type(manual("Serve", 2).replace("smol", deployment["name"])).stdout

    def _in_login_shell(self, lines):
        if self._sudo:
            lines = re.sub(r"(?m)^baton ", "sudo baton ", lines)
        return f"exec bash --login -e -c {shlex.quote(lines)}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """What the connected machine writes."""
    folder = tmp_path_factory.mktemp("model")
    _, *words = shlex.split(manual("Carry a model in").replace(STICK, str(folder)).replace("4GB", "100MB"))
    subprocess.run([*BATON, *words], check=True)
    assert len(list(folder.iterdir())) == 3
    return folder


@pytest.fixture
def carried(model, keyring, tmp_path):  # noqa: F811
    """The builder's key, and a signed stick for each release. Only the first has the model."""
    assert artifact_path(CHECKOUT, "cpu").exists(), "Run `make package` first."
    files = {"/media/builder.gpg": keyring} | {f"/media/first/{part.name}": part for part in model.iterdir()}
    for stick, dist, version in (("first", CHECKOUT / "dist", FIRST), ("later", later_release(), VERSION)):
        signature = tmp_path / f"{stick}.sig"
        subprocess.run(["gpg", f"--local-user={KEY}", f"--output={signature}", "-b", dist / SUMS], check=True)
        files[f"/media/{stick}/{SIGNATURE}"] = signature
        files |= {f"/media/{stick}/{file.name}": file for file in (dist / SUMS, *dist.glob(f"*-{version}-*-cpu.*"))}
    return files


def weights(host, state):
    """A copy or a new import would change a file's inode or its time."""
    return set(host.run(f"find {state}/models/*/files -type f -printf '%p %i %T@\\n'").stdout.splitlines())


def state_format(host, state):
    return json.loads(host.path(f"{state}/baton-state.json").read_bytes())["format"]


def assert_verifies(ann):
    report = ann.follow("Verify the install").stdout
    assert "Files: passed" in report
    assert "Parity: passed" in report
    [manifest_sha256] = re.findall("[0-9a-f]{64}", report)
    assert manifest_sha256 in ann.type(f"cat {STICK}/{SUMS}").stdout


def test_an_ordinary_user_installs_verifies_serves_upgrades_rolls_back_and_restores(carried, tmp_path):
    state = "/home/ann/.local/state/baton"
    with debian_host(tmp_path / "host", carried=carried) as host:
        ann = Operator(host, sudo=False)
        ann.insert("first")
        assert "cpu.tar: OK" in ann.follow("Check the carried files").stdout
        host.run(f"mount --bind /media/later/{SIGNATURE} {STICK}/{SIGNATURE}")
        assert "BAD signature" in (refused := ann.follow("Check the carried files", check=False)).stderr
        assert refused.returncode != 0
        ann.follow("Install")
        assert_verifies(ann)

        ann.follow("Carry a model in", 1)
        with ann.serving():
            key = ann.follow("Serve", 1).stdout.splitlines()[-1]
            assert "smol agrees with" in ann.follow("Verify the deployment").stdout
            ann.follow("Convert")
            ann.assert_answers(FIRST, ["smol", "smol-q8_0"])
            stored, first_format = weights(host, state), state_format(host, state)

            ann.insert("later")
            assert "cpu.tar: OK" in ann.follow("Check the carried files").stdout
            assert "until you restart it" in ann.follow("Install").stderr
            assert "Stop the node" in ann.type("baton status", check=False).stderr
        with ann.serving():
            ann.assert_answers(VERSION, ["smol", "smol-q8_0"])
            assert (weights(host, state), state_format(host, state)) == (stored, first_format + 1)
            assert ann.type("baton key").stdout.strip() == key
            assert "Stop the node" in ann.follow("Roll back", check=False).stderr

        ann.follow("Roll back")
        with ann.serving():
            ann.assert_answers(FIRST, ["smol", "smol-q8_0"])
            assert (weights(host, state), state_format(host, state)) == (stored, first_format)
            ann.type("baton undeploy smol")
            ann.follow("Back up and restore")

        # The disk is lost, but for one model that was exported.
        ann.type(f"baton export smol-q8_0 -o saved.tar\nrm -r {state}")
        assert "smol-q8_0" in ann.follow("Back up and restore", 1).stderr
        ann.type("baton import saved.tar")
        with ann.serving():
            ann.assert_answers(FIRST, ["smol-q8_0"])
            assert ann.type("baton key").stdout.strip() == key

        stored = weights(host, state)
        ann.follow("Uninstall")
        assert host.run("find /home/ann/.local/bin /home/ann/.local/lib -mindepth 1").stdout == ""
        assert weights(host, state) == stored


def test_the_service_upgrades_verifies_and_rolls_back_through_sudo(carried, tmp_path):
    state = "/var/lib/baton"
    with debian_host(tmp_path / "host", systemd=True, carried=carried) as host:
        ann = Operator(host, sudo=True)
        ann.insert("first")
        ann.follow("Install as a service")
        host.run("cat >>/etc/baton/baton.conf && systemctl restart baton", input=manual("Install as a service", 2))
        ann.follow("Carry a model in", 1)
        key = ann.follow("Serve", 1).stdout.splitlines()[-1]
        stored, first_format = weights(host, state), state_format(host, state)

        ann.insert("later")
        assert "The service is running" in ann.follow("Install as a service").stderr
        ann.assert_answers(VERSION, ["smol"])
        assert (weights(host, state), state_format(host, state)) == (stored, first_format + 1)
        assert_verifies(ann)
        assert "smol agrees with" in ann.follow("Verify the deployment").stdout

        assert "The service is running" in ann.follow("Roll back").stderr
        ann.assert_answers(FIRST, ["smol"])
        assert (weights(host, state), state_format(host, state)) == (stored, first_format)
        assert ann.type("baton key").stdout.strip() == key
        assert "API: https://" in ann.type("baton status").stdout
        assert host.run(f"find {state} ! -user baton").stdout == ""
