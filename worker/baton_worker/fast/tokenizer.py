"""The tokenizer that a GGUF model carries."""

import ctypes

import llama_cpp

from baton_worker.engine.backend import Vocabulary
from baton_worker.fast.model import Model

# The kinds that llama.cpp reads in a text only when asked to.
_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_NAMED = {
    "bos_token": llama_cpp.llama_vocab_bos,
    "eos_token": llama_cpp.llama_vocab_eos,
    "pad_token": llama_cpp.llama_vocab_pad,
    "sep_token": llama_cpp.llama_vocab_sep,
}


class GgufTokenizer:
    """llama.cpp's vocabulary never changes once loaded, and each call has its own buffer, so threads may share this."""

    def __init__(self, model: Model) -> None:
        self._model = model
        tokens = range(model.token_count)
        special = [token for token in tokens if llama_cpp.llama_vocab_get_attr(model.vocabulary, token) & _SPECIAL]
        named = {name: token_of(model.vocabulary) for name, token_of in _NAMED.items()}
        # Decoding takes away the space that encoding puts in front.
        probe = b"".join(map(self.spelling, self.encode("a", parse_special=False, add_special=False)))
        self.vocabulary = Vocabulary(
            size=model.token_count,
            stop_ids=frozenset(token for token in tokens if llama_cpp.llama_vocab_is_eog(model.vocabulary, token)),
            special={text: token for token in special if (text := self._text(token))},
            named={name: self._text(token) for name, token in named.items() if token in tokens},
            chat_template=model.header.chat_template,
            strips_leading_space=probe.startswith(b" "),
        )

    def encode(self, text: str, *, parse_special: bool, add_special: bool) -> list[int]:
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
