"""A sequence forked from another's cache gives the logits that it would have given alone."""

import pytest

from tests.parity.proof import TOLERANCE, A, Oracle, Pipeline, largest_error, on_every_device, random_tokens
from tests.parity.tiny import save_model


@pytest.fixture(scope="module", params=["gemma3_text", "deepseek_v3"])
def model(request, tmp_path_factory):
    """Sliding layers beside full ones, and keys of another width than the values."""
    folder = save_model(request.param, tmp_path_factory.mktemp(request.param))
    return folder, Oracle(folder)


def fork(pipeline, source, sequence, tokens):
    for each in pipeline.slices:
        each.fork(source, sequence, tokens)


def branch(text, tokens, seed):
    return text[:tokens] + random_tokens(48 - tokens, seed)


@on_every_device
@pytest.mark.parametrize("source_freed", [False, True], ids=["beside_its_source", "source_freed"])
def test_a_fork_at_any_length_goes_its_own_way(model, source_freed, device):
    folder, oracle = model
    pipeline = Pipeline(folder, [1, 3], device, pages=6)
    for tokens in (1, 15, 16, 17, 31, 32, 33, 40):
        text = branch(A, tokens, seed=50)
        largest_error(pipeline, oracle, [([1, 2, 3], [(1, A, 0, 40, 0)])])
        fork(pipeline, 1, 2, tokens)
        # A newcomer overwrites whatever pages the source gave back.
        other = ([1], [(3, random_tokens(48, 51), 0, 48, 1)]) if source_freed else ([], [(1, A, 40, 44, 4)])
        steps = [other, ([], [(2, text, tokens, 47, 47 - tokens)]), ([], [(2, text, 47, 48, 1)])]
        steps += [] if source_freed else [([], [(1, A, 44, 48, 4)])]
        assert largest_error(pipeline, oracle, steps) < TOLERANCE


@on_every_device
def test_forks_of_forks_rewind_over_rejected_guesses(model, device):
    folder, oracle = model
    pipeline = Pipeline(folder, [2], device, pages=7)
    second = branch(A, 19, seed=52)
    third = branch(second, 33, seed=53)
    guessed = [(1, branch(A, 21, seed=54), 20, 36, 16), (2, branch(second, 20, seed=55), 19, 44, 25)]
    errors = [largest_error(pipeline, oracle, [([], [(1, A, 0, 20, 1)])])]
    fork(pipeline, 1, 2, 19)
    errors += [largest_error(pipeline, oracle, [([], guessed), ([], [(1, A, 21, 23, 2), (2, second, 20, 35, 15)])])]
    fork(pipeline, 2, 3, 33)
    rewound = [(1, A, 16, 48, 32), (2, second, 32, 36, 4), (3, third, 33, 34, 1)]
    errors += [largest_error(pipeline, oracle, [([], rewound), ([1, 2], [(3, third, 32, 48, 16)])])]
    assert max(errors) < TOLERANCE
