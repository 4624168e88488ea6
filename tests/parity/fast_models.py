"""Tiny GGUF models with random weights, and the few calls that tests of the fast backend share."""

import gguf
import llama_cpp
import numpy as np

from baton_contract.worker_pb2 import FORMAT_GGUF, LoadRequest, Row
from baton_worker.engine.backend import Progress
from baton_worker.fast.library import start
from baton_worker.fast.loading import load

LAYERS, WIDTH, HEADS, KEY_HEADS = 4, 128, 2, 1
HEAD_WIDTH = WIDTH // HEADS
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"
BOS, EOS, END_OF_TURN = 1, 2, 3
TOKENS = [
    ("<unk>", gguf.TokenType.UNKNOWN),
    *((text, gguf.TokenType.CONTROL) for text in ("<s>", "</s>", "<|im_end|>")),
    *((f"<0x{byte:02X}>", gguf.TokenType.BYTE) for byte in range(256)),
    *((text, gguf.TokenType.NORMAL) for text in ("▁", "▁a", *"abcdefghijklmnopqrstuvwxy")),
    ("[PAD287]", gguf.TokenType.UNUSED),
]

SETTINGS = {
    "context_length": 4096,
    "block_count": LAYERS,
    "embedding_length": WIDTH,
    "feed_forward_length": 2 * WIDTH,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KEY_HEADS,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
ATTENTION = {
    "attn_q.weight": (WIDTH, WIDTH),
    "attn_k.weight": (KEY_HEADS * HEAD_WIDTH, WIDTH),
    "attn_v.weight": (KEY_HEADS * HEAD_WIDTH, WIDTH),
    "attn_output.weight": (WIDTH, WIDTH),
}
FEED_FORWARD = {
    "attn_norm.weight": (WIDTH,),
    "ffn_norm.weight": (WIDTH,),
    "ffn_gate.weight": (2 * WIDTH, WIDTH),
    "ffn_up.weight": (2 * WIDTH, WIDTH),
    "ffn_down.weight": (WIDTH, 2 * WIDTH),
}


def write_model(path, architecture="llama", *, layers=None, settings=None, metadata=None, tensors=None, **storage):
    """`layers` has the tensor shapes of each layer. A None in `metadata` or `tensors` leaves that entry out."""
    random = np.random.default_rng(0)
    shapes = {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": (WIDTH,)}
    shapes["output.weight"] = shapes["token_embd.weight"]
    for index, layer in enumerate(layers or [ATTENTION | FEED_FORWARD] * LAYERS):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    weights = {name: _random_tensor(random, name, shape) for name, shape in shapes.items()}
    entries = {f"{architecture}.{key}": value for key, value in (SETTINGS | (settings or {})).items()} | {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [text for text, _ in TOKENS],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in TOKENS],
        "tokenizer.ggml.scores": [0.0] * len(TOKENS),
        "tokenizer.chat_template": TEMPLATE,
    }
    return _write(path, architecture, entries | (metadata or {}), weights | (tensors or {}), **storage)


def _write(path, architecture, entries, weights, *, part_tensors=0, quantised=False):
    """Returns the first file. `quantised` is Q4_0, which llama.cpp repacks for the CPU, in all but the routers."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=part_tensors)
    for key, value in entries.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in weights.items():
        if tensor is None:
            continue
        if quantised and tensor.ndim > 1 and "gate_inp" not in name:
            kind = gguf.GGMLQuantizationType.Q4_0
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def _random_tensor(random, name, shape):
    values = random.standard_normal(shape, np.float32)
    if name.endswith("norm.weight"):
        return 1 + values / 10
    return -np.abs(values) / 10 if name.endswith("ssm_a") else values / shape[-1] ** 0.5


def load_whole(path, progress=None, *, layers=LAYERS, **changes):
    """Load the model that is alone in the folder of `path`."""
    return load_slice(path, range(layers), layers, progress, **changes)


def load_slice(path, layers, layer_count, progress=None, **changes):
    fields = {"context_tokens": 256, "cache_tokens": 256, "parallel": 4, "threads": 1} | changes
    fields |= {"first_layer": layers.start, "end_layer": layers.stop, "layer_count": layer_count}
    return load(LoadRequest(path=str(path.parent), format=FORMAT_GGUF, **fields), progress or Progress())


class Chain:
    """Slices that are run one after another, as if they were one."""

    def __init__(self, slices):
        self.slices = slices

    def forward(self, rows, hidden=None):
        for part in self.slices:
            hidden = part.forward(rows, hidden)
        return hidden

    def fork(self, source, sequence, tokens):
        for part in self.slices:
            part.fork(source, sequence, tokens)

    def free(self, sequence):
        for part in self.slices:
            part.free(sequence)


def generate(whole, prompt, count):
    """Greedy tokens, and the logits that each was picked from."""
    tokens, logits = [], []
    row = Row(sequence=1, tokens=prompt, outputs=1)
    for _ in range(count):
        logits.append(whole.forward([row], None)[0].copy())
        tokens.append(int(logits[-1].argmax()))
        row = Row(sequence=1, start=row.start + len(row.tokens), tokens=tokens[-1:], outputs=1)
    whole.free(1)
    return tokens, np.array(logits)


def generate_with_binding(path, prompt, count, **options):
    """The same from llama-cpp-python's own loop, which takes steps of the same shapes."""
    start()
    llama = llama_cpp.Llama(str(path), n_ctx=256, n_threads=1, n_threads_batch=1, flash_attn=True, **options)
    tokens, logits = [], []
    for token in llama.generate(prompt, temp=0, repeat_penalty=1):
        tokens.append(token)
        logits.append(llama_cpp.llama_get_logits_ith(llama.ctx, -1)[: llama.n_vocab()])
        if len(tokens) == count:
            break
    llama.close()
    return tokens, np.array(logits, np.float32)


def write_embedder(path, architecture="bert", pooling="MEAN", metadata=None, context_tokens=640, **changes):
    """An embedding model whose texts have a start and an end token. Any architecture but bert has Llama's tensors."""
    settings = {"pooling_type": int(gguf.PoolingType[pooling]), "context_length": context_tokens}
    metadata = {"tokenizer.ggml.add_eos_token": True, "tokenizer.chat_template": None} | (metadata or {})
    if architecture == "bert":
        settings |= {"attention.causal": False, "attention.head_count_kv": HEADS, "attention.layer_norm_epsilon": 1e-5}
        metadata["tokenizer.ggml.token_type_count"] = 1
        layer = {f"attn_{name}.weight": (WIDTH, WIDTH) for name in ("q", "k", "v", "output")}
        layer |= {name: FEED_FORWARD[name] for name in ("ffn_up.weight", "ffn_down.weight")}
        layer |= {f"{name}_output_norm.{part}": (WIDTH,) for name in ("attn", "layer") for part in ("weight", "bias")}
        shapes = {"position_embd.weight": (context_tokens, WIDTH), "token_embd_norm.weight": (WIDTH,)}
        shapes["token_embd_norm.bias"] = (WIDTH,)
        random = np.random.default_rng(1)
        tensors = {name: _random_tensor(random, name, shape) for name, shape in shapes.items()}
        tensors |= {"output.weight": None, "output_norm.weight": None} | changes.pop("tensors", {})
        changes |= {"layers": [layer] * LAYERS, "tensors": tensors}
    return write_model(path, architecture, settings=settings, metadata=metadata, **changes)
