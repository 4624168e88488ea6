"""Places a model's replicas so that one node's loss takes as few of them as it can. Pure.

`siblings` are the plans of the replicas that stay as they are, whose memory is already out of the hosts' resources.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from baton_agent.coordinator import placement as planner
from baton_agent.coordinator.plan import DoesNotFit, Host, Plan, Wishes, remaining
from baton_contract.worker_pb2 import Manifest


def replicas_by_node(plans: Iterable[Plan]) -> Counter[str]:
    return Counter(node for plan in plans for node in plan.nodes)


def place(
    manifest: Manifest, hosts: Sequence[Host], wishes: Wishes, count: int, siblings: Sequence[Plan]
) -> list[Plan]:
    """As many of `count` as fit, or the refusal of the first. All have one context, so any can take over a request.

    The nodes are chosen with the least cache, or the first replica's defaults would take the room of the rest.
    """
    if count == 1 and not siblings:
        return [planner.place(manifest, hosts, wishes)]
    wishes = replace(wishes, context=wishes.context or min((each.context_tokens for each in siblings), default=None))
    best: list[Plan] = []
    for tokens in (planner.USEFUL_CONTEXT_TOKENS, planner.SMALLEST_DEFAULT_CONTEXT_TOKENS):
        context = wishes.context or min(tokens, manifest.max_context_tokens)
        least = replace(wishes, context=context, parallel=wishes.parallel or 1)
        ways = (planner.place, _on_fewest_nodes) if wishes.slices else (planner.place,)
        layouts = (_one_by_one(partial(way, manifest, wishes=least), hosts, count, siblings) for way in ways)
        plans = max(
            layouts, key=lambda each: (len(each), -max(replicas_by_node([*siblings, *each]).values(), default=0))
        )
        best = max(best, plans, key=len)
        if len(best) == count or wishes.context:
            break
    if not best:
        return [planner.place(manifest, hosts, wishes)]
    with contextlib.suppress(DoesNotFit):  # the search for a ring is not exhaustive
        best = _grown(manifest, hosts, wishes, best)
    # Each was planned on a part of the cluster, which its reasons would take for the whole.
    return [replace(plan, reasons=()) for plan in best]


def mend(
    manifest: Manifest,
    hosts: Sequence[Host],
    wishes: Wishes,
    plan: Plan,
    lost: Collection[int],
    siblings: Sequence[Plan],
) -> Plan:
    loads = replicas_by_node(siblings)
    for node in plan.nodes:
        del loads[node]  # what it has there can stay
    return _apart(lambda allowed: planner.mend(manifest, allowed, wishes, plan, lost), hosts, loads)


def _apart(plan_on: Callable[[Sequence[Host]], Plan], hosts: Sequence[Host], loads: Counter[str]) -> Plan:
    """On the hosts with the fewest replicas that have room between them."""
    for most in sorted({loads[host.id] for host in hosts})[:-1]:
        with contextlib.suppress(DoesNotFit):
            return plan_on([host for host in hosts if loads[host.id] <= most])
    return plan_on(hosts)


def _one_by_one(
    plan_on: Callable[[Sequence[Host]], Plan], hosts: Sequence[Host], count: int, siblings: Sequence[Plan]
) -> list[Plan]:
    plans: list[Plan] = []
    with contextlib.suppress(DoesNotFit):
        while len(plans) < count:
            plans.append(plan := _apart(plan_on, hosts, replicas_by_node([*siblings, *plans])))
            hosts = [replace(host, resources=remaining(host.resources, plan.on(host.id))) for host in hosts]
    return plans


def _on_fewest_nodes(manifest: Manifest, hosts: Sequence[Host], wishes: Wishes) -> Plan:
    """Left alone, the planner gives each slice a node, and every replica might then have a slice on every node."""
    with contextlib.suppress(DoesNotFit):
        nodes = planner.place(manifest, hosts, replace(wishes, slices=None)).nodes
        return planner.place(manifest, [host for host in hosts if host.id in nodes], wishes)
    return planner.place(manifest, hosts, wishes)


def _grown(manifest: Manifest, hosts: Sequence[Host], wishes: Wishes, plans: Sequence[Plan]) -> list[Plan]:
    """Each is planned again on its own nodes, with an equal share of the memory that is spare there."""
    shares = [[_share(host, plan, plans) for host in hosts if host.id in plan.nodes] for plan in plans]
    grown = [planner.place(manifest, share, wishes) for share in shares]
    shortest = min(plan.context_tokens for plan in grown)
    return [
        plan if plan.context_tokens == shortest else planner.place(manifest, share, replace(wishes, context=shortest))
        for plan, share in zip(grown, shares, strict=True)
    ]


def _share(host: Host, plan: Plan, plans: Sequence[Plan]) -> Host:
    own, count = plan.on(host.id), replicas_by_node(plans)[host.id]
    spare = remaining(host.resources, (part for each in plans for part in each.on(host.id)))
    cards = (
        replace(card, free_bytes=card.free_bytes // count + sum(part.card_bytes(card.uuid) for part in own))
        for card in spare.cards
    )
    memory_bytes = spare.memory_bytes // count + sum(part.host.estimated_bytes for part in own)
    return replace(host, resources=replace(spare, memory_bytes=memory_bytes, cards=tuple(cards)))
