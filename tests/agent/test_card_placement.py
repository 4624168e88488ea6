"""How layers divide between cards and CPUs, on inventories that are made up, since no test can count on a card."""

import functools
import random
from dataclasses import replace
from itertools import combinations, groupby, pairwise, permutations

import pytest

from baton_agent.coordinator import spread
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.estimate import Capacity, Span, device_usage, estimate_slice, layer_count
from baton_agent.coordinator.placement import DoesNotFit, Wishes, fits, mend, place, remaining
from baton_agent.node.inventory import Model
from baton_contract.worker_pb2 import FORMAT_GGUF
from tests.agent.test_cluster_placement import SMALL, linked, node, nodes, without
from tests.agent.test_placement import GB, MB, model

USEFUL = Wishes(context=4096, parallel=1)


def for_cards(manifest, *, gguf):
    """As the backends' own footprints have it: a card costs its worker more memory, there and on the host."""
    manifest.cuda.CopyFrom(manifest.cpu)
    manifest.cuda.runtime_bytes += GB
    manifest.cuda.scratch_bytes += 800 * MB
    if gguf:
        manifest.format = FORMAT_GGUF
        manifest.cuda.runtime_bytes += manifest.cuda.embedding_bytes
        manifest.cuda.embedding_bytes = 0
    return manifest


def large(*, gguf=True):
    """Of the size of Llama 70B: 42 GB in q4_k_m, and 141 GB in safetensors."""
    sizes = (510 * MB, 700 * MB) if gguf else (1711 * MB, 2100 * MB)
    return for_cards(model(80, *sizes, cache_bytes_per_token=[4096 if gguf else 8192] * 80), gguf=gguf)


def spans(part, host):
    cards = {card.uuid: card for card in host.resources.cards}
    start = part.first_layer
    for card, count in [(None, part.cpu_layers), *zip(map(cards.get, part.cards), part.card_layers, strict=True)]:
        if count:
            yield Span(card, range(start, start := start + count))


def shares(plan, hosts):
    """Each device's name and number of layers, in the order of the ring."""
    by_id = {host.id: host for host in hosts}
    return [
        (span.card.uuid if span.card else f"CPU-{part.node}", len(span.layers))
        for part in plan.slices
        for span in spans(part, by_id[part.node])
    ]


def check(plan, manifest, hosts):
    by_id = {host.id: host for host in hosts}
    assert [layer for part in plan.slices for layer in part.layers] == list(range(layer_count(manifest)))
    assert by_id[plan.slices[0].node].may_enter
    for part in plan.slices:
        own = list(spans(part, by_id[part.node]))
        assert part == estimate_slice(manifest, plan.capacity, part.node, own)
        assert manifest.format == FORMAT_GGUF or len(own) == 1
    for name in plan.nodes:
        assert sum(part.host.estimated_bytes for part in plan.on(name)) <= by_id[name].resources.memory_bytes
        assert all(plan.card_bytes(card.uuid) <= card.free_bytes for card in by_id[name].resources.cards)


def could_move(plan, manifest, host):
    """The cards of `host` that could take a layer from its CPU: those next to it in the ring, and idle ones."""
    own = [span for part in plan.on(host.id) for span in spans(part, host)]
    for index, cpu in ((index, span) for index, span in enumerate(own) if not span.card):
        before, after = own[:index], own[index + 1 :]
        first, last = cpu.layers[:1], cpu.layers[-1:]
        idle = [card for card in host.resources.cards if card not in (span.card for span in own)]
        ways = [[*before, Span(None, cpu.layers[:-1]), Span(card, last), *after] for card in idle]
        for span in after[:1]:
            grown = Span(span.card, range(last.start, span.layers.stop))
            ways.append([*before, Span(None, cpu.layers[:-1]), grown, *after[1:]])
        for span in before[-1:]:
            grown = Span(span.card, range(span.layers.start, first.stop))
            ways.append([*before[:-1], grown, Span(None, cpu.layers[1:]), *after])
        yield from (way for way in ways if has_room(manifest, plan.capacity, host, [s for s in way if s.layers]))


