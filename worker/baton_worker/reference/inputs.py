"""What the fused program takes in: embedded tokens, and rotations.

They are looked up with numpy. A step's weights flush the processor's caches, after which each call of torch costs tens
of microseconds, and a small model's whole step takes only thousands.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, PAGE_TOKENS
from baton_worker.engine.backend import Floats
from baton_worker.reference.anatomy import Unforeseen
from baton_worker.reference.kernels.attention import PagedRow

type Rotation = tuple[Tensor, Tensor]  # cosines and sines, each [1, tokens, width]

# Enough for every row of a step to find its own.
KEPT_ROTARY_PAGES = MAX_STEP_TOKENS


class Embedding:
    def __init__(self, weight: Tensor, scale: float) -> None:
        # numpy has no bfloat16, which is the upper half of a float32.
        self._bfloat16 = weight.dtype == torch.bfloat16
        self._table = (weight.view(torch.uint16) if self._bfloat16 else weight).detach().numpy()
        self._scale = np.float32(scale)

    def look_up(self, tokens: Sequence[int]) -> Floats:
        rows = self._table[list(tokens)]
        floats: Floats = (rows.astype(np.uint32) << 16).view(np.float32) if self._bfloat16 else rows.astype(np.float32)
        return floats * self._scale


class RotaryPages:
    """Asks the model's rotary module for a page of positions at a time, and keeps the latest answers.

    `compute` takes positions as [1, tokens], and gives each layer's rotation. Layers that share one get one object.
    """

    def __init__(self, compute: Callable[[Tensor], Sequence[Rotation | None]], max_context_tokens: int) -> None:
        self._compute, self._last_position = compute, max_context_tokens - 1
        self._page = lru_cache(KEPT_ROTARY_PAGES)(self._compute_page)
        by_layer = self._rotations(0)
        distinct = list({id(each): None for each in by_layer})
        self._kinds = [distinct.index(id(each)) for each in by_layer]
        # [kinds, cosines and sines, tokens, width]
        self._tables = np.empty((len(distinct), 2, MAX_STEP_TOKENS, by_layer[0][0].shape[-1]), np.float32)

    def tables(self, layer: int) -> Floats:
        """Where `fill` puts a layer's cosines and sines."""
        tables: Floats = self._tables[self._kinds[layer]]
        return tables

    def fill(self, rows: Sequence[PagedRow]) -> None:
        token = 0
        for row in rows:
            for page in range(row.start // PAGE_TOKENS, -(-(row.start + row.count) // PAGE_TOKENS)):
                first = row.start - page * PAGE_TOKENS
                part = self._page(page)[:, :, max(0, first) : first + row.count]
                self._tables[:, :, token : token + part.shape[2]] = part
                token += part.shape[2]

    def _rotations(self, page: int) -> list[Rotation]:
        # Some modules would change all their frequencies on seeing a position beyond the context.
        positions = (page * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).clamp(max=self._last_position)
        rotations = self._compute(positions[None])
        if not all(rotations) or len({each[0].shape for each in rotations if each}) > 1:
            raise Unforeseen("layers that are not all rotated alike")
        return [each for each in rotations if each]

    def _compute_page(self, page: int) -> Floats:
        by_kind = dict(zip(self._kinds, self._rotations(page), strict=True))
        return np.array([[table.numpy()[0] for table in rotation] for rotation in by_kind.values()])
