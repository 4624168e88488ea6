"""The fused program, on every family that it covers, beside transformers. Each test checks which path it ran.

The other tests' models are 48 wide, which the program does not take, so they prove the modules.
"""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

from baton_contract.worker_pb2 import PAGE_TOKENS, Row
from baton_worker.engine.backend import ModelError, Progress
from baton_worker.reference import anatomy, fused
from baton_worker.reference.kernels import machine, team, tuning
from baton_worker.reference.kernels.attention import PagedCache, PagedRow, StepLayout, attend
from baton_worker.reference.loading import load
from tests.parity.editing import edit_json, edit_tensors
from tests.parity.proof import TOLERANCE, A, Oracle, Pipeline, largest_error, load_request, random_tokens
from tests.parity.test_caches import random_steps
from tests.parity.test_forks import branch, fork
from tests.parity.test_kernels import CPU, assert_close, plain_attention
from tests.parity.test_settings import DYNAMIC, LLAMA3, PROPORTIONAL
from tests.parity.tiny import YARN, save_model

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "granite", "gemma3_text", "granitemoe", "qwen3_moe", "mixtral"]
# No two of the hidden, query, key and inner widths are equal, and the vocabulary ends inside a tile.
WIDE = {"hidden_size": 96, "head_dim": 16, "intermediate_size": 160, "moe_intermediate_size": 128, "vocab_size": 271}
HAS_KERNELS = machine.TARGET is not None


def save_wide(model_type, folder, **overrides):
    return save_model(model_type, folder, **WIDE | overrides)


def paths(pipeline):
    return {"fused" if each._fused else "modules" for each in pipeline.slices}


def fused_pipeline(folder, cuts=(), **sizes):
    """On a CPU without kernels the modules are the only path, and these tests prove them again."""
    pipeline = Pipeline(folder, cuts, **sizes)
    assert paths(pipeline) == {"fused" if HAS_KERNELS else "modules"}
    return pipeline


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(model_type):
        if model_type not in made:
            folder = save_wide(model_type, tmp_path_factory.mktemp(model_type), max_position_embeddings=1024)
            made[model_type] = folder, Oracle(folder)
        return made[model_type]

    return model


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield tuning.set_threads
    tuning.set_threads(before)


def test_every_family_that_can_be_fused_is_proven():
    assert {name.removesuffix("_text").replace("_", "") for name in FAMILIES} == set(map(str.lower, anatomy._FAMILIES))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_other_tests_prove_the_modules(tmp_path, model_type):
    assert paths(Pipeline(save_model(model_type, tmp_path))) == {"modules"}


@pytest.mark.parametrize("cuts", [(), (1, 3)], ids=["whole", "three_slices"])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_fused_slices_give_the_logits_of_transformers(models, model_type, cuts):
    folder, oracle = models(model_type)
    assert oracle.logits(A).std() > 1, "the logits are too small for the tolerance to mean anything"
    assert largest_error(fused_pipeline(folder, cuts), oracle) < TOLERANCE


FUSED_SETTINGS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "a_large_epsilon": ("qwen3", {"rms_norm_eps": 0.3, "attention_bias": True, "rope_parameters": YARN}),
    "a_large_epsilon_in_gemma": ("gemma3_text", {"rms_norm_eps": 0.3, "hidden_activation": "silu"}),
    "llama3_rotary_and_one_key_head": ("llama", {"rope_parameters": LLAMA3, "num_key_value_heads": 1}),
    "proportional_rotary_and_wide_heads": ("llama", {"rope_parameters": PROPORTIONAL, "head_dim": 80}),
    "dynamic_rotary_and_no_shared_heads": ("llama", {**DYNAMIC, "num_key_value_heads": 4}),
    "a_window_of_one": ("mistral", {"sliding_window": 1, "hidden_act": "swish"}),
    "shares_of_all_experts": ("qwen3_moe", {"norm_topk_prob": False, "num_experts": 37, "num_experts_per_tok": 5}),
    "every_expert_chosen": ("mixtral", {"num_experts_per_tok": 4, "hidden_act": "gelu_pytorch_tanh"}),
    "float16": ("granitemoe", {"dtype": torch.float16, "attention_bias": True}),
    "float32": ("qwen2", {"dtype": torch.float32}),
}


@pytest.mark.parametrize("setting", FUSED_SETTINGS)
def test_a_fused_setting_gives_the_logits_of_transformers(tmp_path, setting):
    model_type, overrides = FUSED_SETTINGS[setting]
    folder = save_wide(model_type, tmp_path, **overrides)
    assert largest_error(fused_pipeline(folder, [2]), Oracle(folder)) < TOLERANCE


