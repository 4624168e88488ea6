import codecs
import json
import os
import pickle
import random
import shutil

import pytest
import torch

from baton_agent.models.record import without_parts
from baton_contract.worker_pb2 import FORMAT_SAFETENSORS
from baton_worker.engine.backend import ModelError
from baton_worker.reference.inspection import inspect
from tests.parity.editing import edit_json, edit_tensors, shard, without
from tests.parity.proof import TOLERANCE, Oracle, Pipeline, largest_error
from tests.parity.tiny import FULL, YARN, save_model

FILES = [
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]
INDEX = "model.safetensors.index.json"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


def refusal(path):
    with pytest.raises(ModelError) as caught:
        inspect(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_manifest_describes_the_model_and_lists_only_the_files_it_needs(folder):
    for stray in ("README.md", "pytorch_model.bin", "modeling.py", "vocab.json", "._model.safetensors"):
        (folder / stray).write_text("stray")
    manifest = inspect(folder)
    assert list(manifest.files) == FILES
    assert (manifest.format, manifest.architecture, manifest.max_context_tokens) == (FORMAT_SAFETENSORS, "llama", 512)
    assert manifest.has_chat_template
    assert not manifest.why_not_sliceable
    assert len(manifest.cpu.layer_bytes) == len(manifest.cpu.cache_bytes_per_token) == 4
    assert manifest.cuda.runtime_bytes > manifest.cpu.runtime_bytes, "another node of the cluster may have cards"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_file_of_the_model_stands_for_its_folder(folder, name):
    assert inspect(folder / name) == inspect(folder)


def test_any_shard_or_the_index_stands_for_all_the_shards(folder):
    names = shard(folder)
    assert inspect(folder / names[1]) == inspect(folder / INDEX) == inspect(folder)


def test_a_weights_file_that_is_pointed_at_is_used_instead_of_its_neighbour(folder):
    shutil.copy(folder / "model.safetensors", folder / "Tuned.SafeTensors")
    files = inspect(folder / "Tuned.SafeTensors").files
    assert "Tuned.SafeTensors" in files
    assert "model.safetensors" not in files
    (folder / "model.safetensors").unlink()
    assert inspect(folder).files == files


def test_only_indexed_shards_count(folder):
    names = shard(folder)
    (folder / "consolidated.safetensors").write_text("never opened")
    assert set(inspect(folder).files) == {*FILES, *names, INDEX} - {"model.safetensors"}


@pytest.mark.parametrize("lost", ["model-00002-of-00003.safetensors", INDEX])
def test_an_absent_shard_or_index_is_named(folder, lost):
    shard(folder)
    (folder / lost).unlink()
    assert f"{lost} is missing" in refusal(folder)


@pytest.mark.parametrize("home", ["../outside.safetensors", "{outside}", "weights.bin", "a\0.safetensors", 7])
def test_an_index_cannot_name_a_file_outside_the_folder_or_of_another_kind(folder, home):
    outside = shutil.move(folder / "model.safetensors", folder.parent / "outside.safetensors")
    home = home.format(outside=outside) if isinstance(home, str) else home
    (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": home}}))
    assert f"names {home!r}" in refusal(folder)


def test_a_read_only_snapshot_of_links_with_spaces_and_accents_in_its_path_is_served(folder, tmp_path):
    expected, oracle = inspect(folder), Oracle(folder)
    snapshot = tmp_path / "modèles [privés] 2" / "snapshot"
    snapshot.mkdir(parents=True)
    for number, name in enumerate(FILES):
        (folder / name).rename(snapshot.parent / f"blob{number}").chmod(0o444)
        (snapshot / name).symlink_to(f"../blob{number}")
    snapshot.chmod(0o555)
    assert inspect(snapshot) == inspect(snapshot / "model.safetensors") == expected
    assert largest_error(Pipeline(snapshot, [2]), oracle) < TOLERANCE
    assert sorted(path.name for path in snapshot.iterdir()) == FILES


@pytest.mark.parametrize("name", FILES)
def test_a_broken_link_is_named(folder, name):
    (folder / name).unlink()
    (folder / name).symlink_to("../blobs/gone")
    assert f"{name} is missing" in refusal(folder)


@pytest.mark.parametrize("name", FILES)
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text(LFS_POINTER)
    assert f"{name} is a Git LFS pointer" in refusal(folder)


@pytest.mark.parametrize("name", [name for name in FILES if name != "chat_template.jinja"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.9])
def test_a_truncated_file_is_named(folder, name, kept):
    os.truncate(folder / name, int(kept * (folder / name).stat().st_size))
    assert refusal(folder).startswith(name)


def test_a_damaged_header_is_always_refused_in_words(folder):
    path = folder / "model.safetensors"
    content = path.read_bytes()
    begin, end = content.index(b'"lm_head'), content.index(b"]}}")
    chance = random.Random(0)
    for position in [*range(8), *chance.sample(range(begin, end), 24)]:
        path.write_bytes(content[:position] + bytes([content[position] ^ 0x11]) + content[position + 1 :])
        assert "again" in refusal(folder)


def test_a_pipe_is_refused_without_waiting_for_a_writer(folder):
    (folder / "model.safetensors").unlink()
    os.mkfifo(folder / "model.safetensors")
    assert "model.safetensors is missing" in refusal(folder)


@pytest.mark.parametrize(("name", "cause"), [("nowhere", "does not exist"), ("tokenizer.json", "neither safetensors")])
def test_a_path_that_is_no_model_is_refused(folder, name, cause):
    assert cause in refusal(folder / name)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("config.json", "config.json is missing"),
        ("tokenizer.json", "no tokenizer"),
        ("model.safetensors", "no .safetensors file"),
    ],
)
def test_an_incomplete_folder_is_refused(folder, name, cause):
    (folder / name).unlink()
    assert cause in refusal(folder)


