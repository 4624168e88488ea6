"""The encoders that are implemented. They share one layer, and differ in names and in how they mark positions."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class LayerParts[Part](NamedTuple):
    query: Part
    key: Part
    value: Part
    output: Part
    attention_norm: Part
    up: Part
    down: Part
    final_norm: Part


@dataclass(frozen=True)
class Family:
    body: str  # what a model with a head puts before each tensor's name
    layers: str
    parts: LayerParts[str]
    has_token_types: bool = True
    # Positions count from the padding token's id, and skip that token.
    counts_from_padding: bool = False
    has_distance_bias: bool = False
    # The config's names.
    inner_width: str = "intermediate_size"
    activation: str = "hidden_act"
    fixed_epsilon: float | None = None


_FEED_FORWARD = ("intermediate.dense", "output.dense", "output.LayerNorm")
_BERT = Family(
    "bert",
    "encoder.layer",
    LayerParts(
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
        "attention.output.LayerNorm",
        *_FEED_FORWARD,
    ),
)
_ROBERTA = replace(_BERT, body="roberta", counts_from_padding=True)

FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": Family(
        "distilbert",
        "transformer.layer",
        LayerParts(
            "attention.q_lin",
            "attention.k_lin",
            "attention.v_lin",
            "attention.out_lin",
            "sa_layer_norm",
            "ffn.lin1",
            "ffn.lin2",
            "output_layer_norm",
        ),
        has_token_types=False,
        inner_width="hidden_dim",
        activation="activation",
        fixed_epsilon=1e-12,
    ),
    "mpnet": Family(
        "mpnet",
        "encoder.layer",
        LayerParts(
            "attention.attn.q",
            "attention.attn.k",
            "attention.attn.v",
            "attention.attn.o",
            "attention.LayerNorm",
            *_FEED_FORWARD,
        ),
        has_token_types=False,
        counts_from_padding=True,
        has_distance_bias=True,
    ),
}
