"""The list of commands, and the one place where a failure becomes a message."""

import importlib
import sys
from typing import Annotated

import typer

from baton_agent.cli.terminal import printable
from baton_agent.errors import BatonError
from baton_agent.release import hold_release

# name: (module of this package, function, summary)
COMMANDS = {
    "serve": ("serve", "serve", "Run a node, and serve a model if one is given."),
    "key": ("key", "key", "Print the API key, or create, list and revoke named keys."),
    "import": ("models", "import_", "Copy a model into the store."),
    "pull": ("models", "pull", "Download a model from Hugging Face into the store."),
    "export": ("models", "export", "Write a stored model to a file, to carry to another host."),
    "models": ("models", "models", "List the models in the store."),
    "remove": ("models", "remove", "Delete a model from the store."),
    "store": ("store", "store", "Print where the store is, or move it to another volume."),
    "convert": ("convert", "convert", "Turn a stored safetensors model into a quantised GGUF."),
    "plan": ("plan", "plan", "Show how a model would be sliced, its memory, disk and speed."),
    "deploy": ("deployments", "deploy", "Serve a stored model."),
    "undeploy": ("deployments", "undeploy", "Stop serving a model."),
    "chat": ("chat", "chat", "Talk to a deployed model."),
    "extract": ("extract", "extract", "Print the text of a PDF or a text file, as a model would read it."),
    "train": ("train", "train", "Fine-tune a stored model on a file of examples."),
    "jobs": ("train", "jobs", "List, follow, pause, resume and cancel fine-tuning jobs."),
    "status": ("status", "status", "Show the nodes, the deployments and their workers."),
    "wait": ("wait", "wait", "Wait until every replica answers, as between the nodes of an upgrade."),
    "doctor": ("doctor", "doctor", "Check this host, its links, and a pipeline of stub workers."),
    "events": ("events", "events", "Print the cluster's journal."),
    "logs": ("logs", "logs", "Print what agents and workers wrote."),
    "bundle": ("bundle", "bundle", "Write every node's events and logs to a file, with a summary."),
    "shell": ("shell", "shell", "Open ssh on a node, or on the host of a slice."),
    "collector": ("collector", "collector", "Collect the journals of nodes, even of those that cannot join."),
    "invite": ("cluster", "invite", "Print a line that lets one machine join the cluster."),
    "revoke": ("cluster", "revoke", "Put a node out of the cluster."),
    "promote": ("cluster", "promote", "Make this member the coordinator, in place of a lost one."),
    "authority": ("cluster", "authority", "Print the certificate that clients of the HTTPS API must trust."),
    "relay": ("relay", "relay", "Carry traffic between nodes that cannot reach each other."),
    "rent": ("rent", "rent", "Rent GPU nodes on vast.ai, list them, and give them back."),
    "simulate": ("simulate", "simulate", "Run the membership protocol on a simulated network."),
    "verify": ("verify", "verify", "Check the installed files and the arithmetic, or one deployment."),
    "backup": ("backup", "backup", "Write this node's state to a file."),
    "restore": ("backup", "restore", "Make a node from a backup."),
    "install": ("install", "install", "Install or upgrade Baton from the unpacked package."),
    "rollback": ("install", "rollback", "Return to the version that was installed before this one."),
    "uninstall": ("install", "uninstall", "Remove Baton, and keep its data."),
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print("baton", importlib.import_module("baton_contract").RELEASE)
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Baton turns ordinary Linux machines into one private language-model server."""


def _application(arguments: list[str]) -> typer.Typer:
    """Only the command that was asked for is imported, so that each starts as quickly as it can."""
    application = typer.Typer(
        callback=_options, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
    )
    wanted = next((argument for argument in arguments if not argument.startswith("-")), None)
    for name, (module, function, summary) in COMMANDS.items():
        found = getattr(importlib.import_module(f"baton_agent.cli.{module}"), function) if name == wanted else None
        if isinstance(found, typer.Typer):
            application.add_typer(found, name=name, short_help=summary)
        else:
            application.command(name, short_help=summary)(found or (lambda: None))
    return application


def main() -> None:
    if sys.argv[1:2] not in (["rollback"], ["uninstall"]):  # these ask who else is using the release
        hold_release()
    try:
        _application(sys.argv[1:])(prog_name="baton")
    except BatonError as error:
        sys.exit(printable(f"Error: {error}"))
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(printable(f"Error: {place}{error.strerror or error}."))
