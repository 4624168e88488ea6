"""The engine's tokenizer, over the `tokenizers` object that transformers builds from a model's files."""

import codecs
import json
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import models, normalizers
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from baton_worker.engine.backend import ModelError, Vocabulary
from baton_worker.reference import tekken
from baton_worker.reference.architectures import Config
from baton_worker.reference.files import COPY_AGAIN, is_there, one_line, opened, read_json
from baton_worker.reference.settings import CONFIG_FILE, remote_code
from baton_worker.reference.wrappers import TEXT_CONFIG

_GENERATION_FILE = "generation_config.json"
_SETTINGS_FILE = "tokenizer_config.json"
# Where a multimodal model's processor keeps a template. The first that has one is used, if the tokenizer has none.
PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
_OPTIONAL_FILES = (
    _SETTINGS_FILE,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    *PROCESSOR_FILES,
    _GENERATION_FILE,
)
# The first set that is complete is used.
_VOCABULARY_FILES = (
    ("tokenizer.json",),
    ("tokenizer.model",),
    (tekken.FILE,),
    ("vocab.json", "merges.txt"),
    ("vocab.txt",),
)

_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def tokenizer_files(folder: Path) -> list[str]:
    """Every file beside the config that the tokenizer is made from."""
    optional = [name for name in _OPTIONAL_FILES if is_there(folder / name)]
    for names in _VOCABULARY_FILES:
        if all(is_there(folder / name) for name in names):
            return [*names, *optional]
    raise ModelError(f"{folder} has no tokenizer: tokenizer.json is missing. {COPY_AGAIN}")


def processor_template(folder: Path) -> str | None:
    for name in PROCESSOR_FILES:
        if is_there(folder / name) and (template := read_json(folder / name).get("chat_template")):
            if not isinstance(template, str):
                raise ModelError(f"{name} gives a chat_template that is not a text. {COPY_AGAIN}")
            return template
    return None


class ReferenceTokenizer:
    def __init__(self, folder: Path, config: Config, *, lower_cases: bool = False) -> None:
        self._wrapper = wrapper = _load(folder, config)
        self._backend = backend = wrapper.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        if lower_cases:
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        self._encoding = threading.Lock()
        self._added = backend.get_added_tokens_decoder()
        decoder = backend.decoder.__getstate__() if backend.decoder else b""
        self._byte_level, self._byte_fallback = b'"ByteLevel"' in decoder, b'"ByteFallback"' in decoder
        self.vocabulary = Vocabulary(
            size=config.vocab_size,
            stop_ids=_stop_ids(folder, wrapper.eos_token_id),
            special={added.content: token for token, added in self._added.items() if added.special},
            named={name: text for name, text in wrapper.special_tokens_map.items() if isinstance(text, str)},
            chat_template=_default_template(wrapper.chat_template),
            strips_leading_space=self._strips_leading_space(),
            added={added.content: token for token, added in self._added.items() if not added.special},
            tool_template=wrapper.chat_template.get("tool_use") if isinstance(wrapper.chat_template, dict) else None,
        )

    def encode(self, text: str, *, parse_special: bool, add_special: bool) -> list[int]:
        # The switch is state of the tokenizer, not an argument. Only the batch call lets other threads run meanwhile.
        with self._encoding:
            self._backend.encode_special_tokens = not parse_special
            ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids
        return ids

    def spelling(self, token: int) -> bytes:
        piece: str | None = self._backend.id_to_token(token)
        if piece is None:
            return b""
        added = self._added.get(token)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if added and (added.special or self._byte_level):
            return str(added.content).encode()
        if self._byte_level and all(character in _BYTE_OF_CHARACTER for character in piece):
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece)
        # Decoders treat a text's first token specially, so the second of two shows what it adds in the middle.
        return self._decode([token, token]).removeprefix(self._decode([token]))

    def save(self, folder: Path) -> None:
        """As tokenizer.json and its settings, with whatever was mended or added on loading."""
        self._wrapper.save_pretrained(folder)

    def count_entries(self) -> int:
        """Tokens and merges, which its memory is proportional to."""
        if isinstance(self._backend.model, models.Unigram):
            return 3 * int(self._backend.get_vocab_size())  # as measured: it also keeps a tree of every token's bytes
        merges = json.loads(self._backend.model.__getstate__()).get("merges", ())
        return int(self._backend.get_vocab_size()) + len(merges)

    def _decode(self, tokens: list[int]) -> bytes:
        return str(self._backend.decode(tokens, skip_special_tokens=False)).encode()

    def _strips_leading_space(self) -> bool:
        for token in range(self._backend.get_vocab_size(with_added_tokens=False)):
            spelling = self.spelling(token)
            if spelling.startswith(b" ") and spelling.strip():
                return self._decode([token]) != spelling
        return False


