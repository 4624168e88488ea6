"""The text model inside each wrapper, beside transformers' wrapper class given text: served, adapted and trained."""

import functools
import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from baton_worker import backends
from baton_worker.adapters import merging
from baton_worker.adapters.reading import WEIGHTS_FILE, read_adapter
from baton_worker.reference.wrappers import WRAPPERS
from tests.parity import test_adapters
from tests.parity.editing import edit_json, edit_tensors, shard, with_body
from tests.parity.proof import TOLERANCE, A, Oracle, Pipeline, largest_error, on_every_device
from tests.parity.test_fused import fused_pipeline, save_wide
from tests.parity.tiny import save_model
from tests.parity.tiny_adapters import PeftOracle
from tests.parity.training import TrainingRing, backpropagate, random_examples
from tests.parity.verifying import assert_equals_from_pretrained

KINDS = [f"{name}/{text_type}" for name, wrapper in WRAPPERS.items() for text_type in wrapper.text_types]
GEMMA, MISTRAL = "gemma3/gemma3_text", "mistral3/mistral"
# The oracle of `verify` has no vision tower for an adapter to change.
pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected adapter keys.*vision_tower")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    @functools.cache
    def model(kind):
        folder = save_model(kind, tmp_path_factory.mktemp("wrapper"))
        return folder, Oracle(folder)

    return model


@pytest.fixture(scope="module")
def adapted(models, tmp_path_factory):
    """As is usual, the adapter's targets match modules of the vision tower too."""
    targets = ["q_proj", "v_proj", "down_proj"]
    return PeftOracle(models(GEMMA)[1], tmp_path_factory.mktemp("adapter"), target_modules=targets)


@on_every_device
@pytest.mark.parametrize("cuts", [(), (2,), (1, 3)], ids=["whole", "two_slices", "three_slices"])
@pytest.mark.parametrize("kind", KINDS)
def test_slices_give_the_logits_of_the_wrapper(models, kind, cuts, device, record_property):
    folder, oracle = models(kind)
    assert type(oracle.model).__name__.endswith("ForConditionalGeneration")
    assert oracle.logits(A).std() > 1, "the logits are too small for the tolerance to mean anything"
    error = largest_error(Pipeline(folder, cuts, device), oracle)
    measure = {"name": kind, "check": "slices", "device": device, "error": error, "tolerance": TOLERANCE}
    record_property("error", measure)
    assert error < TOLERANCE


@pytest.mark.parametrize("kind", [GEMMA, MISTRAL])
def test_fused_slices_give_the_logits_of_the_wrapper(tmp_path, kind):
    oracle = Oracle(save_wide(kind, tmp_path))
    assert max(largest_error(fused_pipeline(tmp_path, cuts), oracle) for cuts in [(), (1, 3)]) < TOLERANCE


def test_parity_fails_with_the_cap_that_gemmas_wrapper_ignores(models, monkeypatch):
    folder, oracle = models(GEMMA)
    monkeypatch.delitem(WRAPPERS["gemma3"].overridden, "final_logit_softcapping")
    assert largest_error(Pipeline(folder), oracle) > 100 * TOLERANCE


@pytest.mark.parametrize("body", ["model.language_model.", "language_model."])
def test_every_naming_that_transformers_loads_is_the_same_model(models, tmp_path, body):
    original, oracle = models(MISTRAL)
    folder = shutil.copytree(original, tmp_path / "model")
    edit_tensors(folder, with_body(body))
    shard(folder)
    assert largest_error(Pipeline(folder, [2]), oracle) < TOLERANCE
    assert_equals_from_pretrained(folder, oracle)


def test_a_sparse_config_takes_the_defaults_of_the_class(tmp_path):
    """The keys that Gemma 3 4B publishes. Its heads, its two rotary bases and its pattern of windows are left out."""
    written = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6, "sliding_window": 7}
    defaults = {"head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4, "layer_types": None}
    folder = save_model(GEMMA, tmp_path, **written, **defaults)
    text = written | {"vocab_size": 272, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    edit_json(folder / "config.json", "tie_word_embeddings", "dtype", torch_dtype="bfloat16", text_config=text)
    assert largest_error(fused_pipeline(folder, [5]), Oracle(folder)) < TOLERANCE
    assert backends.inspect(folder).manifest.max_context_tokens == 131_072


@pytest.mark.parametrize("kind", KINDS)
def test_the_oracle_of_verify_is_the_wrapper(models, kind):
    assert assert_equals_from_pretrained(*models(kind)).window_tokens == 7


def test_an_adapter_is_served_and_verified_as_peft_computes_it(models, adapted):
    folder, plain = models(GEMMA)
    assert any("vision_tower" in name for name in load_file(adapted.folder / WEIGHTS_FILE))
    assert abs(adapted.logits(A) - plain.logits(A)).max() > 1000 * TOLERANCE
    assert len(backends.inspect(adapted.folder, folder).manifest.adapter.layer_bytes) == 4
    oracles = {"": plain, "all": adapted, "some": adapted}
    assert test_adapters.largest_error(Pipeline(folder, [2]), oracles) < TOLERANCE
    assert_equals_from_pretrained(folder, adapted, adapter=adapted.folder)


def test_an_adapter_with_the_names_of_published_weights_is_the_same(models, adapted, tmp_path):
    folder = shutil.copytree(adapted.folder, tmp_path / "adapter")
    tensors = {
        name.replace("model.language_model.", "language_model.model.").replace("model.vision", "vision"): tensor
        for name, tensor in load_file(adapted.folder / WEIGHTS_FILE).items()
    }
    save_file(tensors, folder / WEIGHTS_FILE)
    base = models(GEMMA)[0]
    assert backends.inspect(folder, base) == backends.inspect(adapted.folder, base)
    assert len(read_adapter(folder).changes) == 12
    assert_equals_from_pretrained(base, adapted, adapter=folder)


def test_a_merged_wrapper_answers_as_its_adapter_does(tmp_path):
    base, target = save_model(MISTRAL, tmp_path / "base", dtype=torch.float32), tmp_path / "merged"
    target.mkdir()
    adapter = PeftOracle(Oracle(base), tmp_path / "adapter")
    files = json.dumps(list(backends.inspect(base).manifest.files)).encode()
    merging.run([str(adapter.folder), str(base), str(target)], files, lambda *_: None)
    assert abs(Oracle(target).logits(A) - adapter.logits(A)).max() < TOLERANCE


@pytest.mark.parametrize(("kind", "rank"), [(GEMMA, 4), (MISTRAL, 4), (GEMMA, 0)])
def test_what_training_writes_has_the_same_loss_in_transformers(tmp_path, kind, rank):
    examples = random_examples([21, 12])
    ring = TrainingRing(save_model(kind, tmp_path / "base", dtype=torch.float32), (2,), rank=rank)
    before = ring.train(examples, 0.02).loss
    result = ring.finish(ring.save(tmp_path / "checkpoint"), tmp_path / "result")
    if rank:
        assert backends.inspect(result, ring.folder).manifest.adapter.layer_bytes
        model = PeftModel.from_pretrained(Oracle(ring.folder).model, result, is_trainable=True).eval()
    else:
        model = Oracle(result).model
    loss, _ = backpropagate(model, examples)
    assert abs(ring.train(examples).loss - loss) < TOLERANCE < abs(before - loss) / 100
