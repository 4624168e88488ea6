import random
from collections import deque

import pytest
import torch

from baton_worker.training.shelf import Shelf

WEIGHT = torch.randn(16, 16, generator=torch.Generator().manual_seed(0))


def layer(x):
    """It saves a weight, its input, two views of one result, and integers."""
    left, right = (x @ WEIGHT).chunk(2, dim=1)
    return (left * right).max(dim=1).values[:, None] * x


@pytest.mark.parametrize("seed", range(5))
def test_graphs_that_come_and_go_never_overwrite_each_other(seed):
    chance, shelf, flying, outcomes = random.Random(seed), Shelf(8000, [WEIGHT], torch.device("cpu")), deque(), []
    torch.manual_seed(seed)
    for _ in range(150):
        if flying and chance.random() < 0.4:
            x, y = flying.popleft()
            assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (y, layer(x))))
            shelf.release(1)
            continue
        x = torch.randn(chance.randint(1, 40), 16, requires_grad=True)
        y, shelved = shelf.run(layer, x)
        assert shelved or flying, "an empty shelf has room for any of these"
        flying.extend([(x, y)] * shelved)
        outcomes.append(shelved)
    assert 20 < sum(outcomes) < len(outcomes)


def test_what_is_shelved_lies_in_the_block_and_a_weight_is_not_copied():
    shelf = Shelf(8000, [WEIGHT], torch.device("cpu"))
    y, _ = shelf.run(lambda x: x.exp() @ WEIGHT, torch.ones(4, 16, requires_grad=True))
    assert y.grad_fn._saved_mat2.data_ptr() == WEIGHT.data_ptr()
    assert y.grad_fn.next_functions[0][0]._saved_result.data_ptr() == shelf._block.data_ptr()
