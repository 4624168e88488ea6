"""A model's parameters as they lie on disk, matched to their names by transformers' own rules, and read on demand."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from baton_worker.engine.backend import ModelError
from baton_worker.reference.checkpoint import StoredTensor, read_checkpoint

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True)
class Whole:
    """A parameter that is one tensor of a file."""

    stored: StoredTensor

    def rows(self, first: int = 0, end: int | None = None) -> Tensor:
        """In float32. They are read and not mapped, so that nothing of them stays once they are dropped."""
        height, *rest = self.stored.shape
        dtype = _DTYPES[self.stored.dtype]
        values = torch.empty((min(height, height if end is None else end) - first, *rest), dtype=dtype)
        with self.stored.path.open("rb") as file:
            file.seek(self.stored.offset + first * math.prod(rest) * dtype.itemsize)
            if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise ModelError(f"{self.stored.path} was cut short while it was being read. Import the model again.")
        return values.float()

    def __getitem__(self, index: int | Tensor) -> Tensor:
        return self.rows(int(index), int(index) + 1)[0]


@dataclass(frozen=True)
class Fused:
    """A parameter that transformers stacks from each expert's tensors. Here it is given one expert's at a time."""

    converter: WeightConverter
    sources: dict[str, list[Whole]]  # By the converter's pattern, in the order of the experts.

    def __getitem__(self, expert: int | Tensor) -> Tensor:
        tensors: Any = {pattern: [stored[int(expert)].rows()] for pattern, stored in self.sources.items()}
        patterns = {name: getattr(self.converter, name) for name in ("source_patterns", "target_patterns")}
        for operation in self.converter.operations:
            tensors = operation.convert(tensors, **patterns)
        [stack] = tensors.values()
        matrix: Tensor = stack[0]
        return matrix


def find_parameters(model: Any, folder: Path) -> dict[str, Whole | Fused]:
    """One for each name in the model's state, as `from_pretrained` would choose it."""
    wanted, rules = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    tensors = read_checkpoint(folder).tensors
    found: dict[str, Whole | Fused] = {}
    for key in sorted(tensors, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, wanted)
        if pattern is None:
            found[name] = Whole(tensors[key])
        elif isinstance(fused := found.setdefault(name, Fused(by_pattern[pattern], {})), Fused):
            fused.sources.setdefault(pattern, []).append(Whole(tensors[key]))
    # Either of a tied pair stands in for the other, and a file that has both is not tied.
    for pair in model.all_tied_weights_keys.items():
        for name, twin in (pair, pair[::-1]):
            if twin in found:
                found.setdefault(name, found[twin])
    if missing := sorted(wanted.keys() - found.keys()):
        raise ModelError(f"transformers finds no tensor for {missing[0]} in {folder}, so it cannot run the model.")
    return {name: found[name] for name in wanted}
