"""The settings and checkpoint layouts of listed architectures, beside transformers."""

import numpy as np
import pytest
import torch

from baton_worker.engine.backend import ModelError
from baton_worker.reference import settings
from baton_worker.reference.inspection import inspect
from tests.parity.editing import edit_json, edit_tensors, shard
from tests.parity.proof import TOLERANCE, A, B, Oracle, Pipeline, largest_error, on_every_device
from tests.parity.tiny import FULL, SLIDING, YARN, save_model

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5}
DYNAMIC = {"max_position_embeddings": 48, "rope_parameters": {**LINEAR, "rope_type": "dynamic"}}
LONGROPE = {
    "original_max_position_embeddings": 48,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 9.0, 20.0]},
}
ODD = {"hidden_size": 51, "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 37}
FALCON_40B = {"new_decoder_architecture": True, "num_kv_heads": 2}

VARIANTS = {
    "yarn": ("qwen2", {"rope_parameters": YARN}),
    "llama3_rotary": ("llama", {"rope_parameters": LLAMA3}),
    "linear_rotary": ("llama", {"rope_parameters": LINEAR}),
    "proportional_rotary": ("llama", {"rope_parameters": PROPORTIONAL}),
    "dynamic_rotary_up_to_its_switch": ("llama", DYNAMIC),
    "longrope_up_to_its_switch": ("phi3", LONGROPE),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "no_biases": ("starcoder2", {"use_bias": False}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "tied_with_a_head_bias": ("phi", {"tie_word_embeddings": True}),
    "tied_under_other_names": ("gpt_neox", {"tie_word_embeddings": True}),
    "untied": ("gemma2", {"tie_word_embeddings": False}),
    "wide_heads": ("llama", {"head_dim": 32}),
    "one_key_head": ("llama", {"num_key_value_heads": 1}),
    "a_key_head_for_each_query": ("llama", {"num_key_value_heads": 4}),
    "another_activation": ("mixtral", {"hidden_act": "gelu"}),
    "float16": ("llama", {"dtype": torch.float16}),
    "float16_experts": ("olmoe", {"dtype": torch.float16}),
    "float16_transposed": ("gpt2", {"dtype": torch.float16}),
    "float32": ("llama", {"dtype": torch.float32}),
    "float32_experts": ("gpt_oss", {"dtype": torch.float32}),
    "odd_widths": ("mistral", {**ODD, "head_dim": 10, "vocab_size": 271}),
    "odd_widths_of_experts": ("granitemoe", {**ODD, "head_dim": 10}),
    "odd_widths_transposed": ("gpt2", {**ODD, "n_inner": 37, "vocab_size": 271}),
    "no_window": ("mistral", {"sliding_window": None}),
    "a_window_of_one": ("mistral", {"sliding_window": 1}),
    "a_window_of_two_pages": ("mistral", {"sliding_window": 32}),
    "a_window_switched_off": ("qwen2_moe", {"use_sliding_window": False, "layer_types": None}),
    "windows_from_a_layer_count": ("qwen2", {"layer_types": None, "max_window_layers": 3}),
    "windows_from_a_pattern": ("gemma3_text", {"layer_types": None, "sliding_window_pattern": 3}),
    "exaone4_without_a_window": ("exaone4", {"sliding_window": None, "layer_types": [FULL] * 4}),
    "olmo3_with_one_layer_type": ("olmo3", {"layer_types": [SLIDING] * 4}),
    "no_caps": ("gemma2", {"final_logit_softcapping": None, "attn_logit_softcapping": None}),
    "router_logits_asked_for": ("mixtral", {"output_router_logits": True, "router_jitter_noise": 0.5}),
    "stablelm_parallel": ("stablelm", {"use_parallel_residual": True}),
    "gpt_neox_sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "deepseek_direct_queries": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "falcon_40b": ("falcon", FALCON_40B),
    "falcon_11b": ("falcon", {**FALCON_40B, "num_ln_in_parallel_attn": 1}),
    "falcon_sequential": ("falcon", {"multi_query": False, "parallel_attn": False, "bias": True}),
    "gpt2_unscaled": ("gpt2", {"scale_attn_weights": False}),
    "gpt2_reordered": ("gpt2", {"reorder_and_upcast_attn": True, "tie_word_embeddings": False}),
}


def assert_parity(folder, device, oracle=None):
    assert largest_error(Pipeline(folder, [1, 3], device), oracle or Oracle(folder)) < TOLERANCE


@on_every_device
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_setting_gives_the_logits_of_transformers(tmp_path, variant, device):
    model_type, overrides = VARIANTS[variant]
    assert_parity(save_model(model_type, tmp_path, **overrides), device)


@pytest.mark.parametrize(("model_type", "overrides"), [("llama", DYNAMIC), ("phi3", LONGROPE)])
def test_the_context_ends_where_rotary_frequencies_would_switch(tmp_path, monkeypatch, model_type, overrides):
    folder = save_model(model_type, tmp_path, **overrides)
    assert inspect(folder).max_context_tokens == 48
    with pytest.raises(ModelError, match="limit is 48"):
        Pipeline(folder, context_tokens=49)

    monkeypatch.setattr(settings, "_rotary_limit", lambda rotary, stated: 512)
    beside_a_long_row = [([], [(1, B, 0, 35, 35), (2, A + A, 0, 60, 0)])]
    pipeline = Pipeline(folder, context_tokens=60)
    assert largest_error(pipeline, Oracle(folder), beside_a_long_row) > 100 * TOLERANCE


@on_every_device
@pytest.mark.parametrize("rotary", [YARN, LLAMA3, LINEAR], ids=lambda rotary: rotary["rope_type"])
def test_old_style_rotary_settings_give_the_logits_of_new_style_ones(tmp_path, rotary, device):
    folder = save_model("llama", tmp_path, rope_parameters=rotary)
    oracle = Oracle(folder)
    scaling = {("type" if key == "rope_type" else key): value for key, value in rotary.items()}
    edit_json(folder / "config.json", "rope_parameters", rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    assert_parity(folder, device, oracle)


@on_every_device
def test_gpt2s_original_checkpoint_has_no_prefix_and_stores_its_masks(tmp_path, device):
    folder = save_model("gpt2", tmp_path, dtype=torch.float32)
    oracle = Oracle(folder)
    masks = {f"h.{index}.attn.bias": torch.ones(1, 1, 8, 8).tril() for index in range(4)}
    edit_tensors(folder, lambda tensors: masks | {name.removeprefix("transformer."): t for name, t in tensors.items()})
    assert_parity(folder, device, oracle)


@on_every_device
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "granitemoe", "gpt_neox"])
def test_a_checkpoint_may_use_the_names_and_stacking_of_the_modules(tmp_path, model_type, device):
    folder = save_model(model_type, tmp_path)
    oracle = Oracle(folder)
    edit_tensors(folder, lambda _: {name: tensor.bfloat16() for name, tensor in oracle.model.state_dict().items()})
    assert_parity(folder, device, oracle)


@on_every_device
@pytest.mark.parametrize("model_type", ["deepseek_v3", "gpt2"])
def test_shards_may_mix_weight_types(tmp_path, model_type, device):
    folder = save_model(model_type, tmp_path, dtype=torch.float32)
    types = [torch.bfloat16, torch.float16, torch.float32, torch.float16]
    edit_tensors(folder, lambda held: {name: held[name].to(types[index % 4]) for index, name in enumerate(held)})
    shard(folder)
    assert_parity(folder, device)


@on_every_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_tensors_may_start_at_odd_offsets(tmp_path, dtype, device):
    folder = save_model("gpt2", tmp_path, dtype=dtype)
    oracle = Oracle(folder)
    path = folder / "model.safetensors"
    content = path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    path.unlink()
    path.write_bytes((size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :])
    assert_parity(folder, device, oracle)


@on_every_device
def test_a_head_in_the_file_is_used_even_if_the_config_ties_it(tmp_path, device):
    folder = save_model("llama", tmp_path)
    untied = Oracle(folder).logits(A)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    oracle = Oracle(folder)
    assert np.array_equal(oracle.logits(A), untied)
    assert_parity(folder, device, oracle)


@on_every_device
def test_layers_beyond_the_configs_count_are_left_out(tmp_path, device):
    folder = save_model("deepseek_v3", tmp_path, num_hidden_layers=5)
    edit_json(folder / "config.json", num_hidden_layers=4)
    assert_parity(folder, device)
