"""`baton install`."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from baton_agent.cli.progress import showing_progress
from baton_agent.cli.terminal import printable
from baton_agent.install import install_package, read_package

PREFIX_HELP = "Leaves DIR/bin/baton. The default is /usr/local for root, and ~/.local for anyone else."


def install(prefix: Annotated[str | None, typer.Option(metavar="DIR", help=PREFIX_HELP)] = None) -> None:
    """Install Baton from the unpacked package, and print the path of its command."""
    package = read_package(Path(sys.executable).resolve().parent.parent)
    # A shell leaves the tilde in `--prefix=~/baton` alone.
    folder = Path(prefix or ("/usr/local" if os.geteuid() == 0 else "~/.local")).expanduser().absolute()
    with showing_progress() as progress:
        command = install_package(package, folder, progress)
    print(printable(f"Installed Baton {package.release}. {package.folder} is no longer needed."), file=sys.stderr)
    if shutil.which("baton") != str(command):
        advice = f'To run it as `baton`: export PATH={shlex.quote(str(command.parent))}:"$PATH"'
        print(printable(advice), file=sys.stderr)
    print(printable(str(command)))
