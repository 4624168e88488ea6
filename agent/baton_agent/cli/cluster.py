"""`baton invite` and `baton revoke`."""

import enum
import sys
from typing import Annotated

import typer

from baton_agent.cli import client
from baton_agent.cli.terminal import printable
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder


class Role(enum.StrEnum):
    MEMBER = "member"
    COMPUTE = "compute"


def invite(
    role: Annotated[
        Role | None,
        typer.Option(case_sensitive=False, help="A member can do everything; a compute node only runs slices."),
    ] = None,
    relay: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Invite a relay, to be dialled there.")] = None,
    hours: Annotated[float, typer.Option(min=0, max=24 * 365, help="How long it can be used.")] = 24,
) -> None:
    """Print one line that lets one machine join this cluster. Treat it as a password until it has been used."""
    if role and relay:
        raise BatonError("A relay has no other role. Give --role or --relay, but not both.")
    order = {"role": role or Role.MEMBER, "relay": relay and printable(relay), "lifetime_s": 3600 * hours}
    line = client.order(StateFolder.locate(), "invite", order)
    command = "relay" if relay else "serve"
    print(f"On the new machine, within {hours:g} hours, run `baton {command} --join` with this line:", file=sys.stderr)
    print(line)


def revoke(node: Annotated[str, typer.Argument(metavar="NODE", help="A name from `baton status`.")]) -> None:
    """Put a node out of the cluster for good. Its slices move to the others."""
    role = client.order(StateFolder.locate(), "revoke", {"name": printable(node)})
    print(printable(f"{node} is revoked."))
    if role == Role.MEMBER:
        print("It knew the API key. Run `baton key replace`, and check `baton key list`.", file=sys.stderr)
