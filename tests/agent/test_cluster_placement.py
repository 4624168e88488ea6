import random
from dataclasses import replace
from itertools import combinations, pairwise, permutations

import pytest
from pydantic import TypeAdapter

from baton_agent.coordinator.estimate import Capacity, Span, estimate_slice
from baton_agent.coordinator.placement import DoesNotFit, Host, Plan, Wishes, fits, mend, place, remaining
from baton_agent.node.resources import Card, Resources
from tests.agent.test_placement import GB, MB, layer_counts, model

SMALL = Wishes(context=512, parallel=1)


def node(name, memory_gb, *cards_gb, speed=20, compute=False, holds=False):
    cards = tuple(Card(f"GPU-{name}{n}", f"card {n}", int(free * GB), 900 * GB) for n, free in enumerate(cards_gb))
    return Host(name, f"host-{name}", Resources(int(memory_gb * GB), 8, cards, speed * GB), not compute, {}, holds)


def linked(*hosts, round_trip_s=lambda one, other: 0.0004):
    """Each link is measured from only one of its ends."""
    return [replace(h, round_trips_s={o.id: round_trip_s(h.id, o.id) for o in hosts if o.id > h.id}) for h in hosts]


def by_site(one, other):
    return 0.001 if one[0] == other[0] else 0.1


def nodes(plan):
    return [part.node for part in plan.slices]


def without(hosts, *names):
    return [host for host in hosts if host.id not in names]


def test_one_node_is_used_if_it_has_room_and_the_others_are_accounted_for():
    hosts = linked(
        node("a", 64, speed=10), node("b", 8, speed=99), node("c", 32), node("d", 64, compute=True), node("e", 31)
    )
    assert place(model(), hosts, Wishes()).reasons == (
        "One node has room for the whole model, so no step crosses the network.",
        "Of the members with room, none is quicker than host-c.",
        "Not used, for being slower: host-a.",
        "Not used, for too little free memory: host-b.",
        "Not used, because a compute node cannot run the first slice: host-d.",
        "Not used, for being no quicker: host-e.",
    )


def test_a_second_node_is_taken_for_a_useful_context_but_not_for_a_long_one():
    plan = place(model(), linked(node("a", 15.7), node("b", 15.7)), Wishes())
    assert (layer_counts(plan), plan.context_tokens) == ([16, 16], 32_768)
    assert "2 nodes to hold the model with a context of 4,096" in plan.reasons[0]
    assert "a token's 2 hops take 2 ms" in plan.reasons[-1]
    assert len(place(model(), linked(node("a", 17), node("b", 17)), Wishes()).slices) == 1


@pytest.mark.parametrize(("speed", "counts"), [(17, {"a": 16, "b": 16}), (10, {"a": 26, "b": 6})])
def test_only_a_clearly_faster_node_takes_more_layers(speed, counts):
    plan = place(model(), linked(node("a", 12.1), node("b", 12.1, speed=speed)), SMALL)
    assert dict(zip(nodes(plan), layer_counts(plan), strict=True)) == counts


def test_a_default_cache_does_not_push_many_layers_off_a_fast_node():
    hosts = linked(node("a", 2, 14), node("b", 14))
    on_card = place(model(cuda=True), hosts, Wishes(context=4096, parallel=1)).on("a")[0].card_layers
    assert place(model(cuda=True), hosts, Wishes()).on("a")[0].card_layers == on_card


def test_cards_on_all_nodes_fill_before_any_cpu():
    plan = place(model(cuda=True), linked(node("a", 5, 9), node("b", 5, 4, 4)), SMALL)
    assert (len(plan.slices), plan.cpu_layers) == (3, 0)


def test_one_of_two_slices_stays_on_its_card_when_both_cannot():
    plan = place(model(cuda=True), linked(node("a", 64, 6), node("b", 64, 6)), replace(SMALL, slices=2))
    assert plan.cpu_layers == 20


def test_holding_the_model_breaks_a_tie_that_jitter_does_not():
    hosts = [node("a", 10), node("b", 10, speed=22), node("c", 10, holds=True), node("d", 10, speed=19, holds=True)]
    hosts = linked(*hosts, round_trip_s=lambda one, other: 0.0002 if other == "b" else 0.0009)
    assert sorted(nodes(place(model(), hosts, SMALL))) == ["c", "d"]


