"""`baton train`, and `baton jobs` for the jobs that it and the API have started."""

import contextlib
import itertools
import json
import math
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any

import typer

from baton_agent.cli import client
from baton_agent.cli.options import AsJson, Slices
from baton_agent.cli.progress import showing_progress
from baton_agent.cli.terminal import columns, printable, say
from baton_agent.errors import BatonError
from baton_agent.models import names
from baton_agent.node.folder import StateFolder
from baton_agent.paths import expanded
from baton_agent.sizes import format_bytes
from baton_agent.state import volume
from baton_agent.training.limits import MAX_BATCH_EXAMPLES, MAX_EPOCHS, MAX_RANK, MAX_SEED, MAX_VALIDATION_SHARE
from baton_contract.examples import DEFAULT_MAX_TOKENS, MAX_DATA_BYTES

type View = dict[str, Any]

_LOOK_S = 0.5
# For a node or a coordinator that is restarting.
_PATIENCE_S = 60.0
_PIECE_BYTES = 1 << 20
_ACTIVE = ("validating_files", "queued", "running")

jobs = typer.Typer()
JobName = Annotated[str, typer.Argument(metavar="JOB", help="Its id, or the name of the model that it makes.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the job's id once its data is checked, and return.")]


def train(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A safetensors model in the store.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help="Examples, as JSONL, a JSON array or CSV.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="What the store will call the result.")],
    slices: Slices = None,
    epochs: Annotated[
        int | None, typer.Option(min=1, max=MAX_EPOCHS, metavar="N", help="Default: 3, and more for a small file.")
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option(metavar="RATE", help="At its peak. The job says what the default is.")
    ] = None,
    rank: Annotated[int | None, typer.Option(min=1, max=MAX_RANK, metavar="N", help="LoRA's. Default: 16.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, max=MAX_BATCH_EXAMPLES, metavar="N", help="Examples a step. Default: 4 to 16.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=MAX_SEED, metavar="N", help="For first weights and order.")] = 0,
    validation: Annotated[
        str | None,
        typer.Option(metavar="FILE|SHARE", help="A file, or a share of DATA such as 10%. Default: 5% of 200 or more."),
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Train every weight, and not an adapter.")] = False,
    max_tokens: Annotated[
        int | None, typer.Option(min=2, metavar="N", help=f"The longest example. Default: {DEFAULT_MAX_TOKENS}.")
    ] = None,
    on_compute_nodes: Annotated[
        bool, typer.Option("--on-compute-nodes", help="Use compute nodes too, which then see the examples.")
    ] = False,
    detach: Detach = False,
) -> None:
    """Fine-tune a stored model on a file of examples, store the result, and print its name."""
    if full and rank:
        raise BatonError("--rank is an adapter's, and --full trains no adapter. Leave one of them out.")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise BatonError("--learning-rate must be a number above 0, such as 2e-4.")
    names.checked(name)
    share, validation_file = _validation(validation)
    options = {"slices": slices, "epochs": epochs, "learning_rate": learning_rate, "rank": rank, "full": full}
    options |= {"batch_size": batch_size, "seed": seed, "validation_share": share, "max_tokens": max_tokens}
    order = {"model": printable(model), "name": name, "options": options | {"on_compute_nodes": on_compute_nodes}}
    state, paths = StateFolder.locate(), {"training": data, "validation": validation_file}
    try:
        job = _submit(state, order, {use: path for use, path in paths.items() if path})
    except KeyboardInterrupt:
        say("If all of the data had been sent, the job carries on. `baton jobs` shows whether there is one.")
        raise
    _follow(state, job, detach=detach)


def _validation(text: str | None) -> tuple[float | None, Path | None]:
    """A share, or a file."""
    try:
        share = None if text is None else float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None, Path(str(text))
    if share is not None and not 0 <= share <= MAX_VALIDATION_SHARE:
        raise BatonError(f"--validation must be a file, or a share from 0 to {MAX_VALIDATION_SHARE:.0%}, such as 10%.")
    return share, None


def _submit(state: StateFolder, order: View, paths: dict[str, Path]) -> View:
    with contextlib.ExitStack() as stack:
        files = {use: stack.enter_context(_opened(state, path)) for use, path in paths.items()}
        sizes = {use: os.fstat(file.fileno()).st_size for use, file in files.items()}
        for use, size_bytes in sizes.items():
            if size_bytes > MAX_DATA_BYTES:
                raise BatonError(
                    f"{paths[use]} is over the limit of {format_bytes(MAX_DATA_BYTES)}. Use fewer examples."
                )
        sources = {use: {"name": printable(paths[use].name), "size_bytes": sizes[use]} for use in files}
        node, progress = stack.enter_context(client.connect(state)), stack.enter_context(showing_progress())

        def pieces(use: str) -> Iterator[bytes]:
            for done_bytes in range(0, sizes[use], _PIECE_BYTES):
                if sizes[use] > _PIECE_BYTES:
                    progress(f"Sending {paths[use].name}", done_bytes, sizes[use])
                yield files[use].read(min(_PIECE_BYTES, sizes[use] - done_bytes))

        body = itertools.chain([f"{json.dumps(order | {'sources': sources})}\n".encode()], *map(pieces, files))
        return dict(client.checked(node.post("/control/jobs", content=body)).json())


@contextlib.contextmanager
def _opened(state: StateFolder, path: Path) -> Iterator[IO[bytes]]:
    """A pipe is read first, since its size must be known."""
    with expanded(path).open("rb") as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            yield file
            return
        volume.require(state.root)
        with tempfile.TemporaryFile(dir=state.store) as copy:
            while copy.tell() <= MAX_DATA_BYTES and (piece := file.read(_PIECE_BYTES)):
                copy.write(piece)
            copy.seek(0)
            yield copy


def _follow(state: StateFolder, job: View, *, detach: bool = False) -> None:
    """Until it stops. Only a job that has made its model is a success."""
    try:
        with showing_progress(in_bytes=False, words=lambda: _in_words(job)) as progress:
            for news in _news(state, job["id"]):
                job = news
                for message in job["messages"]:
                    say(message)
                if job["status"] not in _ACTIVE or (detach and job["status"] != "validating_files"):
                    break
                if activity := job["activity"]:
                    progress(activity["label"], activity["done"], activity["total"])
                elif job["step"]:
                    progress(f"Training {job['name']}", job["step"], job["total_steps"])
    except KeyboardInterrupt:
        say(f"The job carries on. `baton jobs follow {job['name']}` shows it, and `baton jobs cancel` stops it.")
        raise
    if job["status"] not in (*_ACTIVE, "succeeded"):
        raise BatonError("\n".join([job["error"] or f"The job is {job['status']}.", *_ways_on(job)]))
    if not detach:
        say(f"After {job['step']:,} steps: {_losses(job)}.")
    print(job["id"] if detach else job["name"])


def _news(state: StateFolder, job_id: str) -> Iterator[View]:
    after, lost_s = 0, None
    while True:
        try:
            with client.connect(state) as node:
                while True:
                    query = {"job": job_id, "after": str(after)}
                    news = client.checked(node.get("/control/jobs/follow", params=query, timeout=client.QUICK_S)).json()
                    after, lost_s = news["after"], None
                    yield news
                    time.sleep(_LOOK_S)
        except BatonError as error:
            if lost_s is None:
                lost_s = time.monotonic()
                say(f"{error} Waiting for up to {_PATIENCE_S:g} s.")
            elif time.monotonic() - lost_s > _PATIENCE_S:
                raise BatonError(f"{error} `baton jobs follow {job_id}` shows the job again.") from None
            time.sleep(_LOOK_S)


def _ways_on(job: View) -> list[str]:
    step = job["checkpoint_step"]
    ways = {
        f"`baton jobs resume {job['id']}` goes on after step {step or 0:,}.": job["can_resume"],
        f"`baton jobs keep {job['id']}` makes a model of the checkpoint of step {step or 0:,}.": step,
    }
    return [way for way, is_open in ways.items() if is_open]


def _in_words(job: View) -> str:
    if job["activity"] or not job["step"]:
        return ""
    left = "" if job["left_s"] is None else f", {_duration(job['left_s'])} left"
    return f"step {job['step']:,}/{job['total_steps']:,}, {_losses(job)}{left}"


def _losses(job: View) -> str:
    validation = "" if job["valid_loss"] is None else f", validation {job['valid_loss']:.3f}"
    return f"loss {job['train_loss']:.3f}{validation}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@jobs.callback(invoke_without_command=True)
def show(context: typer.Context, as_json: AsJson = False) -> None:
    """List the fine-tuning jobs, newest first, or act on one."""
    if context.invoked_subcommand:
        return
    report = client.ask(StateFolder.locate(), "jobs")
    if as_json:
        print(json.dumps(report, indent=2))
    elif report["jobs"]:
        rows = [[job["id"], job["name"], job["model"], job["status"], _remark(job)] for job in report["jobs"]]
        print(printable("\n".join(columns([["ID", "NAME", "MODEL", "STATUS", "PROGRESS"], *rows]))))
    else:
        say("There are no jobs. `baton train MODEL DATA --name NAME` starts one.")


def _remark(job: View) -> str:
    words = job["error"] or (job["activity"] or {}).get("label") or _in_words(job)
    return words.partition("\n")[0]


@jobs.command()
def follow(job: JobName) -> None:
    """Show a job's events and its progress, until it stops."""
    _follow(StateFolder.locate(), _order("get", job))


@jobs.command()
def pause(job: JobName) -> None:
    """Save a checkpoint of a job, stop it, and free its memory."""
    _report(_order("pause", job))


@jobs.command()
def resume(job: JobName, detach: Detach = False) -> None:
    """Go on with a paused or a failed job, from its last checkpoint."""
    _follow(StateFolder.locate(), _order("resume", job), detach=detach)


@jobs.command()
def cancel(job: JobName) -> None:
    """End a job for good, and delete its examples."""
    _report(_order("cancel", job))


@jobs.command()
def keep(
    job: JobName,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Default: NAME-step-N.")] = None,
) -> None:
    """Store the last checkpoint of a job that has stopped as a model, and print its name."""
    with showing_progress() as progress:
        progress("Making a model of the checkpoint", 0, 0)
        kept = _order("keep", job, **({} if name is None else {"name": names.checked(name)}))
    print(kept["stored_as"])


@jobs.command()
def delete(job: JobName) -> None:
    """Delete a job that has stopped, with its examples and its checkpoint. A model that it made stays."""
    print(f"{_order('delete', job)['id']} is deleted.")


def _order(verb: str, job: str, **more: str) -> View:
    with client.connect(StateFolder.locate()) as node:
        return dict(client.checked(node.post(f"/control/jobs/{verb}", params={"job": printable(job), **more})).json())


def _report(job: View) -> None:
    print(f"{job['id']} {'is' if job['status'] in ('paused', 'cancelled') else 'has'} {job['status']}.")
    for way in _ways_on(job):
        say(way)
