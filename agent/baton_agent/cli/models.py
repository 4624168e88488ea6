"""`baton import`, `pull`, `models` and `remove`. None of them needs a running node."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from baton_agent.cli import client
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.terminal import columns, printable
from baton_agent.errors import BatonError
from baton_agent.models.importing import import_model
from baton_agent.models.store import Store, StoredModel
from baton_agent.models.summary import summarise
from baton_agent.node.folder import StateFolder
from baton_agent.sizes import format_bytes

NameOption = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The name to store it under, and its id in the API.")
]


def import_(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A folder of safetensors files, or a GGUF file.")],
    name: NameOption = None,
) -> None:
    """Copy a model into the store, and print its name. Importing it again repairs the stored copy."""
    with showing_progress() as progress:
        model = import_model(Store(StateFolder.locate().models), path, name, progress)
    _announce(model)


def pull(
    repository: Annotated[str, typer.Argument(metavar="REPO", help="Such as HuggingFaceTB/SmolLM2-360M-Instruct.")],
    name: NameOption = None,
    file: Annotated[
        str | None,
        typer.Option("--file", metavar="GGUF", help="Which GGUF to fetch: its name, or an ending such as Q4_K_M."),
    ] = None,
) -> None:
    """Download a model from Hugging Face into the store, and print its name. An interrupted pull resumes."""
    from baton_agent.models.pull import pull_model

    with showing_progress() as progress:
        model = pull_model(Store(StateFolder.locate().models), repository, name, file, progress)
    _announce(model)


def _announce(model: StoredModel) -> None:
    facts = printable(f"{model.manifest.architecture}, {format_bytes(model.size_bytes)}")
    print(f"{model.name} ({facts}) is in the store.", file=sys.stderr)
    if not model.manifest.has_chat_template:
        print("It has no chat template, so it answers /v1/completions but not chat.", file=sys.stderr)
    print(model.name)


def models(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the models in every member's store, or in this host's if no node is running."""
    state = StateFolder.locate()
    try:
        with client.connect(state) as node:
            report = client.checked(node.get("/control/models")).json()
        entries, away = report["models"], report["unasked"]
    except client.NoNode:
        from baton_agent.coordinator.offline import is_deployed

        stored, away = summarise(Store(state.models)), []
        entries = [model | {"deployed": is_deployed(state, model["name"]), "nodes": []} for model in stored]
    if as_json:
        print(json.dumps({"models": entries}, indent=2))
    elif entries:
        print(_table(entries))
    elif not away:
        print("The store is empty. Add a model with `baton import PATH` or `baton pull REPO`.", file=sys.stderr)
    if away:
        print(f"{', '.join(away)} could not be asked, so any models stored there are not listed.", file=sys.stderr)


def _table(entries: list[dict[str, Any]]) -> str:
    rows = [["NAME", "FORMAT", "ARCHITECTURE", "LAYERS", "CONTEXT", "SIZE", "NODES", "STATE"]]
    for entry in entries:
        facts = [str(entry.get(key, "-")) for key in ("name", "format", "architecture", "layers", "max_context_tokens")]
        size = format_bytes(entry["size_bytes"]) if "size_bytes" in entry else "-"
        condition = entry["problem"] or ("deployed" if entry["deployed"] else "stored")
        rows.append([*facts, size, ",".join(entry["nodes"]) or "-", condition])
    return printable("\n".join(columns(rows)))


def remove(name: Annotated[str, typer.Argument(metavar="NAME", help="A name from `baton models`.")]) -> None:
    """Delete a model, or an unfinished download of one, from every node; or from this host if no node is running."""
    state = StateFolder.locate()
    store = Store(state.models)
    name = printable(store.find(name) or name)
    try:
        if away := client.order(state, "remove", {"name": name}):
            print(f"{', '.join(away)} could not be asked, and may still hold it.", file=sys.stderr)
    except client.NoNode:
        from baton_agent.coordinator.offline import is_deployed

        if is_deployed(state, name):
            raise BatonError(f"{name} is deployed. Run `baton undeploy {name}` first.") from None
        with showing_progress() as progress:
            store.remove(name, progress)
    print(f"Removed {name}.")
