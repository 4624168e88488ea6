"""A sharded Llama with a 70B model's embedding and attention, written in seconds, and an oracle that shares no code.

Each block of rows is a stretch of one pool of random numbers, from a place that its name decides. So no two rows are
alike, and the oracle needs no file: it is right even if the files were written, stored or copied wrongly.
"""

import functools
import json
import math
import os
import random
import shutil
import struct

import numpy as np

from tests.models import SMOL, download

WIDTH, VOCABULARY, HEADS, KEY_HEADS, HEAD_WIDTH = 8192, 128_256, 64, 8, 128
# Fewer and narrower than a 70B model's 80 and 28,672.
LAYERS, INNER = 7, 2048
SHARD_BYTES = 1_000_000_000
EPSILON = 1e-5
EMBEDDING, FINAL_NORM = "model.embed_tokens.weight", "model.norm.weight"
_POOL_NUMBERS, _BLOCK_NUMBERS = 1 << 24, 1 << 21


def shapes():
    layer = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * HEAD_WIDTH, WIDTH),
        "self_attn.k_proj": (KEY_HEADS * HEAD_WIDTH, WIDTH),
        "self_attn.v_proj": (KEY_HEADS * HEAD_WIDTH, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD_WIDTH),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (INNER, WIDTH),
        "mlp.up_proj": (INNER, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
    }
    layers = {_name(number, part): shape for number in range(LAYERS) for part, shape in layer.items()}
    return {EMBEDDING: (VOCABULARY, WIDTH), **layers, FINAL_NORM: (WIDTH,)}


def tokenizer():
    """SmolLM2's, which llama.cpp's converter knows, and tokens that no text is split into, up to a large model's."""
    settings = json.loads((download(SMOL) / "tokenizer.json").read_bytes())
    spellings = settings["model"]["vocab"]
    spellings |= {f"word{token}": token for token in range(len(spellings), VOCABULARY)}
    return json.dumps(settings)


def write(folder):
    folder.mkdir()
    shutil.copy(download(SMOL) / "tokenizer_config.json", folder)
    (folder / "tokenizer.json").write_text(tokenizer())
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "head_dim": HEAD_WIDTH,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 8192,
        "rms_norm_eps": EPSILON,
        "rope_theta": 10_000.0,
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "torch_dtype": "bfloat16",
    }
    (folder / "config.json").write_text(json.dumps(config))
    shards, places = _shards(), {}
    for number, names in enumerate(shards, 1):
        _write_shard(folder / (file := f"model-{number:05}-of-{len(shards):05}.safetensors"), names)
        places |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def logprobs(prompt, orders):
    """Of the token after the prompt: a row for each order in which to run the layers. [orders, vocabulary]."""
    rows = _BLOCK_NUMBERS // WIDTH
    table = [_widened(_block(EMBEDDING, token // rows)[token % rows]) for token in prompt]
    hidden = np.stack([table] * len(orders))  # [orders, tokens, width]
    for place in range(max(map(len, orders))):
        for layer in {order[place] for order in orders if place < len(order)}:
            taking = [row for row, order in enumerate(orders) if order[place : place + 1] == [layer]]
            hidden[taking] = _layer(layer, hidden[taking])
    logits = _times(EMBEDDING, _normed(FINAL_NORM, hidden[:, -1]))
    logits -= logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def _name(layer, part):
    return f"model.layers.{layer}.{part}.weight"


@functools.cache
def _pool():
    """In bfloat16. Each product about keeps its input's size, so every layer adds as much to the result as another."""
    return _narrowed(np.random.default_rng(0).standard_normal(_POOL_NUMBERS, np.float32) * 0.015)


def _narrowed(numbers):
    return (numbers.view(np.uint32) >> 16).astype(np.uint16)


def _widened(numbers):
    return np.left_shift(numbers, 16, dtype=np.uint32).view(np.float32)


def _block(name, number):
    *height, width = shapes()[name]
    start = random.Random(f"{name} {number}").randrange(_POOL_NUMBERS - _BLOCK_NUMBERS)
    if not height:
        return _narrowed(1 + 10 * _widened(_pool()[start : start + width]))
    rows = min(_BLOCK_NUMBERS // width, height[0] - number * (_BLOCK_NUMBERS // width))
    return _pool()[start : start + rows * width].reshape(rows, width)


def _blocks(name):
    return (_block(name, number) for number in range(math.ceil(math.prod(shapes()[name]) / _BLOCK_NUMBERS)))


def _size_bytes(name):
    return 2 * math.prod(shapes()[name])


def _shards():
    shards = [[]]
    for name in shapes():
        if shards[-1] and sum(map(_size_bytes, [*shards[-1], name])) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(name)
    return shards


def _write_shard(path, names):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name in names:
        header[name] = {"dtype": "BF16", "shape": shapes()[name], "data_offsets": [end, end := end + _size_bytes(name)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            file.writelines(block.data for block in _blocks(name))
        file.flush()
        os.fsync(file.fileno())


def _times(name, x):
    flat = x.reshape(-1, x.shape[-1])
    return np.concatenate([_widened(block) @ flat.T for block in _blocks(name)]).T.reshape(*x.shape[:-1], -1)


def _normed(name, x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * _widened(_block(name, 0))


def _rotated(x):
    """[orders, heads, tokens, head width]"""
    half = HEAD_WIDTH // 2
    angles = np.outer(np.arange(x.shape[2]), 10_000.0 ** (-np.arange(half) / half)).astype(np.float32)
    first, second, cos, sin = x[..., :half], x[..., half:], np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _layer(layer, hidden):
    count, tokens, _ = hidden.shape
    x = _normed(_name(layer, "input_layernorm"), hidden)
    queries, keys, values = (
        _times(_name(layer, f"self_attn.{kind}_proj"), x).reshape(count, tokens, -1, HEAD_WIDTH).swapaxes(1, 2)
        for kind in "qkv"
    )
    keys, values = (each.repeat(HEADS // KEY_HEADS, 1) for each in (keys, values))
    scores = _rotated(queries) @ _rotated(keys).swapaxes(2, 3) / math.sqrt(HEAD_WIDTH)
    weights = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
    mixed = (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(1, 2).reshape(count, tokens, -1)
    hidden = hidden + _times(_name(layer, "self_attn.o_proj"), mixed)
    x = _normed(_name(layer, "post_attention_layernorm"), hidden)
    gate, up = (_times(_name(layer, f"mlp.{kind}_proj"), x) for kind in ("gate", "up"))
    return hidden + _times(_name(layer, "mlp.down_proj"), gate / (1 + np.exp(-gate)) * up)
