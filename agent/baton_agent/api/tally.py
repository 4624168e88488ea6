"""A request's times and counts, for the journal. It keeps none of the request's text."""

from dataclasses import replace

from baton_agent.diagnostics.events import RequestFinished
from baton_contract.worker_pb2 import GenerateEvent


class Tally:
    def __init__(self, deployment: str, now_s: float) -> None:
        self.recoveries = 0
        self._began_s = now_s
        self._tokens = 0
        self._known = RequestFinished(deployment, "cancelled", 0)

    def hear(self, event: GenerateEvent, now_s: float) -> None:
        match event.WhichOneof("event"):
            case "delta":
                if not self._tokens:
                    self._known = replace(self._known, first_token_s=now_s - self._began_s)
                self._tokens += 1
            case "accepted":
                self._known = replace(self._known, prompt_tokens=len(event.accepted.prompt))
            case "finished":
                finished, self._tokens = event.finished, event.finished.completion_tokens
                self._known = replace(
                    self._known,
                    outcome="ok",
                    cached_tokens=finished.cached_tokens,
                    accepted_guesses=finished.accepted_guesses,
                    rejected_guesses=finished.rejected_guesses,
                )
            case "response":
                self._known = replace(self._known, outcome="ok", prompt_tokens=event.response.embeddings.prompt_tokens)
            case "refusal":
                self._known = replace(self._known, outcome="refused")
            case "failure":  # what follows a colon may quote the schema
                self._known = replace(self._known, outcome="error", reason=event.failure.partition(": ")[0])

    def note_unavailable(self, reason: str) -> None:
        self._known = replace(self._known, outcome="unavailable", reason=reason)

    def finish(self, now_s: float) -> RequestFinished:
        total_s = now_s - self._began_s
        return replace(self._known, total_s=total_s, completion_tokens=self._tokens, recoveries=self.recoveries)
