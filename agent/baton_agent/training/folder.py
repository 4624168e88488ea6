"""One job's files on the coordinator.

job.json                the record. The job exists once this does
model.json              the base model, as it was when the job was made
events.jsonl            only ever added to
examples/               private: the data as it came, and then its tokens
checkpoint-STEP/        a file for each layer, and checkpoint.json
"""

import contextlib
import logging
import shutil
from pathlib import Path

from baton_agent.durable import read_versioned, replace_file, sync
from baton_agent.node.folder import PRIVATE
from baton_agent.node.inventory import Model
from baton_agent.training.record import FORMAT, Checkpoint, Event, Job, Use
from baton_agent.training.scratch import discard, scratch

log = logging.getLogger(__name__)

ID_PREFIX = "ftjob-"
_CHECKPOINT = "checkpoint.json"


class JobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "job.json"
        self.examples = path / "examples"
        self._model = path / "model.json"
        self._events = path / "events.jsonl"

    def create(self, model: Model) -> None:
        self.path.parent.mkdir(PRIVATE, exist_ok=True)
        replace_file(self._model, model.encode())
        self.examples.mkdir(PRIVATE)
        self._events.touch(0o600)
        sync(self.path.parent)

    def open(self) -> Job:
        """Clears up after a kill. A damaged record raises ValueError, KeyError or TypeError."""
        job = Job.model_validate_json(read_versioned(self.record, FORMAT))
        self._discard(self._checkpoints()[:-1])
        return job

    def write(self, job: Job) -> None:
        replace_file(self.record, job.encode())

    def model(self) -> Model:
        return Model.model_validate_json(self._model.read_bytes())

    def data(self, use: Use) -> Path:
        return self.examples / f"{use}.data"

    def tokens(self, use: Use) -> Path:
        return self.examples / f"{use}.tokens"

    def index(self, use: Use) -> Path:
        return self.examples / f"{use}.json"

    def add(self, event: Event) -> None:
        """Each starts with a line end, so one that a full disk or a power cut left unfinished spoils no other."""
        try:
            with self._events.open("ab") as events:
                events.write(b"\n" + event.encode())
        except OSError as error:
            log.warning("Cannot write %s: %s.", self._events, error.strerror)

    def events(self, after: int = 0) -> list[tuple[int, Event]]:
        """Those after one, oldest first. An event's number is its place in the file."""
        found = []
        with contextlib.suppress(FileNotFoundError), self._events.open("rb") as events:
            place = events.seek(after) + len(events.readline())
            for line in events:
                with contextlib.suppress(ValueError):
                    found.append((place, Event.model_validate_json(line)))
                place += len(line)
        return found

    def working(self) -> contextlib.AbstractContextManager[Path]:
        return scratch(self.path.parent)

    def commit(self, checkpoint: Checkpoint, work: Path) -> None:
        """Makes a working folder the checkpoint. One rename does that for every slice, and then the old one goes."""
        for path in (self._events, *work.iterdir()):
            sync(path)
        replace_file(work / _CHECKPOINT, checkpoint.encode())
        older = self._checkpoints()
        work.rename(self.place_of(checkpoint))
        sync(self.path)
        self._discard(older)

    def checkpoint(self) -> Checkpoint | None:
        if not (found := self._checkpoints()):
            return None
        return Checkpoint.model_validate_json((found[-1] / _CHECKPOINT).read_bytes())

    def place_of(self, checkpoint: Checkpoint) -> Path:
        return self.path / f"checkpoint-{checkpoint.step:012}"

    def delete_examples(self) -> None:
        shutil.rmtree(self.examples, ignore_errors=True)

    def delete_checkpoint(self) -> None:
        self._discard(self._checkpoints())

    def delete(self) -> None:
        self.record.unlink(missing_ok=True)
        self.delete_examples()
        self._discard([self.path])

    def _checkpoints(self) -> list[Path]:
        return sorted(self.path.glob("checkpoint-*"))

    def _discard(self, folders: list[Path]) -> None:
        for folder in folders:
            discard(self.path.parent, folder)
