"""What one slice does with each of a Train's frames."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from baton_contract.worker_pb2 import MicroBatch, TiedValues, TrainingStep
from baton_worker.reference.skeleton import Skeleton
from baton_worker.training.optimiser import Optimiser
from baton_worker.training.passes import Passes
from baton_worker.training.service import TIED_PIECE_VALUES


class TrainingSlice:
    """A `Learner`. `tied` is its copy of a trained matrix that is both the embedding and another slice's head."""

    def __init__(
        self,
        model: Skeleton,
        layers: range,
        device: torch.device,
        passes: Passes,
        optimiser: Optimiser,
        tied: Tensor | None,
        compute: str,
    ) -> None:
        self.compute = compute
        self.vocabulary_size: int = model.settings.config.vocab_size
        self.tied_values = 0 if tied is None else tied.numel()
        self._width, self._device = model.settings.config.hidden_size, device
        self._first, self._last = layers.start == 0, layers.stop == len(model.layers)
        self._passes, self._optimiser, self._tied = passes, optimiser, tied
        self._loss_sum = 0.0
        # A Restore can overtake the frames of an abandoned Train, which must then change nothing.
        self._begun = False

    def run(self, step: TrainingStep) -> TrainingStep:
        match step.WhichOneof("kind"):
            case "begin":
                self.reset()
                self._begun = True
            case "micro_batch":
                return self._run_batch(step.micro_batch)
            case "gradient":
                return _gradient(self._passes.backwards(self._hidden(step.gradient)))
            case "tally":
                step.tally.loss_sum += self._loss_sum
                step.tally.squared_gradient_sum += self._optimiser.squared_gradient_sum()
                step.tally.steps.append(self._optimiser.steps)
            case "update" if self._begun:
                self._optimiser.step(step.update.learning_rate, step.update.scale)
            case "tied_gradient" if self._tied is not None and self._last:
                step.tied_gradient.values = _bytes(_piece(self._tied.grad, step.tied_gradient))
            case "tied_weights" if self._tied is not None and self._first:
                step.tied_weights.values = _bytes(_piece(self._tied, step.tied_weights))
            case "tied_weights" if self._tied is not None:
                if self._begun:
                    _piece(self._tied, step.tied_weights).copy_(self._floats(step.tied_weights.values))
                step.tied_weights.values = b""
        return step

    def take_back(self, step: TrainingStep) -> None:
        if step.HasField("gradient"):
            self._passes.backwards(self._hidden(step.gradient))
        elif step.HasField("tied_gradient") and self._tied is not None:
            _piece(self._tied.grad, step.tied_gradient).add_(self._floats(step.tied_gradient.values))

    def reset(self) -> None:
        self._passes.forget()
        self._optimiser.drop_gradients()
        self._loss_sum, self._begun = 0.0, False

    def save(self, folder: Path) -> None:
        self._optimiser.save(folder)

    def restore(self, folder: Path | None) -> None:
        self._begun = False
        self._optimiser.drop_gradients()
        if folder:
            self._optimiser.load(folder)
        else:
            self._optimiser.begin()

    def _run_batch(self, batch: MicroBatch) -> TrainingStep:
        examples, weight = batch.examples, batch.loss_weight
        y = self._passes.forwards(examples, None if self._first else self._hidden(batch.hidden), learning=bool(weight))
        if not self._last:
            return TrainingStep(micro_batch=MicroBatch(examples=examples, hidden=_bytes(y), loss_weight=weight))
        loss_sum, gradient = self._passes.loss(examples, y, weight)
        self._loss_sum += loss_sum
        if weight:
            passed = self._passes.backwards(gradient)
            if not self._first:
                return _gradient(passed)
        return TrainingStep(micro_batch=MicroBatch())

    def _floats(self, payload: bytes) -> Tensor:
        return torch.tensor(np.frombuffer(payload, "<f4"), device=self._device)

    def _hidden(self, payload: bytes) -> Tensor:
        return self._floats(payload).view(1, -1, self._width)


def _bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def _gradient(gradient: Tensor | None) -> TrainingStep:
    assert gradient is not None, "only the first slice's input has none"
    return TrainingStep(gradient=_bytes(gradient))


def _piece(matrix: Tensor | None, piece: TiedValues) -> Tensor:
    assert matrix is not None
    return matrix.detach().view(-1)[piece.start : piece.start + TIED_PIECE_VALUES]
