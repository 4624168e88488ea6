"""Completes a model's folder with stand-ins, so that the code which reads a real model can read it too.

The weights are a true header and then a hole, in a file that is only in memory. So they take no disk and no memory,
whatever the model's size and the file system.
"""

import ctypes
import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, models
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from baton_contract.worker_pb2 import Manifest
from baton_worker.engine.backend import ModelError
from baton_worker.reference import inspection
from baton_worker.reference.checkpoint import read_checkpoint
from baton_worker.reference.embedding.outline import is_embedding_model
from baton_worker.reference.files import opened, read_json
from baton_worker.reference.settings import CONFIG_FILE, Settings, invalid_config, read_settings
from baton_worker.reference.skeleton import published_shapes
from baton_worker.reference.tokenizer import tokenizer_files
from baton_worker.reference.weights import DTYPES
from baton_worker.reference.wrappers import TEXT_CONFIG, VISION_MODULES

_MOST_TOKENS = 1 << 21
_MOST_BYTES = 1 << 44
# A tokenizer.json has up to this many bytes for each token.
_TOKENIZER_FILE_BYTES = 140


class Hollow(NamedTuple):
    manifest: Manifest
    size_bytes: int  # of the real model's files
    has_tokenizer: bool
    notes: list[str]


def hole(path: Path) -> Path:
    """Makes `path` an empty file in memory, which lasts as long as this process."""
    # The runtime's Python was built for a C library that lacks this call.
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"hole", 0)) < 0:
        raise ModelError(f"A file cannot be made in memory: {os.strerror(ctypes.get_errno())}. Check the limits.")
    path.symlink_to(f"/proc/self/fd/{descriptor}")
    return path


def inspect(config: Path, folder: Path) -> Hollow:
    """Whatever lies beside a config.json is used if it is whole. `folder` is empty, and is left with the model."""
    written, beside = read_json(config), config.parent if config.name == CONFIG_FILE else None
    (folder / CONFIG_FILE).symlink_to(config)
    if is_embedding_model(beside or folder):
        raise ModelError("An embedding model is planned only from its weights, and as it is. Import it or pull it.")
    settings = read_settings(folder)
    if not 0 < (tokens := settings.config.vocab_size) <= _MOST_TOKENS:
        raise ModelError(f"{config.name} gives vocab_size as {tokens}. It must be from 1 to {_MOST_TOKENS}.")
    weights, tokenizer = _whole_files(beside) if beside else ((), [])
    for name in (*weights, *tokenizer):
        (folder / name).symlink_to(config.parent / name)
    notes = []
    if not weights:
        dtype, words = _stated_type(written)
        _write_weights(
            hole(folder / "model.safetensors"), published_shapes(settings) | _vision(written, settings), dtype
        )
        notes.append(f"No weights were read: they are taken to be {words}.")
    size_bytes = sum(file.stat().st_size for file in folder.iterdir())
    if not tokenizer:
        _write_tokenizer(folder, tokens)
        size_bytes += _TOKENIZER_FILE_BYTES * tokens
    return Hollow(inspection.inspect(folder), size_bytes, bool(tokenizer), notes)


def _whole_files(folder: Path) -> tuple[tuple[str, ...], list[str]]:
    """The weights' and the tokenizer's. A download may be unfinished, and a clone may hold only Git LFS pointers."""
    weights: tuple[str, ...] = ()
    with suppress(ModelError):
        weights = read_checkpoint(folder).files
    try:
        for name in (tokenizer := tokenizer_files(folder)):
            with opened(folder / name):
                pass
    except ModelError:
        return weights, []
    return weights, tokenizer


def _stated_type(written: Mapping[str, Any]) -> tuple[str, str]:
    """As safetensors spells it, and in words."""
    places = (written, written.get(TEXT_CONFIG) or {})
    stated = next(filter(None, (place.get(key) for place in places for key in ("dtype", "torch_dtype"))), None)
    if stated is None:
        return "F32", 'float32, since the config names no type. If they are not, add "dtype": "bfloat16" to it'
    for spelling, dtype in DTYPES.items():
        if str(dtype) == f"torch.{stated}":
            return spelling, f"{stated}, as the config says"
    raise ModelError(f"The config gives the weights' type as {stated!r}. Baton reads bfloat16, float16 and float32.")


def _vision(written: dict[str, Any], settings: Settings) -> dict[str, tuple[int, ...]]:
    """A wrapper's other tensors. No slice reads them, but the store holds them."""
    if not settings.wrapper:
        return {}
    try:
        config = CONFIG_MAPPING[settings.wrapper].from_dict(written)
        model_class: Any = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        # A config can name an implementation to fetch from the hub.
        config._attn_implementation = config._experts_implementation = "eager"
        with torch.device("meta"):
            body = model_class(config).base_model
    except Exception as error:
        raise invalid_config(error) from error
    return {name: tuple(each.shape) for name, each in body.state_dict().items() if name.startswith(VISION_MODULES)}


def _write_weights(path: Path, shapes: Mapping[str, tuple[int, ...]], dtype: str) -> None:
    entries, end = {}, 0
    for name, shape in sorted(shapes.items()):
        start, end = end, end + math.prod(shape) * DTYPES[dtype].itemsize
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (start, end)}
    if end > _MOST_BYTES:
        raise ModelError(f"The config calls for {end:,} bytes of weights, which is larger than any file. Correct it.")
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + end)


def _write_tokenizer(folder: Path, tokens: int) -> None:
    """The converter cuts some embeddings down to the tokenizer's size, so it has every token."""
    vocabulary = {"a": 0} | {str(token): token for token in range(1, tokens)}
    Tokenizer(models.BPE(vocabulary, [])).save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend"}))
