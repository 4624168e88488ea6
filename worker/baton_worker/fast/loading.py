"""Loads a GGUF model for serving."""

from pathlib import Path

import llama_cpp

from baton_contract.worker_pb2 import LoadRequest, Row
from baton_worker.engine.backend import Loaded, ModelError, Progress
from baton_worker.fast.files import Header, read_model
from baton_worker.fast.inspection import WHOLE_ONLY
from baton_worker.fast.library import has_cuda, log, native, visible_cards
from baton_worker.fast.model import Context, load_model, outline_model
from baton_worker.fast.offload import Offload, plan_offload
from baton_worker.fast.steps import WholeModel
from baton_worker.fast.tokenizer import GgufTokenizer
from baton_worker.holes import refuse_holes


def load(request: LoadRequest, progress: Progress) -> Loaded:
    if (request.first_layer, request.end_layer) != (0, request.layer_count):
        raise ModelError(WHOLE_ONLY)
    refuse_holes(Path(request.path))
    header = read_model(Path(request.path))
    offload = _offload(request, header)
    model = load_model(header, offload, request.context_tokens, request.cache_tokens, progress)
    if model.layer_count != request.layer_count:
        raise ModelError(
            f"{model.path} has {model.layer_count} layers, but the plan is for {request.layer_count}. Import it again."
        )
    sequences = min(request.parallel + model.kept_sequences, model.max_sequences)
    context = Context(model, cache_tokens=request.cache_tokens, sequences=sequences, threads=request.threads)
    whole = WholeModel(context, progress)
    # A device that cannot run this model should fail the load, and not the first request.
    whole.forward([Row(sequence=0, tokens=[0], outputs=1)], None)
    whole.free(0)
    return Loaded(whole, GgufTokenizer(model), _describe(offload), model.keeps_history)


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
