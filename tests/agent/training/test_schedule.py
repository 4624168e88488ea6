"""The defaults, and the order and the pace of the steps."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_agent.training import schedule
from baton_agent.training.record import JobError, Options
from baton_contract.training import FULL_LEARNING_RATE, LORA_LEARNING_RATE


def recipe(count, validation=(), **options):
    return schedule.make_recipe(Options(**options), [10] * count, validation)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(2, 90), st.integers(1, 20), st.sampled_from([0, 0.01, 0.3, 0.5]), st.integers(0, 2**63 - 1))
def test_every_example_either_validates_or_trains_once_in_each_epoch(count, batch_size, share, seed):
    made = recipe(count, batch_size=batch_size, validation_share=share, seed=seed, epochs=2)
    trained, validating = schedule.split(count, made.held_out, seed)
    assert sorted([*trained, *validating]) == list(range(count))
    assert bool(validating) == bool(share) == bool(made.evaluations)
    seen = [[], []]
    for step in range(1, made.steps + 1):
        epoch, place = schedule.batch_place(made, step)
        batch = schedule.epoch_order(trained, seed, epoch)[place]
        assert 1 <= len(batch) <= batch_size
        seen[epoch] += batch
    assert [sorted(each) for each in seen] == [sorted(trained)] * 2
    assert made.trained_tokens == 20 * len(trained)


def test_the_order_follows_the_seed_and_the_epoch_and_stays_as_stored_jobs_know_it():
    assert list(schedule.epoch_order(range(8), 0, 0)) == [1, 7, 5, 4, 3, 0, 2, 6]
    orders = {tuple(schedule.epoch_order(range(20), seed, epoch)) for seed in range(3) for epoch in range(3)}
    assert len(orders) == 9


@pytest.mark.parametrize("steps", [1, 2, 3, 10, 81, 5000])
def test_the_rate_rises_to_its_peak_and_then_falls_but_never_to_zero(steps):
    made = recipe(steps, batch_size=1, epochs=1, learning_rate=0.5, validation_share=0)
    rates = [schedule.learning_rate(made, step) for step in range(1, steps + 1)]
    peak = rates.index(0.5)
    assert peak < min(100, steps / 10)
    assert all(a < b for a, b in itertools.pairwise([0, *rates[: peak + 1]]))
    assert all(a > b for a, b in itertools.pairwise(rates[peak:]))
    assert rates[-1] == pytest.approx(0.05 if steps > 1 else 0.5)


def test_a_small_file_is_all_trained_on_and_often_and_a_large_one_once():
    chosen = {count: recipe(count) for count in (1, 36, 1000, 50_000)}
    assert {count: (each.held_out, each.batch_size, each.epochs) for count, each in chosen.items()} == {
        1: (0, 1, 20),
        36: (0, 4, 9),
        1000: (50, 8, 3),
        50_000: (500, 16, 1),
    }
    assert recipe(9, learning_rate_multiplier=2).learning_rate == 2 * LORA_LEARNING_RATE
    assert (recipe(9, full=True).rank, recipe(9, full=True).learning_rate) == (0, FULL_LEARNING_RATE)


def test_a_validation_file_takes_no_training_example_and_counts_towards_the_longest():
    made = recipe(1000, [5, 99])
    assert (made.examples, made.held_out, made.longest_tokens) == (1000, 0, 99)
    with pytest.raises(JobError, match="one example"):
        recipe(1, validation_share=0.1)


@pytest.mark.parametrize(("validating", "evaluations"), [(10, 20), (1000, 6), (90_000, 1)])
def test_validation_costs_little_and_ends_the_curve_whose_length_is_bounded(validating, evaluations):
    made = recipe(10_000, [10] * validating, batch_size=1, epochs=2)
    steps = range(1, made.steps + 1)
    evaluated = [step for step in steps if schedule.is_evaluated(made, step)]
    plotted = {step for step in steps if schedule.is_plotted(made, step)}
    assert (len(evaluated), evaluated[-1]) == (evaluations, made.steps)
    assert {1, *evaluated} <= plotted
    assert schedule.MOST_POINTS <= len(plotted) <= schedule.MOST_POINTS + evaluations + 1


def test_checkpoints_take_a_few_per_cent_of_the_time_and_come_sooner_after_interruptions():
    assert [schedule.is_checkpoint_due(worked_s, 2.0, 0) for worked_s in (40, 60)] == [False, True]
    assert schedule.is_checkpoint_due(20, 2.0, 1)