def test_files_saved_on_windows_give_the_same_manifest(folder):
    expected = inspect(folder)
    for name in set(FILES) - {"model.safetensors"}:
        (folder / name).write_bytes(codecs.BOM_UTF8 + (folder / name).read_bytes().replace(b"\n", b"\r\n"))
    assert without_parts(inspect(folder)) == without_parts(expected)


@pytest.mark.parametrize("name", [*(name for name in FILES if name != "model.safetensors"), INDEX])
def test_a_file_named_in_other_letter_case_is_not_passed_over(folder, name):
    shard(folder, 3)
    twin = (folder / name).with_suffix((folder / name).suffix.upper())
    (folder / name).rename(twin)
    assert refusal(folder) == f"{twin.name} in {folder} has the wrong letter case. Rename it to {name}."


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", "lm_head.weight"),
        ("llama", "model.layers.3.input_layernorm.weight"),
        ("gemma", "model.embed_tokens.weight"),
        ("gpt2", "transformer.wpe.weight"),
        ("gpt_neox", "embed_out.weight"),
        ("mixtral", "model.layers.2.block_sparse_moe.experts.3.w2.weight"),
        ("granitemoe", "model.layers.1.block_sparse_moe.input_linear.weight"),
        ("deepseek_v3", "model.layers.1.mlp.gate.e_score_correction_bias"),
    ],
)
def test_a_missing_tensor_is_named_at_inspection_and_at_load(tmp_path, model_type, name):
    edit_tensors(save_model(model_type, tmp_path), without(name))
    assert f"no tensor {name}," in refusal(tmp_path)
    with pytest.raises(ModelError, match=name):
        Pipeline(tmp_path)


UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (UP, torch.zeros(48, 80), "shape [48, 80], but config.json calls for [80, 48]"),
        (UP, torch.zeros(80, 48, dtype=torch.int8), "Quantised safetensors"),
        (UP, torch.zeros(80, 48, dtype=torch.float8_e4m3fn), "F8_E4M3"),
        (UP, torch.zeros(80, 48, dtype=torch.float64), "float64"),
        (UP + "_scale", torch.ones(1), "would ignore"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(48), "would ignore"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, name, tensor, cause):
    edit_tensors(folder, lambda tensors: tensors | {name: tensor})
    message = refusal(folder)
    assert name in message
    assert cause in message


def test_rotary_tables_saved_by_old_versions_are_ignored(folder):
    expected = inspect(folder)
    edit_tensors(folder, lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)})
    assert without_parts(inspect(folder)) == without_parts(expected)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "qwen3_5_text"}, "'qwen3_5_text' is not supported"),
        ({"model_type": "lfm2"}, "'lfm2' is not supported"),
        ({"model_type": "gemma4_text"}, "'gemma4_text' is not supported"),
        ({"model_type": "made\x1b[2Jup"}, "'made\\x1b[2Jup' is not supported"),
        ({"model_type": None}, "no model_type"),
        ({"model_type": "mistral", "layer_types": [FULL] * 4}, "'ministral'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({"quantization": {"bits": 4}}, "Quantised safetensors"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"model_type": "falcon", "alibi": True}, "alibi"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 4}, "linear_attention"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 10.0}}, "'spiral'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"max_position_embeddings": -1}, "max_position_embeddings"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsupported_config_is_refused_by_name_before_the_weights_are_opened(folder, change, cause):
    (folder / "model.safetensors").write_text("would be refused too")
    edit_json(folder / "config.json", **change)
    assert cause in refusal(folder)


def test_a_setting_that_transformers_cannot_build_is_quoted(folder):
    edit_json(folder / "config.json", hidden_act="sparkle")
    assert "sparkle" in refusal(folder)


def test_yarn_extends_a_context_whose_stated_length_was_left_alone(tmp_path):
    yarn = {**YARN, "factor": 4.0, "original_max_position_embeddings": 512}
    assert inspect(save_model("qwen2", tmp_path, rope_parameters=yarn)).max_context_tokens == 2048


class Trap:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.fixture
def marker(folder):
    """A path that exists only if the Python file or the pickle in the model's folder has been run."""
    marker = folder.parent / "executed"
    (folder / "custom.py").write_text(f"import os\nos.mkdir({str(marker)!r})\n")
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(marker)))
    return marker


def test_pickle_weights_are_refused_unopened(folder, marker):
    (folder / "model.safetensors").unlink()
    assert "pickle weights (pytorch_model.bin)" in refusal(folder)
    assert "pickle" in refusal(folder / "pytorch_model.bin")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}),
        ("config.json", {"auto_map": {"AutoModelForCausalLM": "custom.BetterLlama"}}),
        ("tokenizer_config.json", {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["custom.Mine", None]}}),
    ],
)
def test_remote_code_is_refused_and_never_run(folder, marker, name, change):
    edit_json(folder / name, **change)
    assert f"{name} asks through auto_map for remote code" in refusal(folder)
    assert not marker.exists()


def test_code_that_transformers_has_taken_in_is_served_without_running_the_models_copy(folder, marker):
    oracle = Oracle(folder)
    edit_json(
        folder / "config.json",
        auto_map={"AutoConfig": "custom.LlamaConfig", "AutoModelForCausalLM": "custom.LlamaForCausalLM"},
        attn_implementation="custom/kernel",
        experts_implementation="custom/kernel",
        trust_remote_code=True,
    )
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["custom.A", None]}, trust_remote_code=True)
    assert list(inspect(folder).files) == FILES
    assert largest_error(Pipeline(folder), oracle) < TOLERANCE
    assert not marker.exists()
