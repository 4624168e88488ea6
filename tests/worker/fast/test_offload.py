import random

import numpy as np

from baton_worker.fast.offload import Offload, plan_offload


def places(offload, entries):
    """The card, or None, that llama.cpp's load_tensors gives each layer and then the head, in its own float32."""
    on_cards = sum(offload.shares)
    bounds = np.cumsum(offload.shares, dtype=np.float32) / np.float32(on_cards)
    fractions = np.arange(on_cards, dtype=np.float32) / np.float32(on_cards)
    return [None] * (entries - on_cards) + [offload.cards[i] for i in np.searchsorted(bounds, fractions, "right")]


def test_a_plan_with_no_layer_on_a_card_uses_none():
    assert plan_offload([], 0) == plan_offload([0, 0], 1) == Offload((), ())


def test_the_head_counts_as_one_more_layer_on_the_last_card_used():
    assert plan_offload([10, 0, 5, 0], 0) == Offload(cards=(0, 2), shares=(10, 6))


def test_each_card_gets_exactly_its_layers():
    draw = random.Random(0)
    for _ in range(500):
        card_layers = [draw.choice([0, 1, draw.randrange(40)]) for _ in range(draw.randrange(8))]
        card_layers.insert(draw.randint(0, len(card_layers)), draw.randint(1, 40))
        on_host, drafts = draw.randrange(30), draw.randrange(3)
        wanted = [None] * on_host + [card for card, layers in enumerate(card_layers) for _ in range(layers)]

        placed = places(plan_offload(card_layers, drafts), len(wanted) + drafts + 1)

        assert placed[: len(wanted)] == wanted
        assert placed[-1] == wanted[-1]
