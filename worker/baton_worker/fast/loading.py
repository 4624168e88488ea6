"""Loads a GGUF model, or a slice of one, for serving."""

from pathlib import Path

import llama_cpp
import numpy as np

from baton_contract.worker_pb2 import LoadRequest, Row
from baton_worker.embedding.embedder import Embedder
from baton_worker.engine.backend import Loaded, ModelError, Progress
from baton_worker.fast.embedding import embeds, load_embedder
from baton_worker.fast.ends import Embedding, Tap
from baton_worker.fast.files import Header, read_model
from baton_worker.fast.library import has_cuda, log, native, visible_cards
from baton_worker.fast.model import Context, load_model, load_vocabulary, outline_model
from baton_worker.fast.offload import Offload, plan_offload
from baton_worker.fast.pages import use_huge_pages
from baton_worker.fast.parts import common_part, own_part
from baton_worker.fast.slicing import slice_file, why_not_sliceable
from baton_worker.fast.steps import GgufSlice
from baton_worker.fast.tokenizer import GgufTokenizer
from baton_worker.holes import refuse_holes


def load(request: LoadRequest, progress: Progress) -> Loaded | Embedder:
    folder, layers = Path(request.path), range(request.first_layer, request.end_layer)
    is_whole = len(layers) == request.layer_count
    if is_whole:
        refuse_holes(folder)
    header = read_model(folder)
    if is_whole and embeds(header):
        return load_embedder(header, request, progress)
    if is_whole:
        file = None
    else:
        if reason := why_not_sliceable(header):
            raise ModelError(reason)
        _check_plan(request, header, header.layer_count)
        refuse_holes(folder, [*common_part(header).extents, *own_part(header, layers).extents])
        file = slice_file(header, layers)
    offload = _offload(request, header)
    model = load_model(header, file, offload, request, progress)
    if is_whole:
        _check_plan(request, header, model.layer_count)
    if request.parallel > model.max_parallel:
        raise ModelError(f"llama.cpp can run at most {model.max_parallel} requests of {model.path}. Lower --parallel.")

    tap = Tap(len(layers), model.width) if layers.stop < request.layer_count else None
    sequences = min(request.parallel + model.kept_sequences, model.max_sequences)
    context = Context(
        model,
        cache_tokens=request.cache_tokens,
        sequences=sequences,
        threads=request.threads,
        quantised_cache=request.quantised_cache,
        tap=tap,
    )
    if not offload.cards:
        use_huge_pages(progress)
    embedding = Embedding(header, progress) if file and layers.start == 0 else None
    loaded = GgufSlice(context, progress, takes_tokens=is_whole, embedding=embedding)
    # A device that cannot run this model should fail the load, and not the first request.
    hidden = np.zeros((1, model.width), np.float32) if layers.start else None
    loaded.forward([Row(sequence=0, tokens=[0], outputs=1)], hidden)
    loaded.free(0)
    tokenizer = None if layers.start else GgufTokenizer(model if is_whole else load_vocabulary(header))
    return Loaded(loaded, tokenizer, _describe(offload), model.keeps_history)


def _check_plan(request: LoadRequest, header: Header, layer_count: int) -> None:
    if layer_count != request.layer_count:
        raise ModelError(
            f"{header.paths[0]} has {layer_count} layers, but the plan is for {request.layer_count}. Import it again."
        )


def _offload(request: LoadRequest, header: Header) -> Offload:
    if not any(request.card_layers):
        return Offload()
    if not has_cuda():
        raise ModelError(
            "The plan uses a card, but this llama.cpp has no CUDA. Deploy on the CPU, or use a CUDA build."
        )
    if len(request.card_layers) > len(visible_cards()):
        raise ModelError(
            f"The plan uses {len(request.card_layers)} cards, but llama.cpp finds {len(visible_cards())}. "
            "Check the driver with nvidia-smi."
        )
    outline = outline_model(header)
    return plan_offload(request.card_layers, llama_cpp.llama_model_n_layer_nextn(outline.handle))


def _describe(offload: Offload) -> str:
    if not offload.cards:
        return f"llama.cpp {log.variant}"
    names = (native.ggml_backend_dev_description(visible_cards()[card]).decode() for card in offload.cards)
    return f"llama.cpp cuda: {', '.join(names)}"
