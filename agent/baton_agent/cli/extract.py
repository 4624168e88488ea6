"""`baton extract`. It needs no running node, and no state folder."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from baton_agent.cli.terminal import printable, say
from baton_agent.documents.extraction import extract_text
from baton_agent.errors import BatonError
from baton_agent.node.folder import StateFolder
from baton_contract.extraction import MAX_DOCUMENT_BYTES


def extract(
    file: Annotated[Path, typer.Argument(metavar="FILE", readable=False, help="A PDF or a text file.")],
) -> None:
    """Print a document's text, as a model would read it. What could not be read is named on standard error."""
    sys.stdout.buffer.write(f"{printable(text_of(file))}\n".encode())
    sys.stdout.buffer.flush()


def text_of(path: Path) -> str:
    # It may be a pipe, and an endless one.
    with path.open("rb") as file:
        document = file.read(MAX_DOCUMENT_BYTES + 1)
    with tempfile.TemporaryDirectory(prefix="baton-") as folder:
        outcome = extract_text(StateFolder(Path(folder)), document, path.name)
    if outcome.fault:
        raise BatonError(f"{path} {outcome.cause}")
    for gap in outcome.gaps:
        say(f"Warning: {path}: {gap}")
    return outcome.text