def test_a_ring_stays_within_a_site_or_leaves_it_once():
    hosts = linked(node("x1", 7), node("x2", 7), *(node(f"y{n}", 6.5) for n in range(3)), round_trip_s=by_site)
    plan = place(model(), hosts, SMALL)
    assert sorted(nodes(plan)) == ["y0", "y1", "y2"]
    assert "Not used, for slower or unmeasured links: host-x1 and host-x2." in plan.reasons
    ring = nodes(place(model(), hosts, replace(SMALL, slices=5)))
    assert sum(one[0] != other[0] for one, other in pairwise([*ring, ring[0]])) == 2


def test_an_unmeasured_link_is_avoided_or_pointed_out():
    assert sorted(nodes(place(model(), [node("a", 12), *linked(node("b", 10), node("c", 10))], SMALL))) == ["b", "c"]
    assert "not yet measured" in place(model(), [node("a", 10), node("b", 10)], SMALL).reasons[-1]


@pytest.mark.parametrize(("slices", "counts"), [(2, [1, 1]), (3, [1, 1, 1]), (4, [1, 1, 2]), (6, [2, 2, 2])])
def test_slices_spread_before_they_double_up(slices, counts):
    hosts = linked(node("a", 64), node("b", 64), node("c", 64, compute=True), node("tiny", 0.2))
    plan = place(model(), hosts, Wishes(slices))
    assert sorted(len(plan.on(name)) for name in plan.nodes) == counts


def test_a_model_that_cannot_be_cut_goes_whole_on_a_member():
    hosts = linked(node("a", 10), node("b", 10), node("c", 64, compute=True))
    with pytest.raises(DoesNotFit, match="one member must hold all of it"):
        place(model(gguf=True), hosts, Wishes())
    assert nodes(place(model(gguf=True), [*hosts, node("d", 20)], Wishes())) == ["d"]


def test_a_refusal_gives_each_nodes_room_and_what_would_fit():
    hosts = linked(node("a", 8, 2), node("b", 8, compute=True))
    with pytest.raises(DoesNotFit) as refusal:
        place(model(cuda=True), hosts, Wishes(context=32_768))
    assert str(refusal.value) == (
        "The model does not fit. In one slice, with a context of 32,768 tokens, it needs 23.8 GB of memory (weights "
        "14.8 GB, cache 8.38 GB, overhead 551 MB). Each further slice adds at least 500 MB, and a layer cannot be "
        "divided. Of the nodes, host-a has 8 GB free (2 GB free on card 0); host-b has 8 GB free, but as a compute "
        "node cannot run the first slice. It would fit with --context 5072, or with another member that has 8.17 GB "
        "of free memory."
    )


def test_a_plan_and_a_host_survive_json():
    hosts = linked(node("a", 5, 9), node("b", 10))
    for kind, value in ((Plan, place(model(cuda=True), hosts, Wishes())), (Host, hosts[0])):
        assert TypeAdapter(kind).validate_json(TypeAdapter(kind).dump_json(value)) == value


def test_slices_fit_only_where_their_cards_are_and_have_room():
    resources = node("a", 5, 24).resources
    slices = place(model(cuda=True), [node("a", 5, 24)], SMALL).slices
    assert fits(slices, resources)
    assert not fits(slices, remaining(resources, slices))
    assert not fits(slices, replace(resources, cards=()))
    assert not fits(slices, replace(resources, memory_bytes=0))


def test_lost_layers_go_to_an_idle_node_first_and_then_beside_other_slices():
    hosts = linked(node("a", 64), node("b", 64), node("c", 64))
    wishes = replace(SMALL, slices=3)
    plan = place(model(), hosts, wishes)
    first, lost, last = plan.slices
    left = without(hosts, lost.node)
    assert mend(model(), hosts, wishes, plan, []) == plan
    idle = mend(model(), [*left, node("slow", 9, speed=5)], wishes, plan, [1])
    assert idle.slices == (first, replace(lost, node="slow"), last)
    assert idle.reasons[0] == "After the loss of a slice, layers 10-21 on host-slow were placed anew."
    assert mend(model(), left, wishes, plan, [1]).slices[::2] == (first, last)


