"""`baton install`, `rollback` and `uninstall`. They run from the unpacked tar too, which lacks the larger libraries."""

import contextlib
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from baton_agent.cli.progress import showing_progress
from baton_agent.cli.terminal import is_confirmed, printable, say
from baton_agent.errors import BatonError
from baton_agent.installation import removal
from baton_agent.installation.install import install_package
from baton_agent.installation.package import read_package
from baton_agent.installation.prefix import Prefix, release_name
from baton_agent.node.folder import StateFolder
from baton_agent.paths import expanded
from baton_agent.release import release_folder
from baton_agent.service import account, layout, setup
from baton_agent.state import contents, formats

_NEW_PREFIX_HELP = (
    f"Leaves DIR/bin/baton. The default is {setup.PREFIX} for a service, /usr/local for root, and otherwise ~/.local."
)
InstalledPrefix = Annotated[str | None, typer.Option(metavar="DIR", help="Default: where this command is installed.")]


def install(
    prefix: Annotated[str | None, typer.Option(metavar="DIR", help=_NEW_PREFIX_HELP)] = None,
    service: Annotated[bool, typer.Option("--service", help="Run a node under systemd, as a user of its own.")] = False,
) -> None:
    """Install or upgrade Baton from the unpacked package, and print the path of its command."""
    package = read_package(Path(sys.executable).resolve().parent.parent)
    place = Prefix(_folder(prefix) if prefix else _default_prefix(service))
    if service := service or setup.runs_from(place.root):
        setup.check(place.command)
    with showing_progress() as progress:
        command = install_package(package, place.root, progress)
    say(f"Installed Baton {package.release}.")
    if "DPKG_MAINTSCRIPT_PACKAGE" not in os.environ:
        say(f"{package.folder} is no longer needed.")
    if previous := place.previous():
        say(f"`baton rollback` returns to {release_name(previous)}.")
    if service:
        say(setup.set_up(command))
    elif not (found := shutil.which("baton")) or Path(found).resolve() != command.resolve():
        say(f'To run it as `baton`: export PATH={shlex.quote(str(command.parent))}:"$PATH"')
    _say_what_to_restart(place)
    print(printable(str(command)))


def rollback(
    prefix: InstalledPrefix = None,
    state_only: Annotated[
        bool, typer.Option("--state-only", help="Keep this version, and undo a newer one's migration of the state.")
    ] = False,
) -> None:
    """Return to the version that was installed before this one, and to the state that it can read."""
    if state_only:
        _revert(StateFolder.default_root(), formats.FORMAT)
        say(f"This version can use the state in {StateFolder.default_root()}.")
        return
    place = _installed(prefix)
    is_service = setup.runs_from(place.root)
    with place.changing(), contextlib.ExitStack() as afterwards:
        with showing_progress() as progress:
            previous, state_format = removal.way_back(place, progress)
        if is_service:
            setup.stop()
            afterwards.callback(lambda: say(setup.restart()))
        # The state goes first. Cut short between the two, the newer release only migrates it again.
        if root := _state_of(place):
            _revert(root, state_format)
        place.point_to(previous)
        say(f"Rolled back to Baton {release_name(previous)}.")
    _say_what_to_restart(place)


def uninstall(
    prefix: InstalledPrefix = None,
    purge: Annotated[bool, typer.Option("--purge", help="Delete the models, the keys and the settings too.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Purge without asking.")] = False,
) -> None:
    """Remove every version of Baton from its prefix. Its data stays, unless you purge it."""
    place = _installed(prefix)
    is_service, root = setup.runs_from(place.root), _state_of(place)
    if is_service and setup.is_packaged():
        raise BatonError(f"dpkg installed this Baton. Remove it with `dpkg {'--purge' if purge else '-r'} baton`.")
    if purge and root:
        contents.require_purgeable(root)
        if not yes:
            _confirm_purge(root)
    with place.changing():
        if is_service:
            _remove_service(place, purge)
        else:
            removal.require_unused(place)
            if root and root.is_dir():
                say(_purge(root) if purge else f"The models and keys stay in {root}.")
        # Nothing can be imported after this, since it deletes the running program.
        removal.remove_releases(place)
    say(f"Baton is removed from {place.root}.")


def _remove_service(place: Prefix, purge: bool) -> None:
    setup.stop()
    try:
        removal.require_unused(place)
    except BatonError:
        setup.restart()
        raise
    say(setup.remove(purge))


def _confirm_purge(root: Path) -> None:
    warning = f"This deletes {_data_in(root)}. A coordinator's keys cannot be made again."
    if not is_confirmed(warning):
        raise BatonError("Nothing was removed. To purge without being asked, add --yes.")


def _data_in(root: Path) -> str:
    if (store := StateFolder(root).store) == root:
        return f"the models and the keys in {root}"
    return f"the models in {store} and the keys in {root}"


def _purge(root: Path) -> str:
    with formats.stopped(StateFolder(root), "Its files are to be deleted"):
        left = ", ".join(path.name for path in contents.purge(root))
    return f"Deleted Baton's data in {root}." + (f" These are not Baton's alone, and stay: {left}." if left else "")


def _revert(root: Path, state_format: int) -> None:
    if not formats.is_newer_than(root, state_format):
        return
    with account.as_owner_of(root):
        reversion = formats.revert(StateFolder(root), state_format)
    if reversion:
        say(
            f"The state in {root} is again as it was at {reversion.kept_at}, before it was migrated. What changed "
            "since is lost, unless another member that knows of it is up when this node starts: deployments, API keys, "
            f"joins and revocations. The newer state is kept in {reversion.set_aside}. No model was deleted."
        )
        if reversion.newer_models:
            names = ", ".join(sorted(reversion.newer_models))
            say(f"These models came since, and the earlier version may refuse them: {names}.")


def _state_of(place: Prefix) -> Path | None:
    """On a service's host, root's state folder is the service's, which another prefix must leave alone."""
    if setup.runs_from(place.root):
        return layout.STATE
    root = StateFolder.default_root()
    return None if layout.is_services(root) else root


def _installed(prefix: str | None) -> Prefix:
    own = release_folder()
    place = Prefix(_folder(prefix)) if prefix else Prefix.holding(own) if own else None
    if place is None:
        raise BatonError("`baton install` did not install this command. Name the install that you mean with --prefix.")
    if not place.releases.is_dir():
        raise BatonError(f"Baton is not installed in {place.root}. Give the --prefix that `baton install` was given.")
    if not os.access(place.releases, os.W_OK):
        raise BatonError(
            f"You cannot change {place.releases}. Run this as whoever installed it, with sudo if root did."
        )
    return place


def _default_prefix(service: bool) -> Path:
    if service or setup.runs_from(setup.PREFIX):
        return setup.PREFIX
    return _folder("/usr/local" if os.geteuid() == 0 else "~/.local")


def _folder(prefix: str) -> Path:
    return expanded(prefix).absolute()


def _say_what_to_restart(place: Prefix) -> None:
    for clause in removal.users(place, but=place.current()):
        say(f"Baton {clause}. A node goes on running that version until you restart it.")
