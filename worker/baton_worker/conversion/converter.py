"""Drives llama.cpp's converter a step at a time: first the header, and then the weights."""

import contextlib
import importlib
import mmap
import shutil
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from baton_worker.conversion.source import Source
from baton_worker.conversion.streaming import stream_large_tensors
from baton_worker.engine.backend import ModelError
from baton_worker.reference.files import one_line

# These two come with llama.cpp's source, and have no types.
conversion: Any = importlib.import_module("conversion")
gguf: Any = importlib.import_module("gguf")

# What the converter writes itself. Any other type is quantised from a 16-bit file.
DIRECT_TYPES = {"f32": "ALL_F32", "f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "q8_0": "MOSTLY_Q8_0"}
INSTEAD = "Serve the safetensors model as it is, or pull a published GGUF of it."
_FULL_BYTES = 1 << 20

# It would import the classes of every model that it knows, in case this one has no config.
conversion.ModelBase.load_hparams_guess = staticmethod(lambda _: None)


class Converter:
    def __init__(self, name: str, source: Source, path: Path, file_type: str | None) -> None:
        """With no `file_type`, it writes whichever 16-bit type loses nothing, or else float16."""
        self._name, self._source, self._path = name, source, path
        if ignored := ", ".join(source.ignored_settings):
            raise ModelError(
                f"llama.cpp would ignore {ignored} in {name}'s config.json, and so give other answers. Serve the "
                "safetensors model as it is."
            )
        with self._in_words():
            settings = _with_former_names(conversion.ModelBase.load_hparams(source.folder, False))
            architecture = settings["architectures"][0]
            if architecture not in conversion.TEXT_MODEL_MAP:
                raise ModelError(
                    f"llama.cpp's converter does not know {name}'s architecture, {architecture}. {INSTEAD}"
                )
            wanted = gguf.LlamaFileType[DIRECT_TYPES[file_type] if file_type else "GUESSED"]
            model_class = conversion.get_model_class(architecture)
            model = model_class(source.folder, wanted, path, model_name=name, hparams=settings)
        self._model = getattr(model, "impl", model)  # Ministral's class only hands on to another.
        self._writer = self._model.gguf_writer
        stream_large_tensors(self._model)

    def write_header(self) -> int:
        """Leaves a hole for the weights, so that llama.cpp can already open the file. Gives its size."""
        writer = self._writer
        with self._in_words():
            self._model.prepare_tensors()  # Nothing is read or computed until it is written.
            self._model.prepare_metadata(vocab_only=False)
            self._keep_stop_tokens()
            self._keep_sliding_layers()
            for key, value in self._source.embedding_keys.items():
                {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string}[type(value)](key, value)
            writer.write_header_to_file(path=self._path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            (file,), (tensors,) = writer.fout, writer.tensors
            writer.write_padding(file, file.tell())
            weights_bytes = sum(writer.ggml_pad(tensor.nbytes, writer.data_alignment) for tensor in tensors.values())
            return int(file.truncate(file.tell() + weights_bytes))

    def limit_context(self, tokens: int) -> None:
        """In the header that was written, where a key is followed by its type and then its value."""
        key = gguf.Keys.LLM.CONTEXT_LENGTH.format(arch=self._writer.arch).encode()
        with self._path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            start = content.find(marker := key + struct.pack("<I", gguf.GGUFValueType.UINT32)) + len(marker)
            struct.pack_into("<I", content, start, tokens)

    def write_weights(self, progress: Callable[[int, int], None]) -> None:
        writer, total_bytes = self._writer, self._path.stat().st_size
        (file,), (tensors,) = writer.fout, writer.tensors
        with self._in_words():
            for name, entry in tensors.items():
                progress(start := file.tell(), total_bytes)
                entry.tensor.tofile(file)
                if file.tell() - start != entry.nbytes:
                    raise ValueError(f"{name} came out as {file.tell() - start} bytes, not {entry.nbytes}")
                writer.write_padding(file, entry.nbytes)
                entry.tensor = None  # It holds every step of its computation.
            writer.close()

    def _keep_stop_tokens(self) -> None:
        """The converter writes one, and llama.cpp knows some others by their spelling. A GGUF has room for three."""
        entries, keys = self._writer.kv_data[0], gguf.Keys.Tokenizer
        places = (keys.EOS_ID, keys.EOT_ID, keys.EOM_ID)
        vocabulary = self._source.tokenizer.vocabulary
        lost = vocabulary.stop_ids - {entries[key].value for key in places if key in entries}
        free = [key for key in places if key not in entries]
        for key, token in zip(free, sorted(token for token in lost if token < vocabulary.size), strict=False):
            self._writer.add_uint32(key, token)

    def _keep_sliding_layers(self) -> None:
        """Unless it is told, llama.cpp assumes the pattern of the architecture's first model."""
        entries, keys, architecture = self._writer.kv_data[0], gguf.Keys.Attention, self._writer.arch
        if keys.SLIDING_WINDOW.format(arch=architecture) in entries:
            entries.pop(keys.SLIDING_WINDOW_PATTERN.format(arch=architecture), None)
            self._writer.add_sliding_window_pattern([window is not None for window in self._source.windows])

    @contextlib.contextmanager
    def _in_words(self) -> Iterator[None]:
        """The converter meets what it does not know with an exception of any type."""
        try:
            with torch.inference_mode():
                yield
        except ModelError:
            raise
        except Exception as error:
            refuse_if_full(self._path.parent)
            if isinstance(error, NotImplementedError) and "pre-tokenizer" in str(error):
                raise ModelError(
                    f"llama.cpp's converter does not know {self._name}'s tokenizer, and a guess at how it splits "
                    f"text would degrade every answer. {INSTEAD}"
                ) from error
            if isinstance(error, FileNotFoundError) and "tokenizer.model" in str(error):
                raise ModelError(
                    f"llama.cpp's converter needs tokenizer.model for this architecture, and {self._name} has none. "
                    "Import the model again from a folder that has it."
                ) from error
            raise ModelError(f"llama.cpp's converter failed on {self._name} ({one_line(error)}). {INSTEAD}") from error


def _with_former_names(settings: dict[str, Any]) -> dict[str, Any]:
    """The converter asks for some settings that transformers has since renamed, or takes for granted."""
    former: dict[str, Any] = {}
    if settings["model_type"] in ("gpt_neox", "cohere2"):
        former["rotary_pct"] = settings["rope_parameters"].get("partial_rotary_factor", 1.0)
    if settings["model_type"] == "gpt2":
        former["n_ctx"] = settings["n_positions"]
    if settings["model_type"] == "deepseek_v3":
        former["scoring_func"] = "sigmoid"
    if settings["model_type"] == "falcon" and settings["multi_query"] and not settings["new_decoder_architecture"]:
        former["num_kv_heads"] = 1
    return settings | former


def refuse_if_full(folder: Path) -> None:
    """Neither numpy nor llama.cpp says why a write failed."""
    if shutil.disk_usage(folder).free < _FULL_BYTES:
        raise ModelError("The disk that holds the store filled up. Free some space, and convert again.")
