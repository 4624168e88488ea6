"""Says which tokens a grammar allows, on the last slice, from the answer's tokens alone."""

import functools
import zlib

import numpy as np
from numpy.typing import NDArray

from baton_contract.worker_pb2 import Spellings
from baton_worker.engine.backend import Tokenizer
from baton_worker.engine.chat.formats import MARKERS


class Stuck(Exception):
    """The grammar cannot go on. Only its own request is harmed."""


def pack_spellings(tokenizer: Tokenizer) -> bytes:
    """See Step.spellings."""
    vocabulary = tokenizer.vocabulary
    silent = vocabulary.stop_ids.union(token for text, token in vocabulary.special.items() if text not in MARKERS)
    spellings = (b"" if token in silent else tokenizer.spelling(token) for token in range(vocabulary.size))
    # llguidance marks its own special tokens with this byte, which is in no valid text.
    tokens = [b"" if b"\xff" in spelling else spelling for spelling in spellings]
    stop_ids = sorted(token for token in vocabulary.stop_ids if token < vocabulary.size)
    return zlib.compress(Spellings(tokens=tokens, stop_ids=stop_ids).SerializeToString())


class _Table:
    """The tokenizer that llguidance asks for. It knows one end of text, which is an extra id that is never drawn."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes]) -> None:
        self.tokens = [*tokens, b"\xff<end>"]
        self.eos_token_id = len(tokens)

    def __call__(self, text: bytes) -> list[int]:
        return []  # it only encodes in order to force tokens, which our grammars forbid


class Alphabet:
    def __init__(self, packed: bytes) -> None:
        import llguidance  # only a worker that meets a grammar pays for it

        spellings = Spellings.FromString(zlib.decompress(packed))
        self.stop_ids = list(spellings.stop_ids)
        self.is_text = np.array([bool(spelling) for spelling in spellings.tokens])
        table = llguidance.TokenizerWrapper(_Table(list(spellings.tokens)))
        # Slices would take time and memory to speed up whole masks, which are seldom needed.
        self.tokenizer = llguidance.LLTokenizer(table, slices=[])


# Each epoch sends the same.
unpack_spellings = functools.lru_cache(maxsize=1)(Alphabet)


class Guide:
    """One sequence's place in its grammar. It only advances: nothing is sampled after a wrong guess."""

    def __init__(self, grammar: str, alphabet: Alphabet) -> None:
        import llguidance

        from baton_worker.engine.confined.trial import LIMITS

        self._alphabet = alphabet
        self._matcher = llguidance.LLMatcher(alphabet.tokenizer, grammar, log_level=0, limits=LIMITS)
        self._followed = 0

    def follow(self, answer: NDArray[np.uint32]) -> None:
        """Catches up with the whole answer so far."""
        if len(answer) > self._followed:
            self._matcher.consume_tokens(answer[self._followed :].tolist())
            self._followed = len(answer)
        self._check()

    def allows(self, token: int) -> bool:
        """Far quicker than `allowed`."""
        if token in self._alphabet.stop_ids:
            return self._matcher.is_accepting()
        is_text = self._alphabet.is_text
        return token < len(is_text) and bool(is_text[token]) and self._matcher.validate_tokens([token]) == 1

    def allowed(self) -> NDArray[np.intp]:
        is_text, may_end = self._alphabet.is_text, self._matcher.is_accepting()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = np.unpackbits(bits, count=len(is_text), bitorder="little").view(bool) & is_text
        mask[self._alphabet.stop_ids] = may_end
        if not mask.any():
            raise Stuck("the model has no token that can come next")
        return np.flatnonzero(mask)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise Stuck(self._matcher.get_error().partition("\n")[0][:300])
