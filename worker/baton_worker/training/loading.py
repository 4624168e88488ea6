"""Loads one slice of a safetensors model to train it."""

from dataclasses import replace

import torch

from baton_contract.training import graph_bytes_per_layer
from baton_contract.worker_pb2 import Example, LoadRequest, MicroBatch, TrainingStep
from baton_worker.engine.backend import Progress
from baton_worker.reference.kernels import tuning
from baton_worker.reference.loading import blaming_the_config, describe, fill, open_slice
from baton_worker.reference.modules import TransposedLinear
from baton_worker.reference.parts import own_places
from baton_worker.reference.skeleton import Skeleton
from baton_worker.training import trainable
from baton_worker.training.layout import Stamp
from baton_worker.training.learner import Learner
from baton_worker.training.optimiser import Optimiser
from baton_worker.training.passes import Passes
from baton_worker.training.sizes import training_sizes
from baton_worker.training.slice import TrainingSlice
from baton_worker.tuning import reuse_large_blocks


def load(request: LoadRequest, progress: Progress) -> Learner:
    model, layers, device = open_slice(request)
    training, places, parameters = (
        request.training,
        own_places(model, layers),
        trainable.parameter_places(model, layers),
    )
    graph_bytes = len(layers) * graph_bytes_per_layer(training_sizes(model), request.context_tokens)
    if not training.rank:
        places = [replace(place, as_stored=False) for place in places]
    progress.tick()
    if device.type == "cpu":
        tuning.warm_up({place.dtype for place in places if len(place.stored.shape) > 1})
    fill(places, device, progress)
    if model.rotary is not None:
        model.rotary.to(device)
    reuse_large_blocks()
    if training.rank:
        trainables = trainable.adapt(model, layers, training, device)
    else:
        trainables = trainable.unfreeze(model, layers, parameters, progress)
    transposed = any(isinstance(module, TransposedLinear) for module in model.module_names)
    stamp = Stamp(training.rank, training.seed, steps=0, transposed=transposed)
    optimiser = Optimiser(trainables, layers, request.layer_count, stamp, progress)
    if training.rank:
        optimiser.begin()
    tied = None if training.rank else _tied(model, layers)
    passes = Passes(model, layers, device, graph_bytes, progress)
    loaded = TrainingSlice(model, layers, device, passes, optimiser, tied, describe(device))
    with blaming_the_config():
        _try_one_token(loaded, model.settings.config.hidden_size)
    return loaded


def _tied(model: Skeleton, layers: range) -> torch.Tensor | None:
    """This slice's copy of a matrix that is the embedding of one slice, and the head of another."""
    first, last = layers.start == 0, layers.stop == len(model.layers)
    if first == last or model.embedding_places[0].stored not in {place.stored for place in model.head_places}:
        return None
    return model.embedding.weight if first else model.head.get_parameter("weight")


def _try_one_token(loaded: TrainingSlice, width: int) -> None:
    example = Example(tokens=[0, 0], counted=b"\0\1")
    loaded.run(TrainingStep(micro_batch=MicroBatch(examples=[example], hidden=bytes(4 * width), loss_weight=1)))
    loaded.reset()
