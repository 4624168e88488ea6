import random

import numpy as np
import pytest

from baton_contract.worker_pb2 import KEPT_SEQUENCES, MAX_STEP_TOKENS, PAGE_TOKENS, Row
from baton_worker.engine.backend import ModelError, Progress
from tests.gguf_models import convert, smol_gguf
from tests.models import SMOL
from tests.parity.fast_models import HEAD_WIDTH, TOKENS, generate, generate_with_binding, load_whole, write_model
from tests.worker.fast.families import FAMILIES, hybrid, recurrent, sliding

# llama.cpp picks its kernels by the shape of a step, and some of them add up in float16.
TINY_TOLERANCE = 0.02
# With 8-bit weights it also rounds each product's input to 8 bits, which magnifies any difference.
SMOL_PROBABILITY_TOLERANCES = {"f16": 0.005, "q8_0": 0.2}
SMOL_LAYERS = 30
QUESTIONS = ["What is the capital of France?", "Count to ten.", "Write a Python function that adds two numbers."]


def tokens_of(seed, count):
    return random.Random(seed).choices(range(len(TOKENS)), k=count)


def alone(whole, tokens):
    """The logits after every token, from one row in an otherwise empty cache."""
    logits = whole.forward([Row(sequence=0, tokens=tokens, outputs=len(tokens))], None).copy()
    whole.free(0)
    return logits


@pytest.fixture(scope="module")
def smol():
    progress = Progress()
    return load_whole(smol_gguf(), progress, layers=SMOL_LAYERS), progress


def ask(loaded, question):
    # Three of these make a step long enough for llama.cpp to change kernels.
    text = "<|im_start|>system\nYou are a helpful assistant who answers briefly and truthfully.<|im_end|>\n"
    text += f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return loaded.tokenizer.encode(text, parse_special=True, add_special=False)


def test_a_real_model_generates_what_the_binding_does(smol):
    loaded, _ = smol
    prompt = ask(loaded, QUESTIONS[0])
    tokens, logits = generate(loaded.slice, prompt, 24)
    expected_tokens, expected_logits = generate_with_binding(smol_gguf(), prompt, 24)
    assert b"Paris" in b"".join(map(loaded.tokenizer.spelling, tokens))
    assert tokens == expected_tokens
    np.testing.assert_allclose(logits, expected_logits, atol=1e-4)


@pytest.mark.parametrize(("quantisation", "tolerance"), SMOL_PROBABILITY_TOLERANCES.items())
def test_a_real_models_sequences_agree_together_and_alone(quantisation, tolerance):
    loaded = load_whole(convert(SMOL, quantisation), layers=SMOL_LAYERS)
    prompts = [ask(loaded, question) for question in QUESTIONS]
    singles = [generate(loaded.slice, prompt, 10) for prompt in prompts]
    rows = [Row(sequence=index, tokens=prompt, outputs=1) for index, prompt in enumerate(prompts)]
    for step in range(10):
        together = loaded.slice.forward(rows, None)
        apart = np.array([logits[step] for _, logits in singles])
        np.testing.assert_allclose(softmax(together), softmax(apart), atol=tolerance)
        rows = [
            Row(sequence=row.sequence, start=row.start + len(row.tokens), tokens=[tokens[step]], outputs=1)
            for row, (tokens, _) in zip(rows, singles, strict=True)
        ]


def softmax(logits):
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def test_progress_advances_through_a_load_and_within_a_long_step(smol):
    loaded, progress = smol
    assert progress.loaded_fraction == 1
    assert progress.ticks > SMOL_LAYERS
    before = progress.ticks
    loaded.slice.forward([Row(sequence=0, tokens=range(100))], None)
    loaded.slice.free(0)
    assert progress.ticks - before > SMOL_LAYERS


@pytest.mark.parametrize("family", FAMILIES)
def test_sequences_that_come_and_go_in_a_full_pool_get_their_own_logits(tmp_path, family):
    pool_tokens, parallel = 256, 5
    whole = load_whole(family(tmp_path / "tiny.gguf"), cache_tokens=pool_tokens, parallel=parallel).slice
    draw = random.Random(1)
    texts = {2**63 + index: tokens_of(index, PAGE_TOKENS * draw.randint(1, 6)) for index in range(24)}
    expected = {sequence: alone(whole, text) for sequence, text in texts.items()}
    waiting, lengths, fullest = list(texts), {}, 0
    while waiting or lengths:
        for sequence in list(waiting):
            if len(lengths) < parallel and sum(len(texts[s]) for s in [*lengths, sequence]) <= pool_tokens:
                lengths[sequence] = 0
                waiting.remove(sequence)
        rows = []
        for sequence, start in draw.sample(list(lengths.items()), len(lengths)):
            if tokens := texts[sequence][start : start + draw.choice([1, 1, 7, 40])]:
                rows.append(Row(sequence=sequence, start=start, tokens=tokens, outputs=draw.randint(0, len(tokens))))
                lengths[sequence] += len(tokens)
        wanted = [expected[r.sequence][lengths[r.sequence] - r.outputs : lengths[r.sequence]] for r in rows]
        np.testing.assert_allclose(whole.forward(rows, None), np.concatenate(wanted), atol=TINY_TOLERANCE)
        fullest = max(fullest, sum(lengths.values()))
        # Finished sequences linger, so that the pool fills to its last cell and is then left with holes.
        if all(length == len(texts[sequence]) for sequence, length in lengths.items()):
            for sequence in draw.sample(list(lengths), min(2, len(lengths)) if waiting else len(lengths)):
                whole.free(sequence)
                del lengths[sequence]
            if waiting and sum(lengths.values()) + min(len(texts[s]) for s in waiting) > pool_tokens:
                whole.free(lengths.popitem()[0])
    assert fullest == pool_tokens


