"""`baton convert`. It needs no running node."""

from typing import Annotated

import typer

from baton_agent.cli.models import NameOption, announce
from baton_agent.cli.options import Name
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.signals import clean_up_on_signals
from baton_agent.cli.terminal import say
from baton_agent.models.converting import convert_model
from baton_agent.models.store import Store
from baton_agent.node.folder import StateFolder
from baton_contract.conversion import TYPES


def convert(
    model: Name,
    quantize: Annotated[
        str, typer.Option("--quantize", "--quantise", "-q", metavar="TYPE", help=f"One of {', '.join(TYPES)}.")
    ] = "q8_0",
    name: NameOption = None,
) -> None:
    """Turn a stored safetensors model or adapter into a stored GGUF, and print its name: NAME-TYPE, or --name."""
    clean_up_on_signals()
    with showing_progress() as progress:
        converted, notes = convert_model(Store(StateFolder.locate().models), model, quantize, name, progress)
    announce(converted)
    for note in notes:
        say(note)
