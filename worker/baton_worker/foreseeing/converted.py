"""The header of the GGUF that `baton convert` would write, from the converter and the quantiser themselves."""

import math
import mmap
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

from baton_worker.conversion import checks, quantising
from baton_worker.conversion.converter import DIRECT_TYPES, Converter, gguf
from baton_worker.conversion.source import Source, lay_out
from baton_worker.fast.files import read_model
from baton_worker.fast.library import native
from baton_worker.fast.model import outline_model
from baton_worker.fast.virtual import padded, spelled
from baton_worker.foreseeing.hollow import hole

# A tokenizer's memory is reckoned from its size in the header. With its length, score and type, a token this long makes
# 64 bytes, and Llama 3's, the largest met, has 61 with its merges.
_TOKEN_CHARACTERS = 48
_CHOICE = re.compile(r"^\[ *\d+/ *\d+\] (\S+) .* MiB \((\w+)\)$", re.MULTILINE)


class _WithoutTokenizer(Converter):
    """The converter knows a tokenizer by how it splits a text, which no stand-in can copy."""

    def __init__(self, name: str, source: Source, path: Path, file_type: str | None) -> None:
        super().__init__(name, source, path, file_type)
        self._model.set_vocab = self._set_vocabulary

    def _set_vocabulary(self) -> None:
        count, writer = self._source.tokenizer.vocabulary.size, self._writer
        writer.add_tokenizer_model("llama")
        writer.add_token_list(["\n", *(f"{token:0{_TOKEN_CHARACTERS}}" for token in range(1, count))])
        writer.add_token_scores([0.0] * count)
        writer.add_token_types([1] * count)


def write(
    name: str, folder: Path, files: Sequence[str], file_type: str, target: Path, *, has_tokenizer: bool
) -> tuple[int, list[str]]:
    """Makes `target`, with a hole for its weights. Gives the size of any 16-bit step, and the conversion's notes."""
    source, is_direct = lay_out(folder, files, target.with_suffix("")), file_type in DIRECT_TYPES
    converter_class = Converter if has_tokenizer else _WithoutTokenizer
    converter = converter_class(name, source, hole(target), file_type if is_direct else None)
    size_bytes = converter.write_header()
    if has_tokenizer:
        notes = checks.reconcile(name, source, converter, target)
    else:
        notes = checks.keep_within_window(source, converter, outline_model(read_model(target)))
        notes.append("No tokenizer was read, so `baton convert` may yet refuse it.")
    if is_direct:
        return 0, notes
    _retype(target, _quantised_kinds(target, file_type))
    return size_bytes, notes


def _quantised_kinds(path: Path, file_type: str) -> dict[str, int]:
    """The quantiser tells of its choices only in its log."""
    said: list[bytes] = []
    quantising.run(path, None, file_type, said.append)
    choices = _CHOICE.findall(b"".join(said).decode(errors="replace"))
    return {name: gguf.GGMLQuantizationType[kind.upper()].value for name, kind in choices}


def _retype(path: Path, kinds: Mapping[str, int]) -> None:
    """In a header, a tensor's name is followed by its number of dimensions, their sizes, its type and its offset."""
    header, offset = read_model(path), 0
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), header.size_bytes) as content:
            end = header.size_bytes
            places = {name: (end := content.rfind(spelled(name), 0, end)) for name in reversed(list(header.tensors))}
            for name, tensor in header.tensors.items():
                kind, place = kinds.get(name, tensor.kind), places[name] + len(spelled(name))
                (rank,) = struct.unpack_from("<I", content, place)
                struct.pack_into("<IQ", content, place + 4 + 8 * rank, kind, offset)
                offset += padded(native.ggml_row_size(kind, tensor.shape[0]) * math.prod(tensor.shape[1:]))
        file.truncate(header.size_bytes + offset)
