"""GGUF embedding models. llama.cpp pools as the file says, and applies any dense layers that it has."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import llama_cpp
import numpy as np

from baton_contract.worker_pb2 import FORMAT_GGUF, MAX_STEP_TOKENS, Footprint, LoadRequest, Manifest
from baton_worker.embedding import embedder
from baton_worker.embedding.embedder import PASS_INPUTS, PASS_TOKENS, Embedder, Tokens
from baton_worker.engine.backend import Floats, ModelError, Progress
from baton_worker.fast.files import Header, layer_of
from baton_worker.fast.footprint import account, host_bytes, tokenizer_bytes
from baton_worker.fast.library import log
from baton_worker.fast.model import POOL_GRAIN_TOKENS, Context, Model, load_model
from baton_worker.fast.offload import Offload
from baton_worker.fast.steps import Batch, Decoder
from baton_worker.fast.tokenizer import GgufTokenizer

# What a GGUF has no word for, and `baton convert` adds. Any other file's vectors are normalised, as llama-server's are.
NORMALISES_KEY = "baton.embedding.normalises"
MAX_TOKENS_KEY = "baton.embedding.max_tokens"
PROMPT_KEY = "baton.embedding.prompt"

_LAST = llama_cpp.LLAMA_POOLING_TYPE_LAST
_POOLINGS = (llama_cpp.LLAMA_POOLING_TYPE_MEAN, llama_cpp.LLAMA_POOLING_TYPE_CLS, _LAST)
# An input that cannot be read in chunks needs memory by the square of its length.
_MOST_TOKENS_AT_ONCE = 8192
_ENCODING_BYTES_PER_CHARACTER = 200
# llama.cpp leaves out of its account the copy in which it quantises a product's input.
_COMPUTE_FACTOR = 1.5


def embeds(header: Header) -> bool:
    """A model with a classifier was trained to give scores, whatever pooling its file names."""
    return _pooling(header) in _POOLINGS and not {"cls.weight", "cls.output.weight"} & header.tensors.keys()


def inspect(outline: Model) -> Manifest:
    header, shape = outline.header, _Shape.of(outline)
    layer_bytes = [0] * outline.layer_count
    for name, tensor in header.tensors.items():
        if (layer := layer_of(name)) is not None and layer < outline.layer_count:
            layer_bytes[layer] += tensor.size_bytes
    # Memory is convex in the context, so it never passes the line between its two ends.
    least_tokens = min(PASS_TOKENS, shape.max_tokens)
    least_bytes, most_bytes = (shape.pass_bytes(tokens) for tokens in (least_tokens, shape.max_tokens))
    token_bytes = -((least_bytes - most_bytes) // max(1, shape.max_tokens - least_tokens))
    footprint = Footprint(
        layer_bytes=layer_bytes,
        embedding_bytes=max(0, account(shape.context(least_tokens)).weights_bytes - sum(layer_bytes)),
        scratch_bytes=least_bytes + embedder.SPARE_CHARACTERS * _ENCODING_BYTES_PER_CHARACTER,
        scratch_bytes_per_context_token=token_bytes + embedder.CHARACTERS_PER_TOKEN * _ENCODING_BYTES_PER_CHARACTER,
        runtime_bytes=host_bytes(header),
        tokenizer_bytes=tokenizer_bytes(header),
    )
    files = [path.name for path in header.paths]
    return embedder.describe(FORMAT_GGUF, header.architecture, files, shape.max_tokens, shape.width, footprint)


def load_embedder(header: Header, request: LoadRequest, progress: Progress) -> Embedder:
    model = load_model(header, None, Offload(), request, progress)
    shape = _Shape.of(model)
    if request.context_tokens > shape.max_tokens:
        raise ModelError(f"The model's limit is {shape.max_tokens} tokens. Deploy it with a smaller --context.")
    passes = _Passes(shape, request, progress)
    prompt = header.texts.get(PROMPT_KEY, "")
    loaded = Embedder(passes.embed, GgufTokenizer(model), f"llama.cpp {log.variant}", shape.width, prompt)
    return embedder.prove(loaded, request.context_tokens)


def _pooling(header: Header) -> int:
    return int(header.numbers.get(f"{header.architecture}.pooling_type", np.array(0)).flat[0])


@dataclass(frozen=True)
class _Shape:
    """How a model's passes are run, the same for an estimate as for serving."""

    model: Model
    # A causal model's last token depends on the others only through the cache. llama.cpp pools each chunk by itself,
    # so any other pooling would silently be that of the last chunk.
    reads_in_chunks: bool
    max_tokens: int
    width: int

    @classmethod
    def of(cls, model: Model) -> "_Shape":
        probe = Context(model, cache_tokens=POOL_GRAIN_TOKENS).handle
        is_causal = llama_cpp.llama_get_memory(probe) and llama_cpp.llama_get_causal_attn(probe)
        in_chunks = bool(is_causal) and _pooling(model.header) == _LAST
        trained = llama_cpp.llama_model_n_ctx_train(model.handle)
        max_tokens = min(trained, model.header.count(MAX_TOKENS_KEY, trained))
        max_tokens = max_tokens if in_chunks else min(max_tokens, _MOST_TOKENS_AT_ONCE)
        return cls(model, in_chunks, max_tokens, llama_cpp.llama_model_n_embd_out(model.handle))

    def step_tokens(self, context_tokens: int) -> int:
        return MAX_STEP_TOKENS if self.reads_in_chunks else max(context_tokens, PASS_TOKENS)

    def context(self, context_tokens: int, threads: int = 1) -> Context:
        step_tokens = self.step_tokens(context_tokens)
        return Context(
            self.model,
            cache_tokens=max(context_tokens, PASS_TOKENS),
            sequences=PASS_INPUTS,
            threads=threads,
            step_tokens=step_tokens,
            outputs=step_tokens,
            embeds=True,
        )

    def pass_bytes(self, context_tokens: int) -> int:
        context = self.context(context_tokens)
        counted = account(context)
        # A model that began as a language model still gives logits, for every token.
        logits = self.model.token_count if llama_cpp.llama_get_memory(context.handle) else 0
        output_bytes = 4 * self.step_tokens(context_tokens) * (logits + self.width)
        return counted.cache_bytes + int(_COMPUTE_FACTOR * counted.compute_bytes) + output_bytes


