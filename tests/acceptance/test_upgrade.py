"""`make acceptance`: a serving cluster is upgraded node by node across a change of format, and rolled back.

Each node installs the two packages under a prefix of its own. With TEST_CHECKOUT=1 it runs copies of the source.
"""

import contextlib
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import openai
import pytest

import baton_agent
import baton_contract
from baton_build.emit import TOP_FOLDER
from tests.acceptance.later_release import VERSION as LATER
from tests.acceptance.later_release import later_release
from tests.acceptance.packages import artifact
from tests.acceptance.upgrading import PROMPTS, Traffic, answers, pieces, weights
from tests.agent.api.tiny import save_tiny
from tests.agent.state.later import give_another_format, give_other_habits
from tests.build_stages.editing import replace_once
from tests.harness import wait_for
from tests.network.agents import Machine

FIRST = baton_contract.RELEASE
OPTIONS = ("--context", 512, "--parallel", 4, "--no-speculation")
LONG_TOKENS = 400


class Packages:
    def __init__(self, folder):
        self._folder = folder
        for version, path in {FIRST: artifact(), LATER: next(later_release().glob("*-cpu.tar"))}.items():
            with tarfile.open(path) as package:
                package.extractall(folder / version, filter="data")

    def install(self, host, version):
        installer = self._folder / version / TOP_FOLDER / "baton"
        subprocess.run([installer, "install", "--prefix", host.prefix], check=True)
        host.baton = [str(host.prefix / "bin/baton")]

    def roll_back(self, host):
        host.run("rollback")


class Sources:
    def __init__(self, folder):
        self._folder = folder
        for version in (FIRST, LATER):
            for package in (baton_agent, baton_contract):
                shutil.copytree(Path(package.__file__).parent, folder / version / package.__name__)
        give_another_format(folder / LATER / "baton_agent")
        give_other_habits(folder / LATER / "baton_agent")
        replace_once(folder / LATER / "baton_contract/__init__.py", 'version("baton")', repr(LATER))

    def install(self, host, version):
        host.environment["PYTHONPATH"] = str(self._folder / version)

    def roll_back(self, host):
        self.install(host, FIRST)
        host.run("rollback", "--state-only")


class Host(Machine):
    """Its API keeps its port, and its clients their key, whichever release runs."""

    key = None

    def __init__(self, folder, name):
        super().__init__(folder, name)
        self.prefix = folder / f"{name}-prefix"
        self.node = contextlib.ExitStack()

    def serve(self, *arguments):
        listen = ("--listen", self.url.removeprefix("http://")) if self.url else ()
        self.node.enter_context(self.running("--name", self.name, *listen, *arguments, ready=False))
        self.key = self.key or self.run("key").stdout.strip()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(600) == 0
        assert "Traceback" not in self.output
        self.node.close()

    def release(self):
        """The version that it shows, and the format of its state."""
        (own,) = (node for node in self.status()["nodes"] if node["name"] == self.name)
        return own["version"], json.loads((self.state / "baton-state.json").read_bytes())["format"]


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    return (Sources if os.environ.get("TEST_CHECKOUT") else Packages)(tmp_path_factory.mktemp("releases"))


@pytest.fixture
def hosts(tmp_path, releases):
    """The first coordinates, and has imported the model."""
    a, *others = hosts = [Host(tmp_path, name) for name in "abc"]
    with contextlib.ExitStack() as stack:
        for host in hosts:
            stack.callback(shutil.rmtree, host.prefix, ignore_errors=True)
            stack.callback(host.node.close)
            releases.install(host, FIRST)
        a.serve("--mesh", "127.0.0.1:0")
        for host in others:
            host.serve("--join", a.run("invite").stdout.strip())
        a.run("import", save_tiny(tmp_path / "tiny", 512))
        wait_for(lambda: all(set(host.states().values()) == {"alive"} for host in hosts))
        yield hosts


def deploy(host, *options):
    host.run("deploy", "tiny", *options, *OPTIONS)
    wait_for(lambda: host.deployment()["copies"]["short"] == [], every_s=0.5)


def workers(host, *, but):
    return [(part["node"], part["layers"], part["node"] != but and part["pid"]) for part in host.deployment()["slices"]]


def digest(host):
    (model,) = host.json("models")["models"]
    return model["digest"]


def test_a_serving_cluster_is_upgraded_and_rolled_back_with_no_failed_request_and_nothing_copied(hosts, releases):
    a, b, c = hosts
    deploy(a, "--slices", 2, "--replicas", 2)
    seats = {(part["replica"], part["node"]) for part in a.deployment()["slices"]}
    assert sorted(node for _, node in seats) == ["a", "b", "c"], "one replica spans two nodes, and they share none"
    files, first_digest, (_, first_format) = [weights(host.state) for host in hosts], digest(a), a.release()
    assert all(any("/copies/" in path for path in each) for each in files[1:])
    with a.client() as client:
        long_answer = "".join(pieces(client, "tiny", PROMPTS[0], LONG_TOKENS))

    def restart(host, release, while_stopped=lambda _: None):
        untouched = workers(host, but=host.name)
        with host.client() as client:
            answer = pieces(client, "tiny", PROMPTS[0], LONG_TOKENS)
            beginning = next(answer)
            host.stop()
            assert beginning + "".join(answer) == long_answer
        while_stopped(host)
        host.serve()
        assert host.run("wait", "--timeout", 600).stdout == "Every replica answers.\n"
        traffic.wait_for_answers()
        assert host.release() == release
        assert workers(host, but=host.name) == untouched
        assert [weights(host.state) for host in hosts] == files

    with Traffic(hosts, "tiny", answers(a, "tiny")) as traffic:
        traffic.wait_for_answers()
        for host in (c, b, a):
            releases.install(host, LATER)
            restart(host, (LATER, first_format + 1))
        assert digest(a) != first_digest
        for host in (a, b, c):
            restart(host, (FIRST, first_format), releases.roll_back)
        assert digest(a) == first_digest


def test_a_member_is_promoted_in_mid_upgrade_and_its_rollback_undoes_nothing_that_it_did(hosts, releases):
    a, b, c = hosts
    deploy(a, "--replicas", 2)
    expected, key = answers(a, "tiny"), a.run("key", "create", "ann").stdout.strip()
    releases.install(b, LATER)
    b.stop()
    b.serve()
    b.run("wait", "--timeout", 600)

    a.stop()
    b.run("promote", "--yes")
    a.serve()
    a.run("wait", "--timeout", 600)
    b.run("revoke", c.name)
    b.run("deploy", "tiny", "--replicas", 1, *OPTIONS)
    b.run("key", "revoke", "ann")
    wait_for(lambda: all(host.deployment()["replicas"] == 1 and c.name not in host.states() for host in (a, b)))

    b.stop()
    releases.roll_back(b)
    b.serve()
    b.run("wait", "--timeout", 600)
    for host in (a, b):
        assert {node["name"]: node["coordinator"] for node in host.status()["nodes"]} == {"a": False, "b": True}
        assert (host.deployment()["replicas"], answers(host, "tiny")) == (1, expected)
        with host.client(api_key=key) as client, pytest.raises(openai.AuthenticationError, match="revoked"):
            client.models.list()
    a.run("undeploy", "tiny")