def test_a_neighbour_moves_its_cut_when_no_node_has_room_for_another_worker():
    manifest, wishes = model(30, ends_bytes=0, runtime_bytes=2 * GB), replace(SMALL, slices=3)
    plan = place(manifest, linked(node("a", 7), node("b", 7), node("c", 7)), wishes)
    first, _, last = plan.slices
    mended = mend(manifest, linked(node(first.node, 7), node(last.node, 11)), wishes, plan, [1])
    assert (mended.slices[0], layer_counts(mended)) == (first, [10, 20])


@pytest.mark.parametrize(
    ("parallel", "memory_gb", "capacity"),
    [(None, 19.2, (4096, 8, 12_288)), (8, 19.2, (4096, 8, 12_288)), (None, 16.75, (4096, 3, 4096)), (8, 16.75, None)],
)
def test_the_pool_shrinks_and_then_the_default_requests_but_never_the_context(parallel, memory_gb, capacity):
    manifest, wishes = model(logits_bytes_per_sequence=50 * MB, scratch_bytes=270 * MB), Wishes(2, 4096, parallel)
    plan = place(manifest, linked(node("a", 64), node("b", 64)), wishes)
    arguments = manifest, [node("a", memory_gb)], wishes, plan, [0, 1]
    if capacity:
        assert mend(*arguments).capacity == Capacity(*capacity)
    else:
        with pytest.raises(DoesNotFit, match=r"context of 4,096 tokens, it needs 17 GB .* 16.7 GB is free"):
            mend(*arguments)


@pytest.mark.parametrize("hosts", [[], [node("b", 64, compute=True)]])
def test_a_plan_cannot_be_mended_without_a_member(hosts):
    plan = place(model(), [node("a", 64)], SMALL)
    with pytest.raises(DoesNotFit, match="another member that has"):
        mend(model(), hosts, SMALL, plan, [0])


