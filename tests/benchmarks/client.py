"""The one client that times every server. It is plain `http.client`, since its CPU is taken from the server's."""

import contextlib
import http.client
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SILENCE_LIMIT_S = 300


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: int
    prompt_tokens: int
    cached_tokens: int
    sent_at_s: float
    first_at_s: float
    ended_at_s: float

    @property
    def wait_s(self):
        return self.first_at_s - self.sent_at_s

    @property
    def whole_s(self):
        return self.ended_at_s - self.sent_at_s


@dataclass(frozen=True)
class Server:
    """An OpenAI API on the loopback of this host, or of the network that process `network_pid` is in."""

    port: int
    model: str = "model"
    key: str = "none"
    network_pid: int | None = None
    streams: bool = True
    processes: tuple = ()
    node: object = None
    """Baton's own, for its commands and status."""

    def pids(self):
        return [each.pid for process in self.processes for each in (process, *process.children(recursive=True))]

    def threads(self, count):
        """Requests are made from these, which are in the server's network."""
        return ThreadPoolExecutor(count, initializer=self._enter_network)

    def answer(self, conversations, **settings):
        """All at once."""
        # Only the transformers peer reads `user`: it waits for that many requests, and runs them as one batch.
        settings["user"] = str(len(conversations))
        with self.threads(len(conversations)) as clients:
            return list(clients.map(lambda messages: self.ask(messages, **settings), conversations))

    def ask(self, messages, **settings):
        sent_at_s, first_at_s, pieces, usage = time.perf_counter(), None, [], None
        for event in self.events(messages, **settings):
            usage = event.get("usage") or usage
            if piece := text_of(event):
                first_at_s = first_at_s or time.perf_counter()
                pieces.append(piece)
        ended_at_s = time.perf_counter()
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        counts = (usage["completion_tokens"], usage["prompt_tokens"], cached)
        return Reply("".join(pieces), *counts, sent_at_s, first_at_s or ended_at_s, ended_at_s)

    def events(self, messages, **settings):
        """Greedy, unless the settings say otherwise. An answer that is not streamed is one event."""
        body = {"model": self.model, "messages": messages, "temperature": 0, **settings}
        if self.streams:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        with self._request("POST", "/v1/chat/completions", json.dumps(body)) as response:
            assert response.status == 200, f"{response.status}: {response.read().decode()}"
            lines = (line[6:] for line in response if line.startswith(b"data: {"))
            for event in map(json.loads, lines if self.streams else [response.read()]):
                assert "error" not in event, event["error"]
                yield event

    def is_up(self):
        def look():
            with contextlib.suppress(ConnectionError), self._request("GET", "/v1/models") as response:
                return response.status == 200

        with self.threads(1) as thread:
            return thread.submit(look).result()

    @contextlib.contextmanager
    def _request(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, SILENCE_LIMIT_S)) as connection:
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                yield response

    def _enter_network(self):
        if self.network_pid:
            with Path(f"/proc/{self.network_pid}/ns/net").open() as network:
                os.setns(network, os.CLONE_NEWNET)


def text_of(event):
    return "".join(
        (choice.get("delta") or choice.get("message") or {}).get("content") or "" for choice in event["choices"]
    )
