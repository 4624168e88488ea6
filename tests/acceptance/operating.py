"""An operator who follows docs/operating.md on a Debian host, and the sticks that she carries to it."""

import contextlib
import json
import re
import shlex
import signal
import subprocess

import psutil

from baton_build.dist import SIGNATURE, SUMS
from baton_build.recipe import CHECKOUT, read_recipe
from tests.acceptance.later_release import VERSION, later_release
from tests.acceptance.packages import artifact
from tests.acceptance.upgrading import weights
from tests.build_stages.test_dist import KEY
from tests.harness import BATON, wait_for

FIRST = read_recipe().version
STICK = "/media/stick"
START_S = 600


def manual(heading, number=0):
    """A block of commands, as it stands under that heading."""
    section = (CHECKOUT / "docs/operating.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```(?:sh|ini)\n(.*?)```", section, re.DOTALL)[number]


def pull_model(folder):
    """The parts that the connected machine writes."""
    _, *words = shlex.split(manual("Carry a model in").replace(STICK, str(folder)).replace("4GB", "100MB"))
    subprocess.run([*BATON, *words], check=True)
    parts = list(folder.iterdir())
    assert len(parts) == 3
    return parts


def sticks(folder, keyring, parts):
    """What a host carries: the builder's key, and a signed stick for each release. Only the first has the model."""
    files = {"/media/builder.gpg": keyring} | {f"/media/first/{part.name}": part for part in parts}
    for stick, dist, version in (("first", artifact().parent, FIRST), ("later", later_release(), VERSION)):
        signature = folder / f"{stick}.sig"
        subprocess.run(["gpg", f"--local-user={KEY}", f"--output={signature}", "-b", dist / SUMS], check=True)
        files[f"/media/{stick}/{SIGNATURE}"] = signature
        files |= {f"/media/{stick}/{file.name}": file for file in (dist / SUMS, *dist.glob(f"*-{version}-*-cpu.*"))}
    return files


class Operator:
    """The user ann, who types into login shells. With `sudo`, the host's node is the service."""

    def __init__(self, host, *, sudo=False):
        self.host, self._sudo, self._terminal = host, sudo, None
        self.state = "/var/lib/baton" if sudo else "/home/ann/.local/state/baton"
        self._output = host.path("/root/serve.log")
        host.run("for tool in python python3 cc gcc; do ! command -v $tool || exit; done; useradd -m ann")
        host.run("cp /media/builder.gpg ~ && echo export PYTHONHOME=/usr PYTHONPATH=/etc >>.profile", user="ann")
        if sudo:
            host.run("echo 'ann ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/ann")

    def insert(self, stick):
        self.host.run(f"mkdir -p {STICK} && mount --rbind /media/{stick} {STICK}")

    def type(self, lines, *, check=True):
        return self.host.run(self._in_login_shell(lines), user="ann", check=check)

    def follow(self, heading, number=0, *, check=True):
        return self.type(manual(heading, number), check=check)

    def status(self):
        """What `baton status --json` prints, or None if no node answers. It is polled, so it is not shown."""
        command = self.host.command(self._in_login_shell("baton status --json"), "ann")
        return json.loads(subprocess.run(command, capture_output=True, check=False).stdout or "null")

    def serve(self, options=""):
        """Starts the node in a terminal of its own, and waits until it answers."""
        line = self._in_login_shell(f"exec {manual('Serve').strip()} {options}")
        with self._output.open("a") as output:
            self._terminal = self.host.start(line, user="ann", stdout=output, stderr=output)
        wait_for(lambda: self._terminal.poll() is not None or self.status(), START_S, every_s=1)
        assert self._terminal.poll() is None, self.logs()

    def stop(self):
        """Ctrl-C."""
        self.processes()[0].send_signal(signal.SIGINT)
        assert self._terminal.wait(START_S) == 0, self.logs()

    @contextlib.contextmanager
    def serving(self):
        self.serve()
        try:
            yield
        finally:
            print(self.logs())  # pytest shows it if the test failed
        self.stop()

    def processes(self):
        """The agent, and then all that it has started."""
        (agent,) = psutil.Process(self._terminal.pid).children()
        return [agent, *agent.children(recursive=True)]

    def logs(self):
        """The end of the output of `baton serve`, and of each worker's."""
        paths = [*filter(lambda path: path.exists(), [self._output]), *self.host.path(self.state).glob("logs/*.log")]
        ends = {path: path.read_text().splitlines()[-100 if path == self._output else -10 :] for path in paths}
        return "\n".join(line for path, lines in ends.items() for line in (f"==> {path.name} <==", *lines))

    def settled(self):
        """The deployments by name, once none is on its way to another state."""

        def found():
            deployments = {each["name"]: each for each in self.status()["deployments"]}
            return all(each["state"] in ("ready", "failed") for each in deployments.values()) and deployments

        return wait_for(found, START_S, every_s=2)

    def versions(self, pids):
        """Of the installed programs that these processes run."""
        programs = self.host.run(f"readlink {' '.join(f'/proc/{pid}/exe' for pid in pids)}").stdout
        return re.findall("/lib/baton/(.*?)-cpu-", programs)

    def weights(self):
        found = weights(self.host.path(self.state))
        assert found
        return found

    def state_format(self):
        return json.loads(self.host.path(f"{self.state}/baton-state.json").read_bytes())["format"]

    def assert_verifies(self):
        report = self.follow("Verify the install").stdout
        assert "Files: passed" in report
        assert "Parity: passed" in report
        [manifest_sha256] = re.findall("[0-9a-f]{64}", report)
        assert manifest_sha256 in self.host.path(f"{STICK}/{SUMS}").read_text()

    def _in_login_shell(self, lines):
        if self._sudo:
            lines = re.sub(r"(?m)^baton ", "sudo baton ", lines)
        return f"exec bash --login -e -c {shlex.quote(lines)}"
