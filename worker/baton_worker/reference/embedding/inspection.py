"""Describes a sentence-transformers model to the agent, with an upper bound on its memory."""

import mmap
from collections.abc import Iterable
from pathlib import Path

from baton_contract.worker_pb2 import FORMAT_SAFETENSORS, Footprint, Manifest
from baton_worker.embedding.embedder import CHARACTERS_PER_TOKEN, PASS_TOKENS, SPARE_CHARACTERS, describe
from baton_worker.reference.checkpoint import StoredTensor
from baton_worker.reference.embedding.outline import Outline, read_outline, read_tokenizer
from baton_worker.reference.footprint import host_bytes, tokenizer_bytes
from baton_worker.reference.kernels.tuning import SCRATCH_BYTES

# At worst, a character is a token.
_ENCODING_BYTES_PER_CHARACTER = 540


def inspect(folder: Path, chosen: str | None = None) -> Manifest:
    outline = read_outline(folder, chosen)
    layer_bytes = [_weight_bytes(filter(None, (each for part in layer for each in part))) for layer in outline.layers]
    token_bytes = _pass_bytes_per_token(outline)
    footprint = Footprint(
        layer_bytes=layer_bytes,
        embedding_bytes=_weight_bytes(outline.tensors()) - sum(layer_bytes),
        scratch_bytes=SCRATCH_BYTES + PASS_TOKENS * token_bytes + SPARE_CHARACTERS * _ENCODING_BYTES_PER_CHARACTER,
        scratch_bytes_per_context_token=token_bytes + CHARACTERS_PER_TOKEN * _ENCODING_BYTES_PER_CHARACTER,
        runtime_bytes=host_bytes(on_card=False),
        tokenizer_bytes=tokenizer_bytes(read_tokenizer(folder, outline).count_entries()),
    )
    architecture = outline.config.model_type
    return describe(
        FORMAT_SAFETENSORS, architecture, sorted(outline.files), outline.max_tokens, outline.width, footprint
    )


def _weight_bytes(tensors: Iterable[StoredTensor]) -> int:
    """Matrices stay mapped, and the rest is widened."""
    return sum((each.size_bytes if len(each.shape) > 1 else 4 * each.shape[0]) + 2 * mmap.PAGESIZE for each in tensors)


def _pass_bytes_per_token(outline: Outline) -> int:
    """A layer's stages are added up, since malloc may keep what one frees. Attention holds no scores, only a bias."""
    config = outline.config
    bias = 3 * config.num_attention_heads * outline.max_tokens if outline.family.has_distance_bias else 0
    return int(4 * (12 * config.hidden_size + 5 * getattr(config, outline.family.inner_width) + bias))
