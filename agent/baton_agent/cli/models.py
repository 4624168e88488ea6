"""`baton import`, `pull`, `models` and `remove`. None of them needs a running node."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from baton_agent.cli.progress import showing_progress
from baton_agent.cli.terminal import printable
from baton_agent.coordinator.state import is_deployed
from baton_agent.errors import BatonError
from baton_agent.models.importing import import_model
from baton_agent.models.record import read_record
from baton_agent.models.store import Store, StoredModel
from baton_agent.node.folder import StateFolder
from baton_agent.sizes import format_bytes
from baton_contract.worker_pb2 import Format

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
    """List the models in the store."""
    state = StateFolder.locate()
    entries = [_describe(state, name) for name in Store(state.models).names()]
    if as_json:
        print(json.dumps({"models": entries}, indent=2))
    elif entries:
        print(_table(entries))
    else:
        print("The store is empty. Add a model with `baton import PATH` or `baton pull REPO`.", file=sys.stderr)


def _describe(state: StateFolder, name: str) -> dict[str, Any]:
    """Reads no model file, so that a listing is always quick."""
    store = Store(state.models)
    entry = {"name": name, "deployed": is_deployed(state, name)}
    try:
        record = read_record(store.folder / name)
    except BatonError as error:
        return entry | {"problem": str(error)}
    manifest = record.manifest
    return entry | {
        "format": Format.Name(manifest.format).removeprefix("FORMAT_").lower(),
        "architecture": manifest.architecture,
        "layers": len(manifest.cpu.layer_bytes),
        "max_context_tokens": manifest.max_context_tokens,
        "has_chat_template": manifest.has_chat_template,
        "size_bytes": record.size_bytes,
        "created": record.created,
        "problem": store.evident_damage(name, record),
    }


def _table(entries: list[dict[str, Any]]) -> str:
    rows = [["NAME", "FORMAT", "ARCHITECTURE", "LAYERS", "CONTEXT", "SIZE", "STATE"]]
    for entry in entries:
        facts = [str(entry.get(key, "-")) for key in ("name", "format", "architecture", "layers", "max_context_tokens")]
        size = format_bytes(entry["size_bytes"]) if "size_bytes" in entry else "-"
        rows.append([*facts, size, entry["problem"] or ("deployed" if entry["deployed"] else "stored")])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return printable("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def remove(name: Annotated[str, typer.Argument(metavar="NAME", help="A name from `baton models`.")]) -> None:
    """Delete a model from the store, or an unfinished download of one."""
    state = StateFolder.locate()
    store = Store(state.models)
    name = store.find(name) or name
    if is_deployed(state, name):
        raise BatonError(f"{name} is deployed. Run `baton undeploy {name}` first.")
    with showing_progress() as progress:
        store.remove(name, progress)
    print(f"Removed {name}.")
