import codecs
import dataclasses
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from baton_worker import backends
from baton_worker.adapters.options import CONFIG_FILE
from baton_worker.adapters.reading import WEIGHTS_FILE
from tests.parity.editing import edit_json
from tests.parity.proof import Oracle
from tests.parity.tiny import CHAT_TEMPLATE, save_model
from tests.parity.tiny_adapters import PeftOracle

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model("llama", tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    options = {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [0, 2], "lora_dropout": 0.1}
    return PeftOracle(Oracle(base), tmp_path_factory.mktemp("adapter"), **options).folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


def test_an_adapter_is_described_by_its_folder_or_by_either_file(folder, base):
    manifest = backends.inspect(folder, base).manifest
    assert manifest.files == [CONFIG_FILE, WEIGHTS_FILE]
    assert manifest.adapter.base_hint == str(base)
    first, skipped, last = manifest.adapter.layer_bytes
    assert (skipped, last) == (0, first)
    assert first >= 4 * 4 * (48 + 48 + 80 + 48)
    assert [backends.inspect(folder / file).manifest for file in manifest.files] == [manifest] * 2


def test_files_as_windows_saves_them_are_the_same_adapter(folder, base):
    before = backends.inspect(folder, base)
    for file, text in (
        (CONFIG_FILE, (folder / CONFIG_FILE).read_text()),
        ("chat_template.jinja", CHAT_TEMPLATE + "\n"),
    ):
        (folder / file).write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert backends.inspect(folder, base) == before


REFUSED = {
    "peft_type": "IA3",
    "task_type": "SEQ_CLS",
    "init_lora_weights": "pissa_niter_4",
    "use_dora": True,
    "use_qalora": True,
    "bias": "lora_only",
    "lora_bias": True,
    "modules_to_save": ["lm_head"],
    "target_parameters": ["mlp.experts.down_proj"],
    "trainable_token_indices": [0],
    "layer_replication": [[0, 2], [1, 4]],
    "alora_invocation_tokens": [3],
    "loftq_config": {"loftq_bits": 4},
    "megatron_config": {"tensor_model_parallel_size": 2},
    "rank_pattern": {"(": 2},
    "alpha_pattern": ["q_proj"],
    "lora_alpha": "much",
    "target_modules": None,
    "yet_to_be_invented": 0,
    **{f"{name}_config": {} for name in ("corda", "astra", "lora_ga", "velora", "monteclora", "arrow", "kasa")},
    "use_bdlora": {},
}


@pytest.mark.parametrize("key", REFUSED)
def test_an_option_that_is_not_computed_is_refused_by_name(folder, base, key):
    edit_json(folder / CONFIG_FILE, **{key: REFUSED[key]})
    assert key in backends.inspect(folder, base).refusal


def test_every_option_of_the_installed_peft_has_been_weighed():
    """When this fails, read what the new option does in peft's source, and then list it."""
    computed = {"r", "use_rslora", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
    idle = {"auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode", "lora_dropout"}
    idle |= {"megatron_core", "eva_config", "qalora_group_size", "runtime_config", "ensure_weight_tying"}
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= {*REFUSED, *computed, *idle}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"r": 8}, "gives it the rank 8"),
        ({"r": 0}, "must be from 1 to"),
        ({"layers_to_transform": [0]}, "model.layers.2.mlp.down_proj, which adapter_config.json does not target"),
        ({"layers_to_transform": None}, "targets model.layers.1.mlp.down_proj, for which"),
    ],
)
def test_a_config_that_is_not_that_of_the_weights_is_refused(folder, base, options, words):
    edit_json(folder / CONFIG_FILE, **options)
    assert words in backends.inspect(folder, base).refusal


def pair(module):
    return {f"base_model.model.{module}.lora_{name}.weight": torch.ones(4, 4) for name in "AB"}


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({f"{QUERY}.lora_B.weight": None}, f"lacks the tensor {QUERY}.lora_B.weight"),
        ({f"{QUERY}.lora_B.weight": torch.ones(64, 4)}, "has the shape [64, 4], but the model calls for [48, 4]"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 48, dtype=torch.int8)}, "holds I8"),
        ({f"{QUERY}.lora_A.weight": torch.full((4, 48), torch.nan)}, "not finite"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(48)}, "lora_magnitude_vector"),
        ({"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(4, 272)}, "lora_embedding_A"),
        (pair("lm_head"), "lm_head.lora_A.weight"),
        (pair("model.layers.4.mlp.up_proj"), "model.layers.4.mlp.up_proj, which the model does not have"),
        (pair("model.layers.0.mlp.experts.0.up_proj"), "no experts or routers"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, base, saved, changed, words):
    tensors = load_file(saved / WEIGHTS_FILE) | changed
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / WEIGHTS_FILE)
    assert words in backends.inspect(folder, base).refusal


def test_pickle_weights_are_refused(folder):
    (folder / WEIGHTS_FILE).rename(folder / "adapter_model.bin")
    assert "only pickle weights (adapter_model.bin)" in backends.inspect(folder).refusal


def test_a_chat_template_of_its_own_is_not_passed_over(folder, base):
    (folder / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    assert "chat template" in backends.inspect(folder, base).refusal
