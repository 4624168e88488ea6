"""Which of a repository's files make up the model to pull. Pure."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from baton_agent.errors import BatonError
from baton_agent.models.names import GGUF_ENDING

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
CONFIG = "config.json"
BESIDE_THE_WEIGHTS = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
)
ADAPTER = ("adapter_model.safetensors", "adapter_config.json")
# An adapter's chat template is not stored, but must be seen to be its base's.
_BESIDE_AN_ADAPTER = ("tokenizer_config.json", "chat_template.jinja")
# What sentence-transformers adds: its list of modules, its settings, and a folder for each module, such as 1_Pooling.
MODULES = "modules.json"
_OF_MODULES = re.compile(
    r"modules\.json|config_sentence_transformers\.json|sentence_[\w-]+_config\.json"
    r"|[1-9]\d*_\w+/(config\.json|model\.safetensors)"
)


def select(repository: str, files: Sequence[str], gguf: str | None) -> list[str]:
    """One GGUF's parts, an adapter, or else a safetensors model, short of the shards that its index names."""
    files = [file for file in files if not file.startswith("/") and ".." not in PurePosixPath(file).parts]
    weights = next((file for file in (INDEX, WEIGHTS) if file in files), None)
    if gguf is None and weights and CONFIG in files:
        of_modules = sorted(filter(_OF_MODULES.fullmatch, files)) if MODULES in files else []
        return [weights, *(file for file in BESIDE_THE_WEIGHTS if file in files), *of_modules]
    if gguf is None and all(file in files for file in ADAPTER):
        return [*ADAPTER, *(file for file in _BESIDE_AN_ADAPTER if file in files)]
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        # An mmproj file is a vision model's image encoder.
        if GGUF_ENDING.search(file) and "mmproj" not in file.lower():
            models.setdefault(GGUF_ENDING.sub("", file), []).append(file)
    if not models and gguf is not None:
        raise BatonError(f"{repository} has no GGUF file. Leave out --file.")
    if not models:
        raise BatonError(
            f"{repository} has no model that Baton reads: neither {CONFIG} with {WEIGHTS} (or its index) at the top "
            f"level, nor {ADAPTER[0]}, nor a GGUF file. Pickle weights (.bin, .pt) are never loaded. Look for a "
            "safetensors or GGUF copy."
        )
    matches = list(models) if gguf is None else _matching(list(models), GGUF_ENDING.sub("", gguf))
    if len(matches) == 1:
        return models[matches[0]]
    problem = "has several GGUF models" if matches else f"has no GGUF file named {gguf!r}"
    choices = "".join(f"\n  {models[model][0]}" for model in matches or models)
    raise BatonError(f"{repository} {problem}. Choose one with --file:{choices}")


def config_alone(repository: str, files: Sequence[str], _: str | None) -> list[str]:
    if MODULES in files or ADAPTER[0] in files:
        raise BatonError(f"{repository} is an embedding model or an adapter. Pull it, and then plan it by name.")
    if CONFIG not in files or not {INDEX, WEIGHTS} & {*files}:
        raise BatonError(
            f"{repository} has no {CONFIG} with safetensors weights. To plan a GGUF before it is fetched, name the "
            "repository that it was made from, and add its type, as in --quantize q4_k_m."
        )
    return [CONFIG]


def _matching(models: Sequence[str], wanted: str) -> list[str]:
    """By the whole path, or else by its end in any letter case, such as a file's name or "q4_k_m"."""
    endings = tuple(separator + wanted.lower() for separator in "/-._")
    return [wanted] if wanted in models else [model for model in models if f"/{model.lower()}".endswith(endings)]


def shards(repository: str, files: Sequence[str], index: bytes) -> list[str]:
    try:
        named = sorted(set(json.loads(index)["weight_map"].values()))
        odd = [file for file in named if "/" in file or not file.endswith(".safetensors") or file not in files]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BatonError(f"{INDEX} in {repository} is damaged. Look for another copy of the model.") from error
    if odd:
        raise BatonError(
            f"{INDEX} names {odd[0]}, which is not among the top-level safetensors files of {repository}. "
            "Look for another copy of the model."
        )
    return named
