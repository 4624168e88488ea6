"""The llama.cpp at hand loads a backend, and computes what its own Python binding does."""

import numpy as np
import pytest

from baton_worker.fast.inspection import inspect
from baton_worker.fast.library import visible_cards
from tests.parity.fast_models import BOS, LAYERS, generate, generate_with_binding, load_whole, write_model

PROMPT = [BOS, *range(100, 140)]


@pytest.mark.parametrize("card_layers", [0, LAYERS // 2, LAYERS] if visible_cards() else [0])
def test_greedy_generation_equals_the_bindings_own(tmp_path, card_layers, record_property):
    path = write_model(tmp_path / "tiny.gguf")
    assert inspect(path).HasField("cuda" if card_layers else "cpu")
    loaded = load_whole(path, card_layers=[card_layers])
    assert loaded.compute.startswith("llama.cpp ")
    assert ("cuda" in loaded.compute) == bool(card_layers)

    tokens, logits = generate(loaded.slice, PROMPT, 24)

    # llama.cpp counts the head as a layer.
    placement = {"n_gpu_layers": card_layers + 1} if card_layers else {"op_offload": False, "offload_kqv": False}
    expected_tokens, expected_logits = generate_with_binding(path, PROMPT, 24, **placement)
    assert len(set(tokens)) > 4
    assert tokens == expected_tokens
    device, tolerance = ("cuda", 1e-2) if card_layers else ("cpu", 1e-4)
    error = float(np.abs(logits - expected_logits).max())
    measure = {"name": "llama", "check": "GGUF whole", "device": device, "error": error, "tolerance": tolerance}
    record_property("error", measure)
    assert error <= tolerance