@pytest.mark.parametrize("family", [write_model, sliding])
def test_a_row_behind_the_cache_rewinds_it(tmp_path, family):
    whole = load_whole(family(tmp_path / "tiny.gguf")).slice
    text = tokens_of(0, 40)
    expected = alone(whole, text)
    whole.forward([Row(sequence=1, tokens=text[:30] + tokens_of(1, 20))], None)
    logits = whole.forward([Row(sequence=1, start=30, tokens=text[30:], outputs=10)], None)
    np.testing.assert_allclose(logits, expected[30:], atol=TINY_TOLERANCE)


@pytest.mark.parametrize("family", [recurrent, hybrid])
def test_recurrent_state_can_start_again_but_is_not_rewound(tmp_path, family):
    loaded = load_whole(family(tmp_path / "tiny.gguf"))
    whole, text = loaded.slice, tokens_of(0, 20)
    assert not loaded.keeps_history
    expected = alone(whole, text)
    whole.forward([Row(sequence=1, tokens=tokens_of(1, 20))], None)
    with pytest.raises(ModelError, match="recurrent state"):
        whole.forward([Row(sequence=1, start=19, tokens=[5])], None)
    with pytest.raises(ModelError, match="recurrent state"):
        whole.fork(1, 2, 16)
    np.testing.assert_array_equal(whole.forward([Row(sequence=1, tokens=text, outputs=20)], None), expected)


def test_cells_that_left_a_window_are_still_there_for_rewinds_and_forks(tmp_path):
    whole = load_whole(sliding(tmp_path / "tiny.gguf")).slice
    text = tokens_of(1, 100)
    expected = alone(whole, text)
    whole.forward([Row(sequence=2, tokens=tokens_of(2, 20)), Row(sequence=1, tokens=text)], None)
    whole.free(2)
    # This fills the hole, and would go on into the oldest cells of the first sequence.
    whole.forward([Row(sequence=3, tokens=tokens_of(3, 40))], None)
    whole.fork(1, 4, 10)
    rows = [Row(sequence=s, start=start, tokens=[text[start]], outputs=1) for s, start in [(1, 22), (4, 10)]]
    np.testing.assert_allclose(whole.forward(rows, None), expected[[22, 10]], atol=TINY_TOLERANCE)


@pytest.mark.parametrize("family", [write_model, sliding])
def test_forks_share_cells_outlive_their_source_and_give_them_all_back(tmp_path, family):
    loaded = load_whole(family(tmp_path / "tiny.gguf"), parallel=1)
    whole, text = loaded.slice, tokens_of(0, 100)
    assert loaded.keeps_history
    expected = alone(whole, text)
    whole.forward([Row(sequence=100, tokens=text)], None)
    starts = range(99 - KEPT_SEQUENCES, 99)
    for start in starts:
        whole.fork(100, start, start)
    whole.free(100)
    rows = [Row(sequence=start, start=start, tokens=[text[start]], outputs=1) for start in starts]
    np.testing.assert_allclose(whole.forward(rows, None), expected[starts], atol=TINY_TOLERANCE)
    with pytest.raises(ValueError, match="cannot start with 100 tokens"):
        whole.fork(98, 0, 100)
    for start in starts:
        whole.free(start)
    whole.forward([Row(sequence=1, tokens=[5] * 256)], None)


def test_a_step_that_breaks_the_contract_is_an_error_and_not_a_crash(tmp_path):
    whole = load_whole(write_model(tmp_path / "tiny.gguf"), parallel=2).slice
    with pytest.raises(ValueError, match="at most 256 tokens"):
        whole.forward([Row(sequence=1, tokens=[5] * (MAX_STEP_TOKENS + 1))], None)
    with pytest.raises(ValueError, match="starts at token 3"):
        whole.forward([Row(sequence=1, start=3, tokens=[5])], None)
    with pytest.raises(RuntimeError, match="invalid token"):
        whole.forward([Row(sequence=1, tokens=[len(TOKENS)])], None)
    with pytest.raises(ValueError, match=f"{2 + KEPT_SEQUENCES} sequences at once"):
        whole.forward([Row(sequence=sequence, tokens=[5]) for sequence in range(3 + KEPT_SEQUENCES)], None)
    whole.forward([Row(sequence=1, tokens=[5] * 256)], None)
    with pytest.raises(RuntimeError, match="pool is full"):
        whole.forward([Row(sequence=2, tokens=[5])], None)


def test_longrope_follows_a_requests_context_and_not_the_pool(tmp_path):
    factors = {"rope_factors_short.weight": 1, "rope_factors_long.weight": 8}
    path = write_model(
        tmp_path / "tiny.gguf",
        settings={"rope.scaling.type": "longrope", "rope.scaling.original_context_length": 256},
        tensors={name: np.full(HEAD_WIDTH // 2, factor, np.float32) for name, factor in factors.items()},
    )
    short, short_in_a_large_pool, long = (
        alone(load_whole(path, context_tokens=context, cache_tokens=pool).slice, tokens_of(0, 40))
        for context, pool in [(256, 256), (256, 1040), (512, 1040)]
    )
    np.testing.assert_array_equal(short_in_a_large_pool, short)
    assert np.abs(long - short).max() > 0.5
