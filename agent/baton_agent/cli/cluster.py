"""`baton invite`, `baton revoke`, `baton promote` and `baton authority`."""

import enum
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from baton_agent.cli import client
from baton_agent.cli.terminal import is_confirmed, printable, say
from baton_agent.errors import BatonError
from baton_agent.mesh import certificates, credentials
from baton_agent.mesh.authority import moment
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
    say(f"On the new machine, within {hours:g} hours, run `baton {command} --join` with this line:")
    print(line)


def revoke(node: Annotated[str, typer.Argument(metavar="NODE", help="A name from `baton status`.")]) -> None:
    """Put a node out of the cluster for good. Its slices move to the others."""
    role = client.order(StateFolder.locate(), "revoke", {"name": printable(node)})
    print(printable(f"{node} is revoked."))
    if role == Role.MEMBER:
        say("It knew the API key. Run `baton key replace`, and check `baton key list`.")
        say("It knew the HTTPS authority's key too, which is replaced. Give clients the new `baton authority`.")


def promote(yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False) -> None:
    """Make this member the coordinator, in place of one that is lost. If that returns, it goes on as a member."""
    state = StateFolder.locate()
    if not yes:
        prospect = client.ask(state, "promote", timeout_s=None)
        say("\n".join(_consequences(prospect)))
        if not is_confirmed(f"Make {prospect['node']} the coordinator?"):
            raise BatonError("Nothing was changed. To promote without being asked, add --yes.")
    prospect = client.order(state, "promote", {})
    if yes:
        say("\n".join(_consequences(prospect)))
    print(f"{prospect['node']} is now the coordinator.")
    say(f"If {prospect['lost']} is gone for good, run `baton revoke {prospect['lost']}` once the others are alive.")


def _consequences(prospect: dict[str, Any]) -> Iterator[str]:
    lost, reached, unreached = prospect["lost"], prospect["reached"], prospect["unreached"]
    yield f"The coordinator, {lost}, does not answer. These nodes do: {', '.join(reached)}."
    if unreached:
        yield f"These do not: {', '.join(unreached)}. They follow when they return."
    if len(reached) <= len(unreached) + 1:
        yield (
            "That is not a majority, so this may be the side that is cut off. If a coordinator runs on the other, "
            "one of the two steps down when they meet, and its deploys and undeploys since the cut are undone."
        )
    deployments = ", ".join(prospect["deployments"]) or "none"
    yield f"The newest copy of its state is from {prospect['copied_at']}. Its deployments go on: {deployments}."
    yield f"Slices that were on {lost} move if another node has their weights. If none has, import the model on one."
    if prospect["stopped"]:
        yield f"These are not in the copy, so they stop until you deploy them: {', '.join(prospect['stopped'])}."
    running = f" These stop: {', '.join(prospect['jobs'])}." if prospect["jobs"] else ""
    yield f"Fine-tuning jobs and their checkpoints are on {lost} alone, and are lost with it.{running}"
    yield "Invites that have not been used no longer work."


def authority() -> None:
    """Print the certificate that clients of the HTTPS API must trust. It is no secret. The node need not be running."""
    state = StateFolder.locate()
    if (held := credentials.load(state.mesh)) is None:
        raise BatonError(f"No node has run in {state.root}, so it has no authority yet. Start one with `baton serve`.")
    if held.grant.api_certificate is None:
        raise BatonError(f"{held.node.name} is a {held.node.role} node, and serves no API. Use a member.")
    print(certificates.certificate_pem(held.grant.api_authority).decode(), end="")
    say(f"Clients can use it until {moment(certificates.expiry_s(held.grant.api_authority))}.")
