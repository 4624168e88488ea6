"""Plans for training."""

import random
import re
from itertools import combinations, pairwise

import pytest

from baton_agent.coordinator import balance
from baton_agent.coordinator.cuts import Cutter, Seat
from baton_agent.coordinator.listings import Training
from baton_agent.coordinator.plan import DoesNotFit, Host, Wishes, fits
from baton_agent.errors import BatonError
from baton_agent.models.record import Base
from baton_agent.node.inventory import Model
from baton_agent.node.resources import Card, Resources
from baton_contract.worker_pb2 import Manifest, TrainingSizes
from tests.agent.test_placement import GB, MB, layer_counts, model


def trainable(layers=32, **terms):
    manifest = model(layers, **terms)
    sizes = TrainingSizes(
        layer_values_per_rank=[80_000] * layers,
        layer_values=[200 * MB] * layers,
        kept_bytes_per_token=16_000,
        scratch_bytes_per_token=400_000,
    )
    manifest.training.CopyFrom(sizes)
    return manifest


def host(name, memory_gb, cores=8, *cards_gb):
    cards = tuple(Card(f"GPU-{name}", "card", int(free * GB), 900 * GB) for free in cards_gb)
    return Host(name, name, Resources(int(memory_gb * GB), cores, cards), True, {})


def place(manifest, hosts, slices=None, rank=16, tokens=1024):
    return balance.place(manifest, hosts, Wishes(slices, tokens), Training("job", rank, 0, False))


def test_layers_follow_the_cores_and_the_head_counts_but_the_embedding_does_not():
    equal = [host("a", 64), host("b", 64)]
    assert layer_counts(place(trainable(ends_bytes=3200 * MB), equal, 2)) == [18, 14]
    plan = place(trainable(ends_bytes=0), [host("a", 64, 12), host("b", 64, 4)], 2)
    assert {part.node: len(part.layers) for part in plan.slices} == {"a": 24, "b": 8}
    assert place(trainable(), [host("a", 64, 4), host("b", 64, 16)]).nodes == ("b",)
    plan = place(trainable(cuda=True), [host("a", 64), host("b", 64, 8, 40)], 2)
    assert [part.cpu_layers for part in plan.on("a") + plan.on("b")] == [2, 0]


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_fits_and_no_other_cut_of_its_ring_is_quicker(seed):
    chance, count = random.Random(seed), 12
    manifest = trainable(count, ends_bytes=chance.randrange(2 * GB))
    hosts = {name: host(name, chance.uniform(5.5, 9), chance.randint(1, 8)) for name in "abc"}
    plan = place(manifest, list(hosts.values()), 3, tokens=256)
    assert [layer for part in plan.slices for layer in part.layers] == list(range(count))
    assert all(fits(plan.on(name), hosts[name].resources) for name in hosts)

    def pace(shares):
        head = balance.HEAD_SHARE * manifest.cpu.head_bytes
        work = (400 * MB * len(layers) + head * (layers.stop == count) for layers in shares)
        return max(each / hosts[name].resources.cores for each, name in zip(work, plan.nodes, strict=True))

    cutter = Cutter(*balance._for_training(manifest, 16, 256), hosts.values())
    cuts = ([range(*ends) for ends in pairwise((0, *cut, count))] for cut in combinations(range(1, count), 2))
    able = (cut for cut in cuts if all(map(cutter.layout, (Seat(name, 1) for name in plan.nodes), cut)))
    assert pace([part.layers for part in plan.slices]) <= 1.02 * min(map(pace, able))


def test_every_remedy_of_a_refusal_is_the_most_that_fits():
    manifest = trainable()
    needed_gb = place(manifest, [host("a", 999)], rank=64).total.estimated_bytes / GB
    hosts = [host("a", needed_gb - 1)]
    with pytest.raises(DoesNotFit, match=r"rank 64, with examples of up to 1,024 tokens, it needs .* a has") as refusal:
        place(manifest, hosts, rank=64)
    rank, tokens = map(int, re.search(r"--rank (\d+), or with examples of at most (\d+)", str(refusal.value)).groups())
    for fitting, more in [({"rank": rank}, {"rank": rank + 1}), ({"tokens": tokens}, {"tokens": tokens + 1})]:
        place(manifest, hosts, **{"rank": 64} | fitting)
        with pytest.raises(DoesNotFit):
            place(manifest, hosts, **{"rank": 64} | more)
    with pytest.raises(DoesNotFit, match=r"For all weights.* an adapter \(--rank 8\) in place of --full"):
        place(manifest, hosts, rank=0)


@pytest.mark.parametrize(
    ("manifest", "base", "wishes", "words"),
    [
        (model(gguf=True), None, Wishes(None, 9), "is a GGUF.*`baton convert`"),
        (Manifest(), Base(name="big", content=""), Wishes(None, 9), "Train its base, big"),
        (model(), None, Wishes(None, 9), "cannot be trained"),
        (trainable(), None, Wishes(33, 9), "--slices must be from 1 to 32"),
        (trainable(context=2048), None, Wishes(None, 2049), "2,049 tokens, and the context of m holds 2,048"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_the_remedy(manifest, base, wishes, words):
    stored = Model(name="m", digest="", content="", created=0, serialised_manifest=manifest.SerializeToString())
    with pytest.raises(BatonError, match=words):
        balance.check(stored.but(base=base), wishes)
