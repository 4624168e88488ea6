"""What an agent and a worker both know of training: a slice's memory, a checkpoint's files, and the `finish` job.

The job's request is a `Finishing` as JSON, and its result is a `Finished` as JSON.
"""

from dataclasses import dataclass

from baton_contract.worker_pb2 import Footprint, Manifest, Training, TrainingSizes

LORA_LEARNING_RATE = 3e-4
FULL_LEARNING_RATE = 2e-5

# For a worker that trains, and assumed by `footprint`. Aligning a tensor leaves slivers beside it. While malloc keeps
# those in its caches they cannot merge with the freed tensor, which is then too short to align again: the heap grows.
ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}

# Short examples are packed into a micro-batch up to this many tokens. A longer one is a micro-batch by itself.
MICRO_BATCH_TOKENS = 256

_MOST_GRAPH_BYTES_PER_LAYER = 64 << 20
_MOST_GAP_BYTES = 16 << 20
_FLOAT_BYTES = 4
# A weight, its gradient, and AdamW's two moments.
_TRAINED_BYTES = 4 * _FLOAT_BYTES
# peft, autograd, and what they import.
_LIBRARY_BYTES = 96 << 20
# A frame's floats are copied as it is received, parsed, made and sent.
_FRAME_COPIES = 8


@dataclass(frozen=True)
class Finishing:
    checkpoint: str  # a folder with the file of every layer
    layer_count: int
    base: str  # the base model's folder. It is read only if all weights were trained, and must then be whole
    base_files: list[str]  # its manifest's
    base_name: str  # what an adapter's config calls it
    output: str  # an empty folder, for a peft adapter or a whole model


@dataclass(frozen=True)
class Finished:
    files: list[str]  # in the output


def default_learning_rate(training: Training) -> float:
    return LORA_LEARNING_RATE if training.rank else FULL_LEARNING_RATE


def checkpoint_files(layers: range, layer_count: int) -> list[str]:
    """One for each layer. The first layer's also has the embedding, and the last layer's the head."""
    return [f"layer-{layer:04}-of-{layer_count:04}.safetensors" for layer in layers]


def tokens_in_flight(longest_tokens: int) -> int:
    """The most that have gone forwards from the first slice, and whose gradients have not come back."""
    return 4 * max(longest_tokens, MICRO_BATCH_TOKENS)


def graph_bytes_per_layer(sizes: TrainingSizes, longest_tokens: int) -> int:
    """A slice's room for what the backward pass needs. Beyond that it keeps a layer's input, and computes it again."""
    usual_bytes_per_token = sizes.scratch_bytes_per_token // 5  # measured on Llamas
    return min(_MOST_GRAPH_BYTES_PER_LAYER, tokens_in_flight(longest_tokens) * usual_bytes_per_token)


def footprint(manifest: Manifest, training: Training, longest_tokens: int, *, on_card: bool) -> Footprint:
    """In place of `manifest.cuda` or `manifest.cpu`. No term depends on a context, a cache or a count of sequences."""
    serving, sizes = manifest.cuda if on_card else manifest.cpu, manifest.training
    batch_tokens, flying_tokens = max(longest_tokens, MICRO_BATCH_TOKENS), tokens_in_flight(longest_tokens)
    input_bytes, graph_bytes = flying_tokens * sizes.kept_bytes_per_token, graph_bytes_per_layer(sizes, longest_tokens)
    # Inputs and graphs' nodes leave gaps in the heap. Large inputs are mapped apart from it.
    kept_bytes = input_bytes + graph_bytes + min(input_bytes, _MOST_GAP_BYTES) + graph_bytes // 4
    frame_bytes = (flying_tokens + _FRAME_COPIES * batch_tokens) * sizes.kept_bytes_per_token
    result = Footprint(
        cache_bytes_per_token=[0] * len(serving.layer_bytes),
        scratch_bytes=serving.scratch_bytes + batch_tokens * sizes.scratch_bytes_per_token,
        runtime_bytes=serving.runtime_bytes + _LIBRARY_BYTES + frame_bytes,
    )
    if training.rank:
        values = [training.rank * each for each in sizes.layer_values_per_rank]
        result.layer_bytes.extend(each + kept_bytes for each in serving.layer_bytes)
        result.embedding_bytes, result.head_bytes = serving.embedding_bytes, serving.head_bytes + sizes.loss_bytes
        result.tied_bytes = serving.tied_bytes
    else:
        values = list(sizes.layer_values)
        result.layer_bytes.extend([kept_bytes] * len(values))
        # A micro-batch's gradient of a matrix is made whole before it is added to the step's.
        result.embedding_bytes = (_TRAINED_BYTES + _FLOAT_BYTES) * sizes.embedding_values
        result.head_bytes = (_TRAINED_BYTES + _FLOAT_BYTES) * sizes.head_values + sizes.loss_bytes
        result.scratch_bytes += _FLOAT_BYTES * max(values)
        if serving.tied_bytes:
            result.tied_bytes = _TRAINED_BYTES * min(sizes.embedding_values, sizes.head_values)
    for layer, count in enumerate(values):
        result.layer_bytes[layer] += _TRAINED_BYTES * count
    return result
