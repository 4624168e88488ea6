"""Predicts what one client of a plan sees, without speculation: its first token's delay, and its rate after. Pure.

A product of weights takes as long as the slower of reading them and multiplying by them. The rates of both are those
that each node measured. The constants are what Baton itself adds, and are the same for every model.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, field, replace
from itertools import pairwise

from baton_agent.cache_type import CacheType
from baton_agent.coordinator.estimate import SlicePlan, layer_count
from baton_agent.coordinator.plan import Host, Plan
from baton_agent.coordinator.timing import UNKNOWN_ROUND_TRIP_S, round_trip_s
from baton_agent.node.resources import UNKNOWN_CARD_BYTES_PER_S
from baton_contract.chunks import STEP_ALONE_S, chunk_tokens
from baton_contract.speed import BATCH_TOKENS, Kernel, Speeds, Subject
from baton_contract.worker_pb2 import FORMAT_GGUF, MAX_STEP_TOKENS, Manifest, Work

# Of a host's peaks, what reading weights reaches, and what the reference backend's products and attention do.
_MEMORY_SHARE = 0.9
_CORE_SHARE = 0.65
_ARITHMETIC_SHARE = 0.85
_ATTENTION_SHARE = 0.5
# llama.cpp reads its cache one head at a time, so in pieces too short for the processor to fetch ahead.
_SCATTERED_SHARE = 0.25
# In every step: a layer's small operations and its threads' meetings, more for each expert, and more under Python.
_LAYER_S = {True: 100e-6, False: 40e-6}  # by whether it is a GGUF
_EXPERT_S = 25e-6
_INTERPRETED_LAYER_S = 600e-6
# Sampling and a token's way to the client; and a frame's way through the agents to the next worker.
_STEP_S = 1e-3
_HOP_S = 1.5e-3
# A template, the tokenizer and the API.
_REQUEST_S = 15e-3
# Attention is timed on heads of whole q8_0 blocks, and none wider than llama.cpp's models have.
_HEAD_GRAIN, _WIDEST_HEAD = 32, 512

# Guesses. A card says only its memory's bandwidth, so its arithmetic is taken to be in the usual proportion to that.
_CARD_MEMORY_SHARE = {True: 0.65, False: 0.17}  # by whether it is a GGUF: torch widens each block before using it
_CARD_VALUES_PER_BYTE = {True: 35, False: 12}
# For a step of this many tokens, llama.cpp sends each of the CPU's layers over the bus to the first card.
_BORROWING_TOKENS = 32
_BUS_BYTES_PER_S = 12e9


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
    attention: Kernel
    # Where a type of weights has rates of its own, by whether they are experts'.
    kernels: Mapping[tuple[int, bool], Kernel] = field(default_factory=dict)
    interprets: bool = False
    scatters: bool = False

    def products_s(self, work: Work, tokens: int) -> float:
        total_s = _INTERPRETED_LAYER_S * (work.interpreted or self.interprets) * (1 + work.experts / 4)
        for product in work.products:
            kernel = self.kernels.get((product.kind, product.of_experts), Kernel(self.values_per_s, self.values_per_s))
            lone_s = max(product.size_bytes / self.bytes_per_s, product.values / kernel.lone_values_per_s)
            total_s += max(lone_s, tokens * product.values / kernel.batch_values_per_s)
        return total_s

    def layer_s(self, manifest: Manifest, layer: int, tokens: int, positions: range) -> float:
        """For the average step of those that run these positions."""
        work, footprint = manifest.layer_work[layer], manifest.cpu
        # Between them, a step's tokens may be sent to every expert.
        read_bytes = min(footprint.layer_bytes[layer], tokens * sum(each.size_bytes for each in work.products))
        weights_s = max(read_bytes / self.bytes_per_s, self.products_s(work, tokens))
        rate = self.attention.batch_values_per_s if tokens >= BATCH_TOKENS else self.attention.lone_values_per_s
        read_s, sums_s = (
            footprint.cache_bytes_per_token[layer] / self.bytes_per_s,
            tokens * work.attention_values / rate,
        )
        pair_s = read_s / _SCATTERED_SHARE + sums_s if self.scatters else max(read_s, sums_s)
        fixed_s = _LAYER_S[manifest.format == FORMAT_GGUF] + _EXPERT_S * work.experts
        return fixed_s + weights_s + _seen_tokens(positions, work.window_tokens) * pair_s


def subject_to_time(manifest: Manifest, cache: CacheType | None) -> Subject:
    """Less any type of weights that is too rare to matter."""
    if manifest.format != FORMAT_GGUF:
        return Subject()
    products = [product for work in (*manifest.layer_work, manifest.head_work) for product in work.products]
    values = defaultdict[int, int](int)
    for product in products:
        values[product.kind] += product.values
    kinds = sorted(kind for kind, count in values.items() if count >= 0.02 * sum(values.values()))
    expert_kinds = sorted({product.kind for product in products if product.of_experts} & {*kinds})
    widths = (
        work.attention_values // (2 * work.attention_heads) for work in manifest.layer_work if work.attention_heads
    )
    width = min(_WIDEST_HEAD, _HEAD_GRAIN * math.ceil(max(widths, default=0) / _HEAD_GRAIN))
    return Subject(kinds, expert_kinds, width, cache == CacheType.Q8_0)


def predict(
    manifest: Manifest, plan: Plan, hosts: Mapping[str, Host], speeds: Mapping[str, Speeds], prompt_tokens: int
) -> Forecast:
    ring = [hosts[part.node] for part in plan.slices]
    links_s = sum(_hop_s(*link) for link in pairwise([*ring, ring[0]])) if len(ring) > 1 else 0

    def lanes_s(tokens: int, positions: range) -> list[float]:
        """A step's time on each set of devices that can work while the others do."""
        times_s = defaultdict[object, float](float)
        for part in plan.slices:
            for device, layers in _spans(manifest, part, hosts[part.node], speeds[part.node], tokens):
                times_s[part.node, part.cards] += sum(device.layer_s(manifest, n, tokens, positions) for n in layers)
                # The embedding costs nothing, since a token reads one row, and the head sees only the last token.
                if layers.stop == layer_count(manifest):
                    times_s[part.node, part.cards] += device.products_s(manifest.head_work, 1)
        return list(times_s.values())

    # The scheduler sizes each chunk by the time of the one before, which soon settles.
    prompt, tokens = range(prompt_tokens), int(MAX_STEP_TOKENS)
    for _ in range(3):
        round_s = plan.lanes * max(lanes_s(tokens, prompt)) + links_s
        tokens = min(prompt_tokens, chunk_tokens(prompt_tokens, tokens * STEP_ALONE_S / round_s, plan.lanes))
    chunk_s = lanes_s(tokens, prompt)
    # The first chunk passes through every lane, and the others follow at the pace of the slowest, or of the whole ring,
    # since no more steps are in flight than there are lanes.
    pace_s = max(*chunk_s, (sum(chunk_s) + links_s) / plan.lanes)
    first_token_s = _REQUEST_S + sum(chunk_s) + links_s + (prompt_tokens / tokens - 1) * pace_s
    token_s = _STEP_S + sum(lanes_s(1, range(prompt_tokens, prompt_tokens + 1))) + links_s
    return Forecast(prompt_tokens, first_token_s, 1 / token_s)


