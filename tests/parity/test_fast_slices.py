"""Slices of a GGUF model compute what llama.cpp does with the whole file."""

import functools
import random
from dataclasses import replace
from itertools import combinations, pairwise

import llama_cpp
import numpy as np
import pytest

from baton_contract.worker_pb2 import Row
from baton_worker.fast import slicing
from baton_worker.fast.inspection import inspect
from baton_worker.fast.library import visible_cards
from tests.parity.fast_architectures import ARCHITECTURES, KNOWN_COUNTS, VARIANTS, gemma
from tests.parity.fast_models import TOKENS, Chain, generate, generate_with_binding, load_slice

# On a CPU, slices take the very steps that the whole does. A card fuses operations across the cut.
TOLERANCES = {"cpu": 1e-6, "cuda": 1e-2}
# Between steps of other shapes, or with a scale applied in another place, keys and queries round otherwise to float16.
ROUNDING_TOLERANCE = 0.02
DEVICES = ["cpu", "cuda"] if visible_cards() else ["cpu"]
TEXT = random.Random(0).choices(range(len(TOKENS)), k=200)


def row(sequence, start, count, outputs=1, origin=0):
    return Row(sequence=sequence, start=start, tokens=TEXT[origin + start :][:count], outputs=outputs)


def converse(model):
    """All the logits of a run that has each kind of step. Its sequences are many windows long."""
    logits = [model.forward([row(1, 0, 20, 0, origin=100), row(2, 0, 45, 3), row(3, 0, 1, origin=50)]).copy()]
    model.free(1)
    logits.append(model.forward([row(3, 1, 30, origin=50), row(2, 45, 1)]).copy())
    model.fork(2, 4, 19)
    logits.append(model.forward([row(4, 19, 3, 3, origin=150), row(2, 46, 4, 4, origin=7)]).copy())
    logits.append(model.forward([row(3, 31, 1, 0, origin=50)]).copy())
    model.fork(2, 5, 33)
    # The last two rewind: one into what it had alone, and one to where it was forked.
    logits.append(model.forward([row(5, 33, 1), row(2, 46, 1), row(4, 19, 1)]).copy())
    for sequence in (2, 3, 4, 5):
        model.free(sequence)
    return np.concatenate(logits)


def greet(model):
    """A short run, for deep models."""
    logits = model.forward([row(1, 0, 12, 2), row(2, 0, 2, origin=50)]).copy()
    model.free(1)
    model.free(2)
    return logits


def every_cut(layer_count):
    """Into two slices, into three, and into one for each layer."""
    places = range(1, layer_count)
    return [*combinations(places, 1), *combinations(places, 2), tuple(places)]


def largest_error(path, layer_count, cuts, run=converse, device="cpu"):
    @functools.cache
    def part(first, end):
        on_card = [end - first] if device == "cuda" else []
        # A pool that is larger than a request's context, which must not change LongRoPE's choice.
        return load_slice(path, range(first, end), layer_count, cache_tokens=512, card_layers=on_card).slice

    def logits(cut):
        return run(Chain([part(*bounds) for bounds in pairwise([0, *cut, layer_count])]))

    assert not inspect(path).why_not_sliceable
    whole = logits(())
    assert whole.std(axis=0).mean() > 0.1
    return max(float(np.abs(logits(cut) - whole).max()) for cut in cuts)


@pytest.fixture
def check(record_property):
    def check(name, what, error, device="cpu", tolerance=None):
        tolerance = tolerance or TOLERANCES[device]
        record_property(
            "error", {"name": name, "check": what, "device": device, "error": error, "tolerance": tolerance}
        )
        assert error <= tolerance

    return check


