"""What a worker is told to load."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from baton_agent.cache_type import CacheType
from baton_agent.coordinator.listings import SliceTask
from baton_agent.node import resources
from baton_contract.worker_pb2 import Format, LoadRequest, Training


@dataclass(frozen=True)
class Assignment:
    """The slice that a worker is to run."""

    deployment: str
    node: str | None  # this node's name, if there are others to tell it from
    load: LoadRequest
    cards: Sequence[str]
    weights_bytes: int


def assignment(task: SliceTask, path: Path, draft_path: Path | None, node: str | None) -> Assignment:
    part = task.part

    def request(folder: Path, layers: range, count: int, card_layers: Sequence[int], context: int) -> LoadRequest:
        return LoadRequest(
            path=str(folder),
            format=Format.ValueType(task.cargo.format),
            first_layer=layers.start,
            end_layer=layers.stop,
            layer_count=count,
            card_layers=card_layers,
            context_tokens=context,
            parallel=task.capacity.parallel,
            cache_tokens=task.capacity.cache_tokens,
            threads=resources.usable_cores(Path("/"), os.sched_getaffinity(0)),
        )

    load = request(path, part.layers, task.layer_count, part.card_layers, task.capacity.context_tokens)
    load.speculation = task.cargo.wishes.speculation
    load.quantised_cache = task.cargo.wishes.cache == CacheType.Q8_0
    if training := task.cargo.training:
        load.training.CopyFrom(Training(rank=training.rank, seed=training.seed))
    if draft_path and (draft := task.cargo.draft):
        # Its memory was planned on the device of the first layer.
        card_layers = [] if part.cpu_layers else [draft.layer_count]
        context_tokens = min(load.context_tokens, draft.max_context_tokens)
        load.draft.CopyFrom(
            request(draft_path, range(draft.layer_count), draft.layer_count, card_layers, context_tokens)
        )
    return Assignment(task.cargo.name, node, load, part.cards, part.total.weights_bytes)
