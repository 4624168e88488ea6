import asyncio
import math

import pytest
import torch

from baton_contract import worker_pb2 as pb
from tests.parity.proof import Oracle
from tests.parity.training import TrainingRing, backpropagate, random_examples

EXAMPLES = random_examples([30, 9, 17])
MANY = random_examples([50] * 12)
in_both_ways = pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full"])


def same(before, after):
    return all(torch.equal(before[name], after[name]) for name in before)


def test_full_training_in_slices_follows_torchs_adamw_and_keeps_the_head_tied(base):
    ring, model = TrainingRing(base, (1, 2), rank=0), Oracle(base).model
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(5):
        examples = EXAMPLES[step % 2 :]
        trained, (loss, norm) = ring.train(examples, 3e-3), backpropagate(model, examples)
        optimiser.step()
        assert norm > 1, "nothing was clipped"
        assert (trained.loss, trained.gradient_norm) == pytest.approx((loss, norm), rel=1e-4)
        assert trained.counted_tokens == sum(sum(example.counted) for example in examples)
    embedding, head = (each.weight for each in ring.trainables if each.name == "model.embed_tokens.weight")
    assert embedding is not head
    assert torch.equal(embedding, head)


def test_first_weights_depend_on_the_seed_and_not_on_the_split(base):
    whole = TrainingRing(base).weights()
    assert same(whole, TrainingRing(base, (1, 2)).weights())
    others = TrainingRing(base, seed=8).weights()
    drawn = [each[name][0, 0].item() for each in (whole, others) for name in each if ".lora_A." in name]
    assert len(set(drawn)) == len(drawn) == 2 * 3 * 7


def test_an_adapters_base_stays_as_stored_and_frozen(base):
    ring = TrainingRing(base)
    ring.train(EXAMPLES, 0.01)
    model = ring.learners[0]._passes._model
    places = [*model.embedding_places, *model.layer_places[1], *model.head_places]
    weights = [getattr(place.module, place.attribute) for place in places]
    assert not any(each.requires_grad or each.grad is not None for each in weights)
    assert {each.dtype for each in weights if each.dim() > 1} == {torch.bfloat16}


def test_a_step_with_no_examples_goes_round_the_ring_and_changes_nothing(base):
    ring, senders = TrainingRing(base, (1, 2)), []
    before, ring.on_frame = ring.weights(), lambda sender, step: senders.append(sender)
    assert ring.train([], 0.1) == pb.Trained()
    assert senders == [0, 1, 2]
    assert same(before, ring.weights())


@in_both_ways
def test_evaluating_gives_the_loss_of_a_step_and_changes_nothing(base, rank):
    ring = TrainingRing(base, (1, 2), rank=rank)
    before, evaluated = ring.weights(), ring.train(EXAMPLES, 0.1, evaluate=True)
    assert same(before, ring.weights())
    assert evaluated.loss == pytest.approx(ring.train(EXAMPLES, 0.1).loss, abs=1e-6)
    assert not any(torch.equal(before[name], each) for name, each in ring.weights().items())


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_number_that_is_not_finite_changes_no_weight_on_any_slice(base, fault):
    ring = TrainingRing(base, (1, 2), rank=0)
    before, module = ring.weights(), ring.learners[1]._passes._model.layers[1].mlp.up_proj
    if fault == "loss":
        hook = module.register_forward_hook(lambda module, inputs, output: output * math.nan)
    else:
        hook = module.weight.register_hook(lambda gradient: gradient * math.inf)
    trained = ring.train(EXAMPLES, 0.1)
    assert not math.isfinite(trained.gradient_norm)
    assert math.isfinite(trained.loss) == (fault == "gradient")
    assert same(before, ring.weights())
    hook.remove()
    assert ring.train(EXAMPLES) == TrainingRing(base, (1, 2), rank=0).train(EXAMPLES)


def test_every_lane_has_a_micro_batch_and_only_one_more_is_in_flight(base):
    ring, flying = TrainingRing(base, (1, 2)), []
    ring.on_frame = lambda sender, step: flying.append(len(ring.learners[0]._passes._tapes))
    ticks = ring.progress.ticks
    ring.train(MANY)
    assert max(flying) == 4
    assert ring.progress.ticks - ticks > 2 * len(MANY) * ring.layer_count


def test_a_step_whose_client_leaves_stops_early_and_the_next_is_undisturbed(base):
    ring, batches = TrainingRing(base, (1, 2)), []

    async def scene():
        def leave(sender, step):
            if sender == 0 and step.HasField("micro_batch"):
                batches.append(step)
                abandoned.cancel()

        ring.on_frame, abandoned = leave, asyncio.create_task(ring.ask(MANY, 0.1))
        await asyncio.wait([abandoned])
        return (await ring.ask(EXAMPLES)).response.trained

    assert ring.play(scene) == TrainingRing(base, (1, 2)).train(EXAMPLES)
    assert len(batches) < len(MANY) / 2


def test_a_restore_that_overtakes_an_update_is_not_undone_by_it(base):
    ring = TrainingRing(base, (2,), rank=0)
    ring.on_frame = lambda sender, step: step.HasField("update") and not sender and ring.learners[1].restore(None)
    ring.train(EXAMPLES, 0.1)
    ring.learners[0].restore(None)
    ring.on_frame = lambda sender, step: None
    assert ring.train(EXAMPLES) == TrainingRing(base, (2,), rank=0).train(EXAMPLES)


def test_an_epoch_that_ends_interrupts_its_step_and_the_next_starts_clean(base):
    ring = TrainingRing(base, (1, 2))

    async def scene():
        ring.on_frame = lambda sender, step: step.HasField("gradient") and ring.epochs[0].cancel()
        with pytest.raises(ConnectionError):
            await ring.ask(MANY, 0.1)
        with pytest.raises(ConnectionError):
            await ring.ask(MANY, 0.1)

    ring.play(scene)
    ring.on_frame = lambda sender, step: None
    assert ring.train(EXAMPLES) == TrainingRing(base, (1, 2)).train(EXAMPLES)


def test_slices_at_different_steps_fail_a_step_and_do_not_take_it(base):
    ring = TrainingRing(base, (1, 2))
    ring.train(EXAMPLES, 0.1)
    ring.learners[1].restore(None)
    before = ring.weights()
    assert "different steps (1, 0, 1)" in ring.play(lambda: ring.ask(EXAMPLES, 0.1)).failure
    assert same(before, ring.weights())


def test_a_faulty_step_or_a_request_for_text_is_refused(base):
    ring, events = TrainingRing(base, context_tokens=20), asyncio.Queue()
    assert "has 30 tokens" in ring.play(lambda: ring.ask(EXAMPLES)).refusal.message
    asyncio.run(ring.services[0].answer(pb.GenerateRequest(text="Hello"), events.put))
    assert "being trained" in events.get_nowait().refusal.message
