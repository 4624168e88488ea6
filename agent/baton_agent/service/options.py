"""Lets a command's own parameters be set in the environment or in a file, so that there is no second list of them."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from baton_agent.cli.terminal import say
from baton_agent.diagnostics.standalone.access import Access
from baton_agent.errors import BatonError
from baton_agent.mesh.roster import NAME
from baton_agent.node.folder import StateFolder
from baton_agent.service import layout, settings
from baton_agent.service.settings import Key, Setting
from baton_agent.state import formats

# As for a wrong flag. The unit does not start the node again after this status.
WRONG_SETTING_STATUS = 2

# These have no flag. The file passes them on to the environment, where the node looks for them.
_VARIABLES = (
    Key("BATON_RELAY", "More relays to dial. Written as HOST:PORT, with commas between.", ""),
    Key("CUDA_VISIBLE_DEVICES", "The cards to use, by index or UUID. Empty for none. Default: all.", "0,1"),
)
_FILE_VARIABLE = "BATON_SETTINGS"
_ELSEWHERE = ("BATON_STATE", "BATON_COLLECTOR_READ", _FILE_VARIABLE)


@contextlib.contextmanager
def judging_settings(failures: type[BatonError] = BatonError) -> Iterator[None]:
    """A failure inside would only recur at the next start."""
    try:
        yield
    except failures as error:
        say(f"Error: {error}")
        raise typer.Exit(WRONG_SETTING_STATUS) from error


def checked_by(check: Callable[[Any], object]) -> Callable[[Any], Any]:
    """An option's callback. Through it, a wrong value is reported with the line or the variable that holds it."""

    def callback(value: Any) -> Any:
        if value is not None:
            check(value)
        return value

    return callback


def checked_run(run: str) -> None:
    if not re.fullmatch(NAME, run):
        raise BatonError(f"{run!r} cannot be a run's id. Use up to 63 letters, digits, dots, hyphens and underscores.")


def _parameters(context: typer.Context, *, negative: bool = False) -> dict[str, Any]:
    """By key, which is made from the flag's spelling. A negative flag is such as --no-speculation."""
    return {
        settings.key_for(flag.lstrip("-")): parameter
        for parameter in context.command.params
        for flag in (parameter.secondary_opts if negative else parameter.opts)
        if not parameter.is_eager
    }


def _apply(context: typer.Context, file: Path | None) -> Path | None:
    """Runs before the other parameters are read, and gives them their defaults."""
    if file is None:
        formats.bring_up_to_date(state := StateFolder.made())  # where its store is to be is not known yet
        if layout.is_services(state.root) and layout.SETTINGS.exists():
            file = layout.SETTINGS
    negatives = _parameters(context, negative=True)
    parameters = _parameters(context) | negatives
    keys = [*parameters, *(variable.name for variable in _VARIABLES)]
    context.default_map, origins = {}, {}
    with judging_settings():
        in_file = settings.read(file, keys) if file else {}
        for key, setting in (*in_file.items(), *settings.from_environment(os.environ, [*keys, *_ELSEWHERE]).items()):
            if key not in parameters:
                os.environ.setdefault(key, setting.value)
            elif setting.value:
                with _blaming(key, setting):
                    value = parameters[key].process_value(context, setting.value)
                context.default_map[parameters[key].name] = not value if key in negatives else setting.value
                context.meta[key] = setting
                origins[parameters[key].name] = f"{key} ({setting.origin})"
    # Later errors speak of flags, so this says where their values came from. It gives no value: one may be an invite.
    if origins:
        say(f"Settings: {', '.join(origins.values())}.")
    if strays := settings.strays(os.environ, [*keys, *_ELSEWHERE]):
        say(f"Ignored, since Baton has no such settings: {', '.join(strays)}.")
    return file


def blaming(context: typer.Context, key: str, value: str) -> contextlib.AbstractContextManager[None]:
    """For a setting that the command itself judges: a failure inside names the line or the variable that gave it."""
    setting = context.meta.get(key)
    return _blaming(key, setting) if setting and setting.value == value else contextlib.nullcontext()


@contextlib.contextmanager
def _blaming(key: str, setting: Setting) -> Iterator[None]:
    try:
        yield
    except typer.BadParameter as error:
        raise BatonError(f"{key} ({setting.origin}) cannot be {setting.value!r}: {error.message}") from error
    except OSError as error:
        raise BatonError(f"{key} ({setting.origin}): {error.filename}: {error.strerror}.") from error
    except BatonError as error:
        raise BatonError(f"{key} ({setting.origin}): {error}") from error


def _print_template(context: typer.Context, wanted: bool) -> None:
    if wanted:
        print(settings.template([*(_key(*each) for each in _parameters(context).items()), *_VARIABLES]), end="")
        raise typer.Exit


def _key(name: str, parameter: Any) -> Key:
    default = "" if parameter.default is None else str(parameter.default)
    form = f" Written as {parameter.metavar}." if parameter.metavar and not default else ""
    return Key(name, f"{parameter.help}{form}", default.lower() if isinstance(parameter.default, bool) else default)


SettingsFile = Annotated[
    Path | None,
    typer.Option(
        "--settings",
        metavar="FILE",
        envvar=_FILE_VARIABLE,
        show_envvar=False,
        is_eager=True,
        callback=_apply,
        help=f"Defaults for the other options, as are variables such as BATON_LISTEN. The service's: {layout.SETTINGS}",
    ),
]
Collector = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        callback=checked_by(lambda text: Access.parse(text, "send")),
        help="From `baton collector`, which then gets this node's events and logs too.",
    ),
]
Run = Annotated[
    str | None, typer.Option(metavar="ID", callback=checked_by(checked_run), help="A label for this node's events.")
]
PrintSettings = Annotated[
    bool,
    typer.Option("--print-settings", is_eager=True, callback=_print_template, help="Print a blank settings file."),
]
