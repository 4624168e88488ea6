"""Turns a manifest, the hosts and the operator's wishes into a plan, or says what would fit. Pure."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from baton_agent.cache_type import CacheType
from baton_agent.coordinator import reasons
from baton_agent.coordinator.cuts import Cutter, Ring, Seat, Slices, largest
from baton_agent.coordinator.estimate import Capacity, Usage, layer_count, with_quantised_cache
from baton_agent.coordinator.gaps import patched
from baton_agent.coordinator.layout import layouts
from baton_agent.coordinator.plan import DoesNotFit, Host, Plan, Wishes, fits, remaining
from baton_agent.coordinator.rings import SHORTLIST, quickest, smallest_ring
from baton_agent.coordinator.timing import SAME_SPEED_RATIO, levelled, reading_ms, token_ms
from baton_agent.errors import BatonError
from baton_agent.node.resources import Resources
from baton_agent.sizes import format_bytes
from baton_contract.worker_pb2 import FORMAT_GGUF, MAX_STEP_TOKENS, PAGE_TOKENS, Manifest

__all__ = ["DoesNotFit", "Host", "Plan", "Wishes", "fits", "mend", "place", "remaining"]

DEFAULT_PARALLEL = 8
LARGEST_DEFAULT_CONTEXT_TOKENS = 32_768
# A default context gives up this much only when there is no other way, and never goes below the smallest.
USEFUL_CONTEXT_TOKENS = 4096
SMALLEST_DEFAULT_CONTEXT_TOKENS = 512
CONTEXT_STEP_TOKENS = 256
# How much of the memory beyond the weights a default may take: for one long context, and for a pool of several.
CONTEXT_SHARE = 0.9
POOL_SHARE = 0.5
# How much slower a token may get when a default's larger cache pushes layers to another node or device.
SLOWDOWN_RATIO = 1.1

type _Fit = tuple[Cutter, Ring]


def place(manifest: Manifest, hosts: Sequence[Host], wishes: Wishes) -> Plan:
    _check(manifest, wishes)
    hosts = levelled(hosts)
    fit = _modest_fit(manifest, hosts, wishes)
    if fit is None:
        raise _refusal(
            manifest, hosts, wishes, _least_capacity(manifest, wishes), _alternatives(manifest, hosts, wishes)
        )
    cutter = fit[0]
    ring, slices = quickest(*fit)
    plan, used = _plan(cutter.capacity, slices), {seat.node: cutter.hosts[seat.node] for seat in ring}
    if wishes.context is None:
        plan = _grow_context(manifest, used, ring, wishes, plan)
    if wishes.parallel is None:
        plan = _grow_pool(manifest, used, plan)
    why = (*reasons.for_placing(cutter, wishes, plan), *_idle_cards(cutter, wishes, slices)) if len(hosts) > 1 else ()
    notes = _notes(manifest, used, wishes, plan)
    return replace(plan, notes=notes, reasons=why, cache_type=_cache_type(manifest, wishes))


def mend(manifest: Manifest, hosts: Sequence[Host], wishes: Wishes, plan: Plan, lost: Collection[int]) -> Plan:
    """Replaces the slices whose indices are `lost`. The resources of `hosts` count none of the plan's slices.

    A slice that is equal in both plans can keep running, unless the plans' capacities differ.
    """
    hosts = levelled(hosts)
    by_id = {host.id: host for host in hosts}
    if slices := patched(manifest, by_id, plan, lost):
        new = _plan(plan.capacity, slices)
    else:
        cutter, ring = _fresh_fit(manifest, hosts, wishes, plan)
        new = _plan(cutter.capacity, quickest(cutter, ring)[1])
    if (new.capacity, new.slices) == (plan.capacity, plan.slices):
        return plan
    why = reasons.for_mending(by_id, plan, new) if len(hosts) > 1 else ()
    return replace(new, notes=_notes(manifest, by_id, wishes, new), reasons=why, cache_type=plan.cache_type)


def _fresh_fit(manifest: Manifest, hosts: Sequence[Host], wishes: Wishes, plan: Plan) -> _Fit:
    """The plan's capacity, or else the most that is left of it with the same context."""

    def attempt(parallel: int, cache_tokens: int) -> _Fit | None:
        capacity = Capacity(plan.context_tokens, parallel, cache_tokens)
        as_asked = _fit(manifest, hosts, wishes.slices, capacity) if wishes.slices else None
        return as_asked or _fit(manifest, hosts, None, capacity)

    if fit := attempt(plan.parallel, plan.cache_tokens):
        return fit
    one_tokens = _capacity(Wishes(), plan.context_tokens, 1).cache_tokens
    counts = range(wishes.parallel or 1, plan.parallel + 1)
    fit = largest(counts, lambda count: attempt(count, one_tokens))
    if fit is None:
        raise _refusal(manifest, hosts, Wishes(), Capacity(plan.context_tokens, counts.start, one_tokens), [])
    parallel = fit[0].capacity.parallel
    pools = range(2 * one_tokens, min(plan.cache_tokens, parallel * one_tokens) + 1, one_tokens)
    return largest(pools, lambda tokens: attempt(parallel, tokens)) or fit


