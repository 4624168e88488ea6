import random

from baton_worker.embedding.embedder import PASS_INPUTS, PASS_TOKENS
from baton_worker.embedding.passes import Passes


def test_every_input_runs_once_in_sorted_passes_within_the_limits():
    for seed in range(50):
        chance, passes, lengths, seen = random.Random(seed), Passes(), {}, []
        for request in range(8):
            lengths[request] = chance.choices(range(1, chance.choice([4, 60, 900])), k=chance.randint(1, 150))
            passes.add(request, lengths[request])
            seen.append(passes.next_pass())
        seen += iter(passes.next_pass, [])
        for taken in seen:
            sizes = [lengths[request][index] for request, index in taken]
            assert sizes == sorted(sizes)
            assert len(sizes) == 1 or (sum(sizes) <= PASS_TOKENS and len(sizes) <= PASS_INPUTS)
        everything = [(request, index) for request in lengths for index in range(len(lengths[request]))]
        assert sorted(each for taken in seen for each in taken) == everything


def test_a_small_request_is_not_behind_the_whole_of_a_large_one():
    passes = Passes()
    passes.add("large", [200] * 2000)
    passes.next_pass()
    passes.add("small", [9, 9])
    assert {("small", 0), ("small", 1)} <= set(passes.next_pass())


def test_short_inputs_do_not_starve_a_long_one():
    passes = Passes()
    passes.add("short", [5] * 2000)
    passes.add("long", [4 * PASS_TOKENS])
    passes.next_pass()
    assert passes.next_pass() == [("long", 0)]


def test_a_request_that_left_takes_no_more_room():
    passes = Passes()
    passes.add("gone", [100] * 50)
    passes.next_pass()
    passes.remove("gone")
    assert passes.next_pass() == []
