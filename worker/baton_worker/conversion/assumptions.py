"""Settings that llama.cpp takes for granted. The converter passes over them in silence, and every answer changes."""

from collections.abc import Iterator
from typing import Any

from baton_worker.reference.settings import ACTIVATION_KEYS, Settings

_FIXED: dict[str, dict[str, object]] = {
    "deepseek_v3": {"rope_interleave": True},
    "gpt2": {"scale_attn_by_inverse_layer_idx": False, "scale_attn_weights": True},
    "gpt_oss": {"swiglu_limit": 7.0},
    "olmoe": {"clip_qkv": None, "norm_topk_prob": False},
    "qwen2_moe": {"norm_topk_prob": False},
    "qwen3_moe": {"norm_topk_prob": True},
}
# llama.cpp knows these by their number of layers.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}
_EXAONE_32B_LAYERS = 64


def ignored_settings(settings: Settings) -> Iterator[str]:
    """Each as config.json names it."""
    config = settings.config
    kind, layers = config.model_type, config.num_hidden_layers
    assumed = dict(_FIXED.get(kind, {}))
    if kind in _GEMMA_27B_LAYERS:
        is_27b = layers == _GEMMA_27B_LAYERS[kind]
        assumed["query_pre_attn_scalar"] = (
            config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
        )
    if kind == "smollm3":
        assumed["no_rope_layers"] = [int((layer + 1) % 4 != 0) for layer in range(layers)]
    yield from (name for name, value in assumed.items() if getattr(config, name) != value)

    usual = type(config)().to_dict()
    yield from (
        name for name in ACTIVATION_KEYS if name in usual and _family(usual[name]) != _family(getattr(config, name))
    )

    rotaries = _rotaries(getattr(config, "rope_parameters", None) or {})
    if any(rotary.get("rope_type") == "proportional" for rotary in rotaries):
        yield "rope_type"
    if any(rotary.get("mscale") != rotary.get("mscale_all_dim") for rotary in rotaries):
        yield "mscale"
    if kind == "olmo3" and len({rotary["rope_theta"] for rotary in rotaries}) > 1:
        yield "rope_theta"
    if kind == "exaone4" and any(settings.windows) and layers != _EXAONE_32B_LAYERS:
        yield "sliding_window"


def _family(activation: str) -> str:
    """The forms of GELU differ by less than any quantisation does."""
    return "gelu" if activation.startswith("gelu") else activation.replace("swish", "silu")


def _rotaries(parameters: dict[str, Any]) -> list[dict[str, Any]]:
    """One for each kind of layer."""
    return [each for each in parameters.values() if isinstance(each, dict)] or [parameters]
