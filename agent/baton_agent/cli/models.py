"""`baton import`, `pull`, `export`, `models` and `remove`. None of them needs a running node."""

import getpass
import json
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from baton_agent.cli import client
from baton_agent.cli.options import AsJson, Name
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.terminal import columns, printable, say
from baton_agent.errors import BatonError
from baton_agent.models.bases import find_base
from baton_agent.models.files import quietly
from baton_agent.models.importing import TRAINED, absolute
from baton_agent.models.record import read_record
from baton_agent.models.store import Store, StoredModel
from baton_agent.models.summary import refuse_if_needed, summarise
from baton_agent.node.folder import StateFolder
from baton_agent.sizes import format_bytes, parse_bytes

if TYPE_CHECKING:
    from baton_agent.models.packing import Output

NameOption = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="The name to store it under, and its id in the API.")
]
BaseOption = Annotated[
    str | None,
    typer.Option("--base", metavar="NAME", help="For an adapter: the stored model that it was trained on."),
]
_FILE = typer.Option("--output", "-o", metavar="FILE", help="Write it to this file, to carry to another host.")
_FILE_OR_FOLDER = typer.Option(
    "--output", "-o", metavar="DIR|FILE.tar", help="A new or empty folder, or a file to carry to another host."
)
PartSize = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Cut the file into parts of at most this size. 4GB fits FAT32.")
]
Parts = Annotated[str | None, typer.Option("--part", metavar="N,N-N", help="Write only these parts, such as 3 or 1-4.")]


def import_(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH",
            help="A folder of safetensors files, a peft adapter, a GGUF file, or a carried file or any of its parts.",
        ),
    ],
    name: NameOption = None,
    base: BaseOption = None,
    *,
    from_cluster: Annotated[
        bool,
        typer.Option(
            "--from-cluster", help="PATH is a name from `baton models`. Take it from the nodes' stores and copies."
        ),
    ] = False,
) -> None:
    """Copy a model into the store, and print its name. Importing it again repairs the stored copy."""
    from baton_agent.cli.retrieval import import_from_cluster
    from baton_agent.models.unpacking import import_path

    if from_cluster and (name or base):
        raise BatonError("A model from the cluster keeps its name and its base. Leave out --name and --base.")
    state = StateFolder.locate()
    with showing_progress() as progress:
        if from_cluster:
            model = import_from_cluster(state, str(path), progress)
        else:
            model = import_path(Store(state.models), path, name, progress, base)
    announce(model)


def pull(
    repository: Annotated[str, typer.Argument(metavar="REPO", help="Such as HuggingFaceTB/SmolLM2-360M-Instruct.")],
    *,
    name: NameOption = None,
    base: BaseOption = None,
    file: Annotated[
        str | None,
        typer.Option(
            "--file", "--quant", metavar="GGUF", help="Which GGUF to fetch: its name, or an ending such as Q4_K_M."
        ),
    ] = None,
    revision: Annotated[str | None, typer.Option(metavar="REV", help="A branch, a tag or a commit.")] = None,
    token: Annotated[
        str | None,
        typer.Option(
            "--token",
            metavar="TOKEN",
            help="For a gated or private model. '-' reads it from standard input. Default: HF_TOKEN.",
        ),
    ] = None,
    output: Annotated[Path | None, _FILE] = None,
    part_size: PartSize = None,
    parts: Parts = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the commit and the size.")] = False,
) -> None:
    """Download a model from Hugging Face into the store, or into a file. An interrupted pull resumes."""
    from baton_agent.models.hub import Snapshot, want
    from baton_agent.models.pull import pull_model, pull_to_file

    if output is None and (part_size or parts):
        raise BatonError("--part-size and --part are for a file. Add -o FILE.")
    if output and base:
        raise BatonError("--base is for the store. Give it to `baton import` on the other host.")
    target = output and _output(output, part_size, parts)
    if token == "-":
        token = getpass.getpass("Token: ") if sys.stdin.isatty() else sys.stdin.readline()
    wanted = want(repository, revision, file, token)
    if dry_run:
        print(printable(str(Snapshot(wanted, quietly))))
    elif target:
        with showing_progress() as progress:
            written = pull_to_file(target, wanted, name, progress, say)
        _list(written)
    else:
        with showing_progress() as progress:
            model = pull_model(Store(StateFolder.locate().models), wanted, name, progress, say, base)
        announce(model)


def export(
    name: Name,
    output: Annotated[str, _FILE_OR_FOLDER],
    *,
    merged: Annotated[bool, typer.Option("--merged", help="Write an adapter and its base as one model.")] = False,
    part_size: PartSize = None,
    parts: Parts = None,
) -> None:
    """Write a stored model to a folder that other programs read, or to a file that `baton import` takes elsewhere.

    A name that ends in .tar is a file, and one that ends in / is a folder. Any other new name is a folder for an
    adapter or a model that was trained here, and else a file. An interrupted file resumes.
    """
    from baton_agent.models.exporting import export_folder, export_merged
    from baton_agent.models.packing import ARCHIVE_ENDINGS, export_model

    store, path = Store(StateFolder.locate().models), absolute(Path(output))
    is_file = bool(part_size or parts) or output.lower().endswith(ARCHIVE_ENDINGS)
    if merged and is_file:
        raise BatonError("--merged writes a folder. To carry the merged model, import that folder and export it.")
    with showing_progress() as progress:
        model = store.get(name, progress)
        is_trained = model.base or read_record(model.path.parent).source == TRAINED
        if is_file or not (merged or is_trained or output.endswith("/") or path.is_dir()):
            written = export_model(store, name, _output(path, part_size, parts), progress)
        else:
            written = []
            (export_merged if merged else export_folder)(store, name, path, progress)
    if written:
        _list(written)
    else:
        say(f"It is a peft adapter for {model.base.name}." if model.base and not merged else "It is a whole model.")
        print(printable(str(path)))


