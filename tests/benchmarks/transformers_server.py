"""transformers' `generate` in float32 behind the chat route. Run as `transformers_server MODEL PORT`.

It does transformers a favour that no real server could: each request's `user` says how many are coming together, and
they run as one padded batch as soon as the last is in.
"""

import json
import os
import queue
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers.generation import BaseStreamer

from tests.oracle import Oracle

requests = queue.SimpleQueue()


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        self._begin()

    def do_POST(self):
        events = queue.SimpleQueue()
        requests.put((json.loads(self.rfile.read(int(self.headers["Content-Length"]))), events))
        self._begin()
        for event in iter(events.get, None):
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def _begin(self):
        self.send_response(200)
        self.end_headers()


class Listener(ThreadingHTTPServer):
    request_queue_size = 64


class Streamer(BaseStreamer):
    def __init__(self, oracle, outboxes, prompt_lengths):
        self._oracle = oracle
        self._open = dict(enumerate(outboxes))
        self._prompt_lengths = prompt_lengths
        self._answers = [[] for _ in outboxes]

    def put(self, value):
        if value.ndim == 2:  # the prompts
            return
        for row, outbox in list(self._open.items()):
            answer = self._answers[row]
            sent = len(self._oracle.text(answer).rstrip("\ufffd"))
            answer.append(int(value[row]))
            outbox.put({"choices": [{"delta": {"content": self._oracle.text(answer).rstrip("\ufffd")[sent:]}}]})
            if answer[-1] == self._oracle.tokenizer.eos_token_id:
                self._close(row)

    def end(self):
        for row in list(self._open):
            self._close(row)

    def _close(self, row):
        outbox = self._open.pop(row)
        usage = {"prompt_tokens": self._prompt_lengths[row], "completion_tokens": len(self._answers[row])}
        outbox.put({"choices": [], "usage": usage})
        outbox.put(None)


def main(model, port):
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    oracle = Oracle(model)
    oracle.tokenizer.padding_side = "left"
    threading.Thread(target=Listener(("127.0.0.1", int(port)), Handler).serve_forever, daemon=True).start()
    while True:
        first = requests.get()
        bodies, outboxes = zip(first, *(requests.get() for _ in range(int(first[0]["user"]) - 1)), strict=True)
        batch = oracle.tokenizer.apply_chat_template(
            [body["messages"] for body in bodies], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        streamer = Streamer(oracle, outboxes, batch["attention_mask"].sum(1).tolist())
        with torch.inference_mode():
            oracle.model.generate(**batch, do_sample=False, max_new_tokens=bodies[0]["max_tokens"], streamer=streamer)


if __name__ == "__main__":
    main(*sys.argv[1:])
