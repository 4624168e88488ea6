"""What the `compare` job is asked, and what it answers. Each travels as the JSON of `dataclasses.asdict`."""

import enum
from dataclasses import dataclass


class Arithmetic(enum.StrEnum):
    """What limits how closely two right computations of a model agree."""

    FLOAT32 = "float32"
    HALF = "16-bit"
    QUANTISED = "quantised"


@dataclass(frozen=True)
class Question:
    format: int
    prompts: list[list[int]]
    answers: list[list[int]]  # One for each prompt, and none empty.
    top_count: int
    context_tokens: int  # The deployment's, on which some models' rotary frequencies depend.
    threads: int
    quantised_cache: bool = False  # The deployment's.


@dataclass(frozen=True)
class Scores:
    oracle: str  # What computed them, for the operator.
    arithmetic: Arithmetic
    has_experts: bool
    window_tokens: int | None
    # For each token of each answer: its own logprob, and then the `top_count` largest, in falling order.
    logprobs: list[list[list[float]]]
    # If weights or cache are quantised: the same with other rounding, which shows how far rounding alone moves it.
    rounded_otherwise: list[list[list[float]]] | None = None
