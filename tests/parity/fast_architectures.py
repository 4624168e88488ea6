"""A tiny GGUF of each architecture that can be sliced, with every setting that a slice could get wrong."""

from dataclasses import dataclass, field, replace

import numpy as np

from tests.parity.fast_models import HEAD_WIDTH, HEADS, KEY_HEADS, TOKENS, WIDTH, write_model

INNER, EXPERTS, WINDOW = 64, 4, 8


def attention(head_width=HEAD_WIDTH):
    return {
        "attn_norm.weight": (WIDTH,),
        "attn_q.weight": (HEADS * head_width, WIDTH),
        "attn_k.weight": (KEY_HEADS * head_width, WIDTH),
        "attn_v.weight": (KEY_HEADS * head_width, WIDTH),
        "attn_output.weight": (WIDTH, HEADS * head_width),
        "ffn_norm.weight": (WIDTH,),
    }


def feed_forward(suffix="", *experts):
    shapes = {"gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}
    return {f"ffn_{name}{suffix}.weight": (*experts, *shape) for name, shape in shapes.items()}


def head_norms(head_width=HEAD_WIDTH):
    return {"attn_q_norm.weight": (head_width,), "attn_k_norm.weight": (head_width,)}


DENSE = attention() | feed_forward()
ROUTED = attention() | feed_forward("_exps", EXPERTS) | {"ffn_gate_inp.weight": (EXPERTS, WIDTH)}
ROUTING = {"expert_count": EXPERTS, "expert_used_count": 2}
BIASES = {"attn_q.bias": (WIDTH,), "attn_k.bias": (HEAD_WIDTH,), "attn_v.bias": (HEAD_WIDTH,)}
SCALES = {"embedding_scale": 12.0, "residual_scale": 0.22, "attention.scale": 0.25, "logit_scale": 0.5}
TIED = {"output.weight": None}


@dataclass(frozen=True)
class Tiny:
    architecture: str
    layer: dict
    settings: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)
    layer_count: int = 4

    def write(self, folder, **options):
        folder.mkdir(exist_ok=True)
        settings = {"block_count": self.layer_count, "feed_forward_length": INNER} | self.settings
        layers = [self.layer] * self.layer_count
        return write_model(
            folder / "tiny.gguf", self.architecture, layers=layers, settings=settings, tensors=self.tensors, **options
        )

    def but(self, settings):
        return replace(self, settings=self.settings | settings)


def gemma(head_width):
    """As in the real ones, a head is not the width over the heads. Layer 5 alone is global, and rotates otherwise."""
    layer = attention(head_width) | head_norms(head_width) | feed_forward()
    layer |= {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
    settings = {
        "attention.key_length": head_width,
        "attention.value_length": head_width,
        "attention.sliding_window": WINDOW,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 100.0,
        "rope.scaling.type": "linear",
        "rope.scaling.factor": 8.0,
        "final_logit_softcapping": 30.0,
    }
    return Tiny("gemma3", layer, settings, TIED, layer_count=7)


def rope_factors(most):
    return np.linspace(1, most, HEAD_WIDTH // 2, dtype=np.float32)


ARCHITECTURES = {
    "llama": Tiny("llama", DENSE, {"rope.freq_base": 500.0}, {"rope_freqs.weight": rope_factors(8)}),
    "qwen2": Tiny("qwen2", DENSE | BIASES, {}, {"output.bias": np.linspace(-1, 1, len(TOKENS), dtype=np.float32)}),
    "qwen3": Tiny("qwen3", DENSE | head_norms(), {}, TIED),
    "qwen3moe": Tiny("qwen3moe", ROUTED | head_norms(), ROUTING | {"expert_feed_forward_length": INNER}),
    "granite": Tiny("granite", DENSE, SCALES, TIED),
    "granitemoe": Tiny("granitemoe", ROUTED, SCALES | ROUTING, TIED),
    # The two attention scales that llama.cpp chooses between differ by a factor of 2, which rounds nothing.
    "gemma3": gemma(HEAD_WIDTH // 4),
}

_LLAMA, _GEMMA, _GRANITE_MOE = (ARCHITECTURES[name] for name in ("llama", "gemma3", "granitemoe"))
_PATTERN = "attention.sliding_window_pattern"
_YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}
VARIANTS = {
    "Mixtral": Tiny("llama", ROUTED, ROUTING),
    "sizes for each layer": _LLAMA.but({"attention.head_count": [HEADS] * 4, "feed_forward_length": [INNER] * 4}),
    "LongRoPE": Tiny(
        "llama",
        DENSE,
        {"rope.scaling.type": "longrope", "rope.scaling.original_context_length": 256},
        {"rope_factors_short.weight": rope_factors(2), "rope_factors_long.weight": rope_factors(8)},
    ),
    "YaRN": ARCHITECTURES["qwen3"].but(_YARN),
    "no rotation": ARCHITECTURES["granite"].but({"rope.scaling.finetuned": False}),
    "a shared expert": replace(
        _GRANITE_MOE.but({"expert_shared_feed_forward_length": INNER}), layer=ROUTED | feed_forward("_shexp")
    ),
    "a period of 2": replace(_GEMMA.but({_PATTERN: 2}), layer_count=4),
    "a period of 0": replace(_GEMMA.but({_PATTERN: 0}), layer_count=3),
    "a listed pattern": replace(_GEMMA.but({_PATTERN: [False, True, True, False]}), layer_count=4),
    "no window": replace(_GEMMA.but({"attention.sliding_window": 0}), layer_count=3),
}

# The layer counts by which llama.cpp's source recognises a size of each architecture.
KNOWN_COUNTS = {
    "llama": (16, 22, 26, 28, 30, 32, 36, 40, 48, 60, 80),
    "qwen2": (24, 28, 32, 36, 40, 48, 64, 80),
    "qwen3": (28, 36, 40, 64),
    "qwen3moe": (48, 94),
    "granite": (32, 40, 64),
    "granitemoe": (24, 32),
    "gemma3": (18, 26, 32, 34, 48, 62),
}
