"""Shows the converter a model as Baton's reference backend reads it, and nothing else.

The converter trusts a folder. Its `architectures` picks a converter class, some of which unpickle files, and several
load tokenizers with `trust_remote_code=True`, which imports whatever `auto_map` names. So it is given a folder of its
own, with no such entry and no code.
"""

import codecs
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

from baton_worker.conversion.assumptions import ignored_settings
from baton_worker.conversion.embedding import Keys, embedding_keys
from baton_worker.reference import tekken
from baton_worker.reference.checkpoint import INDEX_FILE, SUFFIX
from baton_worker.reference.embedding.outline import is_embedding_model, read_outline, read_tokenizer
from baton_worker.reference.files import read_json
from baton_worker.reference.settings import CONFIG_FILE, read_settings
from baton_worker.reference.tokenizer import PROCESSOR_FILES, ReferenceTokenizer, needs_mending

_NAMING_CODE = (CONFIG_FILE, "tokenizer_config.json")
# The converter would prefer a processor's template to the tokenizer's, and needs a library of Mistral's for tekken.
_NOT_SHOWN = (*PROCESSOR_FILES, tekken.FILE)


@dataclass(frozen=True)
class Source:
    folder: Path
    tokenizer: ReferenceTokenizer
    windows: tuple[int | None, ...] = ()
    ignored_settings: tuple[str, ...] = ()
    embedding_keys: Keys = field(default_factory=dict)  # empty for a model that writes text


def lay_out(stored: Path, files: Sequence[str], folder: Path) -> Source:
    text_config = None
    if is_embedding_model(stored):
        outline = read_outline(stored)
        source = Source(folder, read_tokenizer(stored, outline), embedding_keys=embedding_keys(outline))
        class_name = MODEL_MAPPING_NAMES[outline.config.model_type]
    else:
        settings = read_settings(stored)
        tokenizer = ReferenceTokenizer(stored, settings.config)
        source = Source(folder, tokenizer, settings.windows, tuple(ignored_settings(settings)))
        class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[settings.config.model_type]
        # A wrapper is converted as its text model. The converter itself passes over a vision tower's tensors.
        text_config = json.loads(settings.config.to_json_string(use_diff=False)) if settings.wrapper else None
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
    for file in (file for file in files if file.endswith(SUFFIX)):
        # Without an index, the converter looks for this one name.
        (folder / (file if INDEX_FILE in files else f"model{SUFFIX}")).symlink_to(stored / file)
    for file in (file for file in files if not file.endswith(SUFFIX) and file not in _NOT_SHOWN):
        if file in _NAMING_CODE:
            entries = text_config if text_config and file == CONFIG_FILE else read_json(stored / file)
            entries.pop("auto_map", None)
            if file == CONFIG_FILE:
                entries["architectures"] = [class_name]
            (folder / file).write_text(json.dumps(entries))
        else:
            (folder / file).write_bytes((stored / file).read_bytes().removeprefix(codecs.BOM_UTF8))
    if tekken.FILE in files or needs_mending(stored):
        source.tokenizer.save(folder)
    elif set(PROCESSOR_FILES) & set(files) and (template := source.tokenizer.vocabulary.chat_template):
        (folder / "chat_template.jinja").write_text(template, "utf-8")
    return source
