"""Predicts the time of one token round a ring: each device reads its weights once, and each slice makes one hop."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from baton_agent.coordinator.estimate import SlicePlan, layer_count
from baton_agent.coordinator.plan import Host
from baton_contract.worker_pb2 import Manifest

# Measured speeds are noisy, so those within this ratio of each other count as equal.
SAME_SPEED_RATIO = 1.25
UNKNOWN_ROUND_TRIP_S = 0.2


def levelled(hosts: Iterable[Host]) -> list[Host]:
    """`hosts` in the order of their ids, with each run of similar speeds raised to the fastest of the run."""
    ordered = sorted(hosts, key=lambda host: host.id)
    speeds = {host.resources.bytes_per_s for host in ordered}
    speeds |= {card.bytes_per_s for host in ordered for card in host.resources.cards}
    level, fastest = {}, math.inf
    for speed in sorted(speeds, reverse=True):
        level[speed] = fastest = fastest if speed * SAME_SPEED_RATIO >= fastest else speed

    def raised(host: Host) -> Host:
        cards = tuple(replace(card, bytes_per_s=level[card.bytes_per_s]) for card in host.resources.cards)
        resources = replace(host.resources, bytes_per_s=level[host.resources.bytes_per_s], cards=cards)
        return replace(host, resources=resources)

    return [raised(host) for host in ordered]


def round_trip_s(one: Host, other: Host) -> float | None:
    return 0 if one.id == other.id else one.round_trips_s.get(other.id, other.round_trips_s.get(one.id))


def hop_ms(one: Host, other: Host) -> int:
    """One way, in whole milliseconds, so that the jitter of a local network decides nothing."""
    measured_s = round_trip_s(one, other)
    return max(1, round(500 * (UNKNOWN_ROUND_TRIP_S if measured_s is None else measured_s)))


def hops_ms(ring: Sequence[Host]) -> int:
    return sum(hop_ms(*link) for link in pairwise([*ring, ring[0]])) if len(ring) > 1 else 0


def reading_ms(manifest: Manifest, hosts: Mapping[str, Host], slices: Iterable[SlicePlan]) -> float:
    """The embedding is left out, since a token reads only one row of it."""
    total_s = 0.0
    for part in slices:
        resources = hosts[part.node].resources
        speeds = {card.uuid: card.bytes_per_s for card in resources.cards}
        on_cpu = (manifest.cpu, resources.bytes_per_s, part.cpu_layers)
        on_cards = [(manifest.cuda, speeds[uuid], n) for uuid, n in zip(part.cards, part.card_layers, strict=True)]
        start = part.first_layer
        for footprint, bytes_per_s, count in (on_cpu, *on_cards):
            head_bytes = footprint.head_bytes if start + count == layer_count(manifest) else 0
            total_s += (sum(footprint.layer_bytes[start : start + count]) + head_bytes) / bytes_per_s
            start += count
    return round(1000 * total_s, 6)


def token_ms(manifest: Manifest, hosts: Mapping[str, Host], slices: Sequence[SlicePlan]) -> float:
    return reading_ms(manifest, hosts, slices) + hops_ms([hosts[part.node] for part in slices])
