"""Real processes on a small internet of network namespaces, which has no route to the machine's own network.

    with Network() as network:
        relay = network.host("relay")
        home = network.host("home", nat=True, shape=WAN)
        process = home.start([...], env={...})
        home.cut(); home.heal()

    host ── NAT ── wire ── core ── wire ── public host

It needs root, and Debian's iproute2, nftables and util-linux. A namespace has no name and lives only as long as its
processes, which die with the thread that started them, so even a killed test leaves nothing behind.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.network import wire
from tests.network.wire import Shape

CLEAR = Shape()
WAN = Shape(delay_ms=100, jitter_ms=30, loss=0.01)
_PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
_FORWARD = "echo 1 > /proc/sys/net/ipv4/ip_forward"


def obstacle():
    """Why this machine cannot run the harness, if it cannot."""
    if missing := [tool for tool in ("ip", "nft", "unshare", "nsenter", "setpriv") if not shutil.which(tool)]:
        return f"{', '.join(missing)} not found: install iproute2, nftables and util-linux"
    script = "ip tuntap add mode tun && ip link add type veth && nft add table ip trial"
    trial = subprocess.run(["unshare", "--net", "sh", "-c", script], capture_output=True, text=True, check=False)
    return f"network namespaces are not allowed here: {trial.stderr.strip()}" if trial.returncode else None


class Namespace:
    def __init__(self, network, name):
        self._network = network
        # Each has its own host name too. `cat` answers only once it is inside.
        command = ["unshare", "--net", "--uts", "sh", "-c", f"echo {name} > /proc/sys/kernel/hostname && exec cat"]
        holder = network.spawn(command, **_PIPES)
        _converse(holder, "")
        self.name = name
        self.pid = holder.pid
        self.shell("ip link set lo up")

    def command(self, arguments):
        """The arguments that run a command here. The command keeps the process id."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", *map(str, arguments)]

    def start(self, arguments, env=None, **options):
        """A `Popen` in text mode, killed with its process group when the network closes. `env` adds to ours."""
        return self._network.spawn(self.command(arguments), env=os.environ | (env or {}), **options)

    def run(self, arguments, env=None, timeout=60):
        environment = os.environ | (env or {})
        command = self.command(arguments)
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout, check=False)

    @contextlib.contextmanager
    def entered(self):
        """Moves this thread alone into the network here. A socket stays in the network where it was made."""
        with Path("/proc/thread-self/ns/net").open() as ours, Path(f"/proc/{self.pid}/ns/net").open() as theirs:
            os.setns(theirs, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(ours, os.CLONE_NEWNET)

    def shell(self, *lines):
        done = self.run(["sh", "-ec", "\n".join(lines)])
        assert done.returncode == 0, done.stderr


class Host(Namespace):
    """`address` is on its own `eth0`. `public_address` is what the others see: the NAT's, if it has one."""

    def __init__(self, network, name, number, nat, shape):
        super().__init__(network, name)
        self.public_address = f"198.18.{number}.2"
        self.address = f"192.168.{number}.2" if nat else self.public_address
        edge = Namespace(network, f"{name}-nat") if nat else self
        ends = [f"/proc/{network.core.pid}/ns/net", f"wire{number}", f"/proc/{edge.pid}/ns/net", "eth0"]
        self._wire = network.spawn([sys.executable, "-I", Path(wire.__file__), *ends], **_PIPES)
        self.reshape(shape)
        network.core.shell(*_raise(f"wire{number}", f"198.18.{number}.1"))
        edge.shell(*_raise("eth0", self.public_address), "ip route add default dev eth0")
        if nat:
            edge.shell(
                f"ip link add inside type veth peer name eth0 netns {self.pid}",
                *_raise("inside", f"192.168.{number}.1"),
                _FORWARD,
                "nft 'table ip nat { chain out { type nat hook postrouting priority 100; "
                "oifname eth0 masquerade random; }; }'",
            )
            self.shell(*_raise("eth0", self.address), f"ip route add default via 192.168.{number}.1")

    def reshape(self, shape):
        self._shape = shape
        self.heal()

    def cut(self):
        """Silently loses everything to and from this host."""
        _converse(self._wire, json.dumps({"loss": 1}))

    def heal(self):
        _converse(self._wire, json.dumps(dataclasses.asdict(self._shape)))


class Network:
    """Skips the test, with the reason, where it cannot be built. In CI it fails the test."""

    def __enter__(self):
        if reason := obstacle():
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
        self._processes = contextlib.ExitStack()
        self._hosts = 0
        self.core = Namespace(self, "core")
        self.core.shell(
            _FORWARD,
            "nft 'table ip core { set cut { type ipv4_addr . ipv4_addr; }; "
            "chain pass { type filter hook forward priority 0; ip saddr . ip daddr @cut drop; }; }'",
        )
        return self

    def __exit__(self, *exception):
        self._processes.close()

    def host(self, name, *, nat=False, shape=CLEAR):
        """A packet between two hosts crosses the wires of both."""
        self._hosts += 1
        return Host(self, name, self._hosts, nat, shape)

    def cut(self, one, other):
        """Silently loses what passes directly between two hosts. Each still reaches the rest."""
        self._edit_cuts("add", one, other)

    def heal(self, one, other):
        self._edit_cuts("delete", one, other)

    def spawn(self, command, **options):
        process = subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *command], text=True, process_group=0, **options)
        self._processes.enter_context(process)
        self._processes.callback(_kill, process)
        return process

    def _edit_cuts(self, verb, one, other):
        a, b = one.public_address, other.public_address
        self.core.shell(f"nft '{verb} element ip core cut {{ {a} . {b}, {b} . {a} }}'")


def _raise(device, address):
    return f"ip address add {address}/24 dev {device}", f"ip link set {device} txqueuelen 10000 up"


def _converse(process, line):
    print(line, file=process.stdin, flush=True)
    assert process.stdout.readline() == "\n", f"{process.args} ended"


def _kill(process):
    # Once it has been waited for, its id may be another's.
    if process.returncode is None:
        os.killpg(process.pid, signal.SIGKILL)
