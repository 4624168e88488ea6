"""What is asked of a backend's embedding model. It always runs whole, and keeps nothing from one pass to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton_contract.worker_pb2 import MAX_EMBED_INPUTS, MAX_STEP_TOKENS, Footprint, Format, Manifest
from baton_worker.engine.backend import Floats, ModelError, Tokenizer

# A pass holds no more than these, unless one input alone is longer. It is also the longest that a newcomer waits for.
PASS_TOKENS = 512
PASS_INPUTS = 64
# A longer text is refused before it is tokenised, which takes some hundred bytes for each character.
CHARACTERS_PER_TOKEN = 16
SPARE_CHARACTERS = 16_384

# A request's text as gRPC, protobuf and Python hold it, and its ids. The largest body has about this many tokens.
_REQUEST_BYTES_PER_TOKEN, _MOST_REQUEST_TOKENS = 24, 4_000_000
# As an array, as a message, and twice on its way out.
_VECTOR_COPIES = 4

type Tokens = NDArray[np.int32]


@dataclass(frozen=True)
class Embedder:
    # One pass, as [inputs, width]. Only one thread ever calls it, the one that loaded it.
    embed: Callable[[Sequence[Tokens]], Floats]
    tokenizer: Tokenizer
    compute: str  # see LoadReply
    width: int
    prompt: str = ""  # goes before every text
    shorter_widths: tuple[int, ...] = ()  # those that the model was trained to be cut to

    def encode(self, text: str) -> list[int]:
        """As in sentence-transformers, a typed [SEP] is that token. Some models are trained to part fields with it."""
        return self.tokenizer.encode(self.prompt + text, parse_special=True, add_special=True)


def prove(embedder: Embedder, context_tokens: int) -> Embedder:
    """A model that cannot embed should fail its load, and not its first request."""
    tokens = embedder.encode("A first text.")[:context_tokens]
    vectors = embedder.embed([np.array(tokens, np.int32)])
    if vectors.shape != (1, embedder.width) or not (np.isfinite(vectors).all() and vectors.any()):
        raise ModelError(
            f"The model did not give {embedder.width} usable numbers for a first text, so its weights are damaged. "
            "Download or convert it again."
        )
    return embedder


def unit_length(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12), np.float32)


def describe(
    kind: Format.ValueType, architecture: str, files: Sequence[str], max_tokens: int, width: int, model: Footprint
) -> Manifest:
    """`model` lacks only what requests hold."""
    manifest = Manifest(
        format=kind,
        architecture=architecture,
        files=files,
        max_context_tokens=max_tokens,
        why_not_sliceable="An embedding model runs whole: leave out --slices.",
        cpu=model,
        max_parallel=MAX_STEP_TOKENS,
        embeds=True,
    )
    manifest.cpu.cache_bytes_per_token[:] = [0] * len(model.layer_bytes)
    text_bytes = _REQUEST_BYTES_PER_TOKEN * min(MAX_EMBED_INPUTS * max_tokens, _MOST_REQUEST_TOKENS)
    manifest.cpu.logits_bytes_per_sequence = text_bytes + _VECTOR_COPIES * MAX_EMBED_INPUTS * 4 * width
    return manifest
