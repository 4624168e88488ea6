"""`baton backup` and `baton restore`."""

from pathlib import Path
from typing import Annotated

import typer

from baton_agent.cli.output import replacing
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.terminal import printable, say
from baton_agent.mesh.authority import moment
from baton_agent.mesh.roster import Role
from baton_agent.node.folder import StateFolder
from baton_agent.paths import expanded
from baton_agent.state import backup as backups


def backup(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="It may be this node's last backup.")],
    models: Annotated[bool, typer.Option("--models", help="Include the stored models.")] = False,
) -> None:
    """Write this node's keys, cluster and deployments to a file. The node may be running."""
    state, path = StateFolder.locate(), expanded(output).resolve()
    backups.refuse_to_overwrite(state, path)
    with replacing(path, "back up") as file, showing_progress() as progress:
        header = backups.back_up(state, file, progress, with_models=models)
    say(f"Backed up {state.root}. Keep the file secret: it holds this node's keys, and is not encrypted.")
    if header.models and not models:
        say(f"These models are not in it, unless you add --models: {', '.join(header.models)}.")
    print(printable(str(output)))


def restore(
    file: Annotated[Path, typer.Argument(help="From `baton backup`.")],
    replace: Annotated[bool, typer.Option("--replace", help="Set aside the node that the state folder holds.")] = False,
) -> None:
    """Make the state folder the node that a backup was taken of. That node must not be running anywhere."""
    state = StateFolder.locate()
    with showing_progress() as progress:
        restored = backups.restore(state, expanded(file), progress, replaces=replace)
    node = restored.node
    kind = "coordinator" if node.authority else node.node.role
    say(f"Restored the {kind} {node.node.name} in {state.root}, as it was at {moment(restored.header.made_s)}.")
    if restored.set_aside:
        say(f"The node that was there is kept in {restored.set_aside}.")
    if restored.absent_models:
        names = ", ".join(restored.absent_models)
        say(f"Import these models again under the same names, with `baton import PATH --name NAME`: {names}.")
    if restored.untouched_models:
        say(f"The store has these models already, and they stay as they are: {', '.join(restored.untouched_models)}.")
    if node.authority and node.authority.tickets:
        say("Earlier invites no longer work. It learns of later joins and revocations from its members.")
    if node.node.role is Role.MEMBER and not restored.set_aside:
        say("An API key that was revoked after the backup works again, unless another member knows. Revoke it anew.")
    command = "relay" if node.node.role is Role.RELAY else "serve"
    say(f"Make sure that the original no longer runs. Then start the service, or `baton {command}`.")
