"""Which layers go into which slice, and on which device, once the size of the cache is known."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from baton_agent.coordinator.estimate import Capacity, SlicePlan, Span, device_usage, estimate_slice
from baton_agent.coordinator.plan import Host
from baton_agent.node.resources import Card
from baton_contract.worker_pb2 import FORMAT_GGUF, Manifest


@dataclass(frozen=True)
class _Device:
    card: Card | None  # None is the CPU.
    workers: int = 1


def layouts(
    manifest: Manifest, capacity: Capacity, host: Host, layers: range, slices: int | None
) -> Iterator[tuple[SlicePlan, ...]]:
    """Every way to run `layers` within the memory of the host's cards, best first. The last uses no card.

    Whether the host has the memory for one is the caller's question.
    """
    usable = sorted(usable_cards(manifest, host), key=lambda card: -card.free_bytes)
    # One llama.cpp worker can use several devices. Any other worker uses one.
    one_worker = manifest.format == FORMAT_GGUF and (slices or 1) == 1
    if not one_worker and manifest.why_not_sliceable:
        slices = 1
    for devices in _device_choices(usable, None if one_worker else slices):
        ranges = _share_out(manifest, capacity, layers, devices)
        if ranges is None:
            continue
        spans = [
            Span(device.card, piece)
            for device, share in zip(devices, ranges, strict=True)
            for piece in _balanced_cut(manifest, share, [1] * device.workers)
        ]
        workers = [spans] if one_worker else [[span] for span in spans]
        yield tuple(estimate_slice(manifest, capacity, host.id, worker) for worker in workers)


def usable_cards(manifest: Manifest, host: Host) -> tuple[Card, ...]:
    return host.resources.cards if manifest.HasField("cuda") else ()


def _device_choices(cards: Sequence[Card], slices: int | None) -> Iterator[list[_Device]]:
    """Devices in the order of the pipeline: the CPU first, and the roomiest card last, where the head is."""
    if slices is None:
        on_cards = [_deal(cards[:count], count) for count in range(1, len(cards) + 1)]
        yield from on_cards
        yield from ([_Device(None), *devices] for devices in reversed(on_cards))
    else:
        for on_cpu in range(slices):
            for count in range(min(len(cards), slices - on_cpu), 0, -1):
                yield ([_Device(None, on_cpu)] if on_cpu else []) + _deal(cards[:count], slices - on_cpu)
    yield [_Device(None, slices or 1)]


def _deal(cards: Sequence[Card], workers: int) -> list[_Device]:
    """A worker for each card, and the rest in proportion to free memory."""
    counts = dict.fromkeys(cards, 1)
    for _ in range(workers - len(counts)):
        counts[max(counts, key=lambda card: card.free_bytes / (counts[card] + 1))] += 1
    return [_Device(card, count) for card, count in reversed(counts.items())]


def _share_out(manifest: Manifest, capacity: Capacity, whole: range, devices: Sequence[_Device]) -> list[range] | None:
    """Each device's layers, or None if the cards cannot hold their part."""

    def holds(device: _Device, layers: range) -> bool:
        if device.card is None:
            return True
        usage = device_usage(manifest, capacity, layers, on_card=True, workers=device.workers)
        return usage.estimated_bytes <= device.card.free_bytes

    def all_hold(ranges: Sequence[range]) -> bool:
        pairs = zip(devices, ranges, strict=True)
        return all(len(layers) >= device.workers and holds(device, layers) for device, layers in pairs)

    def fill(index: int, end: int) -> range:
        """The most layers up to `end` that a device holds, leaving one for each earlier worker."""
        starts = range(whole.start + sum(device.workers for device in devices[:index]), end)
        first = bisect_left(starts, True, key=lambda start: holds(devices[index], range(start, end)))
        return range(starts.start + first, end)

    end = whole.stop
    if sum(device.workers for device in devices) > len(whole):
        return None
    if devices[0].card:
        even = _balanced_cut(manifest, whole, [device.card.free_bytes + 1 for device in devices if device.card])
        if all_hold(even):
            return even
    # Cards are faster than the CPU, so they are filled first.
    filled: list[range] = []
    for index in range(len(devices) - 1, 0, -1):
        filled.insert(0, fill(index, end))
        end = filled[0].start
    filled.insert(0, range(whole.start, end))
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
