"""Loads one slice of a safetensors model, reading only that slice's tensors."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from baton_contract.worker_pb2 import PAGE_TOKENS, LoadRequest, Row
from baton_worker.engine.backend import Loaded, ModelError, Progress
from baton_worker.reference.checkpoint import StoredTensor, read_checkpoint
from baton_worker.reference.kernels import tuning
from baton_worker.reference.settings import Settings, read_settings
from baton_worker.reference.skeleton import Place, Skeleton, build_skeleton
from baton_worker.reference.slice import ReferenceSlice
from baton_worker.reference.tokenizer import ReferenceTokenizer
from baton_worker.reference.weights import DTYPES, WeightReader


def load(request: LoadRequest, progress: Progress) -> Loaded:
    folder, layers = Path(request.path), range(request.first_layer, request.end_layer)
    settings = read_settings(folder)
    _check_request(request, settings)
    device = _device(request)
    tuning.set_threads(request.threads or torch.get_num_threads())
    model = build_skeleton(settings, read_checkpoint(folder))
    places = _own_places(model, layers)
    progress.tick()
    # Building the tokenizer and compiling both take memory for a moment, so they go before the weights.
    tokenizer = ReferenceTokenizer(folder, settings.config) if layers.start == 0 else None
    progress.tick()
    if device.type == "cpu":
        tuning.warm_up({DTYPES[place.stored.dtype] for place in places if place.as_stored})
    _fill(places, device, progress)
    if model.rotary is not None:
        model.rotary.to(device)
    loaded = ReferenceSlice(model, layers, request.cache_tokens // PAGE_TOKENS, device, progress)
    # One trial token makes the caches, and shows a model that cannot run now rather than at the first request.
    hidden = np.zeros((1, settings.config.hidden_size), np.float32) if layers.start else None
    loaded.forward([Row(sequence=0, tokens=[0], outputs=1)], hidden)
    loaded.free(0)
    compute = tuning.describe() if device.type == "cpu" else f"cuda: {torch.cuda.get_device_name(device)}"
    return Loaded(loaded, tokenizer, compute)


def _check_request(request: LoadRequest, settings: Settings) -> None:
    count = settings.config.num_hidden_layers
    if request.layer_count != count or not request.first_layer < request.end_layer <= count:
        raise ModelError(
            f"Layers [{request.first_layer}, {request.end_layer}) of {request.layer_count} were asked for, but the "
            f"model has {count}. Import it again."
        )
    if request.context_tokens > settings.max_context_tokens:
        raise ModelError(
            f"A context of {request.context_tokens} tokens was asked for, but the model's limit is "
            f"{settings.max_context_tokens}. Deploy it with a smaller --context."
        )


def _device(request: LoadRequest) -> torch.device:
    cards = [card for card, layers in enumerate(request.card_layers) if layers]
    if not cards:
        return torch.device("cpu")
    if request.card_layers[cards[0]] != request.end_layer - request.first_layer or len(cards) > 1:
        raise ModelError("A safetensors slice runs wholly on one card or wholly on the CPU. Use more slices.")
    if cards[0] >= torch.cuda.device_count():
        raise ModelError(
            "The slice was planned for a CUDA card that torch cannot see. Check the NVIDIA driver, and that this is "
            "Baton's CUDA package; or set CUDA_VISIBLE_DEVICES to an empty string to use the CPU."
        )
    torch.set_float32_matmul_precision("highest")  # no TF32
    torch.cuda.set_device(cards[0])
    return torch.device("cuda", cards[0])


def _own_places(model: Skeleton, layers: range) -> list[Place]:
    return [
        *(model.embedding_places if layers.start == 0 else ()),
        *(place for index in layers for place in model.layer_places[index]),
        *(model.head_places if layers.stop == len(model.layers) else ()),
    ]


def _fill(places: list[Place], device: torch.device, progress: Progress) -> None:
    # A tied head and embedding are two places for one tensor.
    wanted = {place.stored: place.as_stored for place in places}
    reader = WeightReader(sum(stored.size_bytes for stored in wanted), progress)
    tensors: dict[StoredTensor, Tensor] = {}
    for stored in sorted(wanted, key=lambda each: (each.path, each.offset)):
        if wanted[stored] and device.type == "cpu":
            tensors[stored] = reader.map(stored)
        else:
            tensors[stored] = reader.copy(stored, DTYPES[stored.dtype] if wanted[stored] else torch.float32, device)
    for place in places:
        setattr(place.module, place.attribute, nn.Parameter(tensors[place.stored], requires_grad=False))
