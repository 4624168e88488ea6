"""Finds the files of a GGUF model, and reads their headers."""

import ctypes
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from baton_worker.engine.backend import ModelError
from baton_worker.fast.library import HeaderOptions, log, native, start

_MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_ACCESSORIES = {"mmproj": "a multimodal projector", "adapter": "a LoRA adapter", "imatrix": "an importance matrix"}
# By gguf_type. Of the numbers, only counts are needed.
_STRING = 8
_COUNTS = {2: ctypes.c_uint16, 4: ctypes.c_uint32}


@dataclass(frozen=True)
class Header:
    """What one file, or all the parts of a model, say before the weights begin."""

    paths: tuple[Path, ...]
    texts: Mapping[str, str]
    counts: Mapping[str, int]
    tensor_bytes: Mapping[str, int]
    size_bytes: int  # nearly all of it is the vocabulary

    @property
    def architecture(self) -> str:
        return self.texts.get("general.architecture", "")

    @property
    def chat_template(self) -> str | None:
        # Not llama_model_chat_template, which makes up a name for some models that have none.
        return self.texts.get("tokenizer.chat_template") or None

    @property
    def accessory(self) -> str | None:
        """What the file is, if it only goes with a model."""
        kind = "mmproj" if self.architecture == "clip" else self.texts.get("general.type", "")
        return _ACCESSORIES.get(kind)


def read_model(path: Path) -> Header:
    """The model that `path` is any part of, or the only model in that folder."""
    try:
        return _read_parts(_only_model(path) if path.is_dir() else path)
    except OSError as error:
        raise ModelError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _only_model(folder: Path) -> Path:
    models: dict[Path, Path] = {}  # a file of each, by its first part
    for path in sorted(folder.iterdir()):
        # macOS leaves a hidden "._NAME" beside each file that it copies.
        if path.name.startswith("._") or path.is_dir():
            continue
        if path.suffix.lower() == ".gguf" or (path.is_file() and _opening(path).startswith(_MAGIC)):
            models.setdefault(_part_names(path)[0], path)
    found = list(models.values())
    if len(found) > 1:
        found = [path for path in found if not _is_accessory(path)] or found
    if not found:
        raise ModelError(f"{folder} holds no GGUF file.")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise ModelError(f"{folder} holds several GGUF models: {names}. Give the path of one of them.")
    return found[0]


def _is_accessory(path: Path) -> bool:
    try:
        return _read_file(path).accessory is not None
    except ModelError:
        return False


def _part_names(path: Path) -> list[Path]:
    """Every file that this file's name says that the model has."""
    part = _PART.fullmatch(path.name)
    if not part or not int(part["count"]):
        return [path]
    numbers = range(1, int(part["count"]) + 1)
    return [path.with_name(f"{part['stem']}-{number:05}-of-{part['count']}{part['suffix']}") for number in numbers]


def _read_parts(path: Path) -> Header:
    given = _read_file(path)
    count = given.counts.get("split.count", 1)
    if count <= 1:
        return given
    paths = _part_names(path)
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count} parts, but its name does not lead to the others. "
            f"Name them NAME-00001-of-{count:05}.gguf and so on."
        )
    if missing := [part.name for part in paths if not part.exists()]:
        raise ModelError(f"The model has {count} parts, and {path.parent} lacks {', '.join(missing)}. Copy them all.")
    parts = [given if part == path else _read_file(part) for part in paths]
    tensor_bytes = {name: size for part in parts for name, size in part.tensor_bytes.items()}
    return Header(tuple(paths), parts[0].texts, parts[0].counts, tensor_bytes, parts[0].size_bytes)


def _opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER))


def _read_file(path: Path) -> Header:
    opening = _opening(path)
    if opening == _LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if not opening.startswith(_MAGIC):
        raise ModelError(f"{path} is not a GGUF file: it does not start with those letters. Download it again.")
    # llama.cpp's own reader: the gguf package takes seconds over a large vocabulary.
    start()
    log.begin(path)
    file = native.gguf_init_from_file(os.fsencode(path), HeaderOptions(no_alloc=True))
    if not file:
        raise ModelError(
            f"{path} is truncated, corrupt or too new for this llama.cpp ({log.reasons()}). Download it again."
        )
    try:
        return _describe(path, file)
    finally:
        native.gguf_free(file)


def _describe(path: Path, file: int) -> Header:
    texts, counts, tensor_bytes = {}, {}, {}
    for index in range(native.gguf_get_n_kv(file)):
        key = native.gguf_get_key(file, index).decode(errors="replace")
        kind = native.gguf_get_kv_type(file, index)
        if kind == _STRING:
            texts[key] = native.gguf_get_val_str(file, index).decode(errors="replace")
        elif kind in _COUNTS:
            counts[key] = _COUNTS[kind].from_address(native.gguf_get_val_data(file, index)).value
    header_bytes = native.gguf_get_data_offset(file)
    needed_bytes = 0
    for index in range(native.gguf_get_n_tensors(file)):
        size = native.gguf_get_tensor_size(file, index)
        tensor_bytes[native.gguf_get_tensor_name(file, index).decode(errors="replace")] = size
        needed_bytes = max(needed_bytes, header_bytes + native.gguf_get_tensor_offset(file, index) + size)
    if (actual_bytes := path.stat().st_size) < needed_bytes:
        raise ModelError(f"{path} is truncated: it has {actual_bytes:,} of {needed_bytes:,} bytes. Download it again.")
    return Header((path,), texts, counts, tensor_bytes, header_bytes)