def test_every_architecture_that_is_sliced_is_proven_here():
    assert set(slicing.ARCHITECTURES) == set(ARCHITECTURES) == set(KNOWN_COUNTS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("quantised", [False, True], ids=["float32", "quantised"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_cut_gives_the_whole_models_logits(tmp_path, check, name, quantised, device):
    tiny = ARCHITECTURES[name]
    # The quantised one is in several files, which part in the middle of layers.
    path = tiny.write(tmp_path, quantised=quantised, part_tensors=17 * quantised)
    error = largest_error(path, tiny.layer_count, every_cut(tiny.layer_count), device=device)
    check(name, "GGUF slices", error, device)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_cut_keeps_a_rarer_setting(tmp_path, check, variant):
    tiny = VARIANTS[variant]
    error = largest_error(tiny.write(tmp_path), tiny.layer_count, every_cut(tiny.layer_count))
    check(tiny.architecture, "GGUF slices", error)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_forks_and_rewinds_in_slices_give_what_a_fresh_sequence_does(tmp_path, check, name):
    tiny = ARCHITECTURES[name]
    path, count = tiny.write(tmp_path), tiny.layer_count
    slices = Chain([load_slice(path, range(*bounds), count).slice for bounds in pairwise([0, 1, 3, count])])
    fresh = load_slice(path, range(count), count).slice.forward([row(1, 0, 47, 47)], None).copy()
    error = float(np.abs(converse(slices)[-3:] - fresh[[33, 46, 19]]).max())
    check(name, "GGUF forks", error, tolerance=ROUNDING_TOLERANCE)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_slices_with_a_q8_0_cache_equal_llama_cpp_with_the_same_cache(tmp_path, check, name):
    """Gemma's heads are too narrow to be rotated before they are rounded, and the others' are rotated."""
    tiny = gemma(32) if name == "gemma3" else ARCHITECTURES[name]
    path, count = tiny.write(tmp_path), tiny.layer_count

    def chain(*cuts, **changes):
        return Chain(
            [load_slice(path, range(*bounds), count, **changes).slice for bounds in pairwise([0, *cuts, count])]
        )

    slices, kind = chain(1, 3, quantised_cache=True), llama_cpp.GGML_TYPE_Q8_0
    tokens, logits = generate(slices, TEXT[:20], 8)
    on_cpu = {"op_offload": False, "offload_kqv": False}
    expected_tokens, expected = generate_with_binding(path, TEXT[:20], 8, type_k=kind, type_v=kind, **on_cpu)
    assert tokens == expected_tokens
    check(name, "GGUF q8_0 cache", float(np.abs(logits - expected).max()))
    assert np.abs(generate(chain(), TEXT[:20], 1)[1][0] - expected[0]).max() > 1e-3  # so a 16-bit cache would show

    fresh = chain(quantised_cache=True).forward([row(1, 0, 47, 47)])[[33, 46, 19]]
    error = float(np.abs(converse(slices)[-3:] - fresh).max())
    check(name, "GGUF q8_0 forks", error, tolerance=ROUNDING_TOLERANCE)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_slice_with_the_layer_count_of_a_known_size_is_not_taken_for_it(tmp_path, check, name):
    """The whole has a count that llama.cpp does not know, so any that it treated specially would show."""
    count = max(KNOWN_COUNTS[name]) + 1
    path = replace(ARCHITECTURES[name], layer_count=count).write(tmp_path)
    cuts = [(known,) if index % 2 else (count - known,) for index, known in enumerate(KNOWN_COUNTS[name])]
    check(name, "GGUF slices", largest_error(path, count, cuts, greet))


@pytest.mark.parametrize("quantised", [False, True], ids=["float32", "quantised"])
def test_slices_of_a_62_layer_gemma_keep_its_attention_scale(tmp_path, check, quantised):
    path = replace(ARCHITECTURES["gemma3"], layer_count=62).write(tmp_path, quantised=quantised)
    check("gemma3", "GGUF slices", largest_error(path, 62, [(31,), (1, 44)], greet))


def test_making_up_for_that_scale_costs_only_rounding(tmp_path, check):
    """The 27B's two scales differ by about as much as these."""
    path = replace(gemma(48), layer_count=62).write(tmp_path)
    check("gemma3", "GGUF slices, 62 layers", largest_error(path, 62, [(31,)], greet), tolerance=ROUNDING_TOLERANCE)
