import random
from dataclasses import replace

import pytest

from baton_agent.coordinator import placement
from baton_agent.coordinator.estimate import Capacity, Span, Usage, estimate_slice
from baton_agent.coordinator.placement import DoesNotFit, Host, Wishes, remaining
from baton_agent.errors import BatonError
from baton_agent.node.resources import Card, Resources
from baton_contract.worker_pb2 import FORMAT_GGUF, FORMAT_SAFETENSORS, PAGE_TOKENS, Footprint, Manifest

MB, GB = 10**6, 10**9


def model(layers=32, layer_bytes=400 * MB, ends_bytes=GB, *, cuda=False, gguf=False, context=131_072, **terms):
    """By default, of the size of an 8B model in 16 bits."""
    defaults = {
        "layer_bytes": [layer_bytes] * layers,
        "cache_bytes_per_token": [8000] * layers,
        "embedding_bytes": ends_bytes,
        "head_bytes": ends_bytes,
        "scratch_bytes": 100 * MB,
        "logits_bytes_per_sequence": MB,
        "runtime_bytes": 400 * MB,
        "tokenizer_bytes": 50 * MB,
    }
    footprint = Footprint(**defaults | terms)
    return Manifest(
        format=FORMAT_GGUF if gguf else FORMAT_SAFETENSORS,
        why_not_sliceable="Use its safetensors." if gguf else "",
        max_context_tokens=context,
        max_parallel=64,
        cpu=footprint,
        cuda=footprint if cuda else None,
    )


def host(memory_gb, *cards_gb):
    cards = tuple(Card(f"GPU-{index}", f"card {index}", int(free * GB)) for index, free in enumerate(cards_gb))
    return Resources(int(memory_gb * GB), 8, cards)


def place(manifest, resources, wishes):
    return placement.place(manifest, [Host("id", "alone", resources, True, {})], wishes)


def layer_counts(plan):
    return [part.end_layer - part.first_layer for part in plan.slices]


def test_every_term_is_counted_where_it_belongs():
    engine = {"template_bytes": 80 * MB, "grammar_bytes": 7 * MB}
    manifest = model(4, tied_bytes=GB, scratch_bytes_per_context_token=3, scratch_bytes_per_cache_token=5, **engine)
    scratch = 100 * MB + 3 * 100 + 5 * 224
    (whole,) = place(manifest, host(64), Wishes(1, 100, 2)).slices
    first, last = place(manifest, host(64), Wishes(2, 100, 2)).slices
    assert whole.host == Usage(2600 * MB, 4 * 8000 * 224, scratch + 539 * MB)
    assert first.host == Usage(1800 * MB, 2 * 8000 * 224, scratch + 530 * MB)
    assert last.host == Usage(1800 * MB, 2 * 8000 * 224, scratch + 409 * MB)


def test_only_a_last_slice_with_little_else_needs_room_to_load_its_head_twice():
    manifest = model(4, gguf=True, head_loading_bytes=2 * GB)
    short, long = (estimate_slice(manifest, Capacity(16, 1, 16), "", [Span(None, range(n, 4))]) for n in (3, 1))
    assert short.estimated_bytes == 2 * GB + 400 * MB
    assert long.host == Usage(2200 * MB, 3 * 8000 * 16, 501 * MB)


def test_only_a_processor_with_amx_is_charged_its_larger_weights_and_a_copy_of_a_tied_head():
    manifest = model(4, gguf=True, tied_bytes=GB, amx_bytes=[40 * MB] * 4)
    plain, amx = (place(manifest, replace(host(64), has_amx=each), Wishes(1, 100, 2)).host for each in (False, True))
    assert amx == plain + Usage(weights_bytes=GB + 160 * MB)


def test_a_card_holds_weights_and_cache_and_the_host_holds_the_runtime():
    (part,) = place(model(4, cuda=True), host(64, 24), Wishes(1, 112, 2)).slices
    assert part.card_usage == (Usage(3600 * MB, 4 * 8000 * 224, 102 * MB),)
    assert part.host == Usage(0, 0, 452 * MB)


