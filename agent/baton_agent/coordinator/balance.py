"""Plans a ring that trains, or says what would fit. Pure.

A token that is served passes through one slice after another, so their times add up. Micro-batches keep every slice
busy at once, so the slowest sets the pace, and arithmetic limits it more than memory's bandwidth does.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from baton_agent.coordinator import reasons
from baton_agent.coordinator.cuts import Cutter, Ring, Seat, Slices, largest
from baton_agent.coordinator.estimate import Capacity, SlicePlan, Span, estimate_slice, layer_count
from baton_agent.coordinator.listings import Training
from baton_agent.coordinator.plan import DoesNotFit, Host, Plan, Wishes
from baton_agent.coordinator.rings import quickest, smallest_ring
from baton_agent.errors import BatonError
from baton_agent.node.inventory import Model
from baton_agent.sizes import format_bytes
from baton_contract import training as contract
from baton_contract import worker_pb2
from baton_contract.worker_pb2 import FORMAT_GGUF, PAGE_TOKENS, Manifest

# Guesses, which only choose among cuts that fit. A card's arithmetic, in processor cores:
CARD_CORES = 100
# A head's work beside a layer's of the same size. It runs only for the tokens that count, and is not computed again.
HEAD_SHARE = 0.5
USUAL_RANK = 8
_TIME_STEPS = 1000


def refuse_untrainable(model: Model) -> None:
    manifest = model.manifest
    if manifest.format == FORMAT_GGUF:
        raise BatonError(
            f"{model.name} is a GGUF, which cannot be trained. Train the safetensors model that it was made from, "
            "and then `baton export` and `baton convert` make a GGUF of the result."
        )
    if model.base:
        raise BatonError(
            f"{model.name} is an adapter. Train its base, {model.base.name}, or merge the two with `baton export` and "
            "import that."
        )
    if not manifest.HasField("training"):
        raise BatonError(f"{model.name} cannot be trained. Choose a safetensors model that makes text.")


def check(model: Model, wishes: Wishes) -> None:
    refuse_untrainable(model)
    manifest, count = model.manifest, layer_count(model.manifest)
    if (wishes.slices or 1) > 1 and manifest.why_not_sliceable:
        raise BatonError(f"{model.name} cannot be cut into {wishes.slices} slices. {manifest.why_not_sliceable}")
    if wishes.slices is not None and not 1 <= wishes.slices <= count:
        raise BatonError(f"{model.name} has {count} layers, so --slices must be from 1 to {count}.")
    if (wishes.context or 0) > manifest.max_context_tokens:
        raise BatonError(
            f"The longest example has {wishes.context:,} tokens, and the context of {model.name} holds "
            f"{manifest.max_context_tokens:,}. Shorten it, or leave it out."
        )


def place(manifest: Manifest, hosts: Sequence[Host], wishes: Wishes, training: Training) -> Plan:
    assert wishes.context
    allowed = [host for host in hosts if host.may_enter or training.on_compute_nodes]
    if (fit := _fit(manifest, allowed, wishes.slices, training.rank, wishes.context)) is None:
        raise _refusal(manifest, hosts, allowed, wishes, training.rank)
    cutter = fit[0]
    ring, slices = quickest(*fit)
    capacity, slices = cutter.capacity, _balanced(manifest, cutter, ring, slices)
    return Plan(capacity.context_tokens, capacity.parallel, capacity.cache_tokens, slices)


def _for_training(manifest: Manifest, rank: int, longest_tokens: int) -> tuple[Manifest, Capacity]:
    settings, trained = worker_pb2.Training(rank=rank), Manifest()
    trained.format, trained.why_not_sliceable = manifest.format, manifest.why_not_sliceable
    trained.cpu.CopyFrom(contract.footprint(manifest, settings, longest_tokens, on_card=False))
    if manifest.HasField("cuda"):
        trained.cuda.CopyFrom(contract.footprint(manifest, settings, longest_tokens, on_card=True))
    return trained, Capacity(longest_tokens, 1, -(-longest_tokens // PAGE_TOKENS) * PAGE_TOKENS)


def _fit(
    manifest: Manifest, hosts: Sequence[Host], slices: int | None, rank: int, longest_tokens: int
) -> tuple[Cutter, Ring] | None:
    # The search ranks hosts by this figure alone.
    ranked = (
        replace(host, resources=replace(host.resources, bytes_per_s=1e9 * host.resources.cores)) for host in hosts
    )
    cutter = Cutter(*_for_training(manifest, rank, longest_tokens), sorted(ranked, key=lambda host: host.id))
    return (cutter, ring) if hosts and (ring := smallest_ring(cutter, slices)) else None


def _balanced(manifest: Manifest, cutter: Cutter, ring: Ring, fitting: Slices) -> Slices:
    """The cut of `ring` whose busiest device has least to do. `fitting` is one that has room."""
    work = [float(size) for size in manifest.cpu.layer_bytes]
    work[-1] += HEAD_SHARE * manifest.cpu.head_bytes
    before, count = [0.0, *accumulate(work)], len(work)

    def pace(slices: Sequence[SlicePlan]) -> float:
        times: dict[object, float] = {}
        for part in slices:
            cores = CARD_CORES if part.cards else cutter.hosts[part.node].resources.cores
            device = (part.node, part.cards)
            times[device] = times.get(device, 0) + (before[part.end_layer] - before[part.first_layer]) / cores
        return max(times.values())

    def within(limit: float) -> Slices | None:
        """Each seat in turn takes all that it can, which leaves the least for the rest."""
        slices: Slices = ()
        for index, seat in enumerate(ring):
            start = slices[-1].end_layer if slices else 0
            latest = count - sum(later.least for later in ring[index + 1 :])
            ends = range(start + seat.least if latest < count else count, latest + 1)

            def if_in_time(end: int, seat: Seat = seat, start: int = start) -> Slices | None:
                own = cutter.layout(seat, range(start, end))
                return own if own and pace(own) <= limit else None

            if (own := largest(ends, if_in_time)) is None:
                return None
            slices += own
        return slices

    slowest = pace(fitting)
    return largest(range(1, _TIME_STEPS), lambda step: within(slowest * (1 - step / _TIME_STEPS))) or fitting


def _refusal(
    manifest: Manifest, hosts: Sequence[Host], allowed: Sequence[Host], wishes: Wishes, rank: int
) -> DoesNotFit:
    assert wishes.context
    slices, tokens = wishes.slices, wishes.context
    trained, capacity = _for_training(manifest, rank, tokens)
    whole = estimate_slice(trained, capacity, "", [Span(None, range(layer_count(manifest)))]).estimated_bytes
    shorter = largest(range(1, tokens), lambda most: most if _fit(manifest, allowed, slices, rank, most) else None)
    lower = largest(
        range(1, rank or USUAL_RANK + 1), lambda r: r if _fit(manifest, allowed, slices, r, tokens) else None
    )
    remedies = [
        lower and (f"--rank {lower}" if rank else f"an adapter (--rank {lower}) in place of --full"),
        shorter and f"examples of at most {shorter:,} tokens",
        slices and _fit(manifest, allowed, None, rank, tokens) and "no --slices",
        len(hosts) > len(allowed)
        and _fit(manifest, hosts, slices, rank, tokens)
        and "--on-compute-nodes, which shows the data to the compute nodes",
        "more free memory, on these nodes or on another member",
    ]
    what = f"an adapter of rank {rank}" if rank else "all weights"
    return DoesNotFit(
        f"The training does not fit. For {what}, with examples of up to {tokens:,} tokens, it needs "
        f"{format_bytes(whole, round_up=True)} of memory in one slice. {reasons.room_on_each(trained, allowed)} "
        f"It would fit with {', or with '.join(each for each in remedies if isinstance(each, str))}.",
        whole,
        [],
    )
