import re

import gguf
import numpy as np
import pytest

from baton_contract.worker_pb2 import FORMAT_GGUF
from baton_worker.engine.backend import ModelError
from baton_worker.fast.inspection import inspect
from tests.parity.fast_models import BOS, LAYERS, WIDTH, generate, load_whole, write_model

PARTS = [f"tiny-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tiny.gguf"


@pytest.fixture
def parts(path):
    write_model(path, part_tensors=15)
    return [path.with_name(name) for name in PARTS]


def refusal(path):
    with pytest.raises(ModelError) as refused:
        inspect(path)
    return str(refused.value)


def test_a_manifest_describes_the_model_and_says_how_to_get_slices(path):
    manifest = inspect(write_model(path))
    assert (manifest.format, manifest.architecture, manifest.files) == (FORMAT_GGUF, "llama", ["tiny.gguf"])
    assert (manifest.max_context_tokens, manifest.max_parallel, manifest.has_chat_template) == (4096, 256, True)
    assert len(manifest.cpu.layer_bytes) == len(manifest.cpu.cache_bytes_per_token) == LAYERS
    assert not manifest.why_not_sliceable


def test_a_model_without_a_chat_template_is_accepted_and_says_so(path):
    assert not inspect(write_model(path, metadata={"tokenizer.chat_template": None})).has_chat_template
    assert load_whole(path).tokenizer.vocabulary.chat_template is None


@pytest.mark.parametrize("name", ["Modèle à moi.GGUF", "sha256-0123", "merged-00001-of-00002.gguf"])
def test_a_file_of_any_name_behind_a_link_is_inspected_and_loaded(path, name):
    link = path.parent / "dépôt local" / name
    link.parent.mkdir()
    link.symlink_to(write_model(path))
    assert inspect(link).files == inspect(link.parent).files == [name]
    assert len(generate(load_whole(link).slice, [BOS], 2)[0]) == 2


def test_three_parts_given_by_the_second_are_the_same_model_as_one_file(parts, tmp_path_factory):
    single = write_model(tmp_path_factory.mktemp("single") / "tiny.gguf")
    manifest = inspect(parts[1])
    assert manifest.files == PARTS
    assert manifest == inspect(parts[1].parent)
    assert manifest.cpu.layer_bytes == inspect(single).cpu.layer_bytes
    from_parts, from_single = (generate(load_whole(file).slice, [BOS, 7], 4)[1] for file in (parts[1], single))
    np.testing.assert_array_equal(from_parts, from_single)


@pytest.mark.parametrize("missing", [0, 2])
def test_a_missing_part_is_named(parts, missing):
    parts[missing].unlink()
    assert f"lacks {PARTS[missing]}" in refusal(parts[1])
    assert f"lacks {PARTS[missing]}" in refusal(parts[1].parent)


def test_a_part_that_is_a_git_lfs_pointer_is_named(parts):
    parts[2].write_bytes(LFS_POINTER)
    assert f"{parts[2]} is a Git LFS pointer" in refusal(parts[0])


def test_a_part_in_the_place_of_another_is_named(parts):
    parts[2].write_bytes(parts[1].read_bytes())
    assert PARTS[2] in refusal(parts[0])


def test_a_renamed_part_is_told_its_name(parts, path):
    assert "NAME-00001-of-00003.gguf" in refusal(parts[0].rename(path))


def test_a_folder_of_several_models_lists_them(parts, path):
    write_model(path)
    assert f"several GGUF models: {PARTS[0]}, tiny.gguf" in refusal(path.parent)


def test_files_that_only_go_with_a_model_are_passed_over(path):
    write_model(path)
    write_model(path.with_name("mmproj.gguf"), "clip")
    path.with_name("._tiny.gguf").write_bytes(b"\0\5")
    path.with_name("README.md").write_text("A model.")
    assert inspect(path.parent).files == ["tiny.gguf"]


def test_a_path_with_nothing_to_read_is_named(path):
    assert f"Cannot read {path}" in refusal(path)
    assert f"{path.parent} holds no GGUF file" in refusal(path.parent)


def test_a_file_cut_short_anywhere_is_named(path):
    whole = write_model(path).read_bytes()
    for size in [0, 3, 4, 20, *range(100, 12_000, 311), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert re.match(f"{path} is (truncated|not a GGUF file).*Download it again", refusal(path))


@pytest.mark.parametrize("offset", [0, 4, 8, 16, 24], ids=["magic", "version", "tensors", "keys", "key length"])
def test_a_corrupt_header_is_named(path, offset):
    data = bytearray(write_model(path).read_bytes())
    data[offset : offset + 4] = b"\xff\xff\xff\x7f"
    path.write_bytes(data)
    assert str(path) in refusal(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"tensors": {"blk.2.ffn_up.weight": None}}, "blk.2.ffn_up.weight"),
        ({"tensors": {"blk.1.attn_norm.weight": np.ones(WIDTH + 1, np.float32)}}, "blk.1.attn_norm.weight"),
        ({"architecture": "llama99"}, "llama99"),
        ({"architecture": "clip"}, "multimodal projector"),
        ({"metadata": {"general.type": "adapter"}}, "LoRA adapter"),
        ({"architecture": "dream"}, "diffusion model"),
        ({"architecture": "llama-embed"}, "no pooling_type"),
        ({"settings": {"pooling_type": int(gguf.PoolingType.RANK)}}, "a reranking model"),
        ({"settings": {"attention.causal": False}}, "an encoder"),
        ({"settings": {"vocab_size": 288}, "metadata": {"tokenizer.ggml.model": "none"}}, "no tokenizer"),
        ({"metadata": {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.merges": ["a b"]}}, "pre-tokenizer"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(path, changes, cause):
    message = refusal(write_model(path, **changes))
    assert str(path) in message
    assert cause in message.replace(str(path), "")
