"""The tokenizer that a GGUF model carries."""

import ctypes
import re
from itertools import pairwise

import llama_cpp

from baton_worker.engine.backend import Vocabulary
from baton_worker.engine.template import any_of
from baton_worker.fast.model import Model

# The kinds that llama.cpp reads in a text only when asked to.
_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_ADDED = llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED
_NAMED = {
    "bos_token": llama_cpp.llama_vocab_bos,
    "eos_token": llama_cpp.llama_vocab_eos,
    "pad_token": llama_cpp.llama_vocab_pad,
    "sep_token": llama_cpp.llama_vocab_sep,
}

_MAX_RUN_CHARACTERS = 2048
# What one repeat in a pre-tokenizer's pattern can match. Only Python counts the four separators as white space.
_RUN_CLASSES = (r"\s", r"[\S\x1c-\x1f]", r"[\r\n/]")
_LONG_RUNS = [re.compile(f"(?<!{kind}){kind}{{{_MAX_RUN_CHARACTERS},}}") for kind in _RUN_CLASSES]
_UP_TO_LAST_WORD_END = re.compile(r'.*[^\W_](?=[,."+，。])', re.DOTALL)


def cut_long_runs(text: str, whole_tokens: re.Pattern[str]) -> list[str]:
    """The text in pieces, none with a long unbroken run of white space, or of anything else.

    Many of llama.cpp's pre-tokenizers use std::regex, which recurses for each character of a match: a long one
    overflows the stack and ends the process. Where it can, a cut goes between a word and its punctuation, which they
    would part anyway. Elsewhere it may change the tokens beside it, but not what they spell. None falls inside
    a match of `whole_tokens`.
    """
    cuts = {0}
    for run in (run for pattern in _LONG_RUNS for run in pattern.finditer(text)):
        cut = run.start()
        while (limit := cut + _MAX_RUN_CHARACTERS) < run.end():
            word = _UP_TO_LAST_WORD_END.match(text, cut, limit)
            cut = word.end() if word else limit
            cuts.add(cut)
    for token in whole_tokens.finditer(text) if len(cuts) > 1 else ():
        if inside := cuts.intersection(range(token.start() + 1, token.end())):
            cuts -= inside
            cuts.add(token.start())
    return [text[start:end] for start, end in pairwise([*sorted(cuts), len(text)])]


class GgufTokenizer:
    """llama.cpp's vocabulary never changes once loaded, and each call has its own buffer, so threads may share this."""

    def __init__(self, model: Model) -> None:
        self._model = model
        tokens = range(model.token_count)
        kinds = [llama_cpp.llama_vocab_get_attr(model.vocabulary, token) for token in tokens]
        named = {name: token_of(model.vocabulary) for name, token_of in _NAMED.items()}
        if unknown := [token for token in tokens if kinds[token] & llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN]:
            named["unk_token"] = unknown[0]
        # Decoding takes away the space that encoding puts in front.
        probe = b"".join(map(self.spelling, self._tokenize("a", parse_special=False, add_special=False)))
        self.vocabulary = Vocabulary(
            size=model.token_count,
            stop_ids=frozenset(token for token in tokens if llama_cpp.llama_vocab_is_eog(model.vocabulary, token)),
            special={text: token for token in tokens if kinds[token] & _SPECIAL and (text := self._text(token))},
            named={name: self._text(token) for name, token in named.items() if token in tokens},
            chat_template=model.header.chat_template,
            strips_leading_space=probe.startswith(b" "),
            added={self._text(token): token for token in tokens if kinds[token] & _ADDED},
            tool_template=model.header.texts.get("tokenizer.chat_template.tool_use"),
            # llama.cpp adds it to every prompt, so some exporters take it out of the template.
            chat_beginning=named["bos_token"] if llama_cpp.llama_vocab_get_add_bos(model.vocabulary) else None,
        )
        self._whole_tokens = re.compile(any_of([*self.vocabulary.special, *self.vocabulary.added]))

    def encode(self, text: str, *, parse_special: bool, add_special: bool) -> list[int]:
        # SentencePiece has no pre-tokenizer, and would put a space in front of each piece.
        uses_patterns = llama_cpp.llama_vocab_type(self._model.vocabulary) == llama_cpp.LLAMA_VOCAB_TYPE_BPE
        may_cut = uses_patterns and not self.vocabulary.strips_leading_space
        pieces = cut_long_runs(text, self._whole_tokens) if may_cut else [text]
        if len(pieces) == 1:
            return self._tokenize(text, parse_special=parse_special, add_special=add_special)
        tokens = self._tokenize("", parse_special=False, add_special=add_special)
        middle = int(llama_cpp.llama_vocab_get_add_bos(self._model.vocabulary))
        tokens[middle:middle] = (
            token for piece in pieces for token in self._tokenize(piece, parse_special=parse_special, add_special=False)
        )
        return tokens

    def _tokenize(self, text: str, *, parse_special: bool, add_special: bool) -> list[int]:
        data = text.encode()
        room = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(
                self._model.vocabulary, data, len(data), tokens, room, add_special, parse_special
            )
            if count >= 0:
                return tokens[:count]
            room = -count

    def spelling(self, token: int) -> bytes:
        # llama.cpp ends the process for an id that it does not have.
        if not 0 <= token < self._model.token_count:
            return b""
        size = -llama_cpp.llama_token_to_piece(self._model.vocabulary, token, b"", 0, 0, True)
        piece = ctypes.create_string_buffer(size)
        llama_cpp.llama_token_to_piece(self._model.vocabulary, token, piece, size, 0, True)
        return piece.raw

    def _text(self, token: int) -> str:
        return self.spelling(token).decode(errors="replace")
