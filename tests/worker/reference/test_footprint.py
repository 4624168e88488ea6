import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from baton_contract.worker_pb2 import PAGE_TOKENS
from baton_worker.reference.architectures import ARCHITECTURES
from baton_worker.reference.inspection import inspect
from tests.parity.proof import Pipeline
from tests.parity.tiny import save_model
from tests.worker.reference import filling
from tests.worker.reference.filling import CACHE_TOKENS, CONTEXT_TOKENS, PARALLEL

# Each makes one term of the estimate the largest. The first is measured from the start of its process.
SHAPES = {
    "fused_experts": (
        "qwen3_moe",
        # A fused last layer skips the tokens that have no output, so it takes two to fill the buffers.
        {"hidden_size": 64, "moe_intermediate_size": 2048, "num_experts": 16, "num_experts_per_tok": 16}
        | {"num_hidden_layers": 2, "mlp_only_layers": []},
    ),
    "wide_heads": ("llama", {"num_attention_heads": 24, "num_key_value_heads": 24, "head_dim": 256}),
    "wide_mlp": ("gpt2", {"n_inner": 32768}),
    "many_experts": (
        "olmoe",
        {"hidden_size": 512, "intermediate_size": 16, "num_experts": 64, "num_experts_per_tok": 64},
    ),
    "large_vocabulary": ("gemma", {"vocab_size": 262144, "hidden_size": 16}),
}


def working_bytes(footprint):
    return (
        CACHE_TOKENS * (sum(footprint.cache_bytes_per_token) + footprint.scratch_bytes_per_cache_token)
        + CONTEXT_TOKENS * footprint.scratch_bytes_per_context_token
        + PARALLEL * footprint.logits_bytes_per_sequence
        + footprint.scratch_bytes
    )


def weight_bytes(footprint):
    return sum(footprint.layer_bytes) + footprint.embedding_bytes + footprint.head_bytes - footprint.tied_bytes


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """For each shape, its footprint and what a fresh process used, having compiled the kernels itself."""
    folders = [
        save_model(model_type, tmp_path_factory.mktemp(name), **{"num_hidden_layers": 1} | overrides)
        for name, (model_type, overrides) in SHAPES.items()
    ]
    output = subprocess.check_output(
        [sys.executable, "-m", filling.__name__, *folders],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("kernels"))},
    )
    return dict(zip(SHAPES, zip([inspect(each).cpu for each in folders], json.loads(output), strict=True), strict=True))


def test_the_peak_with_a_first_compilation_and_a_full_cache_is_under_the_estimate(measured):
    footprint, used = measured["fused_experts"]
    estimate = weight_bytes(footprint) + working_bytes(footprint) + footprint.runtime_bytes + footprint.tokenizer_bytes
    assert used["peak"] <= estimate


@pytest.mark.parametrize("shape", SHAPES)
def test_the_largest_steps_stay_within_the_working_memory(measured, shape):
    footprint, used = measured[shape]
    assert working_bytes(footprint) / 5 < used["growth"] <= working_bytes(footprint)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_cache_bytes_are_those_of_the_caches_that_a_slice_makes(tmp_path, model_type):
    folder = save_model(model_type, tmp_path)
    caches = Pipeline(folder, pages=3).slices[0]._caches
    made = [(cache.store.keys.nbytes + cache.store.values.nbytes) / (3 * PAGE_TOKENS) for cache in caches]
    assert list(inspect(folder).cpu.cache_bytes_per_token) == made


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_weights_count_at_the_files_size(tmp_path, dtype, tied):
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "vocab_size": 4096, "num_hidden_layers": 1}
    footprint = inspect(save_model("llama", tmp_path, dtype=dtype, tie_word_embeddings=tied, **sizes)).cpu
    assert 1 <= weight_bytes(footprint) / (tmp_path / "model.safetensors").stat().st_size < 1.02
    assert footprint.head_bytes >= 256 * 4096 * dtype.itemsize


def test_a_router_is_widened_on_load_and_counts_twice(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 1, "num_hidden_layers": 1}
    few, many = (
        inspect(save_model("granitemoe", tmp_path / str(count), num_local_experts=count, **sizes)).cpu.layer_bytes[0]
        for count in (4, 5)
    )
    expert_bytes, router_bytes = 3 * 1024 * 2, 1024 * 2
    assert many - few == expert_bytes + 2 * router_bytes
