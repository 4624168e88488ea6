"""Who keeps which layers, and how long a lost node is waited for."""

import random
from dataclasses import replace

import pytest

from baton_agent.coordinator import awaiting
from baton_agent.coordinator.placement import mend, place
from baton_agent.coordinator.plan import Host, Wishes
from baton_agent.coordinator.spares import Spread, allot, backed_up, margin_bytes, short, spare_bytes
from baton_agent.models.catalogue import Holding
from baton_agent.node.resources import Resources
from baton_contract.worker_pb2 import Footprint, Manifest

GB = 10**9
QUARTERS = {node: set(range(20 * index, 20 * index + 20)) for index, node in enumerate("abcd")}
LARGE = Spread("70b", 0, [GB] * 80, QUARTERS | {"a": set(range(80))}, QUARTERS, {"a"})
MANIFEST = Manifest(max_context_tokens=4096, cpu=Footprint(layer_bytes=[GB] * 80, cache_bytes_per_token=[1000] * 80))


def ample(nodes):
    return dict.fromkeys(nodes, 1000 * GB)


def hosts(nodes, memory_bytes):
    return [Host(node, node, Resources(memory_bytes, 8), True, {}) for node in nodes]


def test_only_the_importers_own_slice_needs_spares_and_its_neighbours_share_it():
    assert allot([LARGE], ample("abcd")) == {"70b": {"d": set(range(10)), "b": set(range(10, 20))}}
    assert allot([LARGE], ample("abcde")) == {"70b": {"e": set(range(20))}}


def test_spares_go_where_there_is_room_and_no_further():
    room = {"a": 0, "b": 0, "c": 15 * GB, "d": -GB}
    assert allot([LARGE], room) == {"70b": {"c": set(range(15))}}
    assert (margin_bytes(10 * GB), margin_bytes(4000 * GB)) == (GB, 5 * GB)


def test_a_model_that_cannot_be_sliced_is_kept_whole_on_one_member_or_not_at_all():
    whole = Spread("whole", 10 * GB, [0] * 4, {"a": {0, 1, 2, 3}}, {"a": {0, 1, 2, 3}}, {"a"})
    assert allot([whole], {"a": 0, "b": 9 * GB, "c": 10 * GB}) == {"whole": {"c": {0, 1, 2, 3}}}
    assert allot([whole], {"a": 0, "b": 9 * GB, "c": 9 * GB}) == {"whole": {}}


def test_a_compute_nodes_slice_counts_for_nothing_but_is_a_source():
    spread = replace(LARGE, held=QUARTERS, fixed=set())
    spares = allot([spread], ample("ab"))["70b"]
    assert spares == {"a": set(range(20, 80)), "b": set(range(80)) - QUARTERS["b"]}


@pytest.mark.parametrize("seed", range(40))
def test_however_the_copying_and_deleting_interleave_they_end_at_two_copies_and_fetch_nothing_twice(seed):
    dice, members = random.Random(seed), list("abcde")[: 2 + seed % 4]
    running = {node: set() for node in members}
    for layer in range(12):
        running[dice.choice(members)].add(layer)
    held = {node: own | set(dice.sample(range(12), dice.randrange(12))) for node, own in running.items()}
    spread = Spread(str(seed), 5, [dice.randint(1, 9) for _ in range(12)], held, running)
    lacking, fetched = sum(map(len, short(spread, members).values())), 0
    while True:
        spares = allot([spread], {node: dice.randint(200, 999) for node in dice.sample(members, len(members))})[
            str(seed)
        ]
        due = [(node, layer) for node in members for layer in sorted(spares.get(node, set()) - held[node])]
        for node in members:
            due += [
                (node, n) for n in sorted(backed_up(spread, node, members, 2) & held[node] - spares.get(node, set()))
            ]
        if not due:
            break
        node, layer = dice.choice(due)
        fetched += layer not in held[node]
        held[node] ^= {layer}
    assert [len(spread.holders(layer, members)) for layer in range(12)] == [2] * 12
    assert fetched == lacking
    assert all(running[node] <= held[node] for node in members)


def test_a_plan_counts_the_spares_after_each_nodes_own_slice():
    plan = place(MANIFEST, hosts("ab", 50 * GB), Wishes(context=512, parallel=1))
    on_a, on_b = (plan.on(node)[0].total.weights_bytes for node in "ab")
    holdings = {"a": Holding(whole=True), "b": Holding()}
    assert spare_bytes("70b", [plan], holdings, ample("ab")) == {"a": 0, "b": on_a}
    assert spare_bytes("70b", [plan], holdings, {"a": 0, "b": on_b + 3 * GB}) == {"a": 0, "b": 3 * GB}


def test_a_lost_slice_goes_to_the_node_that_holds_it_and_is_otherwise_waited_for_no_longer_than_copying():
    wishes = Wishes(context=512, parallel=1)
    old = place(MANIFEST, hosts("ab", 50 * GB), wishes)
    lost, (kept,) = old.slices[1], hosts([old.slices[0].node], 50 * GB)
    holdings, rates = dict.fromkeys("abcd", Holding()), dict.fromkeys("abcd")
    for holder in "cd":
        idle = [
            replace(each, held_layers=frozenset(lost.layers if each.id == holder else ()))
            for each in hosts("cd", 50 * GB)
        ]
        new = mend(MANIFEST, [kept, *idle], wishes, old, [1])
        assert new.nodes == (kept.id, holder)
    assert awaiting.copy_s(old, new, holdings | {"d": Holding(layers=tuple(lost.layers))}, rates) == 0
    assert awaiting.copy_s(old, new, holdings, rates) == 10 * len(lost.layers)
    assert awaiting.copy_s(old, new, holdings, rates | {"c": GB}) == len(lost.layers)
    assert [awaiting.wait_s(copy_s) for copy_s in (0, 9, 40, 4000)] == [0, 0, 40, 300]
