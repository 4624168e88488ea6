"""Writes a worker's events as chat and text completions, whole or in chunks. Pure."""

import codecs
import secrets
import string
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import ClassVar

from baton_agent.api.bodies import Json
from baton_agent.api.errors import ApiError
from baton_agent.api.requests import ChatRequest, CompletionRequest
from baton_contract.worker_pb2 import Delta, Echo, Finished, GenerateEvent, ScoredToken, ToolCallDelta

_FINISH_REASONS = {
    Finished.REASON_STOP: "stop",
    Finished.REASON_LENGTH: "length",
    Finished.REASON_TOOL_CALLS: "tool_calls",
}
# JSON has no minus infinity. This is what OpenAI sends for an impossible token.
_LOWEST_LOGPROB = -9999.0


class Reply(ABC):
    """What a route makes of the events of its request's choices."""

    farewell: ClassVar[bytes] = b""  # ends a stream that did not fail

    @abstractmethod
    def take(self, choice: int, event: GenerateEvent) -> list[Json]:
        """The chunks to send for it, if the reply is streamed."""

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def last_chunks(self) -> list[Json]: ...

    def failure(self, error: ApiError) -> list[Json]:
        return [error.body]


class _Completion(Reply):
    farewell = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: ChatRequest | CompletionRequest, *, scored: bool) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": request.model}
        self._streams = request.stream
        self._include_usage = request.stream_options.include_usage
        self._n = request.n
        self._scored = scored
        self._counts: Counter[str] = Counter()
        self._gathered: defaultdict[int, list[Delta]] = defaultdict(list)
        self._choices: dict[int, Json] = {}

    def take(self, choice: int, event: GenerateEvent) -> list[Json]:
        if event.HasField("accepted"):
            self._count(choice, len(event.accepted.prompt), Finished())
            return self._first_chunks(choice)
        if event.HasField("finished"):
            self._count(choice, 0, event.finished)
            if self._streams:
                return [self._chunk([self._choice(choice, self._in_chunk(Delta()), None, event.finished)])]
            answer = _joined(self._gathered.pop(choice, []))
            self._choices[choice] = self._choice(choice, self._in_whole(answer), answer, event.finished)
            return []
        delta = self._echoed(choice, event.echo) if event.HasField("echo") else event.delta
        if not self._streams:
            self._gathered[choice].append(delta)
        elif delta.text or delta.tokens or delta.reasoning or delta.tool_calls:
            return [self._chunk([self._choice(choice, self._in_chunk(delta), delta, None)])]
        return []

    def whole(self) -> Json:
        choices = [self._choices[choice] for choice in sorted(self._choices)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def last_chunks(self) -> list[Json]:
        return [self._chunk([]) | {"usage": self._usage()}] if self._include_usage else []

    def _count(self, choice: int, prompt_tokens: int, finished: Finished) -> None:
        if choice % self._n == 0:  # a prompt counts once, however many choices it has
            self._counts.update(prompt_tokens=prompt_tokens, cached_tokens=finished.cached_tokens)
        for name in ("completion_tokens", "reasoning_tokens", "accepted_guesses", "rejected_guesses"):
            self._counts[name] += getattr(finished, name)

    def _usage(self) -> Json:
        counts = self._counts
        return {
            "prompt_tokens": counts["prompt_tokens"],
            "completion_tokens": counts["completion_tokens"],
            "total_tokens": counts["prompt_tokens"] + counts["completion_tokens"],
            "prompt_tokens_details": {"cached_tokens": counts["cached_tokens"]},
            "completion_tokens_details": {
                name: counts[name] for name in ("reasoning_tokens", "accepted_guesses", "rejected_guesses")
            },
        }

    def _chunk(self, choices: list[Json]) -> Json:
        usage = {"usage": None} if self._include_usage else {}
        return self._head | {"object": self.chunk_object, "choices": choices} | usage

    def _choice(self, choice: int, said: Json, delta: Delta | None, finished: Finished | None) -> Json:
        return said | {
            "index": choice,
            "logprobs": self._logprobs(choice, delta.tokens) if self._scored and delta is not None else None,
            "finish_reason": None if finished is None else _FINISH_REASONS[finished.reason],
        }

    def _first_chunks(self, choice: int) -> list[Json]:
        return []

    def _echoed(self, choice: int, echo: Echo) -> Delta:
        return Delta(text=echo.text, tokens=echo.tokens)

    @abstractmethod
    def _in_whole(self, answer: Delta) -> Json: ...

    @abstractmethod
    def _in_chunk(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, choice: int, tokens: Sequence[ScoredToken]) -> Json: ...


class ChatReply(_Completion):
    """The role, and a call's id and name, come once only: the SDK's stream helper joins repeated strings."""

    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest) -> None:
        super().__init__(request, scored=request.logprobs)
        self._opened = 0

    def _first_chunks(self, choice: int) -> list[Json]:
        """Choices are accepted in any order, but the SDK's stream helper numbers them as they first appear."""
        opening = range(self._opened, choice + 1)
        self._opened += len(opening)
        delta = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([self._choice(each, delta, None, None)]) for each in opening]

    def _in_whole(self, answer: Delta) -> Json:
        message = {"role": "assistant", "content": None if answer.tool_calls else "", "refusal": None}
        return {"message": message | _said(answer, [_tool_call(call) for call in answer.tool_calls])}

    def _in_chunk(self, delta: Delta) -> Json:
        return {"delta": _said(delta, [{"index": call.index} | _tool_call(call) for call in delta.tool_calls])}

    def _logprobs(self, choice: int, tokens: Sequence[ScoredToken]) -> Json:
        return {"content": scored_entries(tokens), "refusal": None}


