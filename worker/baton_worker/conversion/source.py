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
from baton_worker.reference.checkpoint import INDEX_FILE, SUFFIX
from baton_worker.reference.embedding.outline import is_embedding_model, read_outline, read_tokenizer
from baton_worker.reference.files import read_json
from baton_worker.reference.settings import CONFIG_FILE, read_settings
from baton_worker.reference.tokenizer import ReferenceTokenizer

_NAMING_CODE = (CONFIG_FILE, "tokenizer_config.json")


@dataclass(frozen=True)
class Source:
    folder: Path
    tokenizer: ReferenceTokenizer
    windows: tuple[int | None, ...] = ()
    ignored_settings: tuple[str, ...] = ()
    embedding_keys: Keys = field(default_factory=dict)  # empty for a model that writes text


def lay_out(stored: Path, files: Sequence[str], folder: Path) -> Source:
    if is_embedding_model(stored):
        outline = read_outline(stored)
        source = Source(folder, read_tokenizer(stored, outline), embedding_keys=embedding_keys(outline))
        class_name = MODEL_MAPPING_NAMES[outline.config.model_type]
    else:
        settings = read_settings(stored)
        tokenizer = ReferenceTokenizer(stored, settings.config)
        source = Source(folder, tokenizer, settings.windows, tuple(ignored_settings(settings)))
        class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[settings.config.model_type]
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
    for file in (file for file in files if file.endswith(SUFFIX)):
        # Without an index, the converter looks for this one name.
        (folder / (file if INDEX_FILE in files else f"model{SUFFIX}")).symlink_to(stored / file)
    for file in (file for file in files if not file.endswith(SUFFIX)):
        if file in _NAMING_CODE:
            entries = read_json(stored / file)
            entries.pop("auto_map", None)
            if file == CONFIG_FILE:
                entries["architectures"] = [class_name]
            (folder / file).write_text(json.dumps(entries))
        else:
            (folder / file).write_bytes((stored / file).read_bytes().removeprefix(codecs.BOM_UTF8))
    return source
