"""As much of the Hugging Face hub as a pull uses, for one repository."""

import contextlib
import hashlib
import json
import random
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from baton_agent.models.hub import Wanted

REPOSITORY = "org/Tiny"
WANTED = Wanted(REPOSITORY)
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
INDEX = "model.safetensors.index.json"
MODEL = {
    "config.json": b"{}",
    "tokenizer.json": b"{}",
    "chat_template.jinja": b"",
    INDEX: json.dumps({"weight_map": {"a": FIRST, "b": SECOND, "c": SECOND}}).encode(),
    FIRST: random.Random(1).randbytes(10**6),
    SECOND: random.Random(2).randbytes(10**6),
}
CLUTTER = ["consolidated.safetensors", "pytorch_model.bin", "onnx/config.json", "modeling.py", "tiny.gguf"]
GGUFS = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-Q8_0.gguf", *(f"Q8/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2))]


class MockHub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.commit = "c" * 40
        self.latest = None  # If set, what the default branch has moved on to.
        self.revisions = {}
        self.echoes_token = False
        self.token = None  # If set, the repository is gated.
        self.honours_ranges = True
        self.alter = lambda body: body  # What happens to a file on its way.
        self.requests = 0
        self.sent = []  # (file, first byte) of each download.


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        route, _, revision = self.path.partition("?")[0].partition("/revision/")
        if hub.echoes_token:
            self.reply(400, b"", {"X-Error-Message": f"{self.headers['Authorization']} is bad"})
        elif route == f"/api/models/{REPOSITORY}":
            self.describe(unquote(revision))
        elif not self.path.startswith(prefix := f"/{REPOSITORY}/resolve/{hub.commit}/"):
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.send_file(unquote(self.path.removeprefix(prefix)))

    do_HEAD = do_GET

    def describe(self, revision):
        hub = self.server
        if commit := (hub.revisions | {"": hub.latest or hub.commit, hub.commit: hub.commit}).get(revision):
            siblings = [{"rfilename": file} for file in hub.files]
            self.reply(200, json.dumps({"id": REPOSITORY, "sha": commit, "siblings": siblings}).encode())
        else:
            self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})

    def send_file(self, file):
        hub, data = self.server, self.server.files[file]
        etag = (hashlib.sha256 if len(data) > 1000 else hashlib.sha1)(data).hexdigest()
        status, start = 200, 0
        if self.headers["Range"] and hub.honours_ranges:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, data = 206, data[start : last + 1]
        if self.command == "GET":
            hub.sent.append((file, start))
        self.reply(status, hub.alter(data), {"ETag": etag, "X-Repo-Commit": hub.commit, "Content-Length": len(data)})

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Some tests hang up on purpose.
            super().handle()