def _said(delta: Delta, calls: list[Json]) -> Json:
    said = {"content": delta.text, "reasoning_content": delta.reasoning, "tool_calls": calls}
    return {name: value for name, value in said.items() if value}


def _tool_call(call: ToolCallDelta) -> Json:
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    return {"id": call_id(), "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class _Cursor:
    """Where the next token begins in a choice's text, in characters."""

    def __init__(self, offset: int, *, echoes: bool = False) -> None:
        self.is_at_first_token = echoes  # of the prompt, which nothing predicts
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def advance(self, token: ScoredToken) -> int:
        offset = self._offset
        self._offset += len(self._decoder.decode(token.spelling))
        return max(0, offset)


class CompletionReply(_Completion):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, prompts: Sequence[object]) -> None:
        super().__init__(request, scored=request.logprobs is not None)
        lengths = [len(prompt) if isinstance(prompt, str) else 0 for prompt in prompts]
        self._cursors = [_Cursor(length) for length in lengths for _ in range(request.n)]

    def _echoed(self, choice: int, echo: Echo) -> Delta:
        # A tokenizer may put a token or a space in front of the text. That takes up no room in it.
        spelt = b"".join(token.spelling for token in echo.tokens).decode(errors="replace")
        self._cursors[choice] = _Cursor(len(echo.text) - len(spelt), echoes=True)
        return super()._echoed(choice, echo)

    def _in_whole(self, answer: Delta) -> Json:
        return {"text": answer.text}

    def _in_chunk(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _logprobs(self, choice: int, tokens: Sequence[ScoredToken]) -> Json:
        cursor = self._cursors[choice]
        unscored = [None] if cursor.is_at_first_token else []
        cursor.is_at_first_token = False
        return {
            "tokens": [_label(token) for token in tokens],
            "token_logprobs": [*unscored, *map(_logprob, tokens[len(unscored) :])],
            "top_logprobs": [*unscored, *map(_alternatives, tokens[len(unscored) :])],
            "text_offset": [cursor.advance(token) for token in tokens],
        }


def _joined(deltas: Sequence[Delta]) -> Delta:
    calls: defaultdict[int, list[ToolCallDelta]] = defaultdict(list)
    for piece in (piece for delta in deltas for piece in delta.tool_calls):
        calls[piece.index].append(piece)
    return Delta(
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tokens=[token for delta in deltas for token in delta.tokens],
        tool_calls=[
            ToolCallDelta(name=pieces[0].name, arguments="".join(piece.arguments for piece in pieces))
            for pieces in calls.values()
        ],
    )


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def call_id() -> str:
    """Nine letters and digits, which is all that Mistral's templates take back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def scored_entries(tokens: Iterable[ScoredToken]) -> list[Json]:
    def entry(token: ScoredToken) -> Json:
        return {"token": _label(token), "logprob": _logprob(token), "bytes": list(token.spelling)}

    return [entry(token) | {"top_logprobs": [entry(top) for top in token.top]} for token in tokens]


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
