"""The loop around the layers, which transformers' own `forward` cannot run for part of a model or for packed rows."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from baton_contract.worker_pb2 import Row
from baton_worker.adapters.fitting import Updates, fit, read_update
from baton_worker.adapters.hooks import HookedAdapters
from baton_worker.adapters.reading import read_adapter
from baton_worker.engine.backend import Floats, Progress
from baton_worker.reference import anatomy
from baton_worker.reference.architectures import Positions
from baton_worker.reference.fused import FusedLayers
from baton_worker.reference.inputs import Embedding, RotaryPages, Rotation
from baton_worker.reference.kernels import machine
from baton_worker.reference.kernels.attention import StepLayout
from baton_worker.reference.paging import LayerCache, PageTables
from baton_worker.reference.skeleton import Skeleton


class Layers:
    """`layers` of a skeleton whose places for them are filled, and what the model computes before and after them."""

    def __init__(self, model: Skeleton, layers: range, device: torch.device, progress: Progress) -> None:
        self._model = model
        self._config, self._architecture = model.settings.config, model.settings.architecture
        self._layers = layers
        self._device = device
        self._progress = progress
        self._last = layers.stop == len(model.layers)

    def _integers(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self._device)

    @property
    def _embedding_scale(self) -> float:
        return self._architecture.embedding_scale(self._config) if self._architecture.embedding_scale else 1.0

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # Gemma's embedding module would round its scale to the weights' type, so only the matrix is used.
        x = torch.nn.functional.embedding(
            tokens, self._model.embedding.weight, self._model.embedding.padding_idx
        ).float()
        x *= self._embedding_scale
        if self._model.learned_positions is not None:
            x += self._model.learned_positions(positions)
        return x

    def _rotations(self, x: Tensor, positions: Tensor) -> Sequence[Rotation | None]:
        """One for each layer, computed once for each distinct table."""
        rotary = self._model.rotary
        if rotary is None:
            return [None] * len(self._layers)
        if self._architecture.positions is Positions.ROTARY_BY_LAYER_TYPE:
            kinds = self._config.layer_types[self._layers.start : self._layers.stop]
            by_kind = {kind: rotary(x, positions, kind) for kind in set(kinds)}
            return [by_kind[kind] for kind in kinds]
        return [rotary(x, positions)] * len(self._layers)

    def _rescale(self, logits: Tensor) -> Tensor:
        """It may overwrite them."""
        if self._architecture.logit_scale:
            logits *= self._architecture.logit_scale(self._config)
        if self._architecture.logit_cap and (cap := self._architecture.logit_cap(self._config)) is not None:
            logits.div_(cap).tanh_()
            # A gradient needs what tanh gave.
            return logits * cap if logits.requires_grad else logits.mul_(cap)
        return logits


class ReferenceSlice(Layers):
    """Serves the layers. The rows are packed as [1, tokens, width]."""

    def __init__(self, model: Skeleton, layers: range, pages: int, device: torch.device, progress: Progress) -> None:
        super().__init__(model, layers, device, progress)
        self._tables = PageTables(pages)
        self._caches = [LayerCache(pages, model.settings.windows[index]) for index in layers]
        self._fused: FusedLayers | None = None
        self._hooked = HookedAdapters()

    def fuse(self, target: machine.Target) -> None:
        """Run one compiled program in place of the modules, or raise Unforeseen. Call it before any step."""
        layers = [anatomy.read_layer(self._model.layers[index]) for index in self._layers]
        head = anatomy.read_head(self._model.final_norm, self._model.head) if self._last else None
        rotary = RotaryPages(partial(self._rotations, torch.zeros(0)), self._model.settings.max_context_tokens)
        embedding = Embedding(self._model.embedding.weight, self._embedding_scale) if self._layers.start == 0 else None
        self._fused = FusedLayers(target, embedding, layers, head, self._caches, rotary)

    def hold(self, adapter: str, folder: Path) -> None:
        (self._fused or self._hooked).hold(adapter, self._updates(folder))

    def drop(self, adapter: str) -> None:
        (self._fused or self._hooked).drop(adapter)

    def forward(self, rows: Sequence[Row], hidden: Floats | None) -> Floats:
        wanted, tokens = _outputs(rows), [token for row in rows for token in row.tokens]
        layout = StepLayout(self._tables.place(rows), self._device)
        owners = [adapter for row in rows for adapter in [row.adapter] * len(row.tokens)]
        if not self._fused:
            with self._hooked.applied(owners, self._device):
                return self._run_modules(tokens, hidden, layout, wanted)
        y = self._fused.run(tokens, owners, hidden, layout, wanted, self._progress)
        if self._last and (self._architecture.logit_scale or self._architecture.logit_cap):
            return self._rescale(torch.from_numpy(y)).numpy()
        return y

    @torch.inference_mode()
    def _run_modules(self, tokens: list[int], hidden: Floats | None, layout: StepLayout, wanted: list[int]) -> Floats:
        positions = self._integers([row.start + offset for row in layout.rows for offset in range(row.count)])[None]
        if self._layers.start == 0:
            x = self._embed(self._integers(tokens)[None], positions)
        else:
            x = torch.tensor(hidden, device=self._device)[None]
        for index, cache, rotation in zip(self._layers, self._caches, self._rotations(x, positions), strict=True):
            result = self._model.layers[index](
                x, attention_mask=(cache, layout), position_ids=positions, position_embeddings=rotation
            )
            x = result[0] if isinstance(result, tuple) else result
            self._progress.tick()
        return (self._logits(x[0], wanted) if self._last else x[0]).cpu().numpy()

    @torch.inference_mode()
    def fork(self, source: int, sequence: int, tokens: int) -> None:
        if part_page := self._tables.fork(source, sequence, tokens):
            for cache in self._caches:
                assert cache.store, "the source has had a step"
                cache.store.copy_page(*part_page)

    def free(self, sequence: int) -> None:
        self._tables.free(sequence)

    def _logits(self, x: Tensor, wanted: list[int]) -> Tensor:
        if not wanted:
            return x.new_empty(0, self._config.vocab_size)
        return self._rescale(self._model.head(self._model.final_norm(x[self._integers(wanted)])))

    def _updates(self, folder: Path) -> Updates:
        for module, change in fit(read_adapter(folder), self._model).items():
            if change.layer in self._layers:
                yield module, read_update(change, self._device)
                self._progress.tick()


def _outputs(rows: Sequence[Row]) -> list[int]:
    """The tokens whose logits are wanted, by their places in the step."""
    if any(row.outputs > len(row.tokens) for row in rows):
        raise ValueError("a row asks for more outputs than it has tokens")
    ends = accumulate(len(row.tokens) for row in rows)
    return [index for row, end in zip(rows, ends, strict=True) for index in range(end - row.outputs, end)]