def random_cluster(seed, *, plain=False):
    """A plain one has no cards, and few layers, all of one size."""
    pick = random.Random(seed)
    layers, ends_bytes = pick.randint(2, 7 if plain else 16), pick.randint(0, 2 * GB)
    manifest = model(layers, GB, ends_bytes, cuda=not plain, context=8192, tied_bytes=pick.choice([0, ends_bytes]))
    if not plain and pick.random() < 0.5:
        manifest.cpu.layer_bytes[:] = manifest.cuda.layer_bytes[:] = [pick.randint(GB // 2, GB) for _ in range(layers)]
    hosts = [
        node(
            f"{pick.choice('xy')}{index}",
            pick.uniform(0, layers * 0.7 + 3),
            *(pick.uniform(0, 5) for _ in range(0 if plain else pick.choice([0, 0, 1, 2]))),
            speed=pick.choice([10, 20, 40] if plain else [10, 20, 22, 40]),
            compute=pick.random() < 0.3,
            holds=pick.random() < 0.3,
        )
        for index in range(pick.randint(2, 4 if plain else 6))
    ]
    wishes = Wishes(
        pick.choice([None, pick.randint(1, layers)]),
        pick.choice([None, pick.randint(1, 8192)]),
        pick.choice([None, pick.randint(1, 8)]),
    )
    return manifest, linked(*hosts, round_trip_s=by_site), wishes


def check(plan, manifest, hosts):
    assert [layer for part in plan.slices for layer in part.layers] == list(range(len(manifest.cpu.layer_bytes)))
    assert min(layer_counts(plan)) >= 1
    by_id = {host.id: host for host in hosts}
    assert by_id[plan.slices[0].node].may_enter
    for name in plan.nodes:
        resources, parts = by_id[name].resources, plan.on(name)
        cards = {card.uuid: card for card in resources.cards}
        for part in parts:
            spans = [Span(cards[part.cards[0]] if part.cards else None, part.layers)]
            assert part == estimate_slice(manifest, plan.capacity, name, spans)
        assert sum(part.host.estimated_bytes for part in parts) <= resources.memory_bytes
        assert all(plan.card_bytes(card.uuid) <= card.free_bytes for card in resources.cards)


def test_any_plan_keeps_within_every_budget_in_any_order_of_hosts_and_any_suggestion_fits():
    spread = suggestions = 0
    for seed in range(100):
        manifest, hosts, wishes = random_cluster(seed)
        try:
            plan = place(manifest, hosts, wishes)
        except DoesNotFit as refusal:
            more = [*hosts, node("new", refusal.needed_bytes / GB + 1e-9)]
            for cluster, other in [(more, wishes), *((hosts, other) for other in refusal.alternatives)]:
                check(place(manifest, cluster, other), manifest, cluster)
            suggestions += len(refusal.alternatives)
        else:
            check(plan, manifest, hosts)
            chosen = Wishes(len(plan.slices), plan.context_tokens, plan.parallel)
            assert all(wish in (None, getattr(chosen, name)) for name, wish in vars(wishes).items())
            assert place(manifest, hosts[::-1], wishes) == plan
            spread += len(plan.nodes) > 1
    assert spread > 40 and suggestions > 5


def token_s(manifest, hosts, slices):
    speeds = {host.id: host.resources.bytes_per_s for host in hosts}
    ring = [part.node for part in slices]
    hops_s = sum(max(0.001, by_site(*link) / 2) for link in pairwise([*ring, ring[0]])) if len(ring) > 1 else 0
    head_s = manifest.cpu.head_bytes / speeds[ring[-1]]
    return hops_s + head_s + sum(len(part.layers) * GB / speeds[part.node] for part in slices)


def every_way(manifest, hosts, size):
    layers = len(manifest.cpu.layer_bytes)
    for ring in permutations(hosts, size):
        for cuts in combinations(range(1, layers), size - 1) if ring[0].may_enter else ():
            slices = [
                estimate_slice(manifest, Capacity(512, 1, 512), host.id, [Span(None, range(*bounds))])
                for host, bounds in zip(ring, pairwise([0, *cuts, layers]), strict=True)
            ]
            if all(p.host.estimated_bytes <= h.resources.memory_bytes for p, h in zip(slices, ring, strict=True)):
                yield slices


def test_no_search_of_every_way_finds_fewer_nodes_a_wider_spread_or_a_quicker_token():
    spread = 0
    for seed in range(150):
        manifest, hosts, _ = random_cluster(seed, plain=True)
        ways = {size: found for size in range(1, 5) if (found := list(every_way(manifest, hosts, size)))}
        if not ways:
            with pytest.raises(DoesNotFit):
                place(manifest, hosts, SMALL)
            continue
        spread += min(ways) > 1
        for slices, size in [(None, min(ways)), *((size, size) for size in ways)]:
            plan = place(manifest, hosts, replace(SMALL, slices=slices))
            assert len(plan.nodes) == size
            best_s = min(token_s(manifest, hosts, way) for way in ways[size])
            assert token_s(manifest, hosts, plan.slices) == pytest.approx(best_s), seed
    assert spread > 30


def test_mending_keeps_the_context_and_every_slice_that_it_can():
    whole = changed = 0
    for seed in range(100):
        manifest, hosts, wishes = random_cluster(seed)
        try:
            plan = place(manifest, hosts, wishes)
        except DoesNotFit:
            continue
        gone = random.Random(seed).choice(plan.nodes)
        lost, left = [n for n, part in enumerate(plan.slices) if part.node == gone], without(hosts, gone)
        others = {part for part in plan.slices if part.node != gone}
        spare = [*left, *(replace(host, id="twin") for host in hosts if host.id == gone)]
        mended = mend(manifest, spare, wishes, plan, lost)
        check(mended, manifest, spare)
        assert mended.capacity == plan.capacity and others <= set(mended.slices)
        try:
            mended = mend(manifest, left, wishes, plan, lost)
        except DoesNotFit:
            with pytest.raises(DoesNotFit):
                place(manifest, left, Wishes(None, plan.context_tokens, wishes.parallel or 1))
            continue
        check(mended, manifest, left)
        assert mended == mend(manifest, left[::-1], wishes, plan, lost)
        assert mended.context_tokens == plan.context_tokens and wishes.parallel in (None, mended.parallel)
        whole += others <= set(mended.slices)
        changed += not others <= set(mended.slices)
    assert whole > 15 and changed > 5


def test_a_large_cluster_is_planned_and_mended():
    hosts = linked(*(node(f"{'xy'[n % 2]}{n}", 2 + n % 5 / 2) for n in range(256)), round_trip_s=by_site)
    manifest = model(80)
    plan = place(manifest, hosts, SMALL)
    check(plan, manifest, hosts)
    assert (len(plan.slices), len({name[0] for name in plan.nodes})) == (11, 1)
    left = without(hosts, plan.slices[3].node)
    assert len(set(plan.slices) - set(mend(manifest, left, SMALL, plan, [3]).slices)) == 1
