"""Which offers fit, and the most that renting them can cost. Prices are in dollars."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from baton_agent.rental.vast import Offer

# What the cuda flavour is built for, in recipe.yaml.
CUDA_VERSION = 13.0
COMPUTE_CAPABILITY = 750
# What a machine downloads before it has the package.
IMAGE_GB = 5
_HOURS_A_MONTH = 720
_MOST_OFFERS = 256


@dataclass(frozen=True)
class Needs:
    hours: float
    disk_gb: int
    max_price: float = math.inf  # of one machine for an hour, with its disk
    max_traffic_price: float = math.inf  # of a GB in and a GB out
    gpu: str | None = None
    wants_cuda: bool = True

    def price(self, offer: Offer) -> float:
        return max(offer.dph_total, offer.dph_base + offer.storage_cost * self.disk_gb / _HOURS_A_MONTH)

    def cost(self, offer: Offer) -> float:
        """For all the hours, with a diskful of traffic each way. A low price can hide dear traffic."""
        return self.price(offer) * self.hours + traffic_price(offer) * self.disk_gb

    def filters(self) -> dict[str, Any]:
        """For the provider's search, which only narrows the list: `admits` decides."""
        filters: dict[str, Any] = {
            "verified": {"eq": True},
            "rentable": {"eq": True},
            "rented": {"eq": False},
            "external": {"eq": False},
            "disk_space": {"gte": self.disk_gb},
            "allocated_storage": self.disk_gb,
            "type": "ondemand",
            "order": [["dph_total", "asc"]],
            "limit": _MOST_OFFERS,
        }
        if self.max_price < math.inf:
            filters["dph_total"] = {"lte": self.max_price}
        if self.gpu:
            name = _spaced(self.gpu)
            filters["gpu_name"] = {"in": sorted({name, name.upper(), name.title()})}
        if self.wants_cuda:
            filters["cuda_max_good"] = {"gte": CUDA_VERSION}
        return filters

    def admits(self, offer: Offer) -> bool:
        has_cuda = (offer.cuda_max_good or 0) >= CUDA_VERSION and (offer.compute_cap or math.inf) >= COMPUTE_CAPABILITY
        return (
            self.price(offer) <= self.max_price
            and traffic_price(offer) <= self.max_traffic_price
            and (not self.gpu or _spaced(self.gpu).lower() == _spaced(offer.gpu_name).lower())
            and (has_cuda or not self.wants_cuda)
            and offer.cpu_arch in (None, "amd64")
            and (offer.disk_space is None or offer.disk_space >= self.disk_gb)
            and (offer.duration is None or offer.duration >= 3600 * self.hours)
        )

    def ranked(self, offers: Iterable[Offer]) -> list[Offer]:
        return sorted(filter(self.admits, offers), key=lambda offer: (self.cost(offer), offer.id))


@dataclass(frozen=True)
class Quote:
    """What the operator agrees to. No offer is taken that `needs` does not admit."""

    needs: Needs
    count: int
    replacements: int
    first_choices: tuple[Offer, ...]
    traffic_gb: int  # each way, of all the machines

    @property
    def rent(self) -> float:
        """A replacement keeps the deadline, and comes only when the machine before it is destroyed."""
        return self.count * self.needs.max_price * self.needs.hours

    @property
    def traffic(self) -> float:
        return self.traffic_gb * self.needs.max_traffic_price


def quote(needs: Needs, ranked: Sequence[Offer], count: int, replacements: int, package_bytes: int) -> Quote:
    """Traffic may be as dear as that of any offer that is likely to be needed, since some will have gone."""
    dearest = max(map(traffic_price, ranked[: 2 * count + replacements]))
    traffic_gb = count * needs.disk_gb + replacements * (IMAGE_GB + math.ceil(package_bytes / 1e9))
    return Quote(replace(needs, max_traffic_price=dearest), count, replacements, tuple(ranked[:count]), traffic_gb)


def traffic_price(offer: Offer) -> float:
    return offer.inet_down_cost + offer.inet_up_cost


def dollars(amount: float) -> str:
    """Rounded up to a cent."""
    return f"${math.ceil(round(100 * amount, 6)) / 100:,.2f}"


def _spaced(name: str) -> str:
    """The provider's own command line spells RTX 4090 as RTX_4090."""
    return " ".join(name.replace("_", " ").split())
