import json
import subprocess
import sys
from pathlib import Path

import pytest

from baton_agent.coordinator.estimate import Capacity, Span, estimate_slice
from baton_agent.node.resources import has_amx
from baton_contract.worker_pb2 import QuantisedCache
from baton_worker.fast.files import read_model
from baton_worker.fast.footprint import cpu_footprint, cuda_footprint
from baton_worker.fast.inspection import inspect
from baton_worker.fast.model import outline_model
from tests.gguf_models import smol_gguf
from tests.parity.fast_architectures import gemma
from tests.parity.fast_models import HEAD_WIDTH, KEY_HEADS, LAYERS, TOKENS, WIDTH, write_model
from tests.worker.fast.families import INNER, KERNEL, STATE, hybrid, recurrent, sliding

# A key and a value, in float16.
LAYER_CACHE_BYTES = 2 * 2 * KEY_HEADS * HEAD_WIDTH
# 32 numbers take a byte each, and share a 16-bit scale.
Q8_0_LAYER_CACHE_BYTES = 2 * KEY_HEADS * HEAD_WIDTH // 32 * 34


@pytest.mark.parametrize("layers", [range(30), range(2), range(14, 15), range(29, 30)], ids=str)
def test_a_full_cache_stays_within_the_estimate_and_torch_stays_out(layers):
    cache_tokens, parallel = 528, 6
    manifest = inspect(smol_gguf())
    manifest.cpu.template_bytes = manifest.cpu.grammar_bytes = 0  # `peak` runs a slice, with no engine
    capacity = Capacity(256, parallel, cache_tokens)
    estimate = estimate_slice(manifest, capacity, "", [Span(None, layers)], has_amx=has_amx()).estimated_bytes
    arguments = map(str, [smol_gguf(), layers.start, layers.stop, cache_tokens, parallel])
    command = [sys.executable, "-m", "tests.worker.fast.peak", *arguments]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3]))
    # A slice of a layer or two is mostly the runtime, for which the estimate is generous.
    assert report["peak_bytes"] <= estimate <= (1.5 if len(layers) > 2 else 2.5) * report["peak_bytes"]
    assert "baton_worker.fast.loading" in report["modules"]
    assert not {"torch", "transformers"} & set(report["modules"])


@pytest.mark.parametrize(
    ("family", "attends"),
    [(write_model, [1, 1, 1, 1]), (sliding, [1, 1, 1, 1]), (hybrid, [0, 1, 0, 1]), (recurrent, [0, 0, 0, 0])],
)
def test_cache_is_charged_to_the_layers_that_attend(tmp_path, family, attends):
    manifest = inspect(family(tmp_path / "tiny.gguf"))
    for footprint, size in ((manifest.cpu, LAYER_CACHE_BYTES), (manifest.quantised_cache.cpu, Q8_0_LAYER_CACHE_BYTES)):
        assert footprint.cache_bytes_per_token == pytest.approx([size * layer for layer in attends], abs=2)


def test_a_q8_0_cache_on_a_card_has_room_to_widen_one_layer(tmp_path):
    manifest = inspect(write_model(tmp_path / "tiny.gguf"))
    plain, quantised = manifest.cuda, manifest.quantised_cache.cuda
    assert list(quantised.cache_bytes_per_token) == [Q8_0_LAYER_CACHE_BYTES] * LAYERS
    assert quantised.scratch_bytes_per_cache_token >= plain.scratch_bytes_per_cache_token + LAYER_CACHE_BYTES


def test_heads_that_q8_0_cannot_take_are_named_and_those_that_a_card_cannot_fuse_stay_on_the_cpu(tmp_path):
    uneven, narrow = (inspect(gemma(width).write(tmp_path / str(width))).quantised_cache for width in (48, 32))
    assert uneven == QuantisedCache(why_not="its attention heads are 48 wide, not a multiple of 32")
    assert [field.name for field, _ in narrow.ListFields()] == ["cpu"]


def test_recurrent_state_is_charged_to_each_sequence(tmp_path):
    state_bytes = 4 * LAYERS * INNER * (STATE + KERNEL - 1)
    assert inspect(recurrent(tmp_path / "tiny.gguf")).cpu.logits_bytes_per_sequence > state_bytes


def test_a_tied_head_is_free_on_the_cpu_and_a_copy_on_a_card_or_in_a_slice(tmp_path):
    outline = outline_model(read_model(write_model(tmp_path / "tiny.gguf", tensors={"output.weight": None})))
    cpu = cpu_footprint(outline)
    cuda = cuda_footprint(outline, cpu)
    embedding_bytes, norm_bytes = 4 * len(TOKENS) * WIDTH, 4 * WIDTH
    assert cpu.embedding_bytes == embedding_bytes
    whole_head_bytes = cpu.head_bytes - cpu.tied_bytes
    assert cpu.tied_bytes > embedding_bytes
    assert whole_head_bytes > norm_bytes
    assert (cuda.embedding_bytes, cuda.head_bytes) == (0, embedding_bytes + whole_head_bytes)


def test_a_head_is_counted_once_and_twice_only_while_it_loads(tmp_path):
    cpu = inspect(write_model(tmp_path / "tiny.gguf")).cpu
    head_bytes = 4 * len(TOKENS) * WIDTH
    assert cpu.tied_bytes < head_bytes / 10
    assert cpu.head_loading_bytes == 2 * head_bytes


def test_amx_adds_four_bytes_to_each_block_of_q8_0_and_nothing_on_a_card():
    manifest, tensors = inspect(smol_gguf()), read_model(smol_gguf()).tensors
    head_bytes = tensors["token_embd.weight"].size_bytes
    *layers, last = manifest.cpu.amx_bytes
    assert layers == pytest.approx([size * 4 / 34 for size in manifest.cpu.layer_bytes[:-1]], rel=0.01)
    assert last - layers[0] == head_bytes * 4 / 34
    assert not manifest.cuda.amx_bytes