def test_stacked_experts_at_odd_offsets_are_fused(tmp_path):
    folder = save_wide("mixtral", tmp_path)
    oracle = Oracle(folder)
    edit_tensors(folder, lambda _: {name: tensor.bfloat16() for name, tensor in oracle.model.state_dict().items()})
    path = folder / "model.safetensors"
    content = path.read_bytes()
    size = int.from_bytes(content[:8], "little")
    path.unlink()
    path.write_bytes((size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :])
    assert largest_error(fused_pipeline(folder), oracle) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        pytest.param("llama", {"hidden_act": "gelu"}, id="an_activation"),
        pytest.param("mixtral", {"hidden_act": "relu"}, id="an_activation_of_experts"),
        pytest.param("llama", {"intermediate_size": 80}, id="an_inner_width"),
        pytest.param("qwen3", {"head_dim": 24}, id="a_head_width"),
        pytest.param("smollm3", {}, id="a_family_with_the_modules_of_llama"),
        pytest.param("gemma2", {}, id="a_family_with_the_norms_of_gemma3"),
    ],
)
def test_what_is_not_foreseen_runs_as_modules(tmp_path, model_type, overrides):
    folder = save_wide(model_type, tmp_path, **overrides)
    pipeline = Pipeline(folder)
    assert paths(pipeline) == {"modules"}
    assert largest_error(pipeline, Oracle(folder)) < TOLERANCE


def test_a_slice_with_mixed_types_runs_as_modules_beside_a_fused_one(tmp_path):
    folder, name = save_wide("llama", tmp_path), "model.layers.3.self_attn.k_proj.weight"
    edit_tensors(folder, lambda tensors: tensors | {name: tensors[name].half()})
    pipeline = Pipeline(folder, [2])
    assert [bool(each._fused) for each in pipeline.slices] == [HAS_KERNELS, False]
    assert largest_error(pipeline, Oracle(folder)) < TOLERANCE


@pytest.mark.parametrize("model_type", ["gemma3_text", "granitemoe"])
def test_a_module_of_another_class_or_with_another_part_is_not_fused(models, model_type):
    layer = Pipeline(models(model_type)[0]).slices[0]._model.layers[0]
    for name, module in list(layer.named_modules()):
        original = type(module)
        module.__class__ = type("Adapted", (original,), {})
        with pytest.raises(anatomy.Unforeseen, match="Adapted"):
            anatomy.read_layer(layer)
        module.__class__ = original
        if original.__module__.startswith("transformers.models."):
            module.adapter = nn.Identity()
            with pytest.raises(anatomy.Unforeseen, match="adapter"):
                anatomy.read_layer(layer)
            del module.adapter
        assert anatomy.read_layer(layer), name


@pytest.mark.parametrize(
    ("model_type", "change"),
    [
        ("mixtral", {"num_experts_per_tok": 9}),
        ("llama", {"rope_parameters": {**LLAMA3, "partial_rotary_factor": 0.5}}),
    ],
    ids=["too_many_experts", "partial_rotary"],
)
def test_settings_that_fail_in_the_modules_are_not_hidden_by_fusing(tmp_path, model_type, change):
    edit_json(save_wide(model_type, tmp_path) / "config.json", **change)
    with pytest.raises(ModelError, match="failed on its first token"):
        Pipeline(tmp_path)


