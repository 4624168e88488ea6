"""Turns a manifest, free memory and the operator's wishes into a plan, or says what would fit. Pure."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from baton_agent.coordinator.estimate import Capacity, Usage, layer_count
from baton_agent.coordinator.layout import layouts
from baton_agent.coordinator.plan import DoesNotFit, Host, Plan, Wishes, fits, remaining
from baton_agent.errors import BatonError
from baton_agent.node.resources import Resources
from baton_agent.sizes import format_bytes
from baton_contract.worker_pb2 import MAX_STEP_TOKENS, PAGE_TOKENS, Manifest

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


def place(manifest: Manifest, hosts: Sequence[Host], wishes: Wishes) -> Plan:
    host = max((host for host in hosts if host.may_enter), key=lambda host: (host.resources.memory_bytes, host.id))
    plan = _place(manifest, host.resources, wishes)
    return replace(plan, slices=tuple(replace(part, node=host.id) for part in plan.slices))


def mend(manifest: Manifest, hosts: Sequence[Host], wishes: Wishes, plan: Plan, lost: Collection[int]) -> Plan:
    return place(manifest, hosts, replace(wishes, context=plan.context_tokens)) if lost else plan


def _place(manifest: Manifest, resources: Resources, wishes: Wishes) -> Plan:
    _check(manifest, wishes)
    plan = _modest_plan(manifest, resources, wishes)
    if plan is None:
        raise _refusal(manifest, resources, wishes)
    if wishes.context is None:
        plan = _grow_context(manifest, resources, wishes, plan)
    if wishes.parallel is None:
        plan = _grow_pool(manifest, resources, plan)
    return replace(plan, notes=_notes(manifest, resources, wishes, plan))


def _check(manifest: Manifest, wishes: Wishes) -> None:
    if (wishes.slices or 1) > 1 and manifest.why_not_sliceable:
        raise BatonError(f"This model cannot be cut into {wishes.slices} slices. {manifest.why_not_sliceable}")
    for flag, wish, most, limit in (
        ("--slices", wishes.slices, layer_count(manifest), "This model has {:,} layers, and each slice needs one"),
        ("--context", wishes.context, manifest.max_context_tokens, "This model's context is at most {:,} tokens"),
        ("--parallel", wishes.parallel, _most_parallel(manifest), "This model can run at most {:,} requests at once"),
    ):
        if wish is not None and not 1 <= wish <= most:
            raise BatonError(f"{limit.format(most)}, so {flag} {wish} is not possible. Give a number from 1 to {most}.")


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


def _plans(manifest: Manifest, resources: Resources, slices: int | None, capacity: Capacity) -> Iterable[Plan]:
    for layout in layouts(manifest, capacity, Host("", "", resources, True, {}), range(layer_count(manifest)), slices):
        yield Plan(capacity.context_tokens, capacity.parallel, capacity.cache_tokens, layout)


def _fit(manifest: Manifest, resources: Resources, slices: int | None, capacity: Capacity) -> Plan | None:
    plans = _plans(manifest, resources, slices, capacity)
    return next((plan for plan in plans if plan.host.estimated_bytes <= resources.memory_bytes), None)


def _largest[T](values: Sequence[int], attempt: Callable[[int], T | None]) -> T | None:
    """Bisects rising `values` for the last attempt that succeeds. What it returns was tried, not inferred."""
    best, low, high = None, 0, len(values)
    while low < high:
        # The largest is tried first, since it usually succeeds.
        middle = high - 1 if high == len(values) else (low + high) // 2
        if (result := attempt(values[middle])) is None:
            high = middle
        else:
            best, low = result, middle + 1
    return best


def _contexts(least: int, most: int) -> list[int]:
    return [*range(least, most, CONTEXT_STEP_TOKENS), most]


def _modest_plan(manifest: Manifest, resources: Resources, wishes: Wishes) -> Plan | None:
    """What was asked for, with a useful context and the default number of requests, or as near as memory allows."""
    least = _least_capacity(manifest, wishes)
    useful_tokens = wishes.context or min(USEFUL_CONTEXT_TOKENS, manifest.max_context_tokens)

    def with_parallel(parallel: int) -> Plan | None:
        return _largest(
            _contexts(least.context_tokens, useful_tokens),
            lambda tokens: _fit(manifest, resources, wishes.slices, _capacity(wishes, tokens, parallel)),
        )

    return _largest(range(least.parallel, (wishes.parallel or _default_parallel(manifest)) + 1), with_parallel)


def _if_considerate(plan: Plan | None, before: Plan, resources: Resources, share: float) -> Plan | None:
    """`plan`, if it takes at most `share` of its devices' memory beyond the weights, and stays on cards as before."""
    if plan is None or (plan.cpu_layers and not before.cpu_layers):
        return None
    room_bytes = sum(card.free_bytes for card in resources.cards if plan.card_bytes(card.uuid))
    used = sum((usage for part in plan.slices for usage in part.card_usage), Usage())
    if plan.cpu_layers:
        room_bytes, used = room_bytes + resources.memory_bytes, plan.total
    return plan if used.cache_bytes + used.overhead_bytes <= share * (room_bytes - used.weights_bytes) else None


