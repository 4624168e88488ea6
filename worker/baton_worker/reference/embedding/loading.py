"""Loads a sentence-transformers model for serving."""

from pathlib import Path

import torch

from baton_contract.worker_pb2 import LoadRequest
from baton_worker.embedding.embedder import Embedder, prove
from baton_worker.engine.backend import ModelError, Progress, Tokenizer
from baton_worker.holes import refuse_holes
from baton_worker.reference.embedding.declaration import Declaration
from baton_worker.reference.embedding.encoder import Encoder
from baton_worker.reference.embedding.outline import read_outline, read_tokenizer
from baton_worker.reference.kernels import tuning
from baton_worker.reference.weights import DTYPES, WeightReader
from baton_worker.tuning import reuse_large_blocks


def load(request: LoadRequest, progress: Progress) -> Embedder:
    folder = Path(request.path)
    refuse_holes(folder)
    outline = read_outline(folder)
    if request.context_tokens > outline.max_tokens:
        raise ModelError(f"The model's limit is {outline.max_tokens} tokens. Deploy it with a smaller --context.")
    tokenizer = read_tokenizer(folder, outline)
    progress.tick()
    stored = sorted(outline.tensors(), key=lambda each: (each.path, each.offset))
    tuning.set_threads(request.threads or torch.get_num_threads())
    tuning.warm_up({DTYPES[each.dtype] for each in stored if len(each.shape) > 1})
    reader = WeightReader(sum(each.size_bytes for each in stored), progress)
    tensors = {
        each: reader.map(each) if len(each.shape) > 1 else reader.copy(each, torch.empty(each.shape)) for each in stored
    }
    reuse_large_blocks()
    declaration = outline.declaration
    encoder = Encoder(outline, tensors, _unpooled_tokens(declaration, tokenizer), progress)
    embedder = Embedder(
        encoder.embed, tokenizer, tuning.describe(), outline.width, declaration.prompt, outline.shorter_widths
    )
    return prove(embedder, request.context_tokens)


def _unpooled_tokens(declaration: Declaration, tokenizer: Tokenizer) -> int:
    """The start token and the prompt's, if the pooling leaves the prompt out."""
    if declaration.pools_prompt or not declaration.prompt:
        return 0
    tokens = tokenizer.encode(declaration.prompt, parse_special=True, add_special=True)
    return len(tokens) - (tokens[-1] in tokenizer.vocabulary.special.values())
