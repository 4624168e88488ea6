"""How much memory a new deployment may have, beside those that run.

What the host reports as free is no guide. It includes weights that workers map from disk, which look like file cache,
and cache that they were promised but have not yet touched. So we work out what would be free with no workers at all,
and take each promise from that in full.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil

from baton_agent.coordinator.estimate import SlicePlan
from baton_agent.node.resources import Resources


@dataclass(frozen=True)
class Holding:
    """What one running worker has taken out of the free figures."""

    private_bytes: int
    loaded: SlicePlan | None  # A card gives weights and cache in full at the load. Until then, they are unknown.

    def card_bytes(self, uuid: str) -> int:
        uses = zip(self.loaded.cards, self.loaded.card_usage, strict=True) if self.loaded else ()
        return sum(usage.weights_bytes + usage.cache_bytes for card, usage in uses if card == uuid)


def private_bytes(pid: int) -> int:
    """Resident memory that no file backs."""
    with contextlib.suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - memory.shared)
    return 0


def without_workers(free: Resources, holdings: Sequence[Holding], cap_bytes: int | None) -> Resources:
    memory_bytes = free.memory_bytes + sum(holding.private_bytes for holding in holdings)
    if cap_bytes is not None:
        memory_bytes = min(memory_bytes, cap_bytes)
    cards = (replace(c, free_bytes=c.free_bytes + sum(h.card_bytes(c.uuid) for h in holdings)) for c in free.cards)
    return replace(free, memory_bytes=memory_bytes, cards=tuple(cards))
