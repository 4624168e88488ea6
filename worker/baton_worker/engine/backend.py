"""What the engine asks of a backend.

A backend is a package with two modules, each imported only when a model of its format is used:
`inspection`, with `inspect(path) -> Manifest`, and `loading`, with `load(request, progress) -> Loaded`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from baton_contract.worker_pb2 import Row

type Floats = NDArray[np.float32]


class ModelError(Exception):
    """The model cannot be served, however often it is tried. The message gives the cause and the remedy."""


class OutOfMemory(Exception):
    """A load was refused memory, which may be free by the next try. The message gives the cause and the remedy."""


@dataclass
class Progress:
    """Written by the computing thread and reported to the agent, which tells a slow worker from a hung one by it."""

    ticks: int = 0
    loaded_fraction: float = 0.0

    def tick(self) -> None:
        self.ticks += 1


class Slice(Protocol):
    """Some consecutive layers and their cache. Only one thread ever calls it, the one that loaded it."""

    def forward(self, rows: Sequence[Row], hidden: Floats | None) -> Floats:
        """Run one step.

        A sequence has at most one row, which starts no later than the end of its cache. The scheduler never lets the
        sequences outgrow the pool, each counted in whole pages. `hidden` is [tokens, width], or None on the first
        slice. Returns [tokens, width], or on the last slice the logits of each row's last `outputs` tokens, as
        [outputs, vocabulary]. The result is the caller's to change, and need last only until the next call.
        """

    def fork(self, source: int, sequence: int, tokens: int) -> None:
        """Start a new sequence with the first `tokens` of the source's cache.

        The two share the whole pages among those, which neither is ever rewound into. The rest counts as a page of the
        new sequence's own, for which the pool has room.
        """

    def free(self, sequence: int) -> None:
        """Forget a sequence. Pages that no other shares return to the pool."""

    def hold(self, adapter: str, folder: Path) -> None:
        """Load a peft adapter, or raise ModelError. No row names an adapter that is not held."""

    def drop(self, adapter: str) -> None:
        """Give back a held adapter's memory."""


@dataclass(frozen=True)
class Vocabulary:
    """What a model's files say about its tokens."""

    size: int  # ids from here up have no embedding
    stop_ids: frozenset[int]  # every end-of-sequence and end-of-turn token
    special: Mapping[str, int]  # control tokens by spelling; they are never part of an answer's text
    named: Mapping[str, str]  # for the chat template: "bos_token", "eos_token" and so on
    chat_template: str | None
    strips_leading_space: bool  # whether decoding drops the space that starts a text, as SentencePiece does
    added: Mapping[str, int] = field(default_factory=dict)  # other tokens that are read wherever a text spells them
    tool_template: str | None = None  # used in place of the chat template where there are tools
    chat_beginning: int | None = None  # the token that a chat must start with, even if its template does not write it


class Tokenizer(Protocol):
    """Safe to call from several threads."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    def encode(self, text: str, *, parse_special: bool, add_special: bool) -> list[int]:
        """`parse_special` reads control tokens in the text; `add_special` adds those the model wants around it."""

    def spelling(self, token: int) -> bytes:
        """The bytes that a token adds in the middle of a text, which need not be whole characters.

        A control token gives its spelling, and an id that only pads the embedding gives nothing.
        """


@dataclass(frozen=True)
class Loaded:
    slice: Slice
    tokenizer: Tokenizer | None  # the first slice's only
    compute: str  # see LoadReply
    # False for a recurrent state, which keeps no earlier version: it is never rewound or forked.
    keeps_history: bool = True
