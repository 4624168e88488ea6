from random import Random

import pytest

from baton_agent.coordinator import spread
from baton_agent.coordinator.placement import DoesNotFit, Wishes, fits, place
from tests.agent.test_cluster_placement import SMALL, linked, node, without
from tests.agent.test_placement import model


def homes(plans):
    return sorted("".join(sorted(plan.nodes)) for plan in plans)


def test_one_replica_is_planned_as_any_model_is():
    hosts = linked(node("a", 64), node("b", 32))
    assert spread.place(model(), hosts, Wishes(), 1, []) == [place(model(), hosts, Wishes())]


def test_replicas_keep_apart_though_the_fastest_node_could_hold_them_all():
    hosts = linked(node("a", 200, speed=99), node("b", 20), node("c", 10), node("d", 10))
    assert homes(spread.place(model(), hosts, SMALL, 3, [])) == ["a", "b", "cd"]
    assert homes(spread.place(model(), hosts, SMALL, 4, [])) == ["a", "a", "b", "cd"]


def test_slices_share_a_node_before_replicas_do():
    hosts, wishes = linked(*(node(name, 40) for name in "abcd")), Wishes(2, 512, 1)
    assert [len(each) for each in homes(spread.place(model(), hosts, wishes, 2, []))] == [2, 2]
    assert homes(spread.place(model(), hosts[:2], wishes, 2, [])) == ["a", "b"]


def test_a_further_replica_keeps_off_its_siblings_nodes_and_has_their_context():
    first = place(model(), [node("a", 17)], Wishes())
    (second,) = spread.place(model(), linked(node("a", 99, speed=99), node("b", 64)), Wishes(), 1, [first])
    assert (second.nodes, second.context_tokens) == (("b",), first.context_tokens)
    assert first.context_tokens < place(model(), [node("b", 64)], Wishes()).context_tokens


def test_a_lost_slice_goes_to_a_siblings_node_only_if_no_other_has_room():
    hosts = linked(node("a", 99, speed=99), node("b", 20), node("c", 19))
    first, second = spread.place(model(), hosts, SMALL, 2, [])
    assert second.nodes == ("b",)
    assert spread.mend(model(), without(hosts, "b"), SMALL, second, [0], [first]).nodes == ("c",)
    assert spread.mend(model(), without(hosts, "b", "c"), SMALL, second, [0], [first]).nodes == ("a",)


def test_a_model_that_does_not_fit_once_is_refused_as_any_is():
    with pytest.raises(DoesNotFit, match="The model does not fit"):
        spread.place(model(), [node("a", 2)], Wishes(), 2, [])


@pytest.mark.parametrize("seed", range(12))
def test_replicas_fit_together_with_one_context_and_the_number_that_is_offered_fits(seed):
    random = Random(seed)
    cards = [[random.uniform(8, 24) for _ in range(random.choice([0, 0, 1, 2]))] for _ in range(random.randint(1, 3))]
    hosts = linked(*(node(name, random.uniform(17, 50), *own) for name, own in zip("abc", cards, strict=False)))
    wishes, manifest = Wishes(random.choice([None, 2]), random.choice([None, 1024])), model(cuda=True)
    plans = spread.place(manifest, hosts, wishes, random.randint(2, 5), [])
    assert len({plan.context_tokens for plan in plans}) == 1
    for host in hosts:
        assert fits([part for plan in plans for part in plan.on(host.id)], host.resources)
    assert len(spread.place(manifest, hosts, wishes, len(plans), [])) == len(plans)
    if len(plans) <= len(hosts):
        assert max(spread.replicas_by_node(plans).values()) == 1
