"""Each oracle equals its library used in the ordinary way, and holds next to nothing of the model."""

import llama_cpp
import numpy as np
import pytest
import torch

from baton_contract.comparison import Arithmetic, Question
from baton_contract.worker_pb2 import FORMAT_GGUF
from baton_worker.comparison import stored, streamed, unsliced
from baton_worker.engine.backend import ModelError
from baton_worker.reference.architectures import ARCHITECTURES
from tests.gguf_models import quantise
from tests.parity import fast_models
from tests.parity.editing import edit_json, edit_tensors, without
from tests.parity.proof import Oracle
from tests.parity.tiny import save_model
from tests.parity.tiny_adapters import PeftOracle
from tests.parity.verifying import PROMPTS, ask, assert_equals_from_pretrained, assert_scores

WITH_EXPERTS = {"mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "olmoe", "gpt_oss", "deepseek_v3"}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_streaming_gives_the_logprobs_of_a_model_that_is_loaded_whole(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(streamed, "BLOCK_NUMBERS", 2500)
    scores = assert_equals_from_pretrained(save_model(model_type, tmp_path))
    assert scores.has_experts == (model_type in WITH_EXPERTS)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_streaming_with_an_adapter_gives_the_logprobs_of_peft_on_a_whole_model(tmp_path, model_type):
    folder = save_model(model_type, tmp_path / "base")
    adapted = PeftOracle(Oracle(folder), tmp_path / "adapter")
    assert "and peft" in assert_equals_from_pretrained(folder, adapted, adapter=adapted.folder).oracle


def test_experts_beyond_the_tenth_keep_their_order(tmp_path):
    assert_equals_from_pretrained(save_model("mixtral", tmp_path, num_local_experts=12, dtype=torch.float16))


def test_a_config_cannot_choose_another_implementation(tmp_path):
    folder = save_model("mixtral", tmp_path)
    expected = ask(streamed, folder).logprobs
    named = {
        "attn_implementation": "some/kernel",
        "_attn_implementation": "sdpa",
        "experts_implementation": "batched_mm",
    }
    edit_json(folder / "config.json", **named)
    assert ask(streamed, folder).logprobs == expected


def test_the_disk_is_passed_over_once_and_no_read_is_more_than_a_block_or_an_expert(tmp_path, monkeypatch):
    reads, rows = [], stored.Whole.rows

    def recording(self, *bounds):
        reads.append((self.stored.name, (values := rows(self, *bounds)).numel()))
        return values

    monkeypatch.setattr(stored.Whole, "rows", recording)
    monkeypatch.setattr(streamed, "BLOCK_NUMBERS", 2500)
    ask(streamed, save_model("granitemoe", tmp_path))
    layers = [int(name.split(".")[2]) for name, _ in reads if ".layers." in name]
    assert layers == sorted(layers)
    assert max(count for _, count in reads) == 2 * 80 * 48


def test_a_missing_tensor_is_named_and_never_made_up(tmp_path):
    folder = save_model("llama", tmp_path)
    edit_tensors(folder, without("model.layers.2.mlp.up_proj.weight"))
    with pytest.raises(ModelError, match=r"no tensor for model\.layers\.2\.mlp\.up_proj"):
        ask(streamed, folder)


def test_a_failure_in_one_sequence_ends_them_all_with_its_cause(tmp_path):
    def progress(label, done, total):
        if done == 3:
            raise OSError("the disk has gone")

    with pytest.raises(OSError, match="the disk has gone"):
        ask(streamed, save_model("llama", tmp_path), progress=progress)


def test_one_mapped_batch_gives_the_logprobs_of_llama_cpps_own_loop(tmp_path):
    path, shown = fast_models.write_model(tmp_path / "tiny.gguf"), []
    answers, logits = zip(*(fast_models.generate_with_binding(path, prompt, 5) for prompt in PROMPTS), strict=True)
    scores = ask(unsliced, tmp_path, PROMPTS, list(answers), lambda *report: shown.append(report[1:]))
    for each in zip(scores.logprobs, logits, answers, strict=True):
        assert_scores(*each, 0.02)
    assert (scores.arithmetic, scores.has_experts, shown[-1]) == (Arithmetic.HALF, False, (4, 4))


def test_a_q8_0_cache_is_compared_with_one_and_its_rounding_is_measured(tmp_path):
    path, kind = fast_models.write_model(tmp_path / "tiny.gguf"), llama_cpp.GGML_TYPE_Q8_0
    answer, logits = fast_models.generate_with_binding(path, PROMPTS[0], 1, type_k=kind, type_v=kind)
    question = Question(FORMAT_GGUF, PROMPTS[:1], [answer], 3, 256, 1, quantised_cache=True)
    scores = unsliced.score(tmp_path, question, lambda *_: None)
    assert_scores(scores.logprobs[0], logits, answer, 1e-4)
    assert np.abs(np.subtract(scores.logprobs, scores.rounded_otherwise)).max() > 1e-3


def test_a_quantised_model_is_computed_twice_and_really_rounds_otherwise(tmp_path):
    (folder := tmp_path / "quantised").mkdir()
    quantise(fast_models.write_model(tmp_path / "tiny.gguf"), folder / "tiny.gguf", "q8_0")
    scores = ask(unsliced, folder)
    assert scores.arithmetic is Arithmetic.QUANTISED
    assert 1e-3 < np.abs(np.subtract(scores.logprobs[0], scores.rounded_otherwise[0])).max() < 0.2
