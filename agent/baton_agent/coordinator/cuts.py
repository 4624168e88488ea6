"""Where to cut a run of layers among given hosts in a given order."""

import functools
import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice, pairwise
from statistics import fmean
from typing import NamedTuple

from baton_agent.coordinator.estimate import Capacity, SlicePlan, layer_count
from baton_agent.coordinator.layout import layouts, usable_cards
from baton_agent.coordinator.plan import Host
from baton_contract.worker_pb2 import FORMAT_GGUF, Manifest

type Slices = tuple[SlicePlan, ...]


class Seat(NamedTuple):
    """A host's turn in a ring, as `workers` consecutive slices. None is as many as its devices need."""

    node: str
    workers: int | None

    @property
    def least(self) -> int:
        return self.workers or 1


type Ring = tuple[Seat, ...]


@dataclass(frozen=True)
class Offer:
    """The layers that a seat can take, and their time, supposing that all are of the average size."""

    most: int
    least_ns: int  # For its least number of layers.
    further: tuple[tuple[int, float], ...]  # For each further layer: the time it adds, and the bytes held before it.


class Cutter:
    """Fits `layers`, by default all, on `hosts` at one capacity. It remembers what it has tried."""

    def __init__(self, manifest: Manifest, capacity: Capacity, hosts: Iterable[Host], layers: range | None = None):
        self.manifest, self.capacity = manifest, capacity
        self.hosts = {host.id: host for host in hosts}
        self.layers = layers or range(layer_count(manifest))
        self.layout = functools.cache(self._layout)
        self.offer = functools.cache(self._offer)
        self.card_bytes = {n: sum(c.free_bytes for c in usable_cards(manifest, h)) for n, h in self.hosts.items()}
        self.room_bytes = {n: h.resources.memory_bytes + self.card_bytes[n] for n, h in self.hosts.items()}
        footprints = [manifest.cpu, manifest.cuda] if manifest.HasField("cuda") else [manifest.cpu]
        sizes = [
            min(each.layer_bytes[n] + each.cache_bytes_per_token[n] * capacity.cache_tokens for each in footprints)
            for n in range(layer_count(manifest))
        ]
        self._bytes_before = [0, *accumulate(sizes)]
        self._embedding_bytes = min(each.embedding_bytes for each in footprints)
        self._head_bytes = min(each.head_bytes - each.tied_bytes for each in footprints)
        self._worker_bytes = min(each.runtime_bytes + each.scratch_bytes for each in footprints)
        # How many layers an offer may be out by.
        self.doubt = 0 if len(set(sizes)) == 1 else 1

    def least_bytes(self, layers: range, workers: int) -> int:
        """No hosts run `layers` in less, which saves trying."""
        before = self._bytes_before
        ends_bytes = (layers.start == 0) * self._embedding_bytes + (layers.stop == len(before) - 1) * self._head_bytes
        return before[layers.stop] - before[layers.start] + ends_bytes + workers * self._worker_bytes

    def _layout(self, seat: Seat, layers: range) -> Slices | None:
        host = self.hosts[seat.node]
        if len(layers) < seat.least or self.least_bytes(layers, seat.least) > self.room_bytes[seat.node]:
            return None
        if layers.start == 0 and not host.may_enter:
            return None
        relief_bytes = self.least_bytes(layers, 0) - host.resources.memory_bytes
        for slices in layouts(self.manifest, self.capacity, host, layers, seat.workers, relief_bytes):
            if sum(part.host.estimated_bytes for part in slices) <= host.resources.memory_bytes:
                return slices
        return None

    def most(self, seat: Seat, within: range, *, from_end: bool = False, on_cards: bool = False) -> int:
        """How many layers from one end of `within` the seat holds."""
        room_bytes, workers = (self.card_bytes[seat.node], 0) if on_cards else (self.room_bytes[seat.node], seat.least)

        def part(count: int) -> range:
            return within[-count:] if from_end else within[:count]

        def if_held(count: int) -> int | None:
            slices = self.layout(seat, part(count))
            return count if slices and (not on_cards or all(not each.cpu_layers for each in slices)) else None

        counts = [n for n in range(seat.least, len(within) + 1) if self.least_bytes(part(n), workers) <= room_bytes]
        return largest(counts, if_held) or 0

    def _offer(self, seat: Seat, first: bool, last: bool) -> Offer:
        host, footprint = self.hosts[seat.node], self.manifest.cpu
        within = self.layers[0 if first else 1 : None if last else -1]
        most = self.most(seat, within, from_end=last)
        on_cards = self.most(seat, within, from_end=last, on_cards=True)
        card = max(host.resources.cards, key=lambda card: card.free_bytes, default=host.resources)
        layer_bytes = fmean(footprint.layer_bytes)
        head_bytes = footprint.head_bytes if within.stop == layer_count(self.manifest) else 0
        ends_bytes = head_bytes + (footprint.embedding_bytes if within.start == 0 else 0)
        card_ns, cpu_ns = (round(1e9 * layer_bytes / device.bytes_per_s) for device in (card, host.resources))
        has_one_device = seat.workers == 1 and self.manifest.format != FORMAT_GGUF

        def time_ns(count: int) -> int:
            # With one device, one layer too many for the card sends all of them to the CPU.
            fast = 0 if has_one_device and count > on_cards else min(count, on_cards)
            head_ns = round(1e9 * head_bytes / (card if fast else host.resources).bytes_per_s)
            return fast * card_ns + (count - fast) * cpu_ns + head_ns

        further = ((time_ns(n + 1) - time_ns(n), n * layer_bytes + ends_bytes) for n in range(seat.least, most))
        return Offer(most, time_ns(seat.least), tuple(further))

    def _offers(self, ring: Ring) -> list[Offer]:
        return [self.offer(seat, index == 0, index == len(ring) - 1) for index, seat in enumerate(ring)]

    def shortfall(self, ring: Ring) -> int:
        """How many layers have no room, by the offers: more than all, beyond doubt, if a seat can take none."""
        counts = [offer.most for offer in self._offers(ring)]
        return len(self.layers) - (sum(counts) if all(counts) else -self.doubt * len(ring))

    def share(self, ring: Ring) -> tuple[list[int], int]:
        """Each seat's number of layers, and their time in all. A layer goes where it is quickest, then emptiest."""
        offers = self._offers(ring)
        bids = [[(*bid, index) for bid in offer.further] for index, offer in enumerate(offers)]
        won = list(islice(heapq.merge(*bids), max(0, len(self.layers) - sum(seat.least for seat in ring))))
        further = Counter(index for _, _, index in won)
        time_ns = sum(offer.least_ns for offer in offers) + sum(added_ns for added_ns, _, _ in won)
        return [seat.least + further[index] for index, seat in enumerate(ring)], time_ns

    def cut(self, ring: Ring) -> Slices | None:
        if len(ring) == 1:
            return self.layout(ring[0], self.layers)
        if self.shortfall(ring) > self.doubt * len(ring):
            return None
        bounds = [*accumulate(self.share(ring)[0][:-1], initial=self.layers.start), self.layers.stop]
        return self._slices(ring, bounds) or self._slices(ring, self._nudged(ring, bounds))

    def _slices(self, ring: Ring, bounds: Sequence[int]) -> Slices | None:
        slices: Slices = ()
        for seat, (start, end) in zip(ring, pairwise(bounds), strict=True):
            if end > self.layers.stop or (own := self.layout(seat, range(start, end))) is None:
                return None
            slices += own
        return slices

    def _nudged(self, ring: Ring, wanted: Sequence[int]) -> list[int]:
        """The bounds nearest to `wanted` that suit the layers' real sizes."""
        before = list(accumulate((seat.least for seat in ring), initial=0))
        earliest = [self.layers.stop]
        for index in range(len(ring) - 1, 0, -1):
            within = range(self.layers.start + before[index], earliest[0])
            earliest.insert(0, earliest[0] - self.most(ring[index], within, from_end=True))
        bounds = [self.layers.start]
        for index, seat in enumerate(ring[:-1]):
            start = bounds[-1]
            latest = start + self.most(seat, range(start, self.layers.stop - before[-1] + before[index + 1]))
            bounds.append(min(max(wanted[index + 1], earliest[index], start + seat.least), latest))
        return [*bounds, self.layers.stop]


def largest[T](values: Sequence[int], attempt: Callable[[int], T | None]) -> T | None:
    """Bisects `values` for the last attempt that succeeds. What it returns was tried, not inferred."""
    best, low, high = None, 0, len(values)
    while low < high:
        # The last is tried first, since it usually succeeds.
        middle = high - 1 if high == len(values) else (low + high) // 2
        if (result := attempt(values[middle])) is None:
            high = middle
        else:
            best, low = result, middle + 1
    return best
