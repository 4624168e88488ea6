"""What is taken of a sentence-transformers folder, and what is refused."""

import codecs
import json
import shutil

import pytest

from baton_worker.backends import inspect
from baton_worker.conversion.embedding import embedding_keys
from baton_worker.engine.backend import ModelError
from baton_worker.reference.embedding.outline import read_outline
from tests.parity.editing import edit_json, edit_tensors, without
from tests.parity.tiny_encoders import POSITIONS, WIDTH, save_dense, save_encoder, write_json


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    save_encoder(folder, steps=("Dense", "Normalize"))
    save_dense(folder / "2_Dense", WIDTH, 16)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 100})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {}})
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def refusal(folder):
    return inspect(folder).refusal


def test_the_manifest_has_every_declared_file_and_the_declared_limit(folder):
    manifest = inspect(folder).manifest
    assert set(manifest.files) == {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert (manifest.embeds, manifest.max_context_tokens, len(manifest.cpu.layer_bytes)) == (True, 100, 2)
    assert manifest.why_not_sliceable


def test_files_saved_on_windows_give_the_same_manifest(folder):
    clean = inspect(folder)
    for path in folder.rglob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert inspect(folder) == clean


def test_the_limit_is_otherwise_the_tokenizers_and_never_passes_the_positions(tmp_path):
    save_encoder(tmp_path, "roberta")
    assert read_outline(tmp_path).max_tokens == POSITIONS - 2
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=77)
    assert read_outline(tmp_path).max_tokens == 77
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 9999})
    assert read_outline(tmp_path).max_tokens == POSITIONS - 2


def test_only_the_named_shorter_widths_are_offered(folder):
    assert read_outline(folder).shorter_widths == ()
    edit_json(folder / "config.json", matryoshka_dimensions=[8, 4, 16, 99])
    assert read_outline(folder).shorter_widths == (4, 8)


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("1_Pooling/config.json", {"pooling_mode": []}, "no pooling mode"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention"),
        ("2_Dense/config.json", {"activation_function": "mine.Swirl"}, "activation_function"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"out_features": 17}, "linear.weight"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "tokenizer_args"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "model_type"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "'query'"),
        ("config.json", {"model_type": "qwen3"}, "Use a GGUF"),
        ("config.json", {"auto_map": {"AutoModel": "mine.Bert"}}, "remote code"),
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"hidden_act": "prelu"}, "hidden_act"),
        ("config.json", {"num_attention_heads": 5}, "invalid setting"),
        ("config.json", {"num_hidden_layers": 1}, "encoder.layer.1."),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(folder, file, changes, cause):
    edit_json(folder / file, **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("index", "changes", "cause"),
    [
        (1, {"type": "sentence_transformers.models.WeightedLayerPooling"}, "WeightedLayerPooling"),
        (3, {"type": "mine.Normalize"}, "mine.Normalize"),
        (0, {"path": "0_Transformer"}, "save it again"),
        (1, {"path": "../1_Pooling"}, "'../1_Pooling'"),
    ],
)
def test_a_module_that_is_not_implemented_is_refused_by_name(folder, index, changes, cause):
    modules = json.loads((folder / "modules.json").read_text())
    modules[index] |= changes
    write_json(folder / "modules.json", modules)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("file", "cause"),
    [("modules.json", "a guess"), ("1_Pooling/config.json", "1_Pooling"), ("2_Dense/model.safetensors", "2_Dense")],
)
def test_nothing_is_guessed_for_a_missing_or_damaged_file(folder, file, cause):
    (folder / file).write_text("[{")
    assert file.rpartition("/")[2] in refusal(folder)
    (folder / file).unlink()
    assert cause in refusal(folder)


def test_a_missing_tensor_is_named(folder):
    edit_tensors(folder, without("encoder.layer.1.output.dense.bias"))
    assert "encoder.layer.1.output.dense.bias" in refusal(folder)


def test_a_model_is_not_converted_if_its_gguf_would_give_other_vectors(folder):
    edit_json(folder / "config.json", hidden_act="relu")
    edit_json(folder / "1_Pooling/config.json", pooling_mode="max")
    with pytest.raises(ModelError, match=r"Dense layers and its pooling \(max\).* its activation \(relu\)"):
        embedding_keys(read_outline(folder))
