"""Tiny models of each kind of cache that llama.cpp has."""

from tests.parity import fast_architectures as parts
from tests.parity.fast_models import ATTENTION, FEED_FORWARD, HEAD_WIDTH, KEY_HEADS, LAYERS, WIDTH, write_model

WINDOW = 8
INNER, STATE, RANK, KERNEL = 2 * WIDTH, 16, 8, 4
STATE_SPACE_SETTINGS = {
    "ssm.conv_kernel": KERNEL,
    "ssm.inner_size": INNER,
    "ssm.state_size": STATE,
    "ssm.time_step_rank": RANK,
}
STATE_SPACE = {
    "attn_norm.weight": (WIDTH,),
    "ssm_in.weight": (2 * INNER, WIDTH),
    "ssm_conv1d.weight": (INNER, KERNEL),
    "ssm_conv1d.bias": (INNER,),
    "ssm_x.weight": (RANK + 2 * STATE, INNER),
    "ssm_dt.weight": (INNER, RANK),
    "ssm_dt.bias": (INNER,),
    "ssm_a": (INNER, STATE),
    "ssm_d": (INNER,),
    "ssm_out.weight": (WIDTH, INNER),
}


def sliding(path):
    layer = ATTENTION | FEED_FORWARD | {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
    settings = {"attention.sliding_window": WINDOW}
    return write_model(path, "gemma2", layers=[layer] * LAYERS, settings=settings, tensors={"output.weight": None})


def recurrent(path):
    settings = STATE_SPACE_SETTINGS | {"attention.head_count": 0, "attention.head_count_kv": 0}
    return write_model(path, "mamba", layers=[STATE_SPACE] * LAYERS, settings=settings)


def hybrid(path):
    """Only the second layer and the fourth attend."""
    norms = {"ssm_dt_norm.weight": (RANK,), "ssm_b_norm.weight": (STATE,), "ssm_c_norm.weight": (STATE,)}
    layers = [STATE_SPACE | norms | FEED_FORWARD, ATTENTION | FEED_FORWARD] * 2
    settings = STATE_SPACE_SETTINGS | {"attention.head_count_kv": [0, KEY_HEADS] * 2}
    return write_model(path, "jamba", layers=layers, settings=settings)


def sparse(path):
    """MiniMax-M3, whose tokens each attend to two blocks of 16 others."""
    indexer = {"head_count": KEY_HEADS, "key_length": HEAD_WIDTH, "top_k": 2, "block_size": 16, "local_blocks": 1}
    settings = {f"attention.indexer.{key}": value for key, value in indexer.items()} | parts.ROUTING
    settings |= {"expert_feed_forward_length": parts.INNER, "expert_shared_count": 1, "expert_gating_func": 2}
    layer = parts.ROUTED | parts.feed_forward("_shexp") | parts.head_norms() | {"exp_probs_b.bias": (parts.EXPERTS,)}
    for name in "qk":
        layer |= {f"indexer.{name}_proj.weight": (HEAD_WIDTH, WIDTH), f"indexer.{name}_norm.weight": (HEAD_WIDTH,)}
    return write_model(path, "minimax-m3", layers=[layer] * LAYERS, settings=settings)


FAMILIES = [write_model, sliding, recurrent, hybrid]
