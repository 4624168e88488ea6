import dataclasses
import json

from pydantic import TypeAdapter

from baton_contract.speed import Speeds, Subject, Trial
from baton_worker import speed
from baton_worker.fast.inspection import inspect
from tests.parity.fast_architectures import ARCHITECTURES, WINDOW, gemma
from tests.parity.fast_models import HEADS

Q4_K, Q6_K = 12, 14


def test_llama_cpp_is_timed_on_all_that_a_model_has():
    trial = Trial(2, 1 << 20, Subject([Q4_K, Q6_K], [Q6_K], 96, quantised_cache=True))
    found = TypeAdapter(Speeds).validate_json(speed.run([], json.dumps(dataclasses.asdict(trial)).encode(), print))
    assert (found.threads, [*found.kernels], [*found.expert_values_per_s]) == (2, [Q4_K, Q6_K], [Q6_K])
    assert found.attention is not None


def test_a_gguf_says_which_layers_slide_and_which_weights_are_experts(tmp_path):
    works = inspect(gemma(32).write(tmp_path / "gemma")).layer_work
    assert [work.window_tokens for work in works] == [WINDOW] * 5 + [0, WINDOW]
    assert {(work.attention_heads, work.attention_values) for work in works} == {(HEADS, HEADS * 64)}
    routed = inspect(ARCHITECTURES["qwen3moe"].write(tmp_path / "routed")).layer_work[0]
    assert [product.of_experts for product in routed.products] == [False, True]
    assert routed.experts and not works[0].experts