def needs_mending(folder: Path) -> bool:
    """Mistral Small 3.1's tokenizer.json splits words by another model's rule. transformers mends it only if asked."""
    return read_json(folder / CONFIG_FILE).get("model_type") == "mistral3"


def _load(folder: Path, config: Config) -> Any:
    names = tokenizer_files(folder)
    written = read_json(folder / _SETTINGS_FILE) if _SETTINGS_FILE in names else {}
    if written.get("auto_map") and not tokenizer_class_from_name(str(written.get("tokenizer_class"))):
        raise remote_code(_SETTINGS_FILE, written.get("tokenizer_class"))
    options = tekken.OPTIONS if tekken.FILE in names else {"fix_mistral_regex": True} if needs_mending(folder) else {}
    with _without_byte_order_marks(folder, [*names, CONFIG_FILE]) as source:
        try:
            wrapper = AutoTokenizer.from_pretrained(
                source, config=config, trust_remote_code=False, local_files_only=True, **options
            )
        except Exception as error:
            # transformers opens these files itself, and its errors do not say which one was at fault.
            for name in names:
                if name.endswith(".json"):
                    read_json(folder / name)
            raise ModelError(
                f"The tokenizer cannot be made from {', '.join(names)} ({one_line(error)}). {COPY_AGAIN}"
            ) from error
    if not hasattr(wrapper, "backend_tokenizer"):
        raise ModelError(f"The tokenizer class {type(wrapper).__name__} is not supported. Use a GGUF of this model.")
    # transformers makes a tokenizer of an empty tokenizer.model, and it drops every word of a prompt.
    if set(wrapper.encode("a", add_special_tokens=False)) <= set(wrapper.all_special_ids):
        raise ModelError(f"{names[0]} holds no vocabulary. {COPY_AGAIN}")
    wrapper.chat_template = wrapper.chat_template or processor_template(folder)
    if tekken.FILE in names and not wrapper.chat_template:
        wrapper.chat_template = tekken.implied_template(folder)
    return wrapper


@contextmanager
def _without_byte_order_marks(folder: Path, names: list[str]) -> Iterator[Path]:
    """A folder in which transformers can read these files. Clean ones need no copy, so they load on a full disk."""
    marked = False
    for name in names:
        with opened(folder / name) as file:
            marked |= file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for name in names:
            Path(copy, name).write_bytes((folder / name).read_bytes().removeprefix(codecs.BOM_UTF8))
        yield Path(copy)


def _stop_ids(folder: Path, tokenizer_eos: int | None) -> frozenset[int]:
    """Taken from the files as written, since a config class's default id can be an ordinary token of this model."""
    ids = set() if tokenizer_eos is None else {tokenizer_eos}
    places = [(name, read_json(folder / name)) for name in (CONFIG_FILE, _GENERATION_FILE) if (folder / name).exists()]
    places += [(name, text) for name, entries in places if isinstance(text := entries.get(TEXT_CONFIG), dict)]
    for name, entries in places:
        written = entries.get("eos_token_id")
        listed = [] if written is None else written if isinstance(written, list) else [written]
        if not all(isinstance(token, int) for token in listed):
            raise ModelError(f"{name} gives eos_token_id as {written!r}. It must be a token id or a list of them.")
        ids.update(token for token in listed if token >= 0)
    return frozenset(ids)


def _default_template(templates: str | dict[str, str] | None) -> str | None:
    return (templates.get("default") if isinstance(templates, dict) else templates) or None
