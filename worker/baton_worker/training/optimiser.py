"""AdamW over a slice's trainable weights, and the checkpoints that hold both."""

from collections.abc import Buffer, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from baton_contract.training import checkpoint_files
from baton_worker.engine.backend import ModelError, Progress
from baton_worker.reference.weights import WeightReader
from baton_worker.training import layout
from baton_worker.training.trainable import Trainable


class Optimiser:
    def __init__(
        self, trainables: list[Trainable], layers: range, layer_count: int, stamp: layout.Stamp, progress: Progress
    ) -> None:
        self.steps = 0
        self._trainables, self._stamp, self._progress = trainables, stamp, progress
        self._files = dict(zip(layers, checkpoint_files(layers, layer_count), strict=True))
        self._moments = {
            each: (torch.zeros_like(each.gradient), torch.zeros_like(each.gradient))
            for each in self._ticking(trainables)
            if not each.follows
        }

    def drop_gradients(self) -> None:
        for each in self._ticking(self._trainables):
            each.gradient.zero_()

    def squared_gradient_sum(self) -> float:
        # A row at a time, since one float32 sum of a whole matrix loses digits.
        rows = (torch.linalg.vector_norm(each.gradient, dim=-1) for each in self._ticking(self._moments))
        return float(sum(norms.double().square().sum() for norms in rows))

    @torch.no_grad()
    def step(self, learning_rate: float, scale: float) -> None:
        for each in self._ticking(self._moments):
            mean, mean_square = self._moments[each]
            taken = torch.tensor(float(self.steps), device=mean.device)
            adamw(
                [each.weight], [each.gradient.mul_(scale)], [mean], [mean_square], [], [taken],
                lr=learning_rate, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.01,  # torch's own defaults
                fused=True, amsgrad=False, maximize=False,
            )  # fmt: skip
        self.steps += 1

    def begin(self) -> None:
        for each in self._ticking(self._trainables):
            each.begin(each.weight.detach())
            for moment in self._moments.get(each, ()):
                moment.zero_()
        self.steps = 0

    def save(self, folder: Path) -> None:
        metadata = replace(self._stamp, steps=self.steps).metadata()
        for layer, name in self._files.items():
            tensors = self._tensors(layer)
            shapes = {key: tuple(tensor.shape) for key, tensor in tensors.items()}
            try:
                layout.write_floats(folder / name, shapes, self._chunks(tensors.values()), metadata)
            except OSError as error:
                raise ModelError(f"The checkpoint's file {folder / name} cannot be written: {error}.") from error

    def load(self, folder: Path) -> None:
        """Every header is checked before any weight changes."""
        stamp, files = layout.read_files(folder, list(self._files.values()))
        if replace(stamp, steps=0) != self._stamp:
            raise ModelError(
                f"The checkpoint {folder} is of another training, with the rank {stamp.rank} and the seed {stamp.seed}."
            )
        copies = []
        for layer, stored in zip(self._files, files, strict=True):
            tensors = self._tensors(layer)
            if {key: each.shape for key, each in stored.items()} != {key: each.shape for key, each in tensors.items()}:
                raise ModelError(f"The checkpoint's file {folder / self._files[layer]} is of another model.")
            copies += [(stored[key], tensor) for key, tensor in tensors.items()]
        reader = WeightReader(sum(source.size_bytes for source, _ in copies), self._progress)
        for source, tensor in copies:
            reader.copy(source, tensor.view(-1))
        self.steps = stamp.steps

    def _tensors(self, layer: int) -> dict[str, Tensor]:
        tensors = {}
        for each in self._trainables:
            if each.layer == layer:
                tensors[each.name] = each.weight.detach()
                moments = zip(layout.MOMENT_PREFIXES, self._moments.get(each, ()), strict=False)
                tensors |= {prefix + each.name: moment for prefix, moment in moments}
        return tensors

    def _chunks(self, tensors: Iterable[Tensor]) -> Iterator[Buffer]:
        for tensor in tensors:
            for chunk in self._ticking(torch.split(tensor.view(-1), layout.CHUNK_BYTES // 4)):
                yield chunk.cpu().numpy().data

    def _ticking[Item](self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            yield item
            self._progress.tick()
