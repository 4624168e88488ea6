"""What the coordinator does itself for a job: it prepares the examples, and makes a model of a checkpoint."""

import asyncio
import json
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from baton_agent.coordinator.census import find_model
from baton_agent.durable import replace_file, sync
from baton_agent.errors import BatonError
from baton_agent.membership.driver import Cluster
from baton_agent.models.files import Meter, Progress, sha256_of, writing_to
from baton_agent.models.importing import store_trained
from baton_agent.models.library import Library
from baton_agent.models.record import Base
from baton_agent.models.store import Store
from baton_agent.node.folder import StateFolder
from baton_agent.node.inventory import Model
from baton_agent.node.jobs import Job, JobRefused, run_job
from baton_agent.training import schedule
from baton_agent.training.checkpoints import require_intact
from baton_agent.training.logbook import Logbook
from baton_agent.training.record import Checkpoint, JobError, Recipe, Use
from baton_agent.training.scratch import in_thread
from baton_agent.waiting import race
from baton_contract.examples import DEFAULT_MAX_TOKENS, Preparation, Prepared
from baton_contract.training import Finishing

# For a node that is away, or for memory. The jobs behind wait as long.
PATIENCE_S = 1800.0
_LOOK_S = 1.0
_STALL_S = 600.0
_MEMORY_BYTES = 4_000_000_000


class Chores:
    def __init__(self, cluster: Cluster, state: StateFolder, library: Library) -> None:
        self._cluster, self._state, self._library = cluster, state, library

    async def base(self, book: Logbook) -> Model:
        """The same files as ever, as they are described now: an upgrade may have cut them into other pieces."""
        known = book.folder.model()
        try:
            return await find_model(self._cluster, known.name, known)
        except BatonError:
            return known

    async def prepare(self, book: Logbook) -> None:
        """Checks and tokenises the whole of the data, and gives the job its recipe."""
        book.show("Finding the model")
        order, folder, model = book.job.order, book.folder, await self.base(book)
        base = await self._obtain(book, model, range(1))
        max_tokens = order.options.max_tokens or min(DEFAULT_MAX_TOKENS, model.manifest.max_context_tokens)

        def tokenise(use: Use, progress: Progress, unwanted: threading.Event) -> Prepared:
            name = order.sources[use].name
            request = Preparation(str(base), str(folder.data(use)), name, str(folder.tokens(use)), max_tokens)
            progress(f"Checking {name}", 0, 0)
            job = Job(["prepare"], f"checks {name}", _MEMORY_BYTES, _STALL_S, json.dumps(asdict(request)).encode())
            try:
                result = run_job(self._state, job, progress, unwanted)
            except JobRefused as refusal:
                raise JobError(f"invalid_{use}_file", str(refusal), f"{use}_file") from None
            except BatonError as failure:
                raise JobError("server_error", str(failure), f"{use}_file") from None
            with writing_to(folder.path):
                sync(folder.tokens(use))
                replace_file(folder.index(use), result)
            return Prepared(**json.loads(result))

        def work(progress: Progress, unwanted: threading.Event) -> tuple[dict[Use, Prepared], Recipe]:
            files = {use: tokenise(use, progress, unwanted) for use in order.sources}
            validation = files["validation"].tokens if "validation" in files else []
            return files, schedule.make_recipe(order.options, files["training"].tokens, validation)

        files, recipe = await _showing(book, work)
        book.change(recipe=recipe)
        for use, prepared in files.items():
            folder.data(use).unlink()
            book.say(
                f"{order.sources[use].name} is {prepared.form}: {len(prepared.tokens):,} examples and "
                f"{sum(prepared.tokens):,} tokens, of which {sum(prepared.counted_tokens):,} count towards the loss."
            )
            for note in prepared.notes:
                book.say(note, "warn")
        book.say(_in_words(recipe))

    async def store(self, book: Logbook, checkpoint: Checkpoint, name: str) -> None:
        """After a kill it can be done again, since the same checkpoint gives the same files."""
        model, rank, source = await self.base(book), book.recipe.rank, book.folder.place_of(checkpoint)
        manifest = model.manifest
        layer_count = len(manifest.cpu.layer_bytes)
        base = "" if rank else await self._obtain(book, model, range(layer_count))

        def work(progress: Progress, unwanted: threading.Event) -> None:
            paths = [source / file for file in checkpoint.checksums]
            sizes = [path.stat().st_size for path in paths if path.is_file()]
            meter = Meter(progress, "Checking the checkpoint", sum(sizes))
            for path in paths:
                require_intact(path, path.is_file() and sha256_of(path, meter), checkpoint.checksums)
            with book.folder.working() as output:
                request = Finishing(str(source), layer_count, str(base), list(manifest.files), model.name, str(output))
                memory_bytes = _MEMORY_BYTES + (sum(sizes) if rank else 2 * max(sizes))
                job = Job(["finish"], f"writes {name}", memory_bytes, _STALL_S, json.dumps(asdict(request)).encode())
                progress(f"Writing {name}", 0, 0)
                run_job(self._state, job, progress, unwanted)
                adapted = Base(name=model.name, content=model.content) if rank else None
                store_trained(Store(self._state.models), output, name, base=adapted, progress=progress)

        await _showing(book, work)
        book.change(stored=checkpoint, stored_as=name)

    async def _obtain(self, book: Logbook, model: Model, layers: range) -> Path:
        sources, library = self._cluster.present_others, self._library

        async def give_up() -> Path:
            since_s = time.monotonic()
            while True:
                await asyncio.sleep(_LOOK_S)
                if (reason := library.waiting_for(model.digest, layers)) is None:
                    since_s = time.monotonic()
                elif time.monotonic() - since_s > PATIENCE_S:
                    raise out_of_patience(reason)
                else:
                    book.show(f"Waiting for {model.name}: {reason}")

        copying = library.obtain(model.digest, layers, sources, lambda *done: book.show(f"Copying {model.name}", *done))
        return await race(copying, give_up())


def out_of_patience(reason: str) -> JobError:
    return JobError("unavailable", f"The job waited for {PATIENCE_S / 60:g} minutes. {reason.rstrip('.')}.")


async def _showing[T](book: Logbook, work: Callable[[Progress, threading.Event], T]) -> T:
    """In a thread, which stops at its next report once this is cancelled."""

    def heeding(unwanted: threading.Event) -> T:
        def progress(label: str, done: int, total: int) -> None:
            if unwanted.is_set():
                raise BatonError("The work was cancelled.")
            book.show(label, done, total)

        return work(progress, unwanted)

    return await in_thread(heeding)


def _in_words(recipe: Recipe) -> str:
    what = f"An adapter of rank {recipe.rank}" if recipe.rank else "Every weight"
    held_out = f" {recipe.held_out:,} examples are held out, to validate." if recipe.held_out else ""
    return (
        f"{what} is trained for {recipe.steps:,} steps: --epochs {recipe.epochs} --batch-size {recipe.batch_size} "
        f"--learning-rate {recipe.learning_rate:g} --seed {recipe.seed}.{held_out}"
    )