def _output(path: Path, part_size: str | None, parts: str | None) -> "Output":
    from baton_agent.models.packing import Output
    from baton_agent.models.parcel import FAT32_LIMIT_BYTES

    if (path := absolute(path)).is_dir():
        raise BatonError(f"{path} is a folder. Give -o the name of a file, such as {path / 'model.tar'}.")
    part_bytes = None if part_size is None else parse_bytes(part_size)
    if part_bytes == FAT32_LIMIT_BYTES + 1:  # Whoever asks for 4GiB means FAT32's limit.
        part_bytes = FAT32_LIMIT_BYTES
    numbers: set[int] = set()
    for run in [] if parts is None else parts.split(","):
        match = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", run.strip())
        if not (match and (span := range(int(match[1]), int(match[2] or match[1]) + 1))):
            raise BatonError(f"{parts!r} is not a list of parts. Give their numbers, as in --part 3 or --part 1-4,7.")
        numbers.update(span)
    return Output(path, part_bytes, numbers)


def _list(written: list[Path]) -> None:
    size = format_bytes(sum(path.stat().st_size for path in written))
    say(f"{size} is written and checked. On the other host, run: baton import {shlex.quote(written[0].name)}")
    print(printable("\n".join(map(str, written))))


def announce(model: StoredModel) -> None:
    kind = f"an adapter of {model.base.name}" if model.base else model.manifest.architecture
    say(f"{model.name} ({kind}, {format_bytes(model.size_bytes)}) is in the store.")
    if model.base:
        if not find_base(Store(model.path.parents[1]), model.base, quietly):
            say(f"This host does not store that {model.base.name}. Some node must, for the adapter to be deployed.")
    elif model.manifest.embeds:
        say("It is an embedding model, so it answers /v1/embeddings and writes no text.")
    elif not model.manifest.has_chat_template:
        say("It has no chat template, so it answers /v1/completions but not chat.")
    print(model.name)


def models(as_json: AsJson = False) -> None:
    """List the models in every member's store, or in this host's if no node is running."""
    state = StateFolder.locate()
    try:
        report = client.ask(state, "models", timeout_s=None)
        entries, away = report["models"], report["unasked"]
    except client.NoNode:
        from baton_agent.coordinator.offline import is_deployed

        stored, away = summarise(Store(state.models)), []
        entries = [model | {"deployed": is_deployed(state, model["name"]), "nodes": []} for model in stored]
    if as_json:
        print(json.dumps({"models": entries}, indent=2))
    elif entries:
        print(_table(entries))
        if name := next((each["name"] for each in entries if each.get("only_copies")), None):
            say(f"No store has {name} whole. `baton import {name} --from-cluster` puts it in this member's.")
    elif not away:
        say("The store is empty. Add a model with `baton import PATH` or `baton pull REPO`.")
    if away:
        say(f"{', '.join(away)} could not be asked, so any models stored there are not listed.")


def _table(entries: list[dict[str, Any]]) -> str:
    rows = [["NAME", "FORMAT", "ARCHITECTURE", "LAYERS", "CONTEXT", "SIZE", "NODES", "STATE"]]
    for entry in entries:
        facts = [str(entry.get(key, "-")) for key in ("name", "format", "architecture", "layers", "max_context_tokens")]
        if entry.get("base"):
            facts[2:] = [f"adapter of {entry['base']}", "-", "-"]
        size = format_bytes(entry["size_bytes"]) if "size_bytes" in entry else "-"
        states = {"deployed": entry["deployed"], "only as copies": entry.get("only_copies")}
        condition = entry["problem"] or ", ".join(state for state, holds in states.items() if holds) or "stored"
        rows.append([*facts, size, ",".join(entry["nodes"]) or "-", condition])
    return printable("\n".join(columns(rows)))


def remove(name: Annotated[str, typer.Argument(metavar="NAME", help="A name from `baton models`.")]) -> None:
    """Delete a model, or an unfinished download of one, from every node; or from this host if no node is running."""
    state = StateFolder.locate()
    store = Store(state.models)
    name = printable(store.find(name) or name)
    try:
        if away := client.order(state, "remove", {"name": name}):
            say(f"{', '.join(away)} could not be asked, and may still hold it.")
    except client.NoNode:
        from baton_agent.coordinator.offline import refuse_if_in_use

        refuse_if_in_use(state, name)
        refuse_if_needed(name, summarise(store))
        with showing_progress() as progress:
            store.remove(name, progress)
    print(f"Removed {name}.")