def long_steps():
    """Panels and their edges, long contexts in splits, and outputs from none to all."""
    first, second = random_tokens(700, seed=20), random_tokens(300, seed=21)
    return [
        ([], [(1, first, 0, 256, 0)]),
        ([], [(1, first, 256, 512, 256)]),
        ([], [(2, second, 0, 131, 2), (1, first, 512, 569, 50)]),
        ([], [(1, first, 569, 570, 1)]),
        ([], [(1, first, 570, 595, 25), (2, second, 131, 132, 1)]),
        *(([], [(1, first, 590, 590 + count, count)]) for count in range(2, 10)),
    ]


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_moe", "granitemoe"])
def test_long_steps_give_the_same_logits_on_any_number_of_threads(models, model_type, count, threads, monkeypatch):
    monkeypatch.setattr(team, "SHARED_ELEMENTS", 1)
    threads(count)
    folder, oracle = models(model_type)
    pipeline = fused_pipeline(folder, [3], context_tokens=1024, pages=1024 // PAGE_TOKENS)
    assert largest_error(pipeline, oracle, long_steps()) < TOLERANCE


def test_the_widest_target_runs_the_same_program(models, monkeypatch):
    """LLVM splits vectors that are wider than the CPU's."""
    monkeypatch.setattr(machine, "TARGET", machine.TARGET and machine.AVX512)
    folder, oracle = models("qwen3_moe")
    pipeline = fused_pipeline(folder, context_tokens=1024, pages=1024 // PAGE_TOKENS)
    assert largest_error(pipeline, oracle, long_steps()) < TOLERANCE


@pytest.mark.parametrize("model_type", ["gemma3_text", "mixtral"])
def test_any_schedule_in_a_crowded_pool_gives_the_same_logits(models, model_type):
    folder, oracle = models(model_type)
    schedule = random_steps(seed=1, pages=7)
    assert largest_error(fused_pipeline(folder, [1]), oracle, [next(schedule) for _ in range(60)]) < TOLERANCE


def test_a_token_that_is_not_a_number_spoils_its_own_sequence_and_no_other(models):
    last = fused_pipeline(models("granitemoe")[0], [1]).slices[1]
    rows = [Row(sequence=sequence, tokens=[0] * 5, outputs=1) for sequence in range(3)]
    hidden = np.random.default_rng(0).standard_normal((15, 96), np.float32)
    clean = last.forward(rows, hidden).copy()
    hidden[7, 3] = math.nan
    spoiled = last.forward(rows, hidden)
    assert np.isnan(spoiled[1]).all()
    np.testing.assert_allclose(spoiled[::2], clean[::2], atol=TOLERANCE)


def test_a_long_step_reports_its_progress_and_gives_the_same_logits(models, monkeypatch):
    monkeypatch.setattr(fused, "_TICK_PRODUCTS", 1)
    (folder, oracle), progress = models("llama"), Progress()
    loaded = load(load_request(folder, range(4), 4), progress)
    assert loaded.compute.endswith("fused layers") == HAS_KERNELS
    before = progress.ticks
    logits = loaded.slice.forward([Row(sequence=1, tokens=A, outputs=len(A))], None)
    assert progress.ticks == before + 4
    assert np.abs(logits - oracle.logits(A)).max() < TOLERANCE


def test_a_step_that_does_not_fit_is_an_error_and_never_a_stray_write(models):
    first, last = fused_pipeline(models("llama")[0], [2], pages=32).slices
    with pytest.raises(ValueError, match="more outputs"):
        last.forward([Row(tokens=[1], outputs=2)], np.zeros((1, 96), np.float32))
    with pytest.raises(IndexError):
        first.forward([Row(tokens=[271])], None)
    with pytest.raises(ValueError, match="do not match"):
        last.forward([Row(tokens=[1, 2])], np.zeros((1, 96), np.float32))


def test_a_context_that_ends_inside_a_page_never_switches_the_rotary_frequencies(tmp_path):
    folder = save_wide("llama", tmp_path, **DYNAMIC | {"max_position_embeddings": 35})
    steps = [([], [(1, A[:35], 0, 35, 35)])]
    assert largest_error(fused_pipeline(folder, context_tokens=35), Oracle(folder), steps) < TOLERANCE


@pytest.mark.parametrize("tokens", [15, 16, 17])
def test_a_fork_goes_its_own_way_beside_its_source(models, tokens):
    folder, oracle = models("gemma3_text")
    pipeline, text = fused_pipeline(folder, [2]), branch(A, tokens, seed=50)
    largest_error(pipeline, oracle, [([], [(1, A, 0, 20, 0)])])
    fork(pipeline, 1, 2, tokens)
    steps = [([], [(2, text, tokens, 30, 9), (1, A, 20, 24, 4)]), ([1], [(2, text, 22, 48, 26)])]
    assert largest_error(pipeline, oracle, steps) < TOLERANCE


@pytest.mark.parametrize(("kv_heads", "group"), [(7, 1), (5, 3), (1, 60)])
def test_long_rows_are_split_by_keys_and_by_heads(kv_heads, group, threads):
    """The kernels that both paths share, with a window and a sink that the splits must agree on."""
    threads(1)
    torch.manual_seed(0)
    cache, sinks = PagedCache(50, kv_heads, 16, 16, CPU), torch.randn(kv_heads * group)
    q, (k, v) = torch.randn(1, kv_heads * group, 800, 16), torch.randn(2, 1, kv_heads, 800, 16)
    rule, pages = {"scale": 0.3, "window": 500, "sinks": sinks}, range(49, -1, -1)
    for start, end in pairwise([0, 256, 257, 400, 402, 650, 651, 660, 799, 800]):
        new = (each[:, :, start:end] for each in (q, k, v))
        got = attend(cache, StepLayout([PagedRow(start, end - start, pages)], CPU), *new, **rule)
        assert_close(
            got[0, -3:], plain_attention(q[0, :, max(start, end - 3) : end], k[0, :, :end], v[0, :, :end], **rule)
        )
