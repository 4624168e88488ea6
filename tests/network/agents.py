"""Clusters of real agents, made with the commands that an operator uses, and the faults that befall them."""

import contextlib
import re
import signal
from pathlib import Path

import psutil

from tests.harness import BATON, Node, wait_for
from tests.network.harness import WAN, Network

RELAY_PORT = 7500
# Too little for any slice, so the node only coordinates and holds the store.
NO_ROOM = ("--memory", "1MB")


class Machine(Node):
    """A node on a host of the harness, or else on loopback. Either way its API is on its own loopback."""

    def __init__(self, folder, name, host=None):
        baton = ["setpriv", "--pdeathsig", "KILL", *host.command(BATON)] if host else BATON
        super().__init__(Path(folder, name), baton=baton)
        self.name = name
        self.host = host

    def stream(self, model, prompt, **options):
        """The pieces of a streamed answer, as they reach the official SDK on this machine."""
        messages = [{"role": "user", "content": prompt}]
        with self.client() as client:
            with self.host.entered() if self.host else contextlib.nullcontext():
                chunks = client.chat.completions.create(model=model, messages=messages, stream=True, **options)
            yield from filter(None, (chunk.choices[0].delta.content for chunk in chunks))

    def states(self):
        return {node["name"]: node["state"] for node in self.status()["nodes"]}

    def verdicts(self, state):
        """The lines in which it has listed another node as suspect, or as dead."""
        return re.findall(f".* is now listed as {state}: .*", self.output)

    def kill(self):
        _signal(self._processes(), signal.SIGKILL)

    @contextlib.contextmanager
    def frozen(self):
        _signal(processes := self._processes(), signal.SIGSTOP)
        try:
            yield
        finally:
            _signal(processes, signal.SIGCONT)

    def _processes(self):
        agent = psutil.Process(self.process.pid)
        return [agent, *agent.children(recursive=True)]


@contextlib.contextmanager
def joined(machines, *arguments, founder=(), relay=None):
    """Runs the machines as one cluster, and gives them by name. The first coordinates.

    Each `baton serve` is given `arguments`, and the first `founder` too. `relay` is a machine that runs `baton relay`.
    """
    first, *others = machines
    with contextlib.ExitStack() as stack:
        mesh = () if first.host else ("--mesh", "127.0.0.1:0")
        stack.enter_context(first.running("--name", first.name, *mesh, *arguments, *founder))
        if relay:
            stack.enter_context(_relaying(relay, _invite(first, "--relay", f"{relay.host.address}:{RELAY_PORT}")))
        for machine in others:
            stack.enter_context(machine.running("--name", machine.name, "--join", _invite(first), *arguments))
        everyone = {machine.name: "alive" for machine in machines}
        wait_for(lambda: all(machine.states() == everyone for machine in machines))
        yield {machine.name: machine for machine in machines}


def on_loopback(folder, names, *arguments, founder=()):
    return joined([Machine(folder, name) for name in names], *arguments, founder=founder)


@contextlib.contextmanager
def behind_nat(folder, names, *arguments):
    """Each host has a NAT of its own and a slow, lossy line, so all that they say passes through the relay."""
    with Network() as network:
        relay = Machine(folder, "relay", network.host("relay"))
        machines = [Machine(folder, name, network.host(name, nat=True, shape=WAN)) for name in names]
        with joined(machines, *arguments, relay=relay) as cluster:
            yield cluster


@contextlib.contextmanager
def _relaying(machine, invite):
    with machine.start("relay", "--listen", f"0.0.0.0:{RELAY_PORT}", "--join", invite, stderr=None) as process:
        machine.process = process
        try:
            assert process.stdout.readline().startswith("Relaying at "), "the relay's standard error says why"
            yield
        finally:
            process.kill()


def _invite(machine, *arguments):
    return machine.run("invite", *arguments).stdout.strip()


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
