"""The `prepare` job, which checks a file of training data and tokenises it for one model.

Its request is a `Preparation` as JSON, and its result is a `Prepared` as JSON. A fault in the data is its refusal.
"""

from dataclasses import dataclass

MAX_DATA_BYTES = 2_000_000_000
# The longest example that is trained on unless the operator says otherwise, or the model's context is shorter.
DEFAULT_MAX_TOKENS = 4096


@dataclass(frozen=True)
class Preparation:
    model: str  # a folder that holds at least the first layer's part of the model
    data: str
    name: str  # what messages call the data
    output: str  # is written with one serialised `Example` after another
    max_tokens: int


@dataclass(frozen=True)
class Prepared:
    """The lists have an entry for each example, in the order of the data."""

    form: str  # in words: "chat JSONL", "CSV of prompts and completions"
    sizes: list[int]  # bytes in the output
    tokens: list[int]
    counted_tokens: list[int]
    notes: list[str]  # what the operator may not expect, such as columns that were not used
