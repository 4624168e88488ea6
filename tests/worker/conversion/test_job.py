import json

import pytest

from baton_contract.conversion import TYPES
from baton_worker.conversion import job
from baton_worker.engine.backend import ModelError
from tests.worker.conversion.trials import EXACT, PROMPT, run_trials

WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
FAITHFUL = {
    "llama": {"model_type": "llama"},
    "sentencepiece": {"model_type": "gemma2", "tokenizer": "sentencepiece", "settings": {"query_pre_attn_scalar": 16}},
    "experts": {"model_type": "mixtral", "settings": {"sliding_window": None}},
    "windowed": {"model_type": "mistral"},
    "as users save it": {"model_type": "llama", "odd": True},
}
TRIALS = FAITHFUL | {
    "q8_0": {"model_type": "llama", "file_type": "q8_0", "settings": WIDE},
    "q4_k_m": {"model_type": "llama", "file_type": "q4_k_m", "settings": WIDE},
    "no room": {"model_type": "llama", "file_type": "q4_k_m", "settings": WIDE, "free_bytes": 10**6},
    # This one's converter falls back on a tokenizer that it loads with trust_remote_code=True.
    "unknown tokenizer": {
        "model_type": "deepseek_v3",
        "tokenizer": "unknown",
        "odd": True,
        "settings": {"rope_parameters": None},
    },
    "misread tokenizer": {"model_type": "llama", "tokenizer": "prefixed"},
    "no scores": {"model_type": "gemma", "tokenizer": "sentencepiece without scores"},
    "ignored setting": {"model_type": "llama", "settings": {"hidden_act": "relu"}},
    "unknown architecture": {"model_type": "llama", "forgotten": True},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_trials(tmp_path_factory.mktemp("trials"), TRIALS)


@pytest.mark.parametrize("name", FAITHFUL)
def test_a_converted_model_gives_transformers_logits(results, name):
    assert results[name]["error"] < EXACT


def test_each_type_loses_no_more_than_its_bits_explain(results):
    assert EXACT < results["q4_k_m"]["error"] < 0.3 and results["q8_0"]["error"] < 0.04
    assert results["q4_k_m"]["size_bytes"] < 0.7 * results["q8_0"]["size_bytes"]


def test_every_stop_token_is_kept(results):
    assert results["llama"]["stop_ids"] == [2, 4] and results["llama"]["notes"] == []


def test_a_window_that_llama_cpp_lacks_limits_the_context(results):
    assert results["windowed"]["context_tokens"] == 7 < len(PROMPT) < results["sentencepiece"]["context_tokens"]
    assert "its context is 7 tokens" in results["windowed"]["notes"][0]


def test_the_space_is_known_before_any_weights_are_written(results):
    assert results["q8_0"]["needed_bytes"] == results["q8_0"]["size_bytes"]
    quantised, refused = results["q4_k_m"], results["no room"]
    (step_bytes,) = {total for label, _, total in quantised["reports"] if label == "Converting tiny"}
    assert 0 <= quantised["needed_bytes"] - step_bytes - quantised["size_bytes"] < 30_000
    assert refused["needed_bytes"] == quantised["needed_bytes"] and refused["reports"] == [["Reading tiny", 0, 0]]


def test_progress_rises_through_both_stages(results):
    for stage in ("Converting tiny", "Quantising tiny to q4_k_m"):
        shares = [done / total for label, done, total in results["q4_k_m"]["reports"] if label == stage]
        assert shares == sorted(shares) and len(shares) > 10 and shares[-1] > 0.8


def test_no_code_from_the_models_folder_is_run(results):
    assert not results["as users save it"]["executed"] and not results["unknown tokenizer"]["executed"]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("unknown tokenizer", "does not know tiny's tokenizer"),
        ("misread tokenizer", "would split text into other tokens"),
        ("no scores", "needs tokenizer.model"),
        ("ignored setting", "would ignore hidden_act in tiny's config.json"),
        ("unknown architecture", "does not know tiny's architecture, LlamaForCausalLM"),
    ],
)
def test_what_would_convert_wrongly_is_refused(results, name, words):
    assert words in results[name]["refusal"]


def test_every_type_is_one_of_llama_cpps():
    import llama_cpp

    assert all(hasattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{name.upper()}") for name in TYPES if name != "f32")


def test_an_installation_without_the_converter_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(job, "CONVERTER", tmp_path)
    order = dict.fromkeys(("name", "source", "files", "type", "workspace", "target", "free_bytes"))
    with pytest.raises(ModelError, match=r"has no converter.*not with `pip install`"):
        job.run([], json.dumps(order).encode(), lambda *_: None)
