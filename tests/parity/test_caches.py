"""However a model is cut and its steps are shaped, the cache gives what a whole forward pass does."""

import random
from itertools import combinations

import pytest

from baton_contract.worker_pb2 import MAX_STEP_TOKENS, PAGE_TOKENS
from tests.parity.proof import TOLERANCE, Oracle, Pipeline, largest_error, on_every_device, random_tokens
from tests.parity.tiny import save_model

CHUNK = MAX_STEP_TOKENS


@pytest.fixture(scope="module", params=["gemma3_text", "gpt_oss"])
def mixed_layers(request, tmp_path_factory):
    folder = save_model(request.param, tmp_path_factory.mktemp(request.param))
    return folder, Oracle(folder)


@pytest.fixture(scope="module")
def long_context(tmp_path_factory):
    folder = save_model("qwen3", tmp_path_factory.mktemp("long"), max_position_embeddings=1024, sliding_window=300)
    return folder, Oracle(folder)


@on_every_device
@pytest.mark.parametrize("cuts", [cuts for count in (1, 2, 3) for cuts in combinations((1, 2, 3), count)], ids=str)
def test_sliding_and_full_layers_can_be_cut_anywhere(mixed_layers, cuts, device):
    folder, oracle = mixed_layers
    assert largest_error(Pipeline(folder, cuts, device), oracle) < TOLERANCE


@on_every_device
@pytest.mark.parametrize("length", [1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK])
def test_a_prompt_gives_the_same_logits_cold_and_after_a_cached_prefix(long_context, length, device):
    folder, oracle = long_context
    text = random_tokens(3 * CHUNK + 1, seed=9)

    def prefill_and_decode(cached):
        chunks = [(start, min(start + CHUNK, length)) for start in range(cached, length, CHUNK)]
        return [([], [(1, text, start, end, 1)]) for start, end in [*chunks, (length, length + 1)]]

    pipeline = Pipeline(folder, [2], device, context_tokens=1024, pages=1024 // PAGE_TOKENS)
    steps = prefill_and_decode(0) + prefill_and_decode(length // 3) + prefill_and_decode(length - 1)
    assert largest_error(pipeline, oracle, steps) < TOLERANCE


def random_steps(seed, pages):
    """Rows of any length that join, rewind and leave, always within the pool."""
    chance = random.Random(seed)
    texts = {sequence: random_tokens(48, seed=sequence) for sequence in range(6)}
    lengths = {}
    while True:
        freed = [sequence for sequence in lengths if chance.random() < 0.15]
        after = {sequence: length for sequence, length in lengths.items() if sequence not in freed}
        rows = []
        for sequence in chance.sample(sorted(texts), chance.randint(1, 4)):
            held = min(after.get(sequence, 0), 47)
            start = chance.randint(0, held) if chance.random() < 0.2 else held
            end = after[sequence] = min(48, start + chance.choice([1, 1, 2, 5, 16, 23]))
            rows.append((sequence, texts[sequence], start, end, chance.randint(0, end - start)))
        if sum(-(-length // PAGE_TOKENS) for length in after.values()) <= pages:
            lengths = after
            yield freed, rows


@on_every_device
def test_any_schedule_in_a_crowded_pool_gives_the_same_logits(mixed_layers, device):
    folder, oracle = mixed_layers
    schedule = random_steps(seed=0, pages=7)
    steps = [next(schedule) for _ in range(80)]
    assert largest_error(Pipeline(folder, [1, 3], device, pages=7), oracle, steps) < TOLERANCE
