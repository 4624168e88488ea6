"""Checks a Train, cuts it into micro-batches, and decides how many of them are in flight."""

import math
from collections.abc import Sequence

from baton_contract.training import MICRO_BATCH_TOKENS, tokens_in_flight
from baton_contract.worker_pb2 import Example, Train
from baton_worker.engine.refusal import Refused

# A ring idles while a step's first micro-batch goes out and its last comes back, so each lane gets several.
_BATCHES_PER_LANE = 4
# With fewer tokens, a product takes about as long as reading its weight.
_LEAST_TOKENS = 48


def check(train: Train, context_tokens: int, vocabulary_size: int) -> None:
    if not 0 <= train.learning_rate < math.inf:
        raise Refused(f"The learning rate is {train.learning_rate}, and must be a number from 0 up.", param="train")
    for number, example in enumerate(train.examples, 1):
        if fault := _fault(example, context_tokens, vocabulary_size):
            raise Refused(f"Example {number} of the step {fault}.", param="train")
    if train.examples and not counted_tokens(train.examples):
        raise Refused("No token of the step counts towards the loss.", param="train")


def _fault(example: Example, context_tokens: int, vocabulary_size: int) -> str | None:
    if len(example.tokens) > context_tokens:
        return f"has {len(example.tokens)} tokens, but memory was planned for {context_tokens}"
    if len(example.counted) != len(example.tokens) or max(example.counted, default=0) > 1:
        return "does not have a 0 or a 1 for each token, to say whether it counts"
    if example.counted.startswith(b"\1"):
        return "counts its first token, which nothing predicts"
    if (largest := max(example.tokens, default=0)) >= vocabulary_size:
        return f"has the token {largest}, but the model has only {vocabulary_size}"
    return None


def counted_tokens(examples: Sequence[Example]) -> int:
    return sum(example.counted.count(1) for example in examples)


def input_tokens(example: Example) -> int:
    """How many tokens are computed: those before the last that counts, since no later one changes the loss."""
    return max(0, example.counted.rfind(1))


def batch_tokens(examples: Sequence[Example]) -> int:
    return sum(map(input_tokens, examples))


def micro_batches(examples: Sequence[Example], lanes: int) -> list[list[Example]]:
    """The smallest go first and last, when only one slice has work."""
    limit = MICRO_BATCH_TOKENS
    if lanes > 1:
        limit = min(limit, max(_LEAST_TOKENS, batch_tokens(examples) // (_BATCHES_PER_LANE * lanes)))
    batches: list[list[Example]] = []
    # The longest that is left starts a batch, and the shortest fill it.
    left = sorted(filter(input_tokens, examples), key=input_tokens)
    shortest = 0
    while shortest < len(left):
        batches.append([left.pop()])
        room = limit - input_tokens(batches[-1][0])
        while shortest < len(left) and (room := room - input_tokens(left[shortest])) >= 0:
            batches[-1].append(left[shortest])
            shortest += 1
    batches.sort(key=batch_tokens)
    return batches[::2] + batches[1::2][::-1]


def may_start(tokens: int, flying: Sequence[int], lanes: int, context_tokens: int) -> bool:
    """`flying` has the tokens of each micro-batch in flight. One more than the lanes evens out their lengths."""
    most = lanes + 1 if lanes > 1 else 1
    return len(flying) < most and sum(flying) + tokens <= tokens_in_flight(context_tokens)
