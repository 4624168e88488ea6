"""Writes a worker's events as a response, and as the events that build one. Pure."""

import time
from dataclasses import dataclass, field

from baton_agent.api.bodies import Json
from baton_agent.api.errors import ApiError
from baton_agent.api.replies import Reply, call_id, new_id, scored_entries
from baton_agent.api.responses_request import ResponsesRequest
from baton_contract.worker_pb2 import Delta, Finished, GenerateEvent

# For each type of item: how its id begins, and what its events call the text that grows in it.
_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc"}
_GROWING = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


@dataclass
class _Item:
    type: str
    index: int
    call: Json  # a function call's id and name
    id: str
    status: str = "in_progress"
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def place(self) -> Json:
        return {"item_id": self.id, "output_index": self.index} | ({} if self.call else {"content_index": 0})

    def part(self) -> Json:
        part = {"type": _GROWING[self.type], "text": "".join(self.pieces)}
        return part | ({"annotations": [], "logprobs": list(self.logprobs)} if self.type == "message" else {})

    def as_json(self) -> Json:
        head = {"id": self.id, "type": self.type, "status": self.status}
        if self.call:
            return head | self.call | {"arguments": "".join(self.pieces)}
        kind: Json = {"role": "assistant"} if self.type == "message" else {"summary": []}
        return head | kind | {"content": [self.part()] if self.pieces else []}


class ResponsesReply(Reply):
    def __init__(self, request: ResponsesRequest) -> None:
        self._response = request.settings() | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._prompt_tokens = 0
        self._items: list[_Item] = []
        self._prose: _Item | None = None  # the thinking or the message that is open
        self._call: _Item | None = None
        self._unplaced: list[Json] = []  # scores of tokens whose text is held back
        self._events: list[Json] = []
        self._sequence_number = 0

    def take(self, choice: int, event: GenerateEvent) -> list[Json]:
        self._events = []
        if event.HasField("accepted"):
            self._prompt_tokens = len(event.accepted.prompt)
            self._tell("response.created", response=self.whole())
            self._tell("response.in_progress", response=self.whole())
        elif event.HasField("delta"):
            self._take_delta(event.delta)
        else:
            self._finish(event.finished)
        return self._events

    def whole(self) -> Json:
        return self._response | {"output": [item.as_json() for item in self._items]}

    def last_chunks(self) -> list[Json]:
        self._events = []
        self._tell(f"response.{self._response['status']}", response=self.whole())
        return self._events

    def failure(self, error: ApiError) -> list[Json]:
        """The SDK raises only an event that has an `error`, and other clients wait for `response.failed`."""
        self._events = []
        self._tell("error", **{name: error.body["error"][name] for name in ("message", "param", "code")}, **error.body)
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        self._tell("response.failed", response=self.whole())
        return self._events

    def _take_delta(self, delta: Delta) -> None:
        self._unplaced += scored_entries(delta.tokens)
        if delta.reasoning:
            self._grow(self._prose_item("reasoning"), delta.reasoning)
        if delta.text:
            self._grow(self._prose_item("message"), delta.text)
        for call in delta.tool_calls:
            if call.name:
                self._close("completed", self._call, self._prose)
                self._prose, self._call = None, self._open("function_call", call_id=call_id(), name=call.name)
            if self._call and call.arguments:
                self._grow(self._call, call.arguments)
        if delta.reasoning or delta.tool_calls:
            self._unplaced = []

    def _finish(self, finished: Finished) -> None:
        if not self._items:
            self._grow(self._prose_item("message"), "")
        status = "incomplete" if finished.reason == Finished.REASON_LENGTH else "completed"
        self._close(status, self._call, self._prose)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": self._prompt_tokens,
                "output_tokens": finished.completion_tokens,
                "total_tokens": self._prompt_tokens + finished.completion_tokens,
                "input_tokens_details": {"cached_tokens": finished.cached_tokens, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
            },
        }

    def _prose_item(self, kind: str) -> _Item:
        if self._prose is None or self._prose.type != kind:
            self._close("completed", self._prose)
            self._prose = self._open(kind)
        return self._prose

    def _open(self, kind: str, **call: str) -> _Item:
        self._items.append(item := _Item(kind, len(self._items), call, new_id(f"{_ID_PREFIXES[kind]}_")))
        self._tell("response.output_item.added", output_index=item.index, item=item.as_json())
        if not call:
            self._tell("response.content_part.added", **item.place, part=item.part())
        return item

    def _grow(self, item: _Item, piece: str) -> None:
        item.pieces.append(piece)
        scores = {}
        if item.type == "message":
            item.logprobs += self._unplaced
            scores, self._unplaced = {"logprobs": self._unplaced}, []
        self._tell(f"response.{_GROWING[item.type]}.delta", **item.place, delta=piece, **scores)

    def _close(self, status: str, *items: _Item | None) -> None:
        for item in filter(None, items):
            item.status, done = status, f"response.{_GROWING[item.type]}.done"
            if item.call:
                self._tell(done, **item.place, name=item.call["name"], arguments="".join(item.pieces))
            else:
                part = item.part()
                self._tell(done, **item.place, **{name: part[name] for name in ("text", "logprobs") if name in part})
                self._tell("response.content_part.done", **item.place, part=part)
            self._tell("response.output_item.done", output_index=item.index, item=item.as_json())

    def _tell(self, kind: str, **fields: object) -> None:
        self._events.append({"type": kind, "sequence_number": self._sequence_number} | fields)
        self._sequence_number += 1
