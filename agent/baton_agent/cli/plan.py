"""`baton plan`. Modules that are slow to import are left until they are needed: a running node has them already."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from baton_agent.cli import client
from baton_agent.cli.deployments import as_order
from baton_agent.cli.options import AsJson, Cache, Context, Draft, Parallel, Replicas, Slices, Speculation
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.rollout import summary, with_replicas
from baton_agent.cli.terminal import columns, layers, printable
from baton_agent.errors import BatonError
from baton_agent.models import names
from baton_agent.models.store import Store
from baton_agent.node.folder import StateFolder
from baton_agent.sizes import format_bytes

if TYPE_CHECKING:
    from baton_agent.models.foreseeing import Unstored

_MEMORY = ("weights", "cache", "overhead", "estimated")
_DISK = ("held", "store", "slices", "peak", "free", "spares")


def plan(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A name in the store, a config.json, a folder with or without weights, a GGUF file, or OWNER/REPO on "
            "Hugging Face, of which only the config is fetched.",
        ),
    ],
    *,
    slices: Slices = None,
    context: Context = None,
    parallel: Parallel = None,
    cache: Cache = None,
    draft: Draft = None,
    speculation: Speculation = True,
    replicas: Replicas = None,
    quantize: Annotated[
        str | None,
        typer.Option("--quantize", "--quantise", "-q", metavar="TYPE", help="Plan what `baton convert` would make."),
    ] = None,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The prompt that speeds are predicted for. Default: 500.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show how a model would be sliced, its memory and disk on each node, and its speed. Nothing is changed."""
    state = StateFolder.locate()
    question = as_order(
        model,
        replicas,
        slices=slices,
        context=context,
        parallel=parallel,
        cache=cache,
        draft=draft,
        speculation=speculation,
    ) | {"prompt_tokens": prompt_tokens}
    notes, shortage = list[str](), None
    if unstored := _unstored(state, model, quantize):
        question["unstored"] = unstored.model_dump(mode="json")
        notes, shortage = list(unstored.notes), unstored.shortage(state)
    try:
        report = _ask(state, question)
    except BatonError as error:
        # The operator is about to find more memory, and should hear now if that is not all.
        raise BatonError("\n".join(map(str, filter(None, [error, shortage, *notes])))) from None
    report["notes"] += notes
    print(json.dumps(report, indent=2) if as_json else printable("\n".join(_lines(report))), flush=True)
    if shortage:
        raise shortage


def _unstored(state: StateFolder, model: str, quantize: str | None) -> "Unstored | None":
    """None for a stored model as it is. A stored name comes before a file, and a file before a repository."""
    store, path = Store(state.models), Path(model)
    is_name = bool(store.find(model)) or ("/" not in model and not path.exists() and path.suffix.lower() != ".json")
    if is_name and quantize is None:
        return None
    from baton_agent.models.converting import file_type
    from baton_agent.models.foreseeing import foresee

    wanted = None if quantize is None else file_type(quantize)
    with showing_progress() as progress, tempfile.TemporaryDirectory() as folder:
        if is_name:
            stored = store.get(model, progress)
            path, name = stored.path, stored.name
        elif path.exists():
            is_renamed = path.suffix.lower() == ".json" and path.name != "config.json"
            name = names.made_valid(path.stem) if is_renamed else names.default_name(path.absolute())
        elif model.startswith((".", "/", "~")) or path.suffix.lower() in (".json", ".gguf") or path.parent.is_dir():
            raise BatonError(f"{model} does not exist. Give a model's config.json, its folder, or OWNER/REPO.")
        else:
            from baton_agent.models.hub import fetch_config, want

            repository = want(model)
            path, name = fetch_config(repository, Path(folder), progress), repository.default_name
        progress(f"Reading {name}", 0, 0)
        return foresee(state, path, name, wanted, is_stored=is_name)


def _ask(state: StateFolder, question: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(client.order(state, "preview", question))
    except client.NoNode:
        from baton_agent.coordinator import offline
        from baton_agent.coordinator.preview import Question

        with showing_progress() as progress:
            return offline.preview(state, Question.model_validate_json(json.dumps(question)), progress)


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield summary(report)
    rows = [["LAYERS", "NODE", "DEVICE", *map(str.upper, _MEMORY)]]
    rows += [[layers(part), part["node"], _devices(part), *_sizes(part, _MEMORY)] for part in report["slices"]]
    yield from columns(with_replicas(rows, report))
    yield ""
    yield from columns(
        [["DISK ON", *map(str.upper, _DISK)], *([d["node"], *_sizes(d, _DISK)] for d in report["disks"])]
    )
    if report["predictions"] or report["notes"]:
        yield ""
    for each in report["predictions"]:
        client_of = f"One client of replica {each['replica']}" if report["replicas"] > 1 else "One client"
        yield (
            f"{client_of} should wait {_rounded(each['first_token_s'])} s for the first token after a prompt of "
            f"{each['prompt_tokens']:,} tokens, and then get {_rounded(each['tokens_per_s'])} tokens a second, "
            "or more where speculation helps."
        )
    yield from report["notes"]


def _sizes(row: Mapping[str, Any], figures: tuple[str, ...]) -> list[str]:
    return [format_bytes(row[f"{figure}_bytes"], round_up=figure != "free") for figure in figures]


def _rounded(value: float) -> str:
    """To two figures, which is more than a prediction knows."""
    return f"{float(f'{value:.2g}'):,g}"


def _devices(part: Mapping[str, Any]) -> str:
    first, end = part["layers"]
    on_cpu = end - first > sum(card["layers"] for card in part["cards"])
    return " + ".join(["CPU"] * on_cpu + [f"{card['uuid'][:12]} ({card['layers']} layers)" for card in part["cards"]])
