import codecs
import json
import shutil
import tempfile
from pathlib import Path

import pytest

from baton_contract.worker_pb2 import Manifest
from baton_worker.engine.backend import ModelError
from baton_worker.foreseeing import job
from tests.configs import LLAMA_70B, LLAMA_70B_VALUES, saved
from tests.parity.tiny import save_model

SMALL = LLAMA_70B | {"num_hidden_layers": 2, "vocab_size": 128, "bos_token_id": 1, "eos_token_id": 2}


def foresee(path):
    with tempfile.TemporaryDirectory() as workspace:
        found = job.foresee(path, "model", "", Path(workspace))
    return found, Manifest.FromString(bytes.fromhex(found.manifest))


def for_planning(manifest):
    for field in ("files", "has_chat_template", "common_part", "layer_parts"):
        manifest.ClearField(field)
    return manifest


def test_a_70b_config_gives_the_sizes_of_the_published_weights(tmp_path):
    found, manifest = foresee(saved(LLAMA_70B, tmp_path / "config.json"))
    layers = [sum(each.end - each.start for each in part.extents) for part in manifest.layer_parts]
    assert layers[1:-1] == [1_711_308_800] * 78
    assert list(manifest.cpu.cache_bytes_per_token) == [2 * 8 * 128 * 4] * 80
    # Beside the weights, there are only headers and a tokenizer.
    assert 0 < found.source_bytes - 2 * LLAMA_70B_VALUES < 20e6
    multiplied = sum(work.products[0].values for work in (*manifest.layer_work, manifest.head_work))
    assert multiplied == LLAMA_70B_VALUES - 128256 * 8192 - 161 * 8192  # less the embedding and the norms
    assert found.notes == ["No weights were read: they are taken to be bfloat16, as the config says."]


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gemma3/gemma3_text"])
def test_a_config_alone_tells_the_planner_what_the_weights_do(tmp_path, model_type):
    whole, from_weights = foresee(save_model(model_type, tmp_path / "whole"))
    alone, from_config = foresee(Path(shutil.copy(tmp_path / "whole/config.json", tmp_path / "other name.json")))
    assert for_planning(from_config) == for_planning(from_weights)
    assert alone.source_bytes == pytest.approx(whole.source_bytes, abs=60_000)
    assert alone.notes and not whole.notes


def test_a_token_meets_only_its_own_experts(tmp_path):
    experts = {"model_type": "mixtral", "architectures": None, "num_local_experts": 8, "num_experts_per_tok": 2}
    (work, _) = foresee(saved(SMALL | experts, tmp_path / "config.json"))[1].layer_work
    attention, expert, router = 2 * 8192 * (8192 + 1024), 3 * 8192 * 28672, 8 * 8192
    assert (work.products[0].values, work.experts) == (attention + 2 * expert + router, 2)


def test_a_windows_file_and_a_clone_without_its_large_files_give_the_same(tmp_path):
    _, expected = foresee(config := saved(SMALL, tmp_path / "config.json"))
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes().replace(b"\n", b"\r\n"))
    for name in ("model.safetensors", "tokenizer.json"):
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert for_planning(foresee(tmp_path)[1]) == for_planning(expected)


def test_weights_of_no_stated_type_are_taken_to_be_the_largest(tmp_path):
    found, manifest = foresee(saved(SMALL | {"torch_dtype": None}, tmp_path / "config.json"))
    assert manifest.head_work.products[0].size_bytes == 4 * 128 * 8192
    assert "float32, since the config names no type" in found.notes[0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps(SMALL)[:-1], "big.json is not valid JSON"),
        (json.dumps(SMALL | {"model_type": "mamba"}), "'mamba' is not supported"),
        (json.dumps(SMALL | {"quantization_config": {"quant_method": "awq"}}), "Quantised safetensors"),
        (json.dumps(SMALL | {"vocab_size": 10**9}), "gives vocab_size as 1000000000"),
        (json.dumps(SMALL | {"torch_dtype": "int8"}), "gives the weights' type as 'int8'"),
        (json.dumps(SMALL | {"intermediate_size": 10**14}), "larger than any file"),
        (json.dumps({"model_type": "bert"}), "An embedding model"),
    ],
)
def test_a_config_that_cannot_be_planned_is_refused_in_words(tmp_path, text, words):
    (tmp_path / "big.json").write_text(text)
    with pytest.raises(ModelError, match=words):
        foresee(tmp_path / "big.json")
