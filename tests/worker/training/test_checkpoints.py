import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from baton_contract.training import FULL_LEARNING_RATE, checkpoint_files
from baton_worker.engine.backend import ModelError
from baton_worker.training import layout
from tests.parity.proof import Oracle
from tests.parity.tiny import save_model, save_tokenizer
from tests.parity.training import TrainingRing, largest_share, padded, random_examples

EXAMPLES = random_examples([30, 9, 17])
FILES = checkpoint_files(range(3), 3)


@pytest.mark.parametrize(("before", "after"), [((), (1, 2)), ((2,), ())], ids=["into_slices", "into_one"])
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_another_split_resumes_to_the_weights_of_an_undisturbed_run(base, tmp_path, rank, before, after):
    undisturbed, resumed = (TrainingRing(base, cuts, rank=rank) for cuts in (before, after))
    for _ in range(2):
        undisturbed.train(EXAMPLES, 0.01)
    resumed.restore(undisturbed.save(tmp_path / "checkpoint"))
    assert sorted(path.name for path in (tmp_path / "checkpoint").iterdir()) == FILES
    for examples in (EXAMPLES[1:], EXAMPLES):
        assert resumed.train(examples, 0.01).loss == pytest.approx(undisturbed.train(examples, 0.01).loss, abs=1e-5)
    assert largest_share(resumed.weights(), undisturbed.weights()) < 1e-4


@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])
def test_restoring_nothing_returns_to_the_start(base, rank):
    ring = TrainingRing(base, (1,), rank=rank)
    first = [ring.train(EXAMPLES, 0.01) for _ in range(2)]
    ring.restore(None)
    assert [ring.train(EXAMPLES, 0.01) for _ in range(2)] == first


def lose_a_file(ring, folder, monkeypatch):
    (folder / FILES[2]).unlink()


def cut_a_file(ring, folder, monkeypatch):
    (folder / FILES[2]).write_bytes((folder / FILES[2]).read_bytes()[:-4])


def mix_in_a_later_step(ring, folder, monkeypatch):
    shutil.copy(ring.save(folder / "later") / FILES[2], folder)


def swap_layers(ring, folder, monkeypatch):
    shutil.copy(folder / FILES[1], folder / FILES[2])


def change_the_seed(ring, folder, monkeypatch):
    TrainingRing(ring.folder, seed=8).learners[0].save(folder)


def change_the_format(ring, folder, monkeypatch):
    monkeypatch.setattr(layout, "FORMAT", 2)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lose_a_file, f"has no {FILES[2]}"),
        (cut_a_file, f"{FILES[2]} is damaged"),
        (mix_in_a_later_step, "not all of one checkpoint"),
        (swap_layers, "of another model"),
        (change_the_seed, "of another training, with the rank 4 and the seed 8"),
        (change_the_format, "has the format 1, and this release reads 2"),
    ],
)
def test_a_faulty_checkpoint_is_refused_before_any_weight_changes(base, tmp_path, monkeypatch, damage, words):
    ring = TrainingRing(base)
    folder = ring.save(tmp_path / "checkpoint")
    ring.train(EXAMPLES[1:2], 0.01)
    before = ring.weights()
    damage(ring, folder, monkeypatch)
    with pytest.raises(ModelError, match=words):
        ring.restore(folder)
    assert largest_share(ring.weights(), before) == 0


def test_a_full_disk_is_named_and_training_can_go_on(base, tmp_path):
    ring = TrainingRing(base)
    (tmp_path / FILES[1]).symlink_to("/dev/full")
    with pytest.raises(ModelError, match=f"{FILES[1]} cannot be written: .*No space left"):
        ring.learners[0].save(tmp_path)
    assert ring.train(EXAMPLES).loss > 0


def test_a_finished_adapter_holds_no_optimiser_and_has_the_same_loss_in_peft(base, tmp_path):
    ring = TrainingRing(base, (1,))
    untrained = ring.train(EXAMPLES, 0.02).loss
    adapter = ring.finish(ring.save(tmp_path / "checkpoint"), tmp_path / "adapter")
    assert largest_share(load_file(adapter / "adapter_model.safetensors"), ring.weights()) == 0
    loss = PeftModel.from_pretrained(Oracle(base).model, adapter)(**padded(EXAMPLES)).loss.item()
    assert ring.train(EXAMPLES, evaluate=True).loss == pytest.approx(loss, abs=1e-5)
    assert loss < untrained - 0.1


@pytest.mark.parametrize("model_type", ["gpt2", "granitemoe"])
def test_a_finished_model_is_its_base_in_shards_with_the_trained_weights(tmp_path, monkeypatch, model_type):
    monkeypatch.setattr(layout, "CHUNK_BYTES", 4096)
    folder = save_model(model_type, tmp_path / "base", num_hidden_layers=2)
    model = Oracle(folder).model.bfloat16()
    model.save_pretrained(tmp_path / "shards", max_shard_size="40KB")
    save_tokenizer(tmp_path / "shards")
    ring = TrainingRing(tmp_path / "shards", (1,), rank=0)
    untrained = ring.train(EXAMPLES, 0.003).loss
    output = ring.finish(ring.save(tmp_path / "checkpoint"), tmp_path / "model")
    sizes = [{path.name: path.stat().st_size for path in each.iterdir()} for each in (ring.folder, output)]
    assert sizes[0] == sizes[1]
    written = {name: each for path in output.glob("*-of-*") for name, each in load_file(path).items()}
    widened = {name: each.float() for name, each in written.items()}
    torch.testing.assert_close(widened, ring.weights(), rtol=torch.finfo(torch.bfloat16).eps, atol=0)
    assert Oracle(output).model(**padded(EXAMPLES)).loss < untrained - 0.1


def test_a_finished_model_keeps_what_was_learnt_in_steps_too_small_for_the_bases_type(base, tmp_path):
    ring = TrainingRing(base, rank=0)
    untrained = ring.train(EXAMPLES, FULL_LEARNING_RATE).loss
    learnt = untrained - ring.train(EXAMPLES, evaluate=True).loss
    output = ring.finish(ring.save(tmp_path / "checkpoint"), tmp_path / "model")
    assert untrained - Oracle(output).model(**padded(EXAMPLES)).loss.item() == pytest.approx(learnt, rel=0.2)


def test_a_weight_that_outgrew_the_bases_type_is_refused(tmp_path):
    ring = TrainingRing(save_model("llama", tmp_path / "base", dtype=torch.float16, num_hidden_layers=1), rank=0)
    ring.train(EXAMPLES, 1e5)
    with pytest.raises(ModelError, match="a value that F16 cannot hold"):
        ring.finish(ring.save(tmp_path / "checkpoint"), tmp_path / "model")
