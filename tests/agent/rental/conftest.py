"""`baton rent` in this process, against the local provider, on a clock that never waits."""

import io
import json
import os
import tarfile
import threading
import time

import pytest
import typer

from baton_agent.cli import rent
from baton_agent.errors import BatonError
from baton_agent.mesh.addresses import Address
from baton_agent.rental.clock import Clock
from baton_agent.rental.home import Doorway
from baton_agent.rental.ledger import Ledger
from baton_contract import RELEASE
from tests.agent.rental.provider import KEY, Provider

# Stands in for the agent. As a node, it only writes down its environment.
AGENT = """#!/bin/sh
case $1 in
install) echo installed >>/root/installs; mkdir -p /usr/local/bin; cat "$0" >/usr/local/bin/baton
    /bin/chmod +x /usr/local/bin/baton ;;
serve) [ -z "$DIE" ] || { echo "Error: $DIE"; exit 2; }
    state=/root/.local/state/baton; mkdir -p $state/journal $state/logs
    echo started >>$state/journal/1.jsonl; echo "a worker's words" >$state/logs/worker.log; echo serving
    trap 'echo stopped >>$state/journal/1.jsonl; exit 0' TERM
    cat /proc/$$/environ >/root/draft; mv /root/draft /root/environment
    sleep 1000 & wait ;;
esac
"""


def write_package(path, flavour="cuda", version=RELEASE, agent=AGENT):
    description = json.dumps({"version": version, "flavour": flavour, "installed_bytes": 1000})
    with tarfile.open(path, "w") as archive:
        for name, text in {"package.json": description, "baton": agent}.items():
            member = tarfile.TarInfo(f"baton-node-agent/{name}")
            member.size, member.mode = len(text), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


class InstantClock(Clock):
    def __init__(self):
        self._now_s = time.time()
        self._lock = threading.Lock()

    def now_s(self):
        return self._now_s

    def sleep(self, span_s):
        with self._lock:
            self._now_s += span_s


class StandInHome:
    """A rental has joined once it runs, or once its container's node has started."""

    def __init__(self, provider):
        self._provider = provider
        self.tickets = {}  # the lifetimes of those that are not withdrawn
        self.invites = 0
        self.is_up = True
        self.has_journals = True

    def doorway(self):
        self._answer()
        return Doorway("c" * 16, "the-run", (Address("relay.example", 7447),))

    def invite(self, lifetime_s):
        self.invites += 1
        self.tickets[ticket := f"ticket-{self.invites}"] = lifetime_s
        return f"baton1_secret{self.invites}_" + "x" * 900, ticket

    def withdraw(self, ticket):
        self._answer()
        del self.tickets[ticket]

    def nodes(self):
        self._answer()
        return {each.name: {"state": "alive", "problems": []} for each in self._provider.ours if _has_joined(each)}

    def journal(self, name):
        self._answer()
        return [f"events of {name}\n".encode()] * self.has_journals

    def _answer(self):
        if not self.is_up:
            raise BatonError("No node is running.")


def _has_joined(rental):
    return (rental.container.folder / "root/environment").exists() if rental.container else rental.status == "running"


class Operator:
    def __init__(self, folder, provider, capfd):
        self.state = folder / 'state of 100% "mine"'
        self.package = write_package(folder / "baton.tar")
        self.home = StandInHome(provider)
        self.said = ""
        self._capfd = capfd

    def run(self, *arguments):
        """Its standard output. `said` is its standard error."""
        try:
            typer.main.get_command(rent.rent).main(list(map(str, arguments)), standalone_mode=False)
        finally:
            self.printed, self.said = self._capfd.readouterr()
            assert not any(secret in self.printed + self.said for secret in (KEY, "baton1_", "\x1b"))
        return self.printed

    def up(self, *arguments):
        return self.run("up", "--max-price", 0.5, "--hours", 2, "--package", self.package, "--yes", *arguments)

    def states(self):
        return [each["state"] for each in json.loads(self.run("list", "--json"))]

    @property
    def record(self):
        return list(Ledger(self.state / "rentals").machines.values())

    def saved(self, rental):
        return {path.name: path.read_text() for path in (self.state / "rentals/logs" / rental.name).iterdir()}


@pytest.fixture
def clock():
    return InstantClock()


@pytest.fixture(autouse=True)
def provider(clock, monkeypatch):
    with Provider(clock, throttles=isinstance(clock, InstantClock)) as provider:
        for name, value in provider.environment.items():
            monkeypatch.setenv(name, value)
        yield provider
    assert not provider.offences


@pytest.fixture
def operator(tmp_path, provider, clock, monkeypatch, capfd):
    operator = Operator(tmp_path, provider, capfd)
    for name in [name for name in os.environ if name.startswith("BATON_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("BATON_STATE", str(operator.state))
    monkeypatch.setattr(rent, "Clock", lambda: clock)
    monkeypatch.setattr(rent, "Home", lambda _: operator.home)
    yield operator
    for path in operator.state.rglob("*"):
        assert not path.is_file() or not any(secret in path.read_text() for secret in (KEY, "baton1_")), path
