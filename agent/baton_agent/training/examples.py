"""A job's prepared examples, read from disk a batch at a time."""

import itertools
import json
from array import array
from collections.abc import Iterator, Sequence

from baton_agent.training import schedule
from baton_agent.training.folder import JobFolder
from baton_agent.training.record import JobError, Recipe, Use
from baton_contract.examples import Prepared
from baton_contract.worker_pb2 import Example

_VALIDATION_BATCH = 32


class _File:
    def __init__(self, folder: JobFolder, use: Use) -> None:
        self._path = folder.tokens(use)
        sizes = Prepared(**json.loads(folder.index(use).read_bytes())).sizes
        self._starts = array("Q", itertools.accumulate(sizes, initial=0))
        self.count = len(sizes)
        if self._path.stat().st_size != self._starts[-1]:
            raise JobError("damaged", f"{self._path} has changed since it was written. Start the job anew.", final=True)

    def read(self, numbers: Sequence[int]) -> list[Example]:
        examples = []
        with self._path.open("rb", buffering=0) as file:
            for number in numbers:
                start = file.seek(self._starts[number])
                examples.append(Example.FromString(file.read(self._starts[number + 1] - start)))
        return examples


class Examples:
    """Its methods block, and so does making it."""

    def __init__(self, folder: JobFolder, recipe: Recipe) -> None:
        self._recipe = recipe
        self._training = self._validation = _File(folder, "training")
        self._trained, self._validating = schedule.split(self._training.count, recipe.held_out, recipe.seed)
        if folder.index("validation").exists():
            self._validation = _File(folder, "validation")
            self._validating = range(self._validation.count)
        self._epoch: int | None = None
        self._order: Sequence[int] = ()

    def batch(self, step: int) -> list[Example]:
        epoch, place = schedule.batch_place(self._recipe, step)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, schedule.epoch_order(self._trained, self._recipe.seed, epoch)
        return self._training.read(self._order[place])

    def validation(self) -> Iterator[list[Example]]:
        return map(self._validation.read, itertools.batched(self._validating, _VALIDATION_BATCH))
