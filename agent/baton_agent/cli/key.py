"""`baton key`, and its commands for named keys."""

import json
from typing import Annotated, Any

import typer

from baton_agent.cli import client
from baton_agent.cli.options import AsJson
from baton_agent.cli.terminal import columns, printable, say
from baton_agent.errors import COMPUTE_ONLY, BatonError
from baton_agent.keys.limits import DEFAULT_IN_FLIGHT, MAX_IN_FLIGHT
from baton_agent.mesh import credentials
from baton_agent.mesh.roster import Role
from baton_agent.node.folder import StateFolder

key = typer.Typer()


@key.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    """Print the cluster's own API key. Every route but GET /health requires it, or a named key."""
    if context.invoked_subcommand:
        return
    state = StateFolder.locate()
    if (held := credentials.load(state.mesh)) and held.node.role is not Role.MEMBER:
        raise BatonError(COMPUTE_ONLY)
    if held and held.authority is None and not state.key_file.exists():
        raise BatonError(
            "The cluster's API key has not reached this node. It comes when this node and another member are both "
            "running. `baton key` on the coordinator prints it too."
        )
    print(state.key())


@key.command()
def create(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Whose it is: a person, a team or a program.")],
    max_in_flight: Annotated[
        int, typer.Option(min=1, max=MAX_IN_FLIGHT, metavar="N", help="Requests at once, on each member.")
    ] = DEFAULT_IN_FLIGHT,
) -> None:
    """Make a key for a client, and print it, once."""
    change = client.order(
        StateFolder.locate(), "keys/create", {"name": printable(name), "max_in_flight": max_in_flight}
    )
    say(f"This is the key named {name}. Copy it now: Baton keeps only its hash.")
    print(change["key"])
    _name_those_behind(change, "may refuse the key")


@key.command("list")
def list_(as_json: AsJson = False) -> None:
    """List the named keys, without the keys themselves."""
    report = client.ask(StateFolder.locate(), "keys")
    if as_json:
        print(json.dumps(report, indent=2))
    elif report["keys"]:
        rows = [[each["name"], each["id"], each["created_at"], str(each["max_in_flight"])] for each in report["keys"]]
        print(printable("\n".join(columns([["NAME", "ID", "CREATED", "MAX IN FLIGHT"], *rows]))))
    else:
        say("There are no named keys. `baton key create NAME` makes one.")


@key.command()
def revoke(name: Annotated[str, typer.Argument(metavar="NAME", help="A name from `baton key list`.")]) -> None:
    """Refuse a named key for good, end its requests, and delete its files."""
    change = client.order(StateFolder.locate(), "keys/revoke", {"name": printable(name)})
    print(printable(f"The key named {name} is revoked."))
    _name_those_behind(change, "may still accept the key")


@key.command()
def replace() -> None:
    """Revoke the cluster's own key, and print a new one. Named keys are not affected."""
    change = client.order(StateFolder.locate(), "keys/replace", {})
    say("The cluster's former key is revoked. This is the new one:")
    print(change["key"])
    _name_those_behind(change, "may still accept the former key")


def _name_those_behind(change: dict[str, Any], consequence: str) -> None:
    for node, why in change["behind"].items():
        say(f"Node {node} {consequence} for now: {why}.")
    if change["behind"]:
        say("A member catches up by itself, as soon as it can reach another that knows.")