def _grow_context(manifest: Manifest, resources: Resources, wishes: Wishes, plan: Plan) -> Plan:
    def attempt(tokens: int) -> Plan | None:
        grown = _fit(manifest, resources, wishes.slices, _capacity(wishes, tokens, plan.parallel))
        return _if_considerate(grown, plan, resources, CONTEXT_SHARE)

    return _largest(_contexts(plan.context_tokens, _default_context(manifest)), attempt) or plan


def _grow_pool(manifest: Manifest, resources: Resources, plan: Plan) -> Plan:
    # A larger pool is no reason to take another card or start another worker.
    resources = replace(resources, cards=tuple(card for card in resources.cards if plan.card_bytes(card.uuid)))

    def attempt(tokens: int) -> Plan | None:
        grown = _fit(manifest, resources, len(plan.slices), Capacity(plan.context_tokens, plan.parallel, tokens))
        return _if_considerate(grown, plan, resources, POOL_SHARE)

    return _largest(range(plan.cache_tokens, plan.cache_tokens * plan.parallel + 1, PAGE_TOKENS), attempt) or plan


def _notes(manifest: Manifest, resources: Resources, wishes: Wishes, plan: Plan) -> tuple[str, ...]:
    notes = []
    if wishes.context is None and plan.context_tokens < _default_context(manifest):
        remedy = (
            "Lower --parallel, or free some memory," if plan.parallel == wishes.parallel != 1 else "Free some memory"
        )
        notes.append(
            f"Memory limits the context to {plan.context_tokens:,} of the model's {manifest.max_context_tokens:,} "
            f"tokens. {remedy} for a longer one."
        )
    if wishes.parallel is None and plan.parallel < _default_parallel(manifest):
        notes.append(f"Memory limits the requests that run at once to {plan.parallel}.")
    if resources.cards and not manifest.HasField("cuda"):
        notes.append("No card is used, because this build of Baton runs this model only on the CPU.")
    elif resources.cards and plan.cpu_layers:
        notes.append(
            f"{plan.cpu_layers} of {layer_count(manifest)} layers run on the CPU, for lack of room on the cards "
            f"({_free_on_cards(resources)})."
        )
    return tuple(notes)


def _free_on_cards(resources: Resources) -> str:
    return ", ".join(f"{format_bytes(card.free_bytes)} free on {card.name}" for card in resources.cards)


def _alternatives(manifest: Manifest, resources: Resources, wishes: Wishes) -> list[Wishes]:
    """The nearest wishes that fit: one number changed where that is enough, or else several."""

    def if_fits(other: Wishes) -> Wishes | None:
        return other if _fit(manifest, resources, other.slices, _least_capacity(manifest, other)) else None

    def shorter(other: Wishes) -> Wishes | None:
        most = _least_capacity(manifest, other).context_tokens
        contexts = range(PAGE_TOKENS, most, PAGE_TOKENS)
        return _largest(contexts, lambda tokens: if_fits(replace(other, context=tokens)))

    found = [
        shorter(wishes),
        _largest(range(1, wishes.parallel or 1), lambda count: if_fits(replace(wishes, parallel=count))),
        _largest(range(1, wishes.slices or 1), lambda count: if_fits(replace(wishes, slices=count))),
    ]
    if not any(found):
        plain = Wishes(context=wishes.context)
        found = [if_fits(plain) or shorter(plain)]
    return [other for other in found if other]


def _as_advice(wishes: Wishes, other: Wishes) -> str:
    changes = [(name, new) for name, new in vars(other).items() if new != getattr(wishes, name)]
    return " and ".join(f"--{name} {new}" if new else f"no --{name}" for name, new in changes)


def _refusal(manifest: Manifest, resources: Resources, wishes: Wishes) -> DoesNotFit:
    capacity = _least_capacity(manifest, wishes)
    plan = min(_plans(manifest, resources, wishes.slices, capacity), key=lambda plan: plan.host.estimated_bytes)
    need, needed = plan.host, format_bytes(plan.host.estimated_bytes, round_up=True)
    slices = f"{len(plan.slices)} slices" if len(plan.slices) > 1 else "one slice"
    requests = f" for each of {capacity.parallel} requests" if capacity.parallel > 1 else ""
    message = (
        f"The model does not fit. In {slices}, with a context of {capacity.context_tokens:,} tokens{requests}, it "
        f"needs {needed} of memory (weights {format_bytes(need.weights_bytes)}, cache "
        f"{format_bytes(need.cache_bytes)}, overhead {format_bytes(need.overhead_bytes)}), and "
        f"{format_bytes(resources.memory_bytes)} is free."
    )
    if resources.cards and manifest.HasField("cuda"):
        message += f" That is with the best use of the cards ({_free_on_cards(resources)})."
    alternatives = _alternatives(manifest, resources, wishes)
    advice = [*(_as_advice(wishes, other) for other in alternatives), f"{needed} of free memory"]
    message += f" It would fit with {', or with '.join(advice)}."
    if not alternatives:
        message += " Otherwise choose a smaller model, or a quantised GGUF file of this one."
    return DoesNotFit(message, need.estimated_bytes, alternatives)