def _check(manifest: Manifest, wishes: Wishes) -> None:
    if wishes.draft and not wishes.speculation:
        raise BatonError("--draft names a model to speculate with, and --no-speculation forbids that. Leave one out.")
    if (wishes.slices or 1) > 1 and manifest.why_not_sliceable:
        raise BatonError(f"This model cannot be cut into {wishes.slices} slices. {manifest.why_not_sliceable}")
    for flag, wish, most, limit in (
        ("--slices", wishes.slices, layer_count(manifest), "This model has {:,} layers, and each slice needs one"),
        ("--context", wishes.context, manifest.max_context_tokens, "This model's context is at most {:,} tokens"),
        ("--parallel", wishes.parallel, _most_parallel(manifest), "This model can run at most {:,} requests at once"),
    ):
        if wish is not None and not 1 <= wish <= most:
            raise BatonError(f"{limit.format(most)}, so {flag} {wish} is not possible. Give a number from 1 to {most}.")


def _cache_type(manifest: Manifest, wishes: Wishes) -> CacheType | None:
    return wishes.cache or (CacheType.F16 if manifest.format == FORMAT_GGUF and not manifest.embeds else None)


def _most_parallel(manifest: Manifest) -> int:
    return min(manifest.max_parallel or MAX_STEP_TOKENS, MAX_STEP_TOKENS)


def _default_parallel(manifest: Manifest) -> int:
    return min(DEFAULT_PARALLEL, _most_parallel(manifest))


def _default_context(manifest: Manifest) -> int:
    return min(LARGEST_DEFAULT_CONTEXT_TOKENS, manifest.max_context_tokens)


