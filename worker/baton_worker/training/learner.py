"""What the service asks of a slice that trains. It is apart from the slice so that a GGUF never costs torch."""

from pathlib import Path
from typing import Protocol, runtime_checkable

from baton_contract.worker_pb2 import TrainingStep


@runtime_checkable
class Learner(Protocol):
    """Only one thread ever calls it, the one that loaded it."""

    compute: str  # see LoadReply
    vocabulary_size: int
    tied_values: int  # of an embedding that is trained, and is the head of another slice

    def run(self, step: TrainingStep) -> TrainingStep:
        """Do this slice's part, and give what goes to its neighbour. `step` may be changed."""

    def take_back(self, step: TrainingStep) -> None:
        """First slice: something that it started has come back."""

    def reset(self) -> None:
        """Forget the Train that is under way."""

    def save(self, folder: Path) -> None:
        """Raises ModelError if it cannot write."""

    def restore(self, folder: Path | None) -> None:
        """Raises ModelError if the checkpoint is not one of this training."""
