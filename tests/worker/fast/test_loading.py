import subprocess
import sys

import numpy as np
import pytest

from baton_contract.worker_pb2 import KEPT_SEQUENCES, Row
from baton_worker.engine.backend import ModelError
from baton_worker.fast.inspection import inspect
from tests.parity.fast_models import (
    LAYERS,
    TOKENS,
    WIDTH,
    Chain,
    generate,
    generate_with_binding,
    load_slice,
    load_whole,
    write_model,
)
from tests.worker.fast.families import sliding, sparse


@pytest.fixture
def path(tmp_path):
    return write_model(tmp_path / "tiny.gguf")


@pytest.mark.parametrize("layers", [range(5), range(2)])
def test_a_plan_for_another_model_is_refused(path, layers):
    with pytest.raises(ModelError, match="has 4 layers, but the plan is for 5"):
        load_slice(path, layers, 5)


def test_a_sliding_window_leaves_room_for_fewer_requests_and_they_all_fit(path):
    most = inspect(sliding(path)).max_parallel
    whole = load_whole(path, parallel=most).slice
    sequences = range(most + KEPT_SEQUENCES)
    assert len(whole.forward([Row(sequence=s, tokens=[5], outputs=1) for s in sequences], None)) == 128
    with pytest.raises(ModelError, match="at most 96 requests"):
        load_whole(path, parallel=most + 1)


def test_attention_that_llama_cpp_computes_only_for_a_lone_sequence_is_given_only_one(tmp_path):
    path, prompt = sparse(tmp_path / "sparse.gguf"), list(range(4, 104))
    loaded = load_whole(path, parallel=1)
    _, logits = generate(loaded.slice, prompt, 4)
    np.testing.assert_allclose(logits, generate_with_binding(path, prompt, 4)[1], atol=0.02)
    assert (inspect(path).max_parallel, loaded.keeps_history) == (1, False)


def test_a_plan_for_cards_that_are_not_there_is_refused(path):
    with pytest.raises(ModelError, match=r"The plan uses (a card|16 cards)"):
        load_whole(path, card_layers=[0] * 15 + [4])


def test_corrupt_weights_fail_the_load_and_are_named(path):
    write_model(path, tensors={"blk.3.attn_q.weight": np.full((WIDTH, WIDTH), np.nan, np.float32)})
    with pytest.raises(ModelError, match=r"tiny\.gguf.*blk\.3\.attn_q\.weight"):
        load_whole(path)


@pytest.mark.parametrize(
    ("name", "rows", "layers"),
    [("token_embd.weight", len(TOKENS), range(1)), ("blk.3.attn_q.weight", WIDTH, range(2, 4))],
)
def test_corrupt_weights_fail_the_load_of_a_slice_too(path, name, rows, layers):
    write_model(path, tensors={name: np.full((rows, WIDTH), np.nan, np.float32)})
    with pytest.raises(ModelError, match=r"tiny\.gguf.*invalid data"):
        load_slice(path, layers, LAYERS)


def halves(path):
    return Chain([load_slice(path, layers, LAYERS).slice for layers in (range(2), range(2, 4))])


def test_tokens_that_the_file_suppresses_are_never_drawn(path):
    usual, _ = generate(load_whole(path).slice, [1, 2, 3], 4)
    other = path.parent / "other" / path.name
    other.parent.mkdir()
    write_model(other, metadata={"tokenizer.ggml.suppress_tokens": [*usual, -1, len(TOKENS)]})
    for model in (load_whole(other).slice, halves(other)):
        tokens, logits = generate(model, [1, 2, 3], 4)
        assert not set(tokens) & set(usual)
        assert set(np.flatnonzero(np.isneginf(logits[0]))) == set(usual)


def test_only_the_first_slice_has_the_tokenizer_and_it_is_the_whole_models(path):
    whole, first, last = (load_slice(path, layers, LAYERS) for layers in (range(4), range(2), range(2, 4)))
    assert first.tokenizer.vocabulary == whole.tokenizer.vocabulary
    options = {"parse_special": True, "add_special": True}
    assert first.tokenizer.encode("a cab<|im_end|>", **options) == whole.tokenizer.encode("a cab<|im_end|>", **options)
    assert last.tokenizer is None


def test_a_sound_model_is_inspected_loaded_and_run_in_silence(path, capfd):
    inspect(path)
    generate(load_whole(path, cache_tokens=8192).slice, [1, 2, 3], 3)
    generate(halves(path), [1, 2, 3], 3)
    assert capfd.readouterr() == ("", "")


def test_an_assertion_inside_llama_cpp_leaves_the_files_name_and_the_cause(path):
    write_model(path, settings={"block_count": 0})
    program = "import pathlib, sys; from baton_worker.fast.inspection import *; inspect(pathlib.Path(sys.argv[1]))"
    job = subprocess.run([sys.executable, "-c", program, path], capture_output=True, text=True, check=False)
    assert job.returncode
    assert f"gave up on {path}" in job.stderr
    assert "n_layer" in job.stderr


def test_idle_threads_stop_spinning(path):
    """Left to itself, ggml has them spin for 200 ms."""
    program = (
        "import pathlib, sys, time; from baton_worker import tuning; tuning.apply();"
        "from tests.parity.fast_models import *;"
        "generate(load_whole(pathlib.Path(sys.argv[1]), threads=2).slice, [1], 2);"
        "before = time.process_time(); time.sleep(0.25); print(time.process_time() - before)"
    )
    assert float(subprocess.check_output([sys.executable, "-c", program, path])) < 0.05
