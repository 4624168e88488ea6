"""`baton shell`, against a real sshd on loopback."""

import contextlib
import getpass
import ipaddress
import os
import shlex
import socket
import subprocess
import sys
import threading

import pytest

from baton_agent.cli import shell
from baton_agent.diagnostics.ssh import SshTarget, operators_environment, ssh_command
from baton_agent.errors import BatonError
from baton_agent.node import status
from tests.agent.coordinator.conftest import anyio_backend, cluster, rigs  # noqa: F401
from tests.agent.coordinator.rig import HALF
from tests.harness import Node

# ruff: noqa: F811


@contextlib.contextmanager
def sshd(folder):
    """Gives its port, for one connection. Its users' key is `folder/user`."""
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # noqa: PTH103 (root's sshd insists on it)
    settings = [f"AuthorizedKeysFile={folder}/user.pub", "StrictModes=no", "UsePAM=no", "PermitUserRC=no"]
    command = ["/usr/sbin/sshd", "-i", "-e", "-f", os.devnull, "-h", folder / "host", *(f"-o{s}" for s in settings)]

    def serve():
        with contextlib.suppress(OSError), listener.accept()[0] as connection:
            subprocess.run(command, stdin=connection, stdout=connection, check=False)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (serving := threading.Thread(target=serve)).start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            serving.join()


@pytest.mark.anyio
async def test_a_stage_leads_to_its_node_and_ssh_reaches_that_even_with_every_node_down(cluster, tmp_path):
    a, b = await cluster(HALF, HALF)
    await a.deploy()
    report, nodes = await status.status(a.agent.cluster), await a.column("node")
    assert shell._find_stage(report, "ALPHA", 1) == (nodes[1], "alpha.layers-3-5")
    with pytest.raises(BatonError, match=rf"no stage 2. It has 0 \(layers 0-2 on {nodes[0]}\), 1 \(layers 3-5"):
        shell._find_stage(report, "alpha", 2)
    with pytest.raises(BatonError, match="Deployed: alpha"):
        shell._find_stage(report, "b", 0)
    await b.stop()
    await a.stop()
    with pytest.raises(BatonError, match="The nodes are a, b"):
        shell._find_host(a.state, "alpha", None)
    assert "add a stage's number" in Node(a.state.root).refusal("shell", "alpha", "--logs")

    with sshd(tmp_path) as port:
        options = [f"UserKnownHostsFile={tmp_path}/known", "StrictHostKeyChecking=accept-new", "BatchMode=yes"]
        options += ["IdentitiesOnly=yes", "IdentityAgent=none", "ProxyCommand=none", "ControlPath=none"]
        arguments = ["-p", port, "-l", getpass.getuser(), "-i", tmp_path / "user", *(f"-o{each}" for each in options)]
        command = "echo $SSH_CONNECTION; cat; exit 7"
        result = Node(a.state.root).run("shell", "B", *arguments, "-c", command, input="typed", check=False)
    connection, typed = result.stdout.splitlines()[-2:]
    assert (result.returncode, connection.split()[2:], typed) == (7, ["127.0.0.1", str(port)], "typed"), result.stderr


@pytest.mark.parametrize("text", ["-oproxycommand", "-v", "a b", "a;b", "$(b)", "`b`", "a\n", "%h", "a'b", ""])
def test_no_host_or_user_becomes_an_option_or_shell_text(text):
    with pytest.raises(BatonError, match="not a host's name"):
        SshTarget(text)
    with pytest.raises(BatonError, match="not a user's name"):
        SshTarget("b", user=text)


def test_the_options_end_before_the_host():
    words = ssh_command(SshTarget("::1", 2200, "me", options=("BatchMode=yes",)), ["-x"])
    assert shlex.join(words) == "ssh -p 2200 -l me -o BatchMode=yes -- ::1 -x"


def test_an_address_on_one_of_our_networks_is_preferred():
    hosts, networks = ["gpu.example", "192.0.2.5", "198.51.100.5"], [ipaddress.ip_network("198.51.100.0/24")]
    assert (shell.nearest(hosts, networks), shell.nearest(hosts, [])) == ("198.51.100.5", "gpu.example")


@pytest.mark.parametrize("original", [None, "/opt/cuda/lib"])
def test_ssh_gets_the_operators_library_path_and_not_the_bundles(monkeypatch, original):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    bundled = {"LD_LIBRARY_PATH": "/bundle", "_PYI_ARCHIVE_FILE": "/bundle/baton", "SSH_AUTH_SOCK": "/agent"}
    monkeypatch.setattr(os, "environ", bundled | ({"LD_LIBRARY_PATH_ORIG": original} if original else {}))
    assert operators_environment() == {"SSH_AUTH_SOCK": "/agent"} | ({"LD_LIBRARY_PATH": original} if original else {})
