"""Predicts what one client of a plan sees, without speculation: its first token's delay, and its rate after. Pure.

A product of weights takes as long as the slower of reading them and multiplying by them. The rates of both are those
that each node measured. The constants are what Baton itself adds, and are the same for every model.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

from baton_agent.coordinator.estimate import SlicePlan, layer_count
from baton_agent.coordinator.plan import Host, Plan
from baton_agent.coordinator.timing import UNKNOWN_ROUND_TRIP_S, round_trip_s
from baton_agent.node.resources import UNKNOWN_CARD_BYTES_PER_S
from baton_contract.speed import Kernel, Speeds
from baton_contract.worker_pb2 import FORMAT_GGUF, MAX_STEP_TOKENS, Manifest, Work

# Of a host's peaks, what the reference backend's kernels reach, and what attention does on either backend.
_MEMORY_SHARE = 0.9
_ARITHMETIC_SHARE = 0.85
_ATTENTION_SHARE = 0.5
# In every step: a layer's small operations and its threads' meetings, more for each expert, and more under Python.
_LAYER_S = 40e-6
_EXPERT_S = 25e-6
_INTERPRETED_LAYER_S = 600e-6
# Sampling and a token's way to the client; and a frame's way through the agents to the next worker.
_STEP_S = 1e-3
_HOP_S = 1.5e-3
# A template, the tokenizer and the API.
_REQUEST_S = 15e-3
# The scheduler cuts a prompt into chunks of about this size when several slices can work at once.
_SPREAD_CHUNK_TOKENS = 64

# Guesses. A card says only its memory's bandwidth, so its arithmetic is taken to be in the usual proportion to that.
_CARD_MEMORY_SHARE = {True: 0.65, False: 0.17}  # by whether it is a GGUF: torch widens each block before using it
_CARD_VALUES_PER_BYTE = {True: 35, False: 12}


@dataclass(frozen=True)
class Forecast:
    prompt_tokens: int
    first_token_s: float
    tokens_per_s: float


@dataclass(frozen=True)
class _Device:
    """Rates with all of its cores at work."""

    bytes_per_s: float
    values_per_s: float
    attention_values_per_s: float
    kernels: Mapping[int, Kernel]  # where a type of weights has rates of its own
    interprets: bool = False

    def time_s(self, work: Work, tokens: int) -> float:
        total_s = _INTERPRETED_LAYER_S * (work.interpreted or self.interprets) * (1 + work.experts / 4)
        for product in work.products:
            kernel = self.kernels.get(product.kind) or Kernel(self.values_per_s, self.values_per_s)
            lone_s = max(product.size_bytes / self.bytes_per_s, product.values / kernel.lone_values_per_s)
            total_s += max(lone_s, tokens * product.values / kernel.batch_values_per_s)
        return total_s


def kinds_to_time(manifest: Manifest) -> list[int]:
    """The types of a GGUF's weights, less any that is too rare to matter."""
    values = defaultdict[int, int](int)
    for work in (*manifest.layer_work, manifest.head_work) if manifest.format == FORMAT_GGUF else ():
        for product in work.products:
            values[product.kind] += product.values
    return sorted(kind for kind, count in values.items() if count >= 0.02 * sum(values.values()))


def predict(
    manifest: Manifest, plan: Plan, hosts: Mapping[str, Host], speeds: Mapping[str, Speeds], prompt_tokens: int
) -> Forecast:
    ring = [hosts[part.node] for part in plan.slices]
    links_s = sum(_hop_s(*link) for link in pairwise([*ring, ring[0]])) if len(ring) > 1 else 0

    def lanes_s(tokens: int, earlier_tokens: float) -> list[float]:
        """A step's time on each set of devices that can work while the others do."""
        times_s = defaultdict[object, float](float)
        for part in plan.slices:
            spans = _spans(manifest, part, hosts[part.node], speeds[part.node])
            times_s[part.node, part.cards] += sum(_span_s(manifest, *span, tokens, earlier_tokens) for span in spans)
        return list(times_s.values())

    chunks = math.ceil(prompt_tokens / (_SPREAD_CHUNK_TOKENS if plan.lanes > 1 else MAX_STEP_TOKENS))
    chunk_s = lanes_s(math.ceil(prompt_tokens / chunks), prompt_tokens / 2)
    # The first chunk passes through every lane, and the others follow at the pace of the slowest.
    first_token_s = _REQUEST_S + sum(chunk_s) + (chunks - 1) * max(chunk_s) + links_s
    return Forecast(prompt_tokens, first_token_s, 1 / (_STEP_S + sum(lanes_s(1, prompt_tokens)) + links_s))


def _hop_s(one: Host, other: Host) -> float:
    measured_s = round_trip_s(one, other)
    return _HOP_S + (UNKNOWN_ROUND_TRIP_S if measured_s is None else measured_s) / 2


def _spans(manifest: Manifest, part: SlicePlan, host: Host, speeds: Speeds) -> Iterator[tuple[_Device, range]]:
    is_gguf, cores, start = manifest.format == FORMAT_GGUF, speeds.threads, part.first_layer + part.cpu_layers
    if part.cpu_layers:
        kernels = {
            kind: Kernel(cores * each.lone_values_per_s, cores * each.batch_values_per_s)
            for kind, each in speeds.kernels.items()
            if is_gguf
        }
        peak = cores * speeds.float_values_per_s
        cpu = _Device(
            _MEMORY_SHARE * speeds.memory_bytes_per_s, _ARITHMETIC_SHARE * peak, _ATTENTION_SHARE * peak, kernels
        )
        yield cpu, range(part.first_layer, start)
    bandwidths = {card.uuid: card.bytes_per_s for card in host.resources.cards}
    for uuid, count in zip(part.cards, part.card_layers, strict=True):
        bandwidth = bandwidths.get(uuid, UNKNOWN_CARD_BYTES_PER_S)  # a running plan may have lost its card
        bytes_per_s, values_per_s = _CARD_MEMORY_SHARE[is_gguf] * bandwidth, _CARD_VALUES_PER_BYTE[is_gguf] * bandwidth
        card = _Device(bytes_per_s, values_per_s, _ATTENTION_SHARE * values_per_s, {}, interprets=not is_gguf)
        yield card, range(start, start := start + count)


def _span_s(manifest: Manifest, device: _Device, layers: range, tokens: int, earlier_tokens: float) -> float:
    """The embedding costs nothing, since a token reads one row of it, and the head sees only a step's last token."""
    total_s = device.time_s(manifest.head_work, 1) if layers.stop == layer_count(manifest) else 0.0
    for layer in layers:
        work = manifest.layer_work[layer]
        reading_s = manifest.cpu.cache_bytes_per_token[layer] / device.bytes_per_s
        attention_s = earlier_tokens * max(reading_s, tokens * work.attention_values / device.attention_values_per_s)
        total_s += _LAYER_S + _EXPERT_S * work.experts + device.time_s(work, tokens) + attention_s
    return total_s
