"""Reads config.json, and refuses by name whatever a slice would not compute as transformers does."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.activations import ACT2FN
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from baton_worker.engine.backend import ModelError
from baton_worker.reference.architectures import ARCHITECTURES, Architecture, Config, Positions, Windows
from baton_worker.reference.files import COPY_AGAIN, one_line, read_json
from baton_worker.reference.wrappers import TEXT_CONFIG, WRAPPERS

CONFIG_FILE = "config.json"
MAX_LAYERS = 1024
MAX_CONTEXT_TOKENS = 1 << 24
ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function", "activation")

_USE_GGUF = "Use a GGUF of this model, which llama.cpp runs."
_CODE_KEYS = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel", "AutoConfig")
_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROTARY_TYPES = ("default", "linear", "llama3", "yarn", "proportional", "dynamic", "longrope")
_REFUSED_WHEN_SET = {
    "use_bidirectional_attention": "lets tokens see later ones",
    "alibi": "replaces rotary positions with ALiBi",
    "add_cross_attention": "needs an encoder",
    "per_layer_config": "gives layers settings of their own",
    "transformers_weights": "redirects the weights to another file",
}


@dataclass(frozen=True)
class Settings:
    config: Config
    architecture: Architecture
    windows: tuple[int | None, ...]  # one for each layer
    max_context_tokens: int
    wrapper: str | None = None  # the model_type of a multimodal model, if all the above is of its text model


def read_settings(folder: Path) -> Settings:
    written = read_json(folder / CONFIG_FILE)
    try:
        wrapper = written["model_type"] if str(written.get("model_type")) in WRAPPERS else None
        if wrapper:
            written = _unwrapped(written)
        model_type = _supported_type(written)
        refuse_settings(written)
        # The class is chosen here, not by AutoConfig, so nothing in the folder can name code to run.
        config = CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(written))
        _refuse_unknown_activation(config)
        architecture = ARCHITECTURES[model_type]
        windows, context_tokens = _windows(config, architecture), _context_limit(config, architecture)
        return Settings(config, architecture, windows, context_tokens, wrapper)
    except ModelError:
        raise
    except Exception as error:
        raise invalid_config(error) from error


def invalid_config(error: Exception) -> ModelError:
    """transformers rejects a bad setting with an exception of any type."""
    return ModelError(f"{CONFIG_FILE} has an invalid setting ({one_line(error)}). Correct it, or copy it again.")


def _unwrapped(written: dict[str, Any]) -> dict[str, Any]:
    """The config of a text model that computes what the wrapper does with text."""
    model_type, text = written["model_type"], written.get(TEXT_CONFIG)
    wrapper = WRAPPERS[model_type]
    _refuse_other_classes(written, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[model_type])
    refuse_settings(written)
    if not isinstance(text, dict):
        raise ModelError(f"{CONFIG_FILE} is of a {model_type} model, but has no {TEXT_CONFIG}. {COPY_AGAIN}")
    if (text_type := text.get("model_type", wrapper.text_types[0])) not in wrapper.text_types:
        raise ModelError(
            f"The text model in this {model_type} model is {text_type!r}, and only {' or '.join(wrapper.text_types)} "
            f"is supported there as safetensors. {_USE_GGUF}"
        )
    # The head is the wrapper's. Where that is silent transformers ties, even if the text model says not to. Then
    # weights that have lost their head would load, and answer wrongly.
    tying = {key: bool(written[key]) for key in ["tie_word_embeddings"] if key in written}
    return text | {"model_type": text_type} | tying | wrapper.overridden


def _refuse_other_classes(written: dict[str, Any], own_class: str | None) -> None:
    # Many publishers still ship a copy of code that transformers has since taken in, under the same class name.
    code = written.get("auto_map") or {}
    named_class = next(filter(None, map(code.get, _CODE_KEYS)), None)
    if named_class and named_class.rpartition(".")[2] != own_class:
        raise remote_code(CONFIG_FILE, named_class)
    classes, is_known = written.get("architectures"), str(written.get("model_type")) in {*ARCHITECTURES, *WRAPPERS}
    if is_known and classes and not any(name.endswith(("ForCausalLM", "LMHeadModel", own_class)) for name in classes):
        raise ModelError(
            f"{CONFIG_FILE} describes {classes[0]!r}, which does not generate text. Use a {own_class} model."
        )


def _supported_type(written: dict[str, Any]) -> str:
    model_type = written.get("model_type")
    if model_type == "mistral" and "layer_types" in written:
        raise ModelError(
            f"{CONFIG_FILE} sets layer_types, which makes this mistral model the architecture 'ministral'. "
            f"That is not supported as safetensors. {_USE_GGUF}"
        )
    _refuse_other_classes(written, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(model_type)))
    if not isinstance(model_type, str):
        raise ModelError(f"{CONFIG_FILE} has no model_type. Use a copy of the model in Hugging Face's format.")
    if model_type not in ARCHITECTURES:
        raise ModelError(
            f"The architecture {model_type!r} is not supported as safetensors. {_USE_GGUF} "
            f"Or use one of: {', '.join(sorted([*ARCHITECTURES, *WRAPPERS]))}."
        )
    return model_type


def refuse_settings(written: dict[str, Any]) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if quantisation := written.get(key):
            method = quantisation.get("quant_method") if isinstance(quantisation, dict) else None
            raise quantised(f"{CONFIG_FILE} has {key}" + (f", with the method {method!r}" if method else ""))
    for key, effect in _REFUSED_WHEN_SET.items():
        if written.get(key):
            raise ModelError(f"{CONFIG_FILE} sets {key}, which {effect}. That is not supported: use another model.")
    if not written.get("is_causal", True):
        raise ModelError(f"{CONFIG_FILE} turns is_causal off, so tokens see later ones. Use a causal model.")
    for key in ("num_hidden_layers", "n_layer"):
        _require_count(key, written.get(key, 1), MAX_LAYERS)


def _refuse_unknown_activation(config: Config) -> None:
    # A key that the architecture does not declare is never read. Gemma 2 is published with such a hidden_act.
    for key in (key for key in ACTIVATION_KEYS if hasattr(type(config), key)):
        if (name := getattr(config, key)) is not None and name not in ACT2FN:
            raise ModelError(f"{CONFIG_FILE} gives {key} as {name!r}. It must be one of: {', '.join(sorted(ACT2FN))}.")


def remote_code(file_name: str, class_name: object) -> ModelError:
    return ModelError(
        f"{file_name} asks through auto_map for remote code ({class_name!r}), and Baton never runs code that comes "
        f"with a model. {_USE_GGUF}"
    )


def quantised(evidence: str) -> ModelError:
    return ModelError(
        f"Quantised safetensors are not supported: {evidence}. "
        "Use the model's bfloat16, float16 or float32 weights, or a quantised GGUF of it."
    )


def _require_count(key: str, value: object, limit: int) -> int:
    if not isinstance(value, int) or not 1 <= value <= limit:
        raise ModelError(f"{CONFIG_FILE} gives {key} as {value!r}. It must be a whole number from 1 to {limit}.")
    return value


def _windows(config: Config, architecture: Architecture) -> tuple[int | None, ...]:
    if architecture.windows is Windows.TYPED:
        for layer_type in config.layer_types:
            if layer_type not in (_SLIDING, _FULL):
                raise ModelError(f"{CONFIG_FILE} has {layer_type!r} in layer_types: not supported. {_USE_GGUF}")
        sliding = [config.layer_types[index] == _SLIDING for index in range(config.num_hidden_layers)]
    else:
        every = architecture.windows is Windows.UNIFORM and config.sliding_window is not None
        sliding = [every] * config.num_hidden_layers
    return tuple(
        _require_count("sliding_window", config.sliding_window, 1 << 31) if slides else None for slides in sliding
    )


def _context_limit(config: Config, architecture: Architecture) -> int:
    stated = _require_count("max_position_embeddings", config.max_position_embeddings, MAX_CONTEXT_TOKENS)
    if architecture.positions is Positions.LEARNED:
        return stated
    if architecture.positions is Positions.ROTARY_BY_LAYER_TYPE:
        return min(_rotary_limit(config.rope_parameters[kind], stated) for kind in set(config.layer_types))
    return _rotary_limit(config.rope_parameters, stated)


def _rotary_limit(rotary: dict[str, Any], stated: int) -> int:
    """How far one rotary table reaches.

    Dynamic and longrope tables change frequencies once any position in a call passes a threshold, which would spoil
    the cache and every other sequence in the step. So the context ends there: for dynamic, that is the stated length.
    """
    kind = rotary["rope_type"]
    if kind not in _ROTARY_TYPES:
        raise ModelError(f"{CONFIG_FILE} has the rope_type {kind!r}, which is not supported. {_USE_GGUF}")
    if kind == "longrope":
        key = "original_max_position_embeddings"
        return min(stated, _require_count(key, rotary[key], MAX_CONTEXT_TOKENS))
    if kind == "yarn" and rotary.get("factor"):
        # Publishers tell users to add YaRN to a config without raising its stated length.
        stretched = int(rotary["factor"] * rotary["original_max_position_embeddings"])
        return min(max(stated, stretched), MAX_CONTEXT_TOKENS)
    return stated
