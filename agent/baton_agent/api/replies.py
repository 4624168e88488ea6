"""Writes a worker's events as OpenAI's objects, whole or in chunks. Pure."""

import codecs
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from baton_contract.worker_pb2 import Delta, Finished, ScoredToken

type Json = dict[str, Any]

_FINISH_REASONS = {Finished.REASON_STOP: "stop", Finished.REASON_LENGTH: "length"}
# JSON has no minus infinity. This is what OpenAI sends for an impossible token.
_LOWEST_LOGPROB = -9999.0


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, *, scored: bool, include_usage: bool) -> None:
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._scored = scored
        self._include_usage = include_usage

    def whole(self, answer: Delta, prompt_tokens: int, finished: Finished) -> Json:
        choice = self._choice(self._whole_text(answer.text), answer, finished)
        return self._head | {"object": self.whole_object, "choices": [choice], "usage": _usage(prompt_tokens, finished)}

    def first_chunks(self) -> list[Json]:
        return []

    def chunk(self, delta: Delta) -> Json:
        return self._chunk([self._choice(self._chunk_text(delta.text), delta, None)])

    def last_chunks(self, prompt_tokens: int, finished: Finished) -> list[Json]:
        chunks = [self._chunk([self._choice(self._chunk_text(""), None, finished)])]
        if self._include_usage:
            chunks.append(self._chunk([]) | {"usage": _usage(prompt_tokens, finished)})
        return chunks

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._include_usage else {}
        return self._head | {"object": self.chunk_object, "choices": choices} | usage

    def _choice(self, text: Json, delta: Delta | None, finished: Finished | None) -> Json:
        return text | {
            "index": 0,
            "logprobs": self._logprobs(delta) if self._scored and delta is not None else None,
            "finish_reason": None if finished is None else _FINISH_REASONS[finished.reason],
        }

    @abstractmethod
    def _whole_text(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_text(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, delta: Delta) -> Json: ...


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def first_chunks(self) -> list[Json]:
        # The role comes once only: the SDK's stream helper joins repeated strings.
        return [self._chunk([self._choice({"delta": {"role": "assistant", "content": ""}}, None, None)])]

    def _whole_text(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_text(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, delta: Delta) -> Json:
        def entry(token: ScoredToken) -> Json:
            return {"token": _label(token), "logprob": _logprob(token), "bytes": list(token.spelling)}

        content = [entry(token) | {"top_logprobs": [entry(top) for top in token.top]} for token in delta.tokens]
        return {"content": content, "refusal": None}


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, *, scored: bool, include_usage: bool, prompt_characters: int) -> None:
        super().__init__(model, scored=scored, include_usage=include_usage)
        self._offset = prompt_characters
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def _whole_text(self, text: str) -> Json:
        return {"text": text}

    _chunk_text = _whole_text

    def _logprobs(self, delta: Delta) -> Json:
        offsets = []
        for token in delta.tokens:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(token.spelling))
        return {
            "tokens": [_label(token) for token in delta.tokens],
            "token_logprobs": [_logprob(token) for token in delta.tokens],
            "top_logprobs": [_alternatives(token) for token in delta.tokens],
            "text_offset": offsets,
        }


def _alternatives(token: ScoredToken) -> dict[str, float]:
    """The likeliest tokens and the chosen one. Of two that are spelt alike, the likelier keeps the entry."""
    alternatives: dict[str, float] = {}
    for candidate in (*token.top, token):
        alternatives.setdefault(_label(candidate), _logprob(candidate))
    return alternatives


def _label(token: ScoredToken) -> str:
    """Part of a character is written as escapes, so that different tokens keep different labels."""
    return token.spelling.decode(errors="backslashreplace")


def _logprob(token: ScoredToken) -> float:
    return max(token.logprob, _LOWEST_LOGPROB)


def _usage(prompt_tokens: int, finished: Finished) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": finished.completion_tokens,
        "total_tokens": prompt_tokens + finished.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": finished.cached_tokens},
        "completion_tokens_details": {
            "accepted_guesses": finished.accepted_guesses,
            "rejected_guesses": finished.rejected_guesses,
        },
    }
