"""Loads one slice of a safetensors model, reading only that slice's tensors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn

from baton_contract.worker_pb2 import PAGE_TOKENS, LoadRequest, Row
from baton_worker.engine.backend import Loaded, ModelError, Progress
from baton_worker.holes import refuse_holes
from baton_worker.reference import fused
from baton_worker.reference.anatomy import Unforeseen, read_layer
from baton_worker.reference.checkpoint import read_checkpoint
from baton_worker.reference.files import one_line
from baton_worker.reference.kernels import machine, tuning
from baton_worker.reference.parts import common_part, own_part, own_places
from baton_worker.reference.settings import CONFIG_FILE, Settings, read_settings
from baton_worker.reference.skeleton import Place, Skeleton, build_skeleton
from baton_worker.reference.slice import ReferenceSlice
from baton_worker.reference.tokenizer import ReferenceTokenizer
from baton_worker.reference.weights import WeightReader

logger = logging.getLogger(__name__)

_ALIGNMENT_BYTES = 256


def open_slice(request: LoadRequest) -> tuple[Skeleton, range, torch.device]:
    """Checks the request and the files, and reads no weights."""
    folder, layers = Path(request.path), range(request.first_layer, request.end_layer)
    settings = read_settings(folder)
    _check_request(request, settings)
    device = _device(request)
    tuning.set_threads(request.threads or torch.get_num_threads())
    checkpoint = read_checkpoint(folder)
    model = build_skeleton(settings, checkpoint)
    refuse_holes(folder, [*common_part(folder, checkpoint).extents, *own_part(folder, model, layers).extents])
    return model, layers, device


def describe(device: torch.device) -> str:
    return tuning.describe() if device.type == "cpu" else f"cuda: {torch.cuda.get_device_name(device)}"


def load(request: LoadRequest, progress: Progress) -> Loaded:
    model, layers, device = open_slice(request)
    folder, settings, places = Path(request.path), model.settings, own_places(model, layers)
    progress.tick()
    # Building the tokenizer and compiling both take memory for a moment, so they go before the weights.
    tokenizer = ReferenceTokenizer(folder, settings.config) if layers.start == 0 else None
    progress.tick()
    if device.type == "cpu":
        tuning.warm_up({place.dtype for place in places if place.as_stored})
        if machine.TARGET:
            with suppress(Unforeseen):
                fused.warm_up(machine.TARGET, [read_layer(model.layers[index]) for index in layers])
    fill(places, device, progress)
    if model.rotary is not None:
        model.rotary.to(device)
    loaded = ReferenceSlice(model, layers, request.cache_tokens // PAGE_TOKENS, device, progress)
    compute = describe(device)
    if device.type == "cpu" and machine.TARGET:
        try:
            loaded.fuse(machine.TARGET)
            compute += ", fused layers"
        except Unforeseen as cause:
            logger.info("The layers run as transformers' modules, since the fused program does not cover %s.", cause)
    _try_one_token(loaded, settings.config.hidden_size)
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


def fill(places: list[Place], device: torch.device, progress: Progress) -> None:
    # A tied head and embedding are two places for one tensor.
    distinct = {place.stored: place for place in places}
    in_file_order = sorted(distinct.values(), key=lambda place: (place.stored.path, place.stored.offset))
    reader = WeightReader(sum(stored.size_bytes for stored in distinct), progress)
    tensors = {
        place.stored: reader.map(place.stored) for place in in_file_order if place.as_stored and device.type == "cpu"
    }
    # The copies share one allocation, because CUDA's allocator rounds each up by as much as megabytes.
    copied = [place for place in in_file_order if place.stored not in tensors]
    sizes = [place.size_bytes + -place.size_bytes % _ALIGNMENT_BYTES for place in copied]
    rooms = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split_with_sizes(sizes)
    for place, room in zip(copied, rooms, strict=True):
        tensors[place.stored] = reader.copy(place.stored, room[: place.size_bytes].view(place.dtype))
    for place in places:
        setattr(place.module, place.attribute, nn.Parameter(tensors[place.stored], requires_grad=False))


def _try_one_token(loaded: ReferenceSlice, width: int) -> None:
    """This makes the caches, and shows settings that contradict each other now rather than in the first request."""
    with blaming_the_config():
        loaded.forward([Row(sequence=0, tokens=[0], outputs=1)], np.zeros((1, width), np.float32))
    loaded.free(0)


@contextmanager
def blaming_the_config() -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (RuntimeError, ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise ModelError(
            f"The model failed on its first token ({one_line(error)}). "
            f"Check that {CONFIG_FILE} is the one that was published with these weights."
        ) from error
