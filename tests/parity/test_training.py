"""Every architecture's loss and gradients, whole and in slices, beside those of transformers and peft."""

import functools

import pytest
import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from baton_worker.reference.architectures import ARCHITECTURES
from baton_worker.training import attention, loading, passes, service
from baton_worker.training import slice as training_slice
from tests.parity.proof import TOLERANCE, Oracle, on_every_device
from tests.parity.tiny import save_model
from tests.parity.training import TrainingRing, backpropagate, largest_share, random_examples

# In slices these make two micro-batches, of which one is packed. The last computes one token more than a window holds.
EXAMPLES = random_examples([37, 2, 21, 9])
in_every_split = pytest.mark.parametrize("cuts", [(), (2,), (1, 3)], ids=["whole", "two_slices", "three_slices"])
FULLY_TRAINED = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {},  # tied, scaled and capped
    "gpt2": {},  # tied, with learned positions and transposed matrices
    "phi": {},  # a head with a bias
    "granitemoe": {},  # stacked experts
    "gpt_oss": {},  # transposed experts, and sinks
    "deepseek_v3": {},  # separate experts, and a router's bias that is not trained
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that tiny models cross the edges of blocks, of chunks of logits, and of a tied matrix's pieces."""
    monkeypatch.setattr(attention, "BLOCK_TOKENS", 16)
    monkeypatch.setattr(passes, "loss_chunk_tokens", lambda vocabulary_size: 20)
    for module in (service, training_slice):
        monkeypatch.setattr(module, "TIED_PIECE_VALUES", 2000)


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A model, a checkpoint after one step (a new adapter's A has no gradient), and what peft makes of that."""

    @functools.cache
    def prepare(model_type):
        scratch = tmp_path_factory.mktemp(model_type)
        ring = TrainingRing(save_model(model_type, scratch / "base"))
        ring.train(EXAMPLES[2:], 0.02)
        adapter = ring.finish(ring.save(scratch / "checkpoint"), scratch / "adapter")
        model = PeftModel.from_pretrained(Oracle(ring.folder).model, adapter, is_trainable=True).eval()
        loss, norm = backpropagate(model, EXAMPLES)
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
        gradients = get_peft_model_state_dict(model, gradients, save_embedding_layers=False)  # "auto" asks the hub
        return ring, scratch / "checkpoint", model, (loss, norm, gradients)

    return prepare


@pytest.fixture(scope="module")
def unfrozen(tmp_path_factory):
    @functools.cache
    def prepare(model_type):
        scratch = tmp_path_factory.mktemp(model_type)
        folder = save_model(model_type, scratch / "base", **FULLY_TRAINED[model_type])
        model = Oracle(folder).model
        loss, norm = backpropagate(model, EXAMPLES)
        # Saving them as weights gives the gradients the names and shapes of the model's file.
        for weight in model.parameters():
            weight.data = weight.grad
        model.save_pretrained(scratch / "gradients")
        gradients = load_file(scratch / "gradients/model.safetensors")
        buffers = {name for name, _ in model.named_buffers()}
        return folder, (loss, norm, {name: each for name, each in gradients.items() if name not in buffers})

    return prepare


def errors(ring, expected):
    loss, norm, gradients = expected
    trained = ring.train(EXAMPLES)
    gradient_error = max(largest_share(ring.gradients(), gradients), abs(trained.gradient_norm / norm - 1))
    return {"loss": abs(trained.loss - loss), "gradients": gradient_error}


def prove(ring, expected, record_property, *, name, way, device):
    found = errors(ring, expected)
    for what, error in found.items():
        measure = {"name": name, "check": f"{way} {what}", "device": device, "error": error, "tolerance": TOLERANCE}
        record_property("error", measure)
    assert all(error < TOLERANCE for error in found.values()), found


@on_every_device
@in_every_split
@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_an_adapter_has_the_loss_and_gradients_that_peft_gives_it(adapted, model_type, cuts, device, record_property):
    ring, checkpoint, _, expected = adapted(model_type)
    if cuts or device != "cpu":
        ring = TrainingRing(ring.folder, cuts, device)
    ring.restore(checkpoint)
    prove(ring, expected, record_property, name=model_type, way="LoRA", device=device)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_an_adapter_changes_every_linear_module_but_the_head_and_a_gate(adapted, model_type):
    _, _, model, (_, _, gradients) = adapted(model_type)
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    plain = {name.rpartition(".")[2] for name in linear if ".lora_" not in name} - {"base_layer"}
    assert plain <= {"lm_head", "shared_expert_gate"}
    assert all(each.any() for each in gradients.values())


@on_every_device
@in_every_split
@pytest.mark.parametrize("model_type", FULLY_TRAINED)
def test_all_weights_have_the_gradients_that_transformers_gives(unfrozen, model_type, cuts, device, record_property):
    folder, expected = unfrozen(model_type)
    ring = TrainingRing(folder, cuts, device, rank=0)
    prove(ring, expected, record_property, name=model_type, way="full training", device=device)


@pytest.mark.parametrize("graph_bytes", [0, 100_000])
def test_layers_that_are_computed_again_give_the_same_gradients(unfrozen, monkeypatch, graph_bytes):
    folder, expected = unfrozen("granitemoe")
    monkeypatch.setattr(loading, "graph_bytes_per_layer", lambda *_: graph_bytes)
    assert max(errors(TrainingRing(folder, (3,), rank=0), expected).values()) < TOLERANCE


def test_parity_fails_if_packed_examples_see_each_other(adapted, monkeypatch):
    ring, checkpoint, _, expected = adapted("llama")
    run_layer = passes.Passes._run_layer
    monkeypatch.setattr(
        passes.Passes, "_run_layer", lambda self, index, lengths, *rest: run_layer(self, index, [sum(lengths)], *rest)
    )
    ring.restore(checkpoint)
    assert min(errors(ring, expected).values()) > 100 * TOLERANCE


def test_parity_fails_if_a_tied_head_keeps_its_gradient_to_itself(unfrozen):
    folder, expected = unfrozen("llama")
    ring = TrainingRing(folder, (2,), rank=0)
    ring.learners[0].tied_values = 0
    assert errors(ring, expected)["gradients"] > 100 * TOLERANCE
