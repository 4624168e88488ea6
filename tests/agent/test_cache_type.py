"""`--cache`, from the wish to the plan and to what each worker is told."""

from dataclasses import replace
from pathlib import Path

import pytest

from baton_agent.cache_type import CacheType
from baton_agent.coordinator.desire import Desire
from baton_agent.coordinator.placement import DoesNotFit, Wishes, mend, place
from baton_agent.coordinator.tending import new_placement
from baton_agent.errors import BatonError
from baton_agent.node.assignment import assignment
from baton_agent.node.inventory import Model
from baton_contract.worker_pb2 import FORMAT_GGUF, Manifest, QuantisedCache
from tests.agent.test_cluster_placement import linked, node
from tests.agent.test_placement import model

QUANTISED = Wishes(2, 4096, 1, cache=CacheType.Q8_0)


def gguf(**changes):
    manifest = model(cuda=True)
    manifest.format = FORMAT_GGUF
    manifest.quantised_cache.cpu.CopyFrom(model(cache_bytes_per_token=[4250] * 32).cpu)
    manifest.MergeFrom(Manifest(**changes))
    return manifest


def stored(manifest):
    return Model(name="m", digest="d", content="c", created=0, serialised_manifest=manifest.SerializeToString())


@pytest.mark.parametrize(("cache", "token_bytes"), [(None, 8000), (CacheType.F16, 8000), (CacheType.Q8_0, 4250)])
def test_the_cache_is_planned_and_told_to_every_slice_but_not_to_the_draft(cache, token_bytes):
    desire = Desire(wishes=replace(QUANTISED, cache=cache), model=stored(gguf()), draft=stored(gguf()))
    manifest, hosts = desire.for_planning().manifest, linked(node("a", 64), node("b", 64))
    plan = place(manifest, hosts, desire.wishes)
    assert plan.total.cache_bytes == 32 * 4096 * (token_bytes + 8000)
    assert plan.cache_type == mend(manifest, hosts[:1], desire.wishes, plan, [0, 1]).cache_type == (cache or "f16")
    loads = [assignment(task, Path("m"), Path("draft"), None).load for task in new_placement(desire, plan).tasks]
    assert [(load.quantised_cache, load.draft.quantised_cache) for load in loads] == [(cache == "q8_0", False)] * 2


def test_a_card_is_planned_only_if_the_q8_0_cache_has_a_footprint_there():
    manifest = gguf()
    for cards in ((), ("GPU-a0",)):
        planned = Desire(wishes=QUANTISED, model=stored(manifest)).for_planning().manifest
        assert place(planned, [node("a", 64, 80)], QUANTISED).slices[0].cards == cards
        manifest.quantised_cache.cuda.CopyFrom(manifest.quantised_cache.cpu)


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (model(), "m is a safetensors model, whose cache is always float32"),
        (gguf(embeds=True), "m is an embedding model"),
        (gguf(quantised_cache=QuantisedCache(why_not="it is odd")), "m cannot have a q8_0 cache, because it is odd."),
    ],
)
def test_a_model_that_cannot_have_one_is_refused_by_name(manifest, words):
    with pytest.raises(BatonError, match=words):
        Desire(wishes=QUANTISED, model=stored(manifest)).for_planning()


def test_a_refusal_offers_the_q8_0_cache_where_that_would_fit():
    with pytest.raises(DoesNotFit, match="or with --cache q8_0, "):
        place(gguf(), [node("a", 20)], Wishes(context=32_768))
    with pytest.raises(DoesNotFit) as refusal:
        place(gguf(), [node("a", 19)], Wishes(context=32_768))
    assert "--cache" not in str(refusal.value)
