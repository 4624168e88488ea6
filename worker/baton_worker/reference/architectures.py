"""The architectures that can be sliced, and what each does outside its layers.

A slice runs transformers' layer modules but not the model's `forward`, so whatever that does must be written here.
The defaults are Llama's. Each row, and each departure from the defaults, is proven in tests/parity.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

# A transformers config, whose attributes differ from one architecture to the next.
type Config = Any


class Windows(enum.Enum):
    """Which layers see only the last `sliding_window` tokens."""

    NONE = enum.auto()  # even if the config has the setting
    UNIFORM = enum.auto()
    TYPED = enum.auto()  # those that `layer_types` calls sliding


class Positions(enum.Enum):
    ROTARY = enum.auto()
    ROTARY_BY_LAYER_TYPE = enum.auto()
    LEARNED = enum.auto()  # a second embedding, `wpe`, added to the first


@dataclass(frozen=True)
class Architecture:
    # Attributes of the model's body.
    embedding: str = "embed_tokens"
    layers: str = "layers"
    final_norm: str = "norm"
    # Replacements that turn a parameter's name into the one that published checkpoints give it.
    published_names: tuple[tuple[str, str], ...] = ()

    windows: Windows = Windows.NONE
    positions: Positions = Positions.ROTARY
    embedding_scale: Callable[[Config], float] | None = None
    logit_scale: Callable[[Config], float] | None = None
    logit_cap: Callable[[Config], float | None] | None = None


_UNIFORM = Architecture(windows=Windows.UNIFORM)
_TYPED = Architecture(windows=Windows.TYPED)
_GEMMA = Architecture(embedding_scale=lambda config: config.hidden_size**0.5)
_GEMMA2 = replace(_GEMMA, windows=Windows.TYPED, logit_cap=lambda config: config.final_logit_softcapping)
_GRANITE = Architecture(
    embedding_scale=lambda config: config.embedding_multiplier,
    logit_scale=lambda config: 1 / config.logits_scaling,
)
_COHERE = Architecture(logit_scale=lambda config: config.logit_scale)

ARCHITECTURES = {
    "cohere": _COHERE,
    "cohere2": replace(_COHERE, windows=Windows.TYPED),
    "deepseek_v3": Architecture(),
    "exaone4": _TYPED,
    "falcon": Architecture(embedding="word_embeddings", layers="h", final_norm="ln_f"),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": replace(_GEMMA2, positions=Positions.ROTARY_BY_LAYER_TYPE),
    "glm4": Architecture(),
    "gpt2": Architecture(embedding="wte", layers="h", final_norm="ln_f", positions=Positions.LEARNED),
    "gpt_neox": Architecture(
        embedding="embed_in", final_norm="final_layer_norm", published_names=(("lm_head.", "embed_out."),)
    ),
    "gpt_oss": _TYPED,
    "granite": _GRANITE,
    "granitemoe": replace(
        _GRANITE,
        published_names=(
            ("experts.gate_up_proj", "input_linear.weight"),
            ("experts.down_proj", "output_linear.weight"),
            ("router.weight", "router.layer.weight"),
        ),
    ),
    "llama": Architecture(),
    "ministral3": _UNIFORM,
    "mistral": _UNIFORM,
    "mixtral": replace(
        _UNIFORM,
        published_names=(
            (".mlp.", ".block_sparse_moe."),
            (".gate_proj.", ".w1."),
            (".down_proj.", ".w2."),
            (".up_proj.", ".w3."),
        ),
    ),
    "olmo": Architecture(),
    "olmo2": Architecture(),
    "olmo3": replace(_TYPED, positions=Positions.ROTARY_BY_LAYER_TYPE),
    "olmoe": Architecture(),
    "phi": Architecture(final_norm="final_layernorm"),
    "phi3": _UNIFORM,
    "qwen2": _TYPED,
    "qwen2_moe": _TYPED,
    "qwen3": _TYPED,
    "qwen3_moe": _UNIFORM,
    "smollm3": _TYPED,
    "stablelm": Architecture(),
    "starcoder2": _UNIFORM,
}
