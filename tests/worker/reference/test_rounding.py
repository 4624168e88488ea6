import math

import pytest
import torch

from baton_worker.reference.rounding import Rounder
from baton_worker.reference.weights import DTYPES

VALUES = torch.randn(4096, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("steps", [0.125, -0.25, 0.875])
def test_a_change_of_less_than_a_step_is_kept_on_average(dtype, steps):
    step = torch.finfo(dtype).eps
    for start in (1.5, -1.5):
        moved = (Rounder().round(torch.full((100, 200), start + steps * step), dtype).double() - start) / step
        assert moved.unique().tolist() == [math.floor(steps), math.ceil(steps)]
        assert moved.mean().item() == pytest.approx(steps, abs=0.01)


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_a_value_that_the_type_holds_is_not_changed(dtype):
    edges = torch.tensor([0, torch.finfo(dtype).max, torch.finfo(dtype).tiny / 4, math.inf])
    held = torch.cat([VALUES, edges, -edges]).to(dtype)
    assert torch.equal(Rounder().round(held.float(), dtype), held)


def test_no_nan_becomes_a_number():
    nans = torch.tensor([0x7FFFFFFF, 0x7F800001, -1] * 10, dtype=torch.int32).view(torch.float32)
    assert Rounder().round(nans, torch.bfloat16).isnan().all()


def test_rounding_again_from_the_start_gives_the_same_weights():
    assert torch.equal(*(Rounder().round(VALUES, torch.bfloat16) for _ in range(2)))
