"""Runs real nodes for tests."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai

from baton_agent.cli import client
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from tests.kernels import KERNELS

BATON = (sys.executable, "-m", "baton_agent")


def wait_for(condition, timeout_s=120, every_s=0.05):
    """The first true value of `condition()`. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout_s} s: {condition}"
        time.sleep(every_s)
    return value


def share_kernels(state):
    """Lets the workers of this state folder use what earlier ones compiled."""
    KERNELS.mkdir(exist_ok=True)
    state.mkdir(0o700, parents=True, exist_ok=True)
    if not (link := StateFolder(state).kernels).exists():
        link.symlink_to(KERNELS)


class Node:
    """A state folder and the commands that use it. `running` gives it a node."""

    def __init__(self, state, *, baton=BATON, environment=None):
        """`baton` is an executable or a command line. `environment` is added to ours."""
        self.state = Path(state)
        self.baton = [str(baton)] if isinstance(baton, str | Path) else list(baton)
        self.environment = {**os.environ, **(environment or {}), "BATON_STATE": str(state)}
        self.process = None
        self.url = None
        share_kernels(self.state)

    @property
    def key(self):
        return StateFolder(self.state).key()

    @property
    def output(self):
        """All that the latest `baton serve` has printed."""
        return os.pread(self._output.fileno(), 2**24, 0).decode()

    def start(self, *arguments, **options):
        """A command that runs in the background."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.Popen([*self.baton, *map(str, arguments)], env=self.environment, text=True, **options)

    def run(self, *arguments, check=True, input=""):
        """A finished command, which must have succeeded if `check`. No command may show a traceback of its own."""
        command = [*self.baton, *map(str, arguments)]
        result = subprocess.run(command, env=self.environment, input=input, capture_output=True, text=True, check=False)
        assert not any(line.startswith("Traceback") for line in result.stderr.splitlines()), result.stderr
        assert result.returncode == 0 or not check, result.stderr
        return result

    def refusal(self, *arguments):
        """The standard error of a command that must fail."""
        result = self.run(*arguments, check=False)
        assert result.returncode != 0, result.stdout
        return result.stderr

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def status(self):
        """What `baton status --json` prints, without the cost of a process."""
        return client.status(StateFolder(self.state))

    def deployment(self, name=None):
        """The status of the deployment with this name, or of the only one."""
        (found,) = (each for each in self.status()["deployments"] if name in (None, each["name"]))
        return found

    def pids(self, name=None):
        return [part["pid"] for part in self.deployment(name)["slices"]]

    def client(self, **options):
        options = {"base_url": f"{self.url}/v1", "api_key": self.key, "max_retries": 0, **options}
        return openai.OpenAI(http_client=openai.DefaultHttpxClient(trust_env=False), **options)

    @contextlib.contextmanager
    def running(self, *arguments, ready=True):
        """Runs `baton serve` with these arguments, on a free port unless they name one.

        If `ready`, it first waits until MODEL is ready, if that is the first argument, and no other is loading.
        """
        announced = " is ready at " if ready and arguments and not str(arguments[0]).startswith("-") else ""
        with tempfile.TemporaryFile("ab+") as self._output:
            serve = ("serve", "--listen", "127.0.0.1:0", *arguments)
            self.process = self.start(*serve, stdout=self._output, stderr=subprocess.STDOUT)
            try:
                self.url = wait_for(lambda: self._status_once_up(ready, announced), timeout_s=500)["url"]
                yield self
            finally:
                self.process.terminate()
                try:
                    self.process.wait(30)
                finally:
                    self.process.kill()
                    print(self.output)  # pytest shows it if the test failed

    def _status_once_up(self, ready, announced):
        assert self.process.poll() is None, f"baton serve exited with {self.process.returncode}:\n{self.output}"
        if announced not in self.output:
            return None
        try:
            status = self.status()
        except BatonError:
            return None
        return None if ready and any(each["state"] == "loading" for each in status["deployments"]) else status


@contextlib.contextmanager
def serving(*arguments, baton=BATON, environment=None, ready=True):
    """A node with a state folder of its own: `with serving(model, "--slices", 2) as node: node.client()...`."""
    with (
        tempfile.TemporaryDirectory(prefix="baton-") as state,
        Node(state, baton=baton, environment=environment).running(*arguments, ready=ready) as node,
    ):
        yield node