def _seen_tokens(positions: range, window_tokens: int) -> float:
    """How many earlier tokens one at these positions attends to, on average."""
    edge = min(max(window_tokens or positions.stop, positions.start), positions.stop)
    return ((edge**2 - positions.start**2) / 2 + (positions.stop - edge) * window_tokens) / len(positions)


def _hop_s(one: Host, other: Host) -> float:
    measured_s = round_trip_s(one, other)
    return _HOP_S + (UNKNOWN_ROUND_TRIP_S if measured_s is None else measured_s) / 2


def _spans(
    manifest: Manifest, part: SlicePlan, host: Host, speeds: Speeds, tokens: int
) -> Iterator[tuple[_Device, range]]:
    is_gguf, start = manifest.format == FORMAT_GGUF, part.first_layer + part.cpu_layers
    bandwidths = {card.uuid: card.bytes_per_s for card in host.resources.cards}
    # A running plan may have lost its card.
    cards = [_card(bandwidths.get(uuid, UNKNOWN_CARD_BYTES_PER_S), is_gguf=is_gguf) for uuid in part.cards]
    if part.cpu_layers:
        borrows = cards and tokens >= _BORROWING_TOKENS
        yield (
            replace(cards[0], bytes_per_s=_BUS_BYTES_PER_S) if borrows else _cpu(speeds, is_gguf=is_gguf),
            range(part.first_layer, start),
        )
    for card, count in zip(cards, part.card_layers, strict=True):
        yield card, range(start, start := start + count)


def _cpu(speeds: Speeds, *, is_gguf: bool) -> _Device:
    def together(lone_values_per_s: float, batch_values_per_s: float) -> Kernel:
        return Kernel(speeds.threads * lone_values_per_s, speeds.threads * batch_values_per_s)

    kernels = {(kind, False): together(*astuple(each)) for kind, each in speeds.kernels.items()}
    for kind, rate in speeds.expert_values_per_s.items():
        kernels[kind, True] = together(speeds.kernels[kind].lone_values_per_s, rate)
    peak, attending = speeds.threads * speeds.float_values_per_s, _ATTENTION_SHARE * speeds.float_values_per_s
    attention = together(*astuple(speeds.attention or Kernel(attending, attending)))
    bytes_per_s = min(_MEMORY_SHARE * speeds.memory_bytes_per_s, _CORE_SHARE * speeds.threads * speeds.core_bytes_per_s)
    return _Device(bytes_per_s, _ARITHMETIC_SHARE * peak, attention, kernels, scatters=is_gguf)


def _card(bandwidth: float, *, is_gguf: bool) -> _Device:
    values_per_s = _CARD_VALUES_PER_BYTE[is_gguf] * bandwidth
    attention = Kernel(_ATTENTION_SHARE * values_per_s, _ATTENTION_SHARE * values_per_s)
    return _Device(_CARD_MEMORY_SHARE[is_gguf] * bandwidth, values_per_s, attention, interprets=not is_gguf)
