"""`baton store`."""

import contextlib
import shutil
from pathlib import Path
from typing import Annotated

import typer

from baton_agent.cli.progress import showing_progress
from baton_agent.cli.signals import clean_up_on_signals
from baton_agent.cli.terminal import printable, say
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_agent.sizes import format_bytes
from baton_agent.state import formats, moving, volume


def store(
    folder: Annotated[
        Path | None, typer.Argument(metavar="DIR", help="Move the store there. Stop the node first.")
    ] = None,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Use the store in DIR, whose node is gone for good.")
    ] = False,
    forget: Annotated[
        bool, typer.Option("--forget", help="Give up a store whose volume is lost, and start an empty one.")
    ] = False,
) -> None:
    """Print where the models, copies, checkpoints and uploads are kept, or move them to another volume."""
    if take_over and folder is None:
        raise BatonError("--take-over needs the store's folder: `baton store DIR --take-over`.")
    state = StateFolder.made()
    # A migration needs the store, and this is the command that brings a missing one back.
    with contextlib.suppress(volume.StoreMissing):
        formats.bring_up_to_date(state)
    if forget:
        moving.forget(state)
    if folder is not None:
        clean_up_on_signals()
        with showing_progress() as progress:
            moving.move(state, folder, progress, takes_over=take_over)
    volume.require(state.root)
    place = volume.place_of(state.root)
    held, free = map(format_bytes, (moving.held_bytes(state.root), shutil.disk_usage(place).free))
    is_shared = place != state.root and place.stat().st_dev == state.root.stat().st_dev
    say(f"The store holds {held}, and {free} is free there." + " That is the state folder's own volume." * is_shared)
    print(printable(str(place)))