def has_room(manifest, capacity, host, own):
    if manifest.format == FORMAT_GGUF and not all(span.card for span in own[1:]):
        return False
    workers = [own] if manifest.format == FORMAT_GGUF else [[span] for span in own]
    return fits([estimate_slice(manifest, capacity, host.id, each) for each in workers], host.resources)


def test_a_card_takes_all_the_layers_that_it_can_and_the_cpu_takes_the_rest():
    hosts = [node("a", 64, 24)]
    plan = place(large(), hosts, USEFUL)
    assert (len(plan.slices), shares(plan, hosts)) == (1, [("CPU-a", 38), ("GPU-a0", 42)])
    assert device_usage(large(), plan.capacity, range(37, 80), on_card=True).estimated_bytes > 24 * GB
    assert plan.notes == ("38 of 80 layers run on the CPU, for lack of room on the cards (24 GB free on card 0).",)


def test_a_default_cache_takes_few_layers_from_the_card_however_much_memory_the_host_has():
    plan = place(large(), [node("a", 512, 24)], Wishes())
    assert 38 < plan.cpu_layers <= 46
    assert plan.cache_tokens > plan.context_tokens > 8192
    assert "--context gives a longer one" in plan.notes[0]
    assert place(large(), [node("a", 512, 24)], Wishes(context=32_768)).context_tokens == 32_768


@pytest.mark.parametrize(("gguf", "workers", "counts"), [(True, 1, [18, 20, 42]), (False, 3, [62, 6, 12])])
def test_two_unequal_cards_are_both_filled_before_the_cpu(gguf, workers, counts):
    hosts = [node("a", 128, 24, 11.9)]
    plan = place(large(gguf=gguf), hosts, USEFUL)
    assert shares(plan, hosts) == list(zip(["CPU-a", "GPU-a1", "GPU-a0"], counts, strict=True))
    assert (len(plan.slices), plan.lanes) == (workers, workers)


def test_the_faster_of_two_cards_is_taken_if_it_has_room():
    slow, fast = (host := node("a", 64, 48, 24)).resources.cards
    hosts = [replace(host, resources=replace(host.resources, cards=(replace(slow, bytes_per_s=300 * GB), fast)))]
    assert shares(place(for_cards(model(), gguf=False), hosts, Wishes()), hosts) == [("GPU-a1", 32)]
    assert shares(place(large(), hosts, USEFUL), hosts) == [("GPU-a0", 80)]


def test_a_card_that_is_too_small_for_the_head_takes_other_layers():
    hosts = [node("a", 256, 4.5)]
    assert shares(place(for_cards(model(80, GB, 100 * MB, head_bytes=4 * GB), gguf=False), hosts, SMALL), hosts) == [
        ("GPU-a0", 3),
        ("CPU-a", 77),
    ]