@pytest.mark.parametrize(
    ("manifest", "slices", "counts"),
    [
        (model(30, ends_bytes=0), 3, [10, 10, 10]),
        (model(30, ends_bytes=1200 * MB), 3, [9, 12, 9]),
        (model(11, embedding_bytes=0, head_bytes=20 * GB), 3, [5, 5, 1]),
        (model(5), 5, [1] * 5),
    ],
)
def test_slices_are_balanced_by_bytes(manifest, slices, counts):
    assert layer_counts(place(manifest, host(64), Wishes(slices))) == counts


def test_a_roomy_host_gets_one_slice_and_eight_full_contexts():
    plan = place(model(), host(512), Wishes())
    assert (len(plan.slices), plan.context_tokens, plan.parallel, plan.cache_tokens) == (1, 32_768, 8, 8 * 32_768)
    assert plan.notes == plan.reasons == ()


def test_a_default_pool_leaves_half_of_what_the_weights_leave():
    plan = place(model(), host(64), Wishes())
    assert plan.context_tokens < plan.cache_tokens < 8 * plan.context_tokens
    assert 64 * GB - plan.host.estimated_bytes == pytest.approx((64 * GB - plan.host.weights_bytes) / 2, rel=0.001)


def test_a_context_that_memory_shortened_is_pointed_out():
    plan = place(model(), host(15.7), Wishes())
    assert plan.context_tokens == plan.cache_tokens == 1280
    assert "limits the context to 1,280 of the model's 131,072" in plan.notes[0]


@pytest.mark.parametrize(
    ("manifest", "wishes", "words"),
    [
        (model(), Wishes(slices=33), "32 layers"),
        (model(), Wishes(slices=0), "from 1 to 32"),
        (model(context=128), Wishes(context=129), "at most 128 tokens, so --context 129"),
        (model(), Wishes(parallel=65), "at most 64"),
        (model(gguf=True), Wishes(slices=2), "cannot be cut into 2 slices. Use its safetensors."),
    ],
)
def test_impossible_wishes_are_refused(manifest, wishes, words):
    with pytest.raises(BatonError, match=words):
        place(manifest, host(512), wishes)


def test_a_refusal_gives_the_numbers_and_what_would_fit():
    with pytest.raises(DoesNotFit) as refusal:
        place(model(), host(20), Wishes(context=8192, parallel=4))
    assert str(refusal.value) == (
        "The model does not fit. In one slice, with a context of 8,192 tokens for each of 4 requests, it needs 23.8 GB "
        "of memory (weights 14.8 GB, cache 8.38 GB, overhead 554 MB), and 20 GB is free. It would fit with "
        "--context 4528, or with --parallel 2, or with 23.8 GB of free memory."
    )


def test_a_model_too_large_for_a_lone_host_is_told_of_more_machines_and_of_a_smaller_form():
    with pytest.raises(DoesNotFit, match=r"with `baton invite`, or choose a smaller model, or a quantised GGUF file"):
        place(model(), host(8), Wishes())
    whole = model(gguf=True)
    whole.why_not_sliceable = "It is odd."
    with pytest.raises(DoesNotFit, match="Otherwise choose a smaller model, or a smaller quantisation of this one"):
        place(whole, host(8), Wishes())


def test_fewer_slices_are_suggested_when_their_overhead_is_the_trouble():
    with pytest.raises(DoesNotFit, match="--slices 2,"):
        place(model(), host(16.3), Wishes(slices=8))


@pytest.mark.parametrize(
    ("resources", "slices", "cards"),
    [
        (host(8, 24, 80), None, [("GPU-1",)]),
        (host(8, 12, 12), None, [("GPU-1",), ("GPU-0",)]),
        (host(8, 80), 3, [("GPU-0",)] * 3),
        (host(8, 14, 4), 2, [("GPU-1",), ("GPU-0",)]),
        (host(64, 8), None, [(), ("GPU-0",)]),
        (host(64, 8), 1, [()]),
        (host(64, 0.1, 0), None, [()]),
    ],
)
def test_safetensors_slices_go_on_the_cards_that_have_room(resources, slices, cards):
    assert [part.cards for part in place(model(cuda=True), resources, Wishes(slices)).slices] == cards


def test_a_default_context_shrinks_before_a_layer_leaves_the_card():
    plan = place(model(cuda=True), host(512, 18), Wishes())
    assert plan.cpu_layers == 0
    assert 4096 < plan.context_tokens < 32_768


