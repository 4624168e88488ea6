"""The defaults, and what each step trains on and how fast. Pure, so a resumed job takes the very same steps."""

import itertools
import math
from array import array
from collections.abc import Sequence
from random import Random

from baton_agent.training.record import JobError, Options, Recipe
from baton_contract.training import default_learning_rate
from baton_contract.worker_pb2 import Training

DEFAULT_RANK = 16
# With fewer examples than this, each is needed to teach, and a share of them would measure only noise.
_VALIDATES_FROM, _VALIDATION_SHARE, _MOST_HELD_OUT = 200, 0.05, 500
# A small file is gone through more often, until it has given this many steps.
_LEAST_STEPS, _MOST_EPOCHS = 80, 20
_WARM_UP_SHARE, _MOST_WARM_UP_STEPS = 0.1, 100
_FINAL_RATE_SHARE = 0.1
_MOST_EVALUATIONS = 20
# Measuring a token takes about a third of the time of training on it, so validation adds up to a tenth.
_VALIDATED_TOKEN_SHARE = 0.3
MOST_POINTS = 2_000

# A checkpoint is due when the work since the last took this many times as long as a checkpoint does.
_WORK_PER_CHECKPOINT = 25
_GUESSED_BYTES_PER_S, _GUESSED_DELAY_S = 50e6, 0.1


def rank_of(options: Options) -> int:
    return 0 if options.full else options.rank or DEFAULT_RANK


def make_recipe(options: Options, tokens: Sequence[int], validation_tokens: Sequence[int]) -> Recipe:
    """The lists have the length of each example, in the training file and in the validation file if there is one."""
    held_out = 0 if validation_tokens else _held_out(len(tokens), options.validation_share)
    trained, validating = split(len(tokens), held_out, options.seed)
    count, rank = len(trained), rank_of(options)
    batch_size = min(count, options.batch_size or (4 if count < 200 else 8 if count < 10_000 else 16))
    usual_epochs = 3 if count < 10_000 else 1
    epochs = options.epochs or min(_MOST_EPOCHS, max(usual_epochs, math.ceil(_LEAST_STEPS * batch_size / count)))
    trained_tokens = epochs * sum(tokens[number] for number in trained)
    measured_tokens = sum(validation_tokens) + sum(tokens[number] for number in validating)
    affordable = int(_VALIDATED_TOKEN_SHARE * trained_tokens / measured_tokens) if measured_tokens else 0
    rate = options.learning_rate or default_learning_rate(Training(rank=rank))
    return Recipe(
        examples=count,
        held_out=held_out,
        epochs=epochs,
        batch_size=batch_size,
        learning_rate=rate * options.learning_rate_multiplier,
        rank=rank,
        seed=options.seed,
        longest_tokens=max(itertools.chain(tokens, validation_tokens)),
        trained_tokens=trained_tokens,
        evaluations=max(1, min(_MOST_EVALUATIONS, affordable)) if measured_tokens else 0,
    )


def _held_out(count: int, share: float | None) -> int:
    if share is None:
        return min(_MOST_HELD_OUT, round(_VALIDATION_SHARE * count)) if count >= _VALIDATES_FROM else 0
    if share and count < 2:
        raise JobError(
            "invalid_training_file",
            "The data has one example, so none can be held out. Add examples, or leave out --validation.",
        )
    return max(1, round(share * count)) if share else 0


def split(count: int, held_out: int, seed: int) -> tuple[Sequence[int], Sequence[int]]:
    """The numbers of a file's examples that train, and of those that validate."""
    numbers = _shuffled(range(count), f"{seed} split") if held_out else range(count)
    return numbers[held_out:], numbers[:held_out]


def epoch_order(numbers: Sequence[int], seed: int, epoch: int) -> Sequence[int]:
    return _shuffled(numbers, f"{seed} epoch {epoch}")


def _shuffled(numbers: Sequence[int], seed: str) -> Sequence[int]:
    """Python promises the same `random()` in every release, and does not promise the same `shuffle()`.

    Sorting by random keys would be one long call, during which no other thread of the node runs.
    """
    draw, order = Random(seed).random, array("I", numbers)
    for last in range(len(order) - 1, 0, -1):
        other = int(draw() * (last + 1))
        order[last], order[other] = order[other], order[last]
    return order


def batch_place(recipe: Recipe, step: int) -> tuple[int, slice]:
    """A step's epoch, and its part of that epoch's order. Steps count from 1."""
    epoch, batch = divmod(step - 1, recipe.epoch_steps)
    return epoch, slice(batch * recipe.batch_size, (batch + 1) * recipe.batch_size)


def learning_rate(recipe: Recipe, step: int) -> float:
    """It rises in a line to its peak, and falls along a cosine to a tenth of that."""
    warm_steps = min(_MOST_WARM_UP_STEPS, math.ceil(_WARM_UP_SHARE * recipe.steps))
    if step <= warm_steps:
        return recipe.learning_rate * step / warm_steps
    fallen = (1 - math.cos(math.pi * (step - warm_steps) / (recipe.steps - warm_steps))) / 2
    return recipe.learning_rate * (1 - (1 - _FINAL_RATE_SHARE) * fallen)


def is_evaluated(recipe: Recipe, step: int) -> bool:
    return _is_among(recipe.evaluations, step, recipe.steps)


def is_plotted(recipe: Recipe, step: int) -> bool:
    return step == 1 or _is_among(MOST_POINTS, step, recipe.steps) or is_evaluated(recipe, step)


def _is_among(count: int, step: int, steps: int) -> bool:
    """Whether it is one of `count` evenly spread steps, which end with the last."""
    return step * count // steps > (step - 1) * count // steps


def guessed_checkpoint_s(size_bytes: int) -> float:
    """Until one has been measured."""
    return _GUESSED_DELAY_S + size_bytes / _GUESSED_BYTES_PER_S


def is_checkpoint_due(worked_s: float, cost_s: float, setbacks: int) -> bool:
    """Each interruption since the last checkpoint brings the next much closer, so a shaky cluster still advances."""
    return bool(worked_s >= cost_s * _WORK_PER_CHECKPOINT / 3**setbacks)
