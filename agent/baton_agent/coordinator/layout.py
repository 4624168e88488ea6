"""Which layers go into which slice, and on which device, once the size of the cache is known."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, permutations
from math import inf

from baton_agent.coordinator.estimate import Capacity, SlicePlan, Span, device_usage, estimate_slice, layer_count
from baton_agent.coordinator.plan import Host
from baton_agent.node.resources import Card
from baton_contract.worker_pb2 import FORMAT_GGUF, Manifest

# How many of a host's roomiest cards are tried at each end of its layers.
_MOST_ENDS = 3


@dataclass(frozen=True)
class _Device:
    card: Card | None  # None is the CPU.
    workers: int = 1


def layouts(
    manifest: Manifest, capacity: Capacity, host: Host, layers: range, slices: int | None, relief_bytes: float = -inf
) -> Iterator[tuple[SlicePlan, ...]]:
    """Every way to run `layers` within the memory of the host's cards, best first. The last uses no card.

    Whether the host has the memory for one is the caller's question. To save trying, devices are passed over if, after
    their workers' overheads, they could not take `relief_bytes` off the host.
    """
    usable = sorted(usable_cards(manifest, host), key=lambda card: -card.free_bytes)
    # One llama.cpp worker can use several devices. Any other worker uses one.
    one_worker = manifest.format == FORMAT_GGUF and (slices or 1) == 1
    if not one_worker and manifest.why_not_sliceable:
        slices = 1

    @functools.cache
    def card_bytes(share: range, workers: int) -> int:
        return device_usage(manifest, capacity, share, on_card=True, workers=workers).estimated_bytes

    def relief(device: _Device) -> int:
        footprint = manifest.cuda if device.card else manifest.cpu
        overhead_bytes = footprint.scratch_bytes + (0 if one_worker else footprint.runtime_bytes)
        return (device.card.free_bytes if device.card else 0) - device.workers * overhead_bytes

    has_an_end = layers.start == 0 or layers.stop == layer_count(manifest)
    for devices in _device_choices(usable, None if one_worker else slices, has_an_end=has_an_end):
        if one_worker and not all(device.card for device in devices[1:]):
            continue  # llama.cpp puts the last layers on the cards
        if sum(map(relief, devices)) < relief_bytes:
            continue
        if (ranges := _share_out(manifest, card_bytes, layers, devices)) is None:
            continue
        spans = [
            Span(device.card, piece)
            for device, share in zip(devices, ranges, strict=True)
            for piece in _balanced_cut(manifest, share, [1] * device.workers)
        ]
        workers = [spans] if one_worker else [[span] for span in spans]
        has_amx = host.resources.has_amx
        yield tuple(estimate_slice(manifest, capacity, host.id, worker, has_amx=has_amx) for worker in workers)


def usable_cards(manifest: Manifest, host: Host) -> tuple[Card, ...]:
    return host.resources.cards if manifest.HasField("cuda") else ()


def _device_choices(cards: Sequence[Card], slices: int | None, *, has_an_end: bool) -> Iterator[list[_Device]]:
    """Devices in the order of the pipeline: by choice the CPU first, and the roomiest card last, where the head is.

    `cards` has the roomiest first.
    """
    faster = [card for card in cards if card.bytes_per_s > cards[0].bytes_per_s]
    yield from ([_Device(card, slices or 1)] for card in sorted(faster, key=lambda card: -card.bytes_per_s))
    if slices is None:
        on_cards = [_deal(cards[:count], count) for count in range(1, len(cards) + 1)]
        for choices in (on_cards, [[_Device(None), *devices] for devices in reversed(on_cards)]):
            yield from choices
            if has_an_end:
                yield from (other for devices in choices for other in _with_other_ends(devices))
    else:
        for on_cpu in range(slices):
            for count in range(min(len(cards), slices - on_cpu), 0, -1):
                yield ([_Device(None, on_cpu)] if on_cpu else []) + _deal(cards[:count], slices - on_cpu)
    yield [_Device(None, slices or 1)]


def _with_other_ends(devices: Sequence[_Device]) -> Iterator[list[_Device]]:
    """The embedding and the head may fit into what whole layers leave over on other devices."""
    for first, last in permutations(dict.fromkeys([devices[0], *devices[-_MOST_ENDS:]]), 2):
        if (first, last) != (devices[0], devices[-1]):
            yield [first, *(device for device in devices if device not in (first, last)), last]


def _deal(cards: Sequence[Card], workers: int) -> list[_Device]:
    """A worker for each card, and the rest in proportion to free memory."""
    counts = dict.fromkeys(cards, 1)
    for _ in range(workers - len(counts)):
        counts[max(counts, key=lambda card: card.free_bytes / (counts[card] + 1))] += 1
    return [_Device(card, count) for card, count in reversed(counts.items())]


def _share_out(
    manifest: Manifest, card_bytes: Callable[[range, int], int], whole: range, devices: Sequence[_Device]
) -> list[range] | None:
    """Each device's layers, or None if the cards cannot hold their part."""

    def holds(device: _Device, layers: range) -> bool:
        return device.card is None or card_bytes(layers, device.workers) <= device.card.free_bytes

    def all_hold(ranges: Sequence[range]) -> bool:
        pairs = zip(devices, ranges, strict=True)
        return all(len(layers) >= device.workers and holds(device, layers) for device, layers in pairs)

    def fill(device: _Device, within: range, *, from_end: bool) -> range:
        def part(count: int) -> range:
            return within[len(within) - count :] if from_end else within[:count]

        return part(bisect_left(range(1, len(within) + 1), True, key=lambda count: not holds(device, part(count))))

    def workers(some: Sequence[_Device]) -> int:
        return sum(device.workers for device in some)

    if workers(devices) > len(whole):
        return None
    rooms = [device.card.free_bytes for device in devices if device.card]
    if len(rooms) == len(devices):
        if card_bytes(whole, 1) > sum(rooms):
            return None
        if all_hold(even := _balanced_cut(manifest, whole, [room + 1 for room in rooms])):
            return even
    # Cards are faster than the CPU, so they are filled first, from both ends. Each leaves a layer for every worker.
    rest = next((index for index, device in enumerate(devices) if not device.card), 0)
    start, end, shares = whole.start, whole.stop, {}
    for index in range(len(devices) - 1, rest, -1):
        shares[index] = fill(devices[index], range(start + workers(devices[:index]), end), from_end=True)
        end -= len(shares[index])
    for index in range(rest):
        shares[index] = fill(devices[index], range(start, end - workers(devices[index + 1 : rest + 1])), from_end=False)
        start += len(shares[index])
    filled = [shares.get(index, range(start, end)) for index in range(len(devices))]
    return filled if all_hold(filled) else None


def _balanced_cut(manifest: Manifest, layers: range, shares: Sequence[int]) -> list[range]:
    """Cuts `layers` into pieces whose weights follow `shares`, counting the embedding and the head."""
    weights = list(manifest.cpu.layer_bytes)
    weights[0] += manifest.cpu.embedding_bytes
    weights[-1] += manifest.cpu.head_bytes
    before = [0, *accumulate(weights)]
    last_bytes = weights[layers.stop - 1]
    bounds = [layers.start]
    for index, share in enumerate(shares[:-1]):
        start = bounds[-1]
        left_bytes = before[layers.stop] - before[start]
        # A head that outweighs the last piece's share leaves less for the other pieces.
        target = share * min(left_bytes / sum(shares[index:]), (left_bytes - last_bytes) / sum(shares[index:-1]))
        ends = range(start + 1, layers.stop - (len(shares) - index) + 2)
        bounds.append(min((abs(before[end] - before[start] - target), end) for end in ends)[1])
    return [range(start, end) for start, end in pairwise([*bounds, layers.stop])]
