"""Finds a model's safetensors files and where each tensor lies in them, from their headers alone."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from baton_worker.engine.backend import ModelError
from baton_worker.reference.files import COPY_AGAIN, is_there, opened, read_json

INDEX_FILE = "model.safetensors.index.json"
SUFFIX = ".safetensors"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    path: Path
    dtype: str  # as safetensors spells it: "BF16"
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    size_bytes: int


@dataclass(frozen=True)
class Checkpoint:
    files: tuple[str, ...]
    tensors: dict[str, StoredTensor]


def read_checkpoint(folder: Path, chosen: str | None = None) -> Checkpoint:
    """`chosen` is a weights file that the user pointed at. It stands for all the shards if it is one of them."""
    single = chosen or _single_file(folder)
    if (chosen or not single) and is_there(folder / INDEX_FILE):
        homes = _read_index(folder)
        shards = sorted(set(homes.values()))
        if not chosen or chosen in shards:
            stored = (tensor for shard in shards for tensor in _read_header(folder / shard))
            indexed = {each.name: each for each in stored if homes.get(each.name, each.path.name) == each.path.name}
            return Checkpoint((INDEX_FILE, *shards), indexed)
    if not single:
        raise _no_weights(folder)
    return Checkpoint((single,), {tensor.name: tensor for tensor in _read_header(folder / single)})


def _names(folder: Path, *suffixes: str) -> list[str]:
    # macOS leaves a hidden "._" twin beside each file that it copies.
    return sorted(path.name for path in folder.glob("[!.]*") if path.suffix.lower() in suffixes)


def _single_file(folder: Path) -> str | None:
    """As in transformers, a file with the usual name comes before an index."""
    names = _names(folder, SUFFIX)
    if "model.safetensors" in names:
        return "model.safetensors"
    alone = len(names) == 1 and "-of-" not in names[0] and not (folder / INDEX_FILE).exists()
    return names[0] if alone else None


def _no_weights(folder: Path) -> ModelError:
    if names := _names(folder, SUFFIX):
        return ModelError(f"{INDEX_FILE} is missing, so it is unknown what belongs with {names[0]}. {COPY_AGAIN}")
    if names := _names(folder, *_PICKLE_SUFFIXES):
        return ModelError(
            f"{folder} has only pickle weights ({names[0]}), which can run code when read, so Baton never opens them. "
            "Use a safetensors or GGUF copy of the model."
        )
    return ModelError(f"{folder} holds no {SUFFIX} file. {COPY_AGAIN}")


def _read_index(folder: Path) -> dict[str, str]:
    homes = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(homes, dict) or not homes:
        raise ModelError(f"{INDEX_FILE} has no weight_map. {COPY_AGAIN}")
    for shard in homes.values():
        if not isinstance(shard, str) or "/" in shard or not shard.isprintable() or not shard.endswith(SUFFIX):
            raise ModelError(
                f"{INDEX_FILE} names {shard!r}, which is not a safetensors file in the model's own folder. {COPY_AGAIN}"
            )
    return homes


def _read_header(path: Path) -> list[StoredTensor]:
    with opened(path) as file:
        try:
            # The library checks that shapes, offsets and the file's length agree, but does not tell the offsets.
            with safe_open(path, "numpy"):
                pass
        except SafetensorError as error:
            raise ModelError(
                f"{path.name} is truncated or corrupt ({path.stat().st_size:,} bytes; {error}). {COPY_AGAIN}"
            ) from error
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_offset = file.tell()
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors.append(
            StoredTensor(name, path, entry["dtype"], tuple(entry["shape"]), data_offset + begin, end - begin)
        )
    return tensors
