"""Multimodal models as they are published: their configs, tokenizers and the files beside their weights."""

import json
import shutil

import pytest
import torch

from baton_agent.models.selection import select
from baton_contract.worker_pb2 import Conversation
from baton_worker.engine.backend import ModelError
from baton_worker.engine.prompts import Prompts
from baton_worker.engine.refusal import Refused
from baton_worker.reference.checkpoint import read_checkpoint
from baton_worker.reference.inspection import inspect
from baton_worker.reference.settings import read_settings
from baton_worker.reference.tokenizer import ReferenceTokenizer
from tests.parity.editing import edit_json, edit_tensors, save_tekken, shard, without
from tests.parity.tiny import CHAT_TEMPLATE, END_ID, EOS_ID, save_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_model("mistral3/mistral", tmp_path_factory.mktemp("mistral3"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def tokenizer_of(folder):
    return ReferenceTokenizer(folder, read_settings(folder).config)


def edit_text_config(folder, **changed):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | changed)


def test_the_vision_tower_is_in_no_part_and_no_estimate(folder, tmp_path):
    shard(folder)
    manifest, alone = inspect(folder), inspect(save_model("mistral", tmp_path / "text"))
    assert (manifest.architecture, manifest.cpu, manifest.training) == ("mistral3", alone.cpu, alone.training)
    extents = [extent for part in (manifest.common_part, *manifest.layer_parts) for extent in part.extents]
    tensors = read_checkpoint(folder).tensors.values()
    sent = {
        tensor.name
        for tensor in tensors
        for extent in extents
        if extent.file == tensor.path.name
        and max(extent.start, tensor.offset) < min(extent.end, tensor.offset + tensor.size_bytes)
    }
    assert sent == {tensor.name for tensor in tensors if tensor.name.startswith("language_model.")}
    assert len(sent) < len(tensors)


def test_mistrals_own_files_are_passed_over_beside_the_indexed_ones(folder):
    shard(folder)
    before = inspect(folder)
    for name in ("consolidated.safetensors", "params.json", "tekken.json"):
        (folder / name).write_text("{}")
    assert inspect(folder) == before
    with pytest.raises(ModelError, match="publisher's own format"):
        inspect(folder / "consolidated.safetensors")


def test_mistrals_own_format_alone_is_refused_by_name(folder):
    (folder / "config.json").rename(folder / "params.json")
    with pytest.raises(ModelError, match="publisher's own format"):
        inspect(folder)


def test_tekken_alone_is_a_tokenizer_that_begins_and_ends_a_text(folder):
    save_tekken(folder)
    edit_text_config(folder, eos_token_id=None)
    (folder / "generation_config.json").unlink()
    assert "tekken.json" in inspect(folder).files
    tokenizer = tokenizer_of(folder)
    assert tokenizer.encode("[INST]ab!", parse_special=True, add_special=True) == [1, 3, 266, 10 + ord("!")]
    assert 3 not in tokenizer.encode("[INST]", parse_special=False, add_special=False)
    assert (tokenizer.vocabulary.stop_ids, tokenizer.vocabulary.chat_template) == ({2}, None)


def test_a_known_version_of_tekken_implies_a_template_unless_the_folder_has_one(folder):
    save_tekken(folder, "v11")
    prompts = Prompts(tokenizer_of(folder), 100)
    said = [("system", "s"), ("user", "u"), ("user", "v"), ("assistant", "a "), ("user", "w")]
    tokens = prompts.lay_out(Conversation(messages=[{"role": role, "content": text} for role, text in said])).tokens
    expected = "<s>[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]u\n\nv[/INST]a</s>[INST]w[/INST]"
    assert tokens == prompts.tokenizer.encode(expected, parse_special=True, add_special=False)
    with pytest.raises(Refused, match="does not support tools"):
        prompts.lay_out(Conversation(messages=[{"role": "user", "content": "u"}], tools=[{"name": "f"}]))
    (folder / "chat_template.jinja").write_text("own")
    assert tokenizer_of(folder).vocabulary.chat_template == "own"


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used_if_the_tokenizer_has_none(folder, name):
    (folder / name).write_text(json.dumps({"chat_template": "the processor's"}), "utf-8-sig")
    assert tokenizer_of(folder).vocabulary.chat_template == CHAT_TEMPLATE
    (folder / "chat_template.jinja").unlink()
    assert tokenizer_of(folder).vocabulary.chat_template == "the processor's"
    assert name in inspect(folder).files


def test_a_pull_fetches_every_file_that_is_read_and_none_of_mistrals_own_format(folder):
    save_tekken(folder)
    for name in ("chat_template.json", "processor_config.json", "params.json", "consolidated.safetensors"):
        (folder / name).write_text("{}")
    assert sorted(select("mistral/small", [file.name for file in folder.iterdir()], None)) == inspect(folder).files


def test_stop_tokens_of_the_wrapper_and_of_its_text_model_both_count(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", eos_token_id=[9])
    assert tokenizer_of(folder).vocabulary.stop_ids == {EOS_ID, END_ID, 9}


def test_a_lost_head_is_refused_unless_the_config_says_that_it_is_tied(folder):
    edit_tensors(folder, without("language_model.lm_head.weight"))
    edit_json(folder / "config.json", "tie_word_embeddings")
    with pytest.raises(ModelError, match=r"no tensor language_model\.lm_head\.weight"):
        inspect(folder)
    edit_text_config(folder, tie_word_embeddings=True)
    tied = inspect(folder)
    edit_text_config(folder, tie_word_embeddings=False)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert inspect(folder).cpu == tied.cpu


def test_a_tensor_that_a_text_layer_would_ignore_is_refused(folder):
    name = "language_model.model.layers.1.self_attn.q_proj.bias"
    edit_tensors(folder, lambda tensors: tensors | {name: torch.ones(48)})
    with pytest.raises(ModelError, match="would ignore"):
        inspect(folder)


@pytest.mark.parametrize(
    ("outer", "inner", "words"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "'fp8'"),
        ({"architectures": ["Mistral3Model"]}, {}, "does not generate text"),
        ({"auto_map": {"AutoModelForImageTextToText": "own.Model"}}, {}, "remote code"),
        ({"text_config": None}, {}, "has no text_config"),
        ({}, {"model_type": "mistral4"}, "'mistral4'"),
        ({}, {"is_causal": False}, "is_causal"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({}, {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({}, {"hidden_size": "wide"}, "invalid setting"),
        ({}, {"hidden_act": "SILU", "hidden_activation": "SILU"}, "as 'SILU'. It must be one of: gelu"),
    ],
)
def test_a_setting_is_refused_by_name_at_either_level(folder, outer, inner, words):
    edit_text_config(folder, **inner)
    edit_json(folder / "config.json", **outer)
    with pytest.raises(ModelError, match=words):
        inspect(folder)
