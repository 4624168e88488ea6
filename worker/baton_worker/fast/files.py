"""Finds the files of a GGUF model, and reads their headers and tensors."""

import contextlib
import ctypes
import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_worker.engine.backend import ModelError
from baton_worker.fast.library import HeaderOptions, log, native, start

MAGIC = b"GGUF"
_LFS_POINTER = b"version https://git-lfs"
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_ACCESSORIES = {"mmproj": "a multimodal projector", "adapter": "a LoRA adapter", "imatrix": "an importance matrix"}
_LAYER = re.compile(r"blk\.(\d+)\.")
# By gguf_type.
STRING, ARRAY = 8, 9
NUMBER_TYPES = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
# A ggml_type.
F32 = 0

type Numbers = NDArray[Any]  # a lone number has no dimensions


@dataclass(frozen=True)
class Stored:
    path: Path
    start: int
    end: int


@dataclass(frozen=True)
class Tensor:
    kind: int  # its ggml_type
    shape: tuple[int, ...]  # the length of a row, the number of rows, and any more
    size_bytes: int
    source: Stored | bytes | None  # None stands for zeros

    @property
    def stored(self) -> Stored:
        assert isinstance(self.source, Stored)
        return self.source


@dataclass(frozen=True)
class Header:
    """What one file, or all the parts of a model, say before the weights begin."""

    paths: tuple[Path, ...]
    texts: Mapping[str, str]
    numbers: Mapping[str, Numbers]
    text_lists: tuple[str, ...]  # only their keys
    tensors: Mapping[str, Tensor]
    size_bytes: int  # nearly all of it is the vocabulary

    def count(self, key: str, default: int = 0) -> int:
        value = self.numbers.get(key)
        return int(value) if value is not None and not value.ndim and value.dtype.kind == "u" else default

    @property
    def layer_count(self) -> int:
        """With any built-in draft layers."""
        return self.count(f"{self.architecture}.block_count")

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


class TensorReader(contextlib.ExitStack):
    """Keeps each file open until it is closed, or the kernel would not read ahead."""

    def __init__(self) -> None:
        super().__init__()
        self._files: dict[Path, io.BufferedReader] = {}

    def read_into(self, target: memoryview, stored: Stored, offset: int = 0) -> None:
        try:
            if stored.path not in self._files:
                self._files[stored.path] = self.enter_context(stored.path.open("rb"))
            file = self._files[stored.path]
            file.seek(stored.start + offset)
            if file.readinto(target) != len(target):
                raise ModelError(f"{stored.path} is truncated. Import the model again.")
        except OSError as error:
            raise ModelError(f"Cannot read {stored.path}: {error.strerror}.") from error


def layer_of(tensor_name: str) -> int | None:
    layer = _LAYER.match(tensor_name)
    return int(layer[1]) if layer else None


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
        if path.suffix.lower() == ".gguf" or (path.is_file() and _opening(path).startswith(MAGIC)):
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
    count = given.count("split.count", 1)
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
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return replace(parts[0], paths=tuple(paths), tensors=tensors)


def _opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER))


def _read_file(path: Path) -> Header:
    opening = _opening(path)
    if opening == _LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    if not opening.startswith(MAGIC):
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
    texts, numbers, text_lists, tensors = {}, {}, [], {}
    for index in range(native.gguf_get_n_kv(file)):
        key = native.gguf_get_key(file, index).decode(errors="replace")
        kind = native.gguf_get_kv_type(file, index)
        if kind == STRING:
            texts[key] = native.gguf_get_val_str(file, index).decode(errors="replace")
        elif kind != ARRAY:
            numbers[key] = _numbers(kind, native.gguf_get_val_data(file, index), 1).reshape(())
        elif (kind := native.gguf_get_arr_type(file, index)) == STRING:
            text_lists.append(key)
        else:
            numbers[key] = _numbers(kind, native.gguf_get_arr_data(file, index), native.gguf_get_arr_n(file, index))
    header_bytes = native.gguf_get_data_offset(file)
    for index in range(native.gguf_get_n_tensors(file)):
        size_bytes = native.gguf_get_tensor_size(file, index)
        offset = header_bytes + native.gguf_get_tensor_offset(file, index)
        shape = native.gguf_get_tensor_ne(file, index)[:4]
        while len(shape) > 2 and shape[-1] == 1:
            shape.pop()
        tensors[native.gguf_get_tensor_name(file, index).decode(errors="replace")] = Tensor(
            native.gguf_get_tensor_type(file, index),
            tuple(shape),
            size_bytes,
            Stored(path, offset, offset + size_bytes),
        )
    needed_bytes = max((tensor.stored.end for tensor in tensors.values()), default=0)
    if (actual_bytes := path.stat().st_size) < needed_bytes:
        raise ModelError(f"{path} is truncated: it has {actual_bytes:,} of {needed_bytes:,} bytes. Download it again.")
    return Header((path,), texts, numbers, tuple(text_lists), tensors, header_bytes)


def _numbers(kind: int, address: int, count: int) -> Numbers:
    number = np.dtype(NUMBER_TYPES[kind])
    return np.frombuffer(ctypes.string_at(address, count * number.itemsize), number)