def _capacity(wishes: Wishes, context_tokens: int, parallel: int) -> Capacity:
    """The least cache allowed: a full context for each request that was asked for, or else one for all to share."""
    pages = -(-context_tokens // PAGE_TOKENS)
    return Capacity(context_tokens, parallel, pages * PAGE_TOKENS * (wishes.parallel or 1))


def _least_capacity(manifest: Manifest, wishes: Wishes) -> Capacity:
    context_tokens = wishes.context or min(SMALLEST_DEFAULT_CONTEXT_TOKENS, manifest.max_context_tokens)
    return _capacity(wishes, context_tokens, wishes.parallel or 1)


def _plan(capacity: Capacity, slices: Slices) -> Plan:
    return Plan(capacity.context_tokens, capacity.parallel, capacity.cache_tokens, slices)


def _fit(manifest: Manifest, hosts: Sequence[Host], slices: int | None, capacity: Capacity) -> _Fit | None:
    cutter = Cutter(manifest, capacity, hosts)
    return (cutter, ring) if (ring := smallest_ring(cutter, slices)) else None


def _contexts(least: int, most: int) -> list[int]:
    return [*range(least, most, CONTEXT_STEP_TOKENS), most]


def _modest_fit(manifest: Manifest, hosts: Sequence[Host], wishes: Wishes) -> _Fit | None:
    """What was asked for, with a useful context and the default number of requests, or as near as memory allows."""
    least = _least_capacity(manifest, wishes)
    useful_tokens = wishes.context or min(USEFUL_CONTEXT_TOKENS, manifest.max_context_tokens)

    def with_parallel(parallel: int) -> _Fit | None:
        return largest(
            _contexts(least.context_tokens, useful_tokens),
            lambda tokens: _fit(manifest, hosts, wishes.slices, _capacity(wishes, tokens, parallel)),
        )

    return largest(range(least.parallel, (wishes.parallel or _default_parallel(manifest)) + 1), with_parallel)


def _grown(
    manifest: Manifest, hosts: Mapping[str, Host], ring: Ring, capacity: Capacity, before: Plan, share: float
) -> Plan | None:
    """`ring` with a larger cache, if that takes at most `share` of the memory beyond the weights, and little speed."""
    plan = _plan(capacity, Cutter(manifest, capacity, hosts.values()).cut(ring) or ())
    if not plan.slices or (plan.cpu_layers and not before.cpu_layers):
        return None
    added_ms = reading_ms(manifest, hosts, plan.slices) - reading_ms(manifest, hosts, before.slices)
    if added_ms > (SLOWDOWN_RATIO - 1) * token_ms(manifest, hosts, before.slices):
        return None
    room_bytes, used = 0, Usage()
    for node in plan.nodes:
        resources, parts = _in_use(hosts[node], plan).resources, plan.on(node)
        room_bytes += sum(card.free_bytes for card in resources.cards)
        used = sum((usage for part in parts for usage in part.card_usage), used)
        if any(part.cpu_layers for part in parts):
            room_bytes, used = room_bytes + resources.memory_bytes, sum((part.host for part in parts), used)
    return plan if used.cache_bytes + used.overhead_bytes <= share * (room_bytes - used.weights_bytes) else None


def _in_use(host: Host, plan: Plan) -> Host:
    """`host` with only the cards that `plan` uses."""
    cards = tuple(card for card in host.resources.cards if any(card.uuid in part.cards for part in plan.on(host.id)))
    return replace(host, resources=replace(host.resources, cards=cards))


def _grow_context(manifest: Manifest, hosts: Mapping[str, Host], ring: Ring, wishes: Wishes, plan: Plan) -> Plan:
    def attempt(tokens: int) -> Plan | None:
        return _grown(manifest, hosts, ring, _capacity(wishes, tokens, plan.parallel), plan, CONTEXT_SHARE)

    return largest(_contexts(plan.context_tokens, _default_context(manifest)), attempt) or plan


def _grow_pool(manifest: Manifest, hosts: Mapping[str, Host], plan: Plan) -> Plan:
    # A larger pool is no reason to take another card or start another worker.
    hosts = {node: _in_use(host, plan) for node, host in hosts.items()}
    ring = tuple(Seat(node, len(plan.on(node))) for node in plan.nodes)

    def attempt(tokens: int) -> Plan | None:
        return _grown(manifest, hosts, ring, replace(plan.capacity, cache_tokens=tokens), plan, POOL_SHARE)

    return largest(range(plan.cache_tokens, plan.cache_tokens * plan.parallel + 1, PAGE_TOKENS), attempt) or plan


def _notes(manifest: Manifest, hosts: Mapping[str, Host], wishes: Wishes, plan: Plan) -> tuple[str, ...]:
    notes = []
    if wishes.context is None and plan.context_tokens < _default_context(manifest):
        remedy = "Free some memory for a longer one."
        if plan.parallel == wishes.parallel != 1:
            remedy = "Lower --parallel, or free some memory, for a longer one."
        if any(part.cards for part in plan.slices):
            remedy = "--context gives a longer one, if the CPU has room for the layers that then leave the cards."
        notes.append(
            f"Memory limits the context to {plan.context_tokens:,} of the model's {manifest.max_context_tokens:,} "
            f"tokens. {remedy}"
        )
    if wishes.parallel is None and plan.parallel < _default_parallel(manifest):
        notes.append(f"Memory limits the requests that run at once to {plan.parallel}.")
    if wishes.parallel and plan.cache_tokens < plan.parallel * plan.context_tokens:
        notes.append(f"Memory limits the cache to {plan.cache_tokens:,} tokens, which the requests share.")
    cards = [card for node in plan.nodes for card in hosts[node].resources.cards]
    if cards and not manifest.HasField("cuda"):
        how = " with a q8_0 cache" if wishes.cache == CacheType.Q8_0 else ""
        notes.append(f"No card is used, because this build of Baton runs this model{how} only on the CPU.")
    elif cards and plan.cpu_layers:
        notes.append(
            f"{plan.cpu_layers} of {layer_count(manifest)} layers run on the CPU, for lack of room on the cards "
            f"({reasons.free_on_cards(cards)})."
        )
    return tuple(notes)


def _idle_cards(cutter: Cutter, wishes: Wishes, slices: Slices) -> tuple[str, ...]:
    """The fewest nodes may leave layers on a CPU while other nodes' cards stand idle."""
    manifest, chosen = cutter.manifest, _plan(cutter.capacity, slices)
    idle = [node for node, room_bytes in cutter.card_bytes.items() if room_bytes and node not in chosen.nodes]
    if wishes.slices or manifest.why_not_sliceable or not chosen.cpu_layers or not idle:
        return ()
    counts = range(len(chosen.nodes) + 1, len(chosen.nodes) + min(len(idle), SHORTLIST) + 1)
    others = [quickest(cutter, ring)[1] for count in counts if (ring := smallest_ring(cutter, count))]
    best = min(others, key=lambda other: token_ms(manifest, cutter.hosts, other), default=slices)
    gain = token_ms(manifest, cutter.hosts, slices) / token_ms(manifest, cutter.hosts, best)
    if gain < SAME_SPEED_RATIO or (cpu_layers := _plan(cutter.capacity, best).cpu_layers) >= chosen.cpu_layers:
        return ()
    return (
        f"Other nodes have idle cards. --slices {len(best)} would put {len(cutter.layers) - cpu_layers} of "
        f"{len(cutter.layers)} layers on cards, for a token about {gain:.1f} times as quick.",
    )


def _alternatives(manifest: Manifest, hosts: Sequence[Host], wishes: Wishes) -> list[Wishes]:
    """The nearest wishes that fit: one number changed where that is enough, or else several."""

    def if_fits(other: Wishes) -> Wishes | None:
        return other if _fit(manifest, hosts, other.slices, _least_capacity(manifest, other)) else None

    def shorter(other: Wishes) -> Wishes | None:
        most = _least_capacity(manifest, other).context_tokens
        contexts = range(PAGE_TOKENS, most, PAGE_TOKENS)
        return largest(contexts, lambda tokens: if_fits(replace(other, context=tokens)))

    found = [
        shorter(wishes),
        largest(range(1, wishes.parallel or 1), lambda count: if_fits(replace(wishes, parallel=count))),
        largest(range(1, wishes.slices or 1), lambda count: if_fits(replace(wishes, slices=count))),
    ]
    # A draft's memory is only in the footprints that are in use.
    if manifest.quantised_cache.HasField("cpu") and wishes.cache != CacheType.Q8_0 and not wishes.draft:
        is_enough = _fit(with_quantised_cache(manifest), hosts, wishes.slices, _least_capacity(manifest, wishes))
        found.append(replace(wishes, cache=CacheType.Q8_0) if is_enough else None)
    if not any(found):
        plain = replace(wishes, slices=None, parallel=None)
        found = [if_fits(plain) or shorter(plain)]
    return [other for other in found if other]


def _as_advice(wishes: Wishes, other: Wishes) -> str:
    changes = [(name, new) for name, new in vars(other).items() if new != getattr(wishes, name)]
    return " and ".join(f"--{name} {new}" if new else f"no --{name}" for name, new in changes)


def _refusal(
    manifest: Manifest, hosts: Sequence[Host], wishes: Wishes, capacity: Capacity, alternatives: Sequence[Wishes]
) -> DoesNotFit:
    alone = len(hosts) == 1 and hosts[0].may_enter
    newcomer = Host("", "", Resources(0, 1), True, {})
    ways = layouts(manifest, capacity, hosts[0] if alone else newcomer, range(layer_count(manifest)), wishes.slices)
    plan = min((_plan(capacity, slices) for slices in ways), key=lambda plan: plan.host.estimated_bytes)
    need, needed_bytes = plan.host, plan.host.estimated_bytes
    slices = f"{len(plan.slices)} slices" if len(plan.slices) > 1 else "one slice"
    each = 1 < capacity.parallel <= capacity.cache_tokens // capacity.context_tokens
    requests = f" for each of {capacity.parallel} requests" if each else ""
    message = (
        f"The model does not fit. In {slices}, with a context of {capacity.context_tokens:,} tokens{requests}, it "
        f"needs {format_bytes(needed_bytes, round_up=True)} of memory (weights {format_bytes(need.weights_bytes)}, "
        f"cache {format_bytes(need.cache_bytes)}, overhead {format_bytes(need.overhead_bytes)})"
    )
    if alone:
        resources = hosts[0].resources
        message += f", and {format_bytes(resources.memory_bytes)} is free."
        if resources.cards and manifest.HasField("cuda"):
            message += f" That is with the best use of the cards ({reasons.free_on_cards(resources.cards)})."
    else:
        message += f". {reasons.room_on_each(manifest, hosts)}"

        def if_enough(memory_bytes: int) -> int | None:
            joined = [*hosts, replace(newcomer, resources=Resources(memory_bytes, 1))]
            return memory_bytes if _fit(manifest, joined, wishes.slices, capacity) else None

        needed_bytes = largest(range(needed_bytes, 0, -1 - needed_bytes // 64), if_enough) or needed_bytes
    more = f"{'' if alone else 'another member that has '}{format_bytes(needed_bytes, round_up=True)} of free memory"
    message += (
        f" It would fit with {', or with '.join([*(_as_advice(wishes, other) for other in alternatives), more])}."
    )
    if not alternatives:
        machines = "add machines with `baton invite`, or " if alone and not manifest.why_not_sliceable else ""
        smaller = "a smaller quantisation" if manifest.format == FORMAT_GGUF else "a quantised GGUF file"
        message += f" Otherwise {machines}choose a smaller model, or {smaller} of this one."
    return DoesNotFit(message, needed_bytes, alternatives)