def test_a_gguf_spreads_its_last_layers_over_the_cards():
    plan = place(model(cuda=True, gguf=True), host(64, 6, 3), Wishes(context=1024, parallel=1))
    assert [(part.cards, part.card_layers) for part in plan.slices] == [(("GPU-1", "GPU-0"), (7, 12))]
    assert "13 of 32 layers run on the CPU" in plan.notes[0]


def test_cards_are_left_alone_by_a_runtime_without_cuda():
    plan = place(model(), host(512, 80), Wishes())
    assert plan.slices[0].cards == ()
    assert "No card is used" in plan.notes[0]


def test_a_second_model_goes_on_the_card_that_the_first_left():
    resources, manifest = host(64, 40, 40), model(cuda=True)
    first = place(manifest, resources, Wishes())
    left = remaining(resources, first.slices)
    assert left.memory_bytes == 64 * GB - first.host.estimated_bytes
    assert (first.slices[0].cards, place(manifest, left, Wishes()).slices[0].cards) == (("GPU-0",), ("GPU-1",))


def random_case(seed):
    pick = random.Random(seed)
    layers, gguf, ends_bytes = pick.randint(1, 24), pick.random() < 0.3, pick.randint(0, 2 * GB)
    manifest = model(
        layers,
        ends_bytes=ends_bytes,
        cuda=pick.random() < 0.7,
        gguf=gguf,
        context=pick.choice([100, 2048, 8191, 131_072]),
        tied_bytes=pick.choice([0, ends_bytes]),
        logits_bytes_per_sequence=pick.choice([MB, 100 * MB]),
        scratch_bytes_per_context_token=pick.randint(0, 5000),
        scratch_bytes_per_cache_token=pick.randint(0, 5000),
    )
    manifest.cpu.layer_bytes[:] = [pick.randint(100 * MB, GB) for _ in range(layers)]
    resources = host(pick.uniform(0, 30), *(pick.uniform(0, 12) for _ in range(pick.randint(0, 4))))
    wishes = Wishes(
        None if gguf else pick.choice([None, pick.randint(1, layers)]),
        pick.choice([None, pick.randint(1, manifest.max_context_tokens)]),
        pick.choice([None, pick.randint(1, 16)]),
    )
    return manifest, resources, wishes


def check(plan, manifest, resources, wishes):
    layers = [layer for part in plan.slices for layer in range(part.first_layer, part.end_layer)]
    assert layers == list(range(len(manifest.cpu.layer_bytes)))
    assert min(layer_counts(plan)) >= 1
    assert sum(part.host.estimated_bytes for part in plan.slices) <= resources.memory_bytes
    assert all(plan.card_bytes(card.uuid) <= card.free_bytes for card in resources.cards)
    for part, count in zip(plan.slices, layer_counts(plan), strict=True):
        assert all(part.card_layers) and sum(part.card_layers) <= count
        assert manifest.format == FORMAT_GGUF or part.card_layers in ((), (count,))
        assert manifest.HasField("cuda") or not part.cards
    assert manifest.format != FORMAT_GGUF or len(plan.slices) == 1
    chosen = Wishes(len(plan.slices), plan.context_tokens, plan.parallel)
    assert all(wish in (None, getattr(chosen, name)) for name, wish in vars(wishes).items())
    assert plan.context_tokens <= manifest.max_context_tokens
    full = -(-plan.context_tokens // PAGE_TOKENS) * PAGE_TOKENS
    assert plan.cache_tokens % PAGE_TOKENS == 0
    assert full * (wishes.parallel or 1) <= plan.cache_tokens <= full * plan.parallel


def test_any_plan_keeps_within_every_budget_and_any_suggestion_fits():
    plans = suggestions = 0
    for seed in range(1000):
        manifest, resources, wishes = random_case(seed)
        try:
            check(place(manifest, resources, wishes), manifest, resources, wishes)
            plans += 1
        except DoesNotFit as refusal:
            enough = replace(resources, memory_bytes=refusal.needed_bytes)
            check(place(manifest, enough, wishes), manifest, enough, wishes)
            with pytest.raises(DoesNotFit):
                place(manifest, replace(resources, memory_bytes=refusal.needed_bytes - 1), wishes)
            for other in refusal.alternatives:
                check(place(manifest, resources, other), manifest, resources, other)
                suggestions += 1
    assert plans > 200 and suggestions > 100
