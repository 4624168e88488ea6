"""What a slice reads of a model's files. The manifest and the load both ask here, so they cannot disagree."""

from pathlib import Path

from baton_contract.worker_pb2 import Part
from baton_worker.holes import joined
from baton_worker.reference.checkpoint import SUFFIX, Checkpoint
from baton_worker.reference.files import opened
from baton_worker.reference.settings import CONFIG_FILE
from baton_worker.reference.skeleton import Place, Skeleton
from baton_worker.reference.tokenizer import tokenizer_files


def own_places(model: Skeleton, layers: range) -> list[Place]:
    return [
        *(model.embedding_places if layers.start == 0 else ()),
        *(place for index in layers for place in model.layer_places[index]),
        *(model.head_places if layers.stop == len(model.layers) else ()),
    ]


def own_part(folder: Path, model: Skeleton, layers: range) -> Part:
    tensors = {place.stored for place in own_places(model, layers)}
    bounds = [(each.path.name, each.offset, each.offset + each.size_bytes) for each in tensors]
    if layers.start == 0:
        bounds += [(name, 0, (folder / name).stat().st_size) for name in tokenizer_files(folder)]
    return joined(bounds)


def common_part(folder: Path, checkpoint: Checkpoint) -> Part:
    """Every slice builds the whole skeleton, from the config, the index and the header of every weights file."""
    return joined((name, 0, _preamble_bytes(folder / name)) for name in (CONFIG_FILE, *checkpoint.files))


def _preamble_bytes(path: Path) -> int:
    if path.suffix.lower() != SUFFIX:
        return path.stat().st_size
    with opened(path) as file:
        return 8 + int.from_bytes(file.read(8), "little")