def test_the_host_memory_of_each_cards_worker_is_counted():
    manifest = large(gguf=False)
    plan = place(manifest, [node("a", 6, *[40] * 4)], USEFUL)
    assert [part.host.estimated_bytes // (100 * MB) for part in plan.slices] == [14] * 4
    with pytest.raises(DoesNotFit, match=r"It would fit with 5\.66 GB of free memory"):
        place(manifest, [node("a", 5, *[40] * 4)], USEFUL)


@pytest.mark.parametrize("wishes", [USEFUL, replace(USEFUL, slices=2)])
def test_a_node_with_a_card_and_one_without_share_a_pipeline(wishes):
    hosts = linked(node("cpu", 16, speed=20), node("cuda", 16, 24, speed=40))
    plan = place(large(), hosts, wishes)
    check(plan, large(), hosts)
    assert dict(shares(plan, hosts)) == {"CPU-cpu": 12, "CPU-cuda": 26, "GPU-cuda0": 42}


def test_four_mixed_hosts_hold_70b_in_safetensors_with_each_ones_slices_together():
    hosts = linked(node("a", 32, 24), node("b", 48), node("c", 16, 12, 12), node("d", 32, compute=True))
    plan = place(large(gguf=False), hosts, USEFUL)
    check(plan, large(gguf=False), hosts)
    assert sorted(name for name, _ in groupby(nodes(plan))) == ["a", "b", "c", "d"]
    assert not any(list(could_move(plan, large(gguf=False), host)) for host in hosts)
    assert sum(count for device, count in shares(plan, hosts) if device.startswith("GPU")) == 24


def test_idle_cards_on_other_nodes_are_pointed_out_with_the_option_that_uses_them():
    hosts = linked(node("a", 64, 24), node("b", 64, 24), node("c", 64))
    plan = place(large(), hosts, USEFUL)
    assert (len(plan.nodes), plan.cpu_layers) == (1, 38)
    assert plan.reasons[-1].startswith("Other nodes have idle cards. --slices 2 would put 80 of 80 layers on cards")
    assert place(large(), hosts, replace(USEFUL, slices=2)).cpu_layers == 0
    assert not any("idle cards" in reason for reason in place(large(), without(hosts, "b"), USEFUL).reasons)


def test_a_lost_cards_layers_go_to_the_other_card_and_the_cpu():
    plan = place(large(), [node("a", 64, 24, 24)], USEFUL)
    hosts = [node("a", 64, 24)]
    assert plan.cpu_layers == 0
    assert shares(mend(large(), hosts, USEFUL, plan, [0]), hosts) == [("CPU-a", 38), ("GPU-a0", 42)]


def test_a_lost_nodes_layers_go_to_a_busy_nodes_card_before_an_idle_nodes_cpu():
    hosts, wishes = linked(node("a", 64, 80), node("b", 64, 80), node("c", 64)), replace(USEFUL, slices=2)
    plan = place(large(), hosts, wishes)
    first, last = plan.slices
    mended = mend(large(), without(hosts, last.node), wishes, plan, [1])
    assert (mended.slices[0], mended.cpu_layers) == (first, 0)


def test_a_lost_nodes_layers_stay_next_to_their_new_nodes_other_slice():
    hosts, wishes = linked(*(node(name, 64) for name in "abcd")), replace(SMALL, slices=4)
    plan = place(large(), hosts, wishes)
    for index, part in enumerate(plan.slices):
        ring = nodes(mend(large(), without(hosts, part.node), wishes, plan, [index]))
        assert sum(one != other for one, other in pairwise([*ring, ring[0]])) == 3


def test_a_draft_has_its_memory_on_the_device_of_the_first_layer():
    def stored(manifest):
        return Model(name="m", digest="d", content="c", created=0, serialised_manifest=manifest.SerializeToString())

    draft = stored(for_cards(model(16, 100 * MB, 200 * MB), gguf=True))
    with_draft = Desire(wishes=USEFUL, model=stored(large()), draft=draft).for_planning().manifest
    for card_gb, is_on_card in ((24, False), (80, True)):
        (alone,), (drafted,) = (place(each, [node("a", 64, card_gb)], USEFUL).slices for each in (large(), with_draft))
        assert drafted.card_layers == alone.card_layers
        added = [
            more.estimated_bytes - use.estimated_bytes
            for more, use in ((drafted.host, alone.host), (drafted.card_usage[0], alone.card_usage[0]))
        ]
        assert [size > 2 * GB for size in added] == [not is_on_card, is_on_card]


def test_replicas_take_a_card_each():
    hosts = [node("a", 128, 24, 24)]
    plans = spread.place(for_cards(model(), gguf=True), hosts, Wishes(), 2, [])
    assert sorted(shares(plan, hosts) for plan in plans) == [[("GPU-a0", 32)], [("GPU-a1", 32)]]


def random_inventory(seed, most_layers=24, most_nodes=4, most_cards=3):
    pick = random.Random(seed)
    layers = pick.randint(2, most_layers)
    ends = {"embedding_bytes": pick.randint(0, 2 * GB), "head_bytes": pick.randint(0, 2 * GB)}
    manifest = for_cards(model(layers, GB, context=8192, **ends), gguf=pick.random() < 0.5)
    hosts = [
        node(
            f"n{index}",
            pick.uniform(1, layers * 0.5 + 5),
            *(pick.uniform(1, layers * 0.3 + 3) for _ in range(pick.randint(0, most_cards))),
            speed=pick.choice([10, 20, 40]),
            compute=index > 0 and pick.random() < 0.3,
        )
        for index in range(pick.randint(1, most_nodes))
    ]
    return manifest, linked(*hosts), Wishes(context=pick.choice([None, 512, 8192]), parallel=pick.choice([None, 1, 4]))


@pytest.fixture(scope="module")
def random_plans():
    return list(plans_on_random_inventories(40))


def plans_on_random_inventories(count):
    for seed in range(count):
        manifest, hosts, wishes = random_inventory(seed)
        try:
            plan = place(manifest, hosts, wishes)
        except DoesNotFit:
            continue
        yield manifest, hosts, wishes, plan


def test_no_plan_passes_a_budget_or_leaves_on_a_cpu_a_layer_that_its_card_has_room_for(random_plans):
    divided = mixed = 0
    for manifest, hosts, _, plan in random_plans:
        check(plan, manifest, hosts)
        assert len(list(groupby(nodes(plan)))) == len(plan.nodes)
        assert not [way for host in hosts for way in could_move(plan, manifest, host)]
        kinds = [{span.card is None for p in plan.on(host.id) for span in spans(p, host)} for host in hosts]
        divided += {True, False} in kinds
        mixed += {True} in kinds and any(False in each for each in kinds)
    assert divided > 10 and mixed > 1


def test_a_rebuild_and_replicas_keep_within_every_budget_and_fill_the_cards_too(random_plans):
    rebuilt = doubled = 0
    for manifest, hosts, wishes, plan in random_plans:
        gone = plan.slices[-1].node
        left, lost = without(hosts, gone), [index for index, part in enumerate(plan.slices) if part.node == gone]
        try:
            mended = mend(manifest, left, wishes, plan, lost)
        except DoesNotFit:
            pass
        else:
            rebuilt += 1
            check(mended, manifest, left)
            for host in left:
                if not plan.on(host.id) and len([name for name, _ in groupby(nodes(mended)) if name == host.id]) == 1:
                    assert not list(could_move(mended, manifest, host))
        plans = spread.place(manifest, hosts, replace(SMALL, parallel=wishes.parallel), 2, [])
        doubled += len(plans) == 2
        for own in plans:
            others = [part for each in plans if each is not own for part in each.slices]
            room = [replace(h, resources=remaining(h.resources, (p for p in others if p.node == h.id))) for h in hosts]
            check(own, manifest, room)
    assert rebuilt > 3 and doubled > 3


def fewest_nodes(manifest, hosts):
    """By trying every order of the nodes, every order of each one's devices, and every cut."""

    def cuts(layers, count):
        for inner in combinations(layers[1:], count - 1):
            yield [range(*bounds) for bounds in pairwise([layers.start, *inner, layers.stop])]

    @functools.cache
    def holds(index, layers):
        devices = [None, *hosts[index].resources.cards]
        return any(
            has_room(manifest, Capacity(512, 1, 512), hosts[index], list(map(Span, order, pieces)))
            for count in range(1, len(devices) + 1)
            for order in permutations(devices, count)
            for pieces in cuts(layers, count)
        )

    for size in range(1, len(hosts) + 1):
        for ring in permutations(range(len(hosts)), size):
            ways = cuts(range(layer_count(manifest)), size) if hosts[ring[0]].may_enter else ()
            if any(all(map(holds, ring, pieces)) for pieces in ways):
                return size
    return None


def test_no_search_of_every_way_finds_room_where_the_planner_refuses_or_on_fewer_nodes():
    found = []
    for seed in range(150):
        manifest, hosts, _ = random_inventory(seed, most_layers=7, most_nodes=3, most_cards=2)
        found.append(fewest_nodes(manifest, hosts))
        try:
            assert len(place(manifest, hosts, SMALL).nodes) == found[-1], seed
        except DoesNotFit:
            assert found[-1] is None, seed
    assert found.count(None) > 10 and found.count(2) > 10
