"""What a slice needs of each device, added up from the terms in a manifest."""

from collections.abc import Sequence
from dataclasses import dataclass

from baton_agent.node.resources import Card
from baton_contract.worker_pb2 import FORMAT_GGUF, Footprint, Manifest


@dataclass(frozen=True)
class Capacity:
    """How much a deployment can hold at once."""

    context_tokens: int
    parallel: int
    cache_tokens: int


@dataclass(frozen=True)
class Usage:
    """An upper bound on the memory used on one device."""

    weights_bytes: int = 0
    cache_bytes: int = 0
    overhead_bytes: int = 0

    @property
    def estimated_bytes(self) -> int:
        return self.weights_bytes + self.cache_bytes + self.overhead_bytes

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.weights_bytes + other.weights_bytes,
            self.cache_bytes + other.cache_bytes,
            self.overhead_bytes + other.overhead_bytes,
        )


@dataclass(frozen=True)
class SlicePlan:
    """Layers [first_layer, end_layer). The last three fields have an entry for each of the slice's cards."""

    node: str  # A host's id.
    first_layer: int
    end_layer: int
    host: Usage  # Bounds the worker's peak resident memory.
    cards: tuple[str, ...] = ()  # UUIDs, for CUDA_VISIBLE_DEVICES.
    card_layers: tuple[int, ...] = ()
    card_usage: tuple[Usage, ...] = ()

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.end_layer)

    @property
    def cpu_layers(self) -> int:
        return len(self.layers) - sum(self.card_layers)

    @property
    def total(self) -> Usage:
        return sum(self.card_usage, self.host)

    @property
    def estimated_bytes(self) -> int:
        return self.total.estimated_bytes

    def card_bytes(self, uuid: str) -> int:
        return self.card_usage[self.cards.index(uuid)].estimated_bytes if uuid in self.cards else 0


@dataclass(frozen=True)
class Span:
    """Layers that run together on one card, or on the CPU if `card` is None."""

    card: Card | None
    layers: range


def layer_count(manifest: Manifest) -> int:
    return len(manifest.cpu.layer_bytes)


def with_quantised_cache(manifest: Manifest) -> Manifest:
    """For a GGUF that can have one."""
    changed, quantised = Manifest(), manifest.quantised_cache
    changed.CopyFrom(manifest)
    changed.cpu.CopyFrom(quantised.cpu)
    changed.ClearField("cuda")
    if quantised.HasField("cuda"):
        changed.cuda.CopyFrom(quantised.cuda)
    return changed


def estimate_slice(
    manifest: Manifest, capacity: Capacity, node: str, spans: Sequence[Span], *, has_amx: bool = False
) -> SlicePlan:
    """One worker that runs `spans`, which are consecutive, with any span on the CPU first."""
    first_layer, end_layer = spans[0].layers.start, spans[-1].layers.stop
    on_cards = [(span.card, span.layers) for span in spans if span.card]
    footprint = manifest.cuda if on_cards else manifest.cpu
    first_bytes = footprint.tokenizer_bytes + footprint.template_bytes if first_layer == 0 else 0
    last_bytes = footprint.grammar_bytes if end_layer == layer_count(manifest) else 0
    host = Usage(overhead_bytes=footprint.runtime_bytes + first_bytes + last_bytes)
    if spans[0].card is None:
        host += device_usage(manifest, capacity, spans[0].layers, on_card=False, has_amx=has_amx)
    elif manifest.format == FORMAT_GGUF:
        # llama.cpp builds a step's inputs and masks on the host, wherever the layers are.
        host += Usage(overhead_bytes=_scratch_bytes(manifest.cpu, capacity))
    if on_cards and end_layer == layer_count(manifest):
        host += Usage(overhead_bytes=footprint.logits_bytes_per_sequence * capacity.parallel)
    return SlicePlan(
        node,
        first_layer,
        end_layer,
        host,
        cards=tuple(card.uuid for card, _ in on_cards),
        card_layers=tuple(len(layers) for _, layers in on_cards),
        card_usage=tuple(device_usage(manifest, capacity, layers, on_card=True) for _, layers in on_cards),
    )


def device_usage(
    manifest: Manifest, capacity: Capacity, layers: range, *, on_card: bool, workers: int = 1, has_amx: bool = False
) -> Usage:
    """What `layers` need on the device that computes them, when `workers` slices share them out."""
    footprint = manifest.cuda if on_card else manifest.cpu
    embeds = layers.start == 0
    has_head = layers.stop == layer_count(manifest)
    weights_bytes = sum(footprint.layer_bytes[layers.start : layers.stop])
    weights_bytes += embeds * footprint.embedding_bytes + has_head * footprint.head_bytes
    if has_amx and footprint.amx_bytes:
        weights_bytes += sum(footprint.amx_bytes[layers.start : layers.stop])
    elif embeds and has_head and workers == 1:
        weights_bytes -= footprint.tied_bytes
    cache_bytes = sum(footprint.cache_bytes_per_token[layers.start : layers.stop]) * capacity.cache_tokens
    logits_bytes = has_head * footprint.logits_bytes_per_sequence * capacity.parallel
    overhead_bytes = workers * _scratch_bytes(footprint, capacity) + logits_bytes
    if has_head and not embeds:
        overhead_bytes = max(overhead_bytes, footprint.head_loading_bytes - weights_bytes - cache_bytes)
    return Usage(weights_bytes, cache_bytes, overhead_bytes)


def _scratch_bytes(footprint: Footprint, capacity: Capacity) -> int:
    return (
        footprint.scratch_bytes
        + footprint.scratch_bytes_per_context_token * capacity.context_tokens
        + footprint.scratch_bytes_per_cache_token * capacity.cache_tokens
    )