class _Passes:
    def __init__(self, shape: _Shape, request: LoadRequest, progress: Progress) -> None:
        self._context = shape.context(request.context_tokens, request.threads)
        self._step_tokens = shape.step_tokens(request.context_tokens)
        self._batch = Batch(0, takes_tokens=True, capacity=self._step_tokens)
        self._batch.wanted[:] = 1
        self._decoder = Decoder(self._context, progress)
        self._width = shape.width
        self._normalises = bool(shape.model.header.numbers.get(NORMALISES_KEY, np.array(True)).all())

    def embed(self, inputs: Sequence[Tokens]) -> Floats:
        handle, batch, lengths = self._context.handle, self._batch, [len(tokens) for tokens in inputs]
        if memory := llama_cpp.llama_get_memory(handle):
            llama_cpp.llama_memory_clear(memory, False)
        tokens, slots = np.concatenate(inputs), np.repeat(np.arange(len(inputs)), lengths)
        positions = np.concatenate([np.arange(length) for length in lengths])
        vectors = np.empty((len(inputs), self._width), np.float32)
        for first in range(0, len(tokens), self._step_tokens):
            batch.native.n_tokens = count = min(self._step_tokens, len(tokens) - first)
            for target, source in ((batch.tokens, tokens), (batch.slots, slots), (batch.positions, positions)):
                target[:count] = source[first : first + count]
            self._decoder.decode(batch)
            # An input that goes on into the next chunk gets its vector again there.
            for slot in range(batch.slots[0], batch.slots[count - 1] + 1):
                pooled = ctypes.cast(llama_cpp.llama_get_embeddings_seq(handle, slot), ctypes.POINTER(ctypes.c_float))
                vectors[slot] = np.ctypeslib.as_array(pooled, (self._width,))
        return embedder.unit_length(vectors) if self._normalises else vectors
