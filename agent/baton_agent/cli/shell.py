"""`baton shell`."""

import ipaddress
import os
import shlex
import shutil
import signal
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from baton_agent.cli import client
from baton_agent.cli.terminal import layers, printable, say
from baton_agent.diagnostics.ssh import SshTarget, operators_environment, ssh_command
from baton_agent.errors import BatonError
from baton_agent.mesh import credentials
from baton_agent.mesh.addresses import as_ip
from baton_agent.mesh.roster import Node
from baton_agent.node.folder import StateFolder
from baton_agent.rental.ledger import find_machine
from baton_agent.rental.remote import shell_target
from baton_agent.replica_names import replica_name
from baton_agent.service import account

type _Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def shell(
    name: Annotated[str, typer.Argument(metavar="NODE|DEPLOYMENT", help="A name from `baton status`.")],
    stage: Annotated[int | None, typer.Argument(min=0, help="Which slice, from 0, as status lists them.")] = None,
    logs: Annotated[bool, typer.Option("--logs", help="Follow its output instead. That needs no ssh.")] = False,
    command: Annotated[str | None, typer.Option("--command", "-c", help="Run this there, and return.")] = None,
    user: Annotated[str | None, typer.Option("--user", "-l", help="Default: as ssh is configured.")] = None,
    port: Annotated[int | None, typer.Option("--port", "-p", min=1, max=65535, help="That of its sshd.")] = None,
    identity: Annotated[Path | None, typer.Option("--identity", "-i", metavar="FILE", help="A private key.")] = None,
    option: Annotated[list[str] | None, typer.Option("--option", "-o", help="For ssh, as NAME=VALUE.")] = None,
    host: Annotated[str | None, typer.Option(help="Use this, and not the address that the node gave.")] = None,
    print_only: Annotated[bool, typer.Option("--print", help="Print the ssh command, and do not run it.")] = False,
) -> None:
    """Open the system's ssh on a node, or on the host of one stage of a deployment. It exits as ssh does."""
    if logs and (command or user or port or identity or option or host or print_only):
        raise BatonError("--logs reads through the cluster, with no ssh. Leave the other options out.")
    state = StateFolder.locate()
    node, source = (name, None) if stage is None else _find_stage(client.status(state), name, stage)
    if logs:
        from baton_agent.cli.logs import logs as follow

        if source:  # on whichever node the slice is, or moves to
            return follow(source=source, follow=True)
        if not find_machine(state.rentals, name):
            _find_node(state, name)
        return follow(node=name, follow=True)
    target = _find_host(state, node, host)
    target = replace(
        target,
        port=port or target.port,
        user=target.user if user is None else user,
        identity=identity or target.identity,
        options=(*(option or ()), *target.options),
    )
    words = ssh_command(target, [] if command is None else [command])
    if print_only:
        return print(printable(shlex.join(words)))
    if command is None:
        say(f"{node} is at {target.host}.")
    return _become(words)


def _find_stage(status: dict[str, Any], name: str, stage: int) -> tuple[str, str]:
    """Its node, and the source of its output."""
    deployments = {each["name"].lower(): each for each in status["deployments"]}
    if (found := deployments.get(name.lower())) is None:
        choices = ", ".join(each["name"] for each in deployments.values()) or "none"
        raise BatonError(f"No deployment is named {name!r}. Deployed: {choices}. For a node, leave the number out.")
    found = deployments.get(found["base"].lower(), found) if found.get("kind") == "adapter" else found
    if stage >= len(slices := found["slices"]):
        stages = [f"{index} (layers {layers(part)} on {part['node']})" for index, part in enumerate(slices)]
        raise BatonError(f"{name} has no stage {stage}. It has {', '.join(stages) or 'none now: see `baton status`'}.")
    chosen = slices[stage]
    return chosen["node"], f"{replica_name(found['name'], chosen['replica'])}.layers-{layers(chosen)}"


def _find_host(state: StateFolder, name: str, host: str | None) -> SshTarget:
    """From the record of rentals or the stored roster, so that it works when that node or this one is down."""
    if rented := shell_target(state.rentals, name):
        return replace(rented, host=host or rented.host)
    node, is_own = _find_node(state, name)
    if host or is_own:
        return SshTarget(host or "localhost")
    if not node.endpoints:
        raise BatonError(f"{node.name} has given no address. Name its host with --host.")
    return SshTarget(nearest([end.host for end in node.endpoints], _own_networks()))


def _find_node(state: StateFolder, name: str) -> tuple[Node, bool]:
    """And whether it is this one."""
    if (held := credentials.load(state.mesh)) is None:
        raise BatonError(f"No node has run in {state.root}, so no host is known. Start one with `baton serve`.")
    if (node := held.roster.named(name)) is None:
        raise BatonError(
            f"No node is named {name!r}. The nodes are {', '.join(each.name for each in held.roster.nodes)}. "
            "For a deployment, add a stage's number, from 0."
        )
    return node, node.id == held.node.id


def nearest(hosts: Iterable[str], networks: Iterable[_Network]) -> str:
    """The first that is on one of these networks, or else the first."""
    near = list(networks)
    return max(hosts, key=lambda host: (ip := as_ip(host)) is not None and any(ip in network for network in near))


def _own_networks() -> list[_Network]:
    entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries if entry.netmask)
    return [
        ipaddress.ip_network((entry.address.partition("%")[0], int(mask).bit_count()), strict=False)
        for entry in entries
        if (mask := as_ip(entry.netmask or ""))
    ]


def _become(words: list[str]) -> None:
    """ssh takes this process over, with its terminal and its signals."""
    if (program := shutil.which(words[0])) is None:
        raise BatonError("ssh is not installed on this host. Install OpenSSH's client, which is often openssh-client.")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    with account.as_operator():
        os.execve(program, words, operators_environment())
