"""How a checkpoint's files are laid out, and the writing of a safetensors file a piece at a time."""

import json
import math
import os
from collections.abc import Buffer, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import safe_open

from baton_worker.engine.backend import ModelError
from baton_worker.reference.checkpoint import StoredTensor, read_checkpoint

FORMAT = 1
# A trained weight is there under its own name, and AdamW's moments under these and that name.
MOMENT_PREFIXES = ("adamw.mean.", "adamw.mean_square.")
ADAPTER_PREFIX = "base_model.model."
ALPHA_PER_RANK = 2
CHUNK_BYTES = 8 << 20


@dataclass(frozen=True)
class Stamp:
    """In every file of a checkpoint, and the same in all."""

    rank: int
    seed: int
    steps: int
    transposed: bool  # whether the base keeps its matrices as [in, out]

    def metadata(self) -> dict[str, str]:
        return {"baton_format": str(FORMAT), "baton_stamp": json.dumps(asdict(self))}


def read_files(folder: Path, names: list[str]) -> tuple[Stamp, list[dict[str, StoredTensor]]]:
    """The headers of some of a checkpoint's files."""
    stamps, tensors = set(), []
    for name in names:
        if not (folder / name).is_file():
            raise ModelError(f"The checkpoint {folder} has no {name}.")
        try:
            tensors.append(read_checkpoint(folder, name).tensors)
        except ModelError as error:
            raise ModelError(f"The checkpoint's file {folder / name} is damaged ({error.__cause__}).") from error
        with safe_open(folder / name, "numpy") as file:
            metadata = file.metadata() or {}
        if (found := metadata.get("baton_format")) != str(FORMAT):
            raise ModelError(
                f"The checkpoint's file {folder / name} has the format {found}, and this release reads {FORMAT}. "
                "Resume with the release that wrote it, or train again."
            )
        stamps.add(Stamp(**json.loads(metadata["baton_stamp"])))
    if len(stamps) > 1:
        raise ModelError(f"The files in {folder} are not all of one checkpoint.")
    return stamps.pop(), tensors


def write_floats(
    path: Path, shapes: Mapping[str, tuple[int, ...]], chunks: Iterable[Buffer], metadata: Mapping[str, str]
) -> None:
    """`chunks` are the float32 values of all the tensors, in order. The library's writer needs them all at once."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for chunk in chunks:
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
