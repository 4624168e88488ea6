"""As much of the Hugging Face hub as a pull uses, for one repository."""

import contextlib
import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

REPOSITORY = "org/Tiny"


class MockHub(ThreadingHTTPServer):
    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.commit = "c" * 40
        self.token = None  # If set, the repository is gated.
        self.honours_ranges = True
        self.alter = lambda body: body  # What happens to a file on its way.
        self.requests = 0
        self.sent = []  # (file, first byte) of each download.


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        if self.path.partition("?")[0] == f"/api/models/{REPOSITORY}":
            siblings = [{"rfilename": file} for file in hub.files]
            self.reply(200, json.dumps({"id": REPOSITORY, "sha": hub.commit, "siblings": siblings}).encode())
        elif not self.path.startswith(prefix := f"/{REPOSITORY}/resolve/{hub.commit}/"):
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            self.send_file(unquote(self.path.removeprefix(prefix)))

    do_HEAD = do_GET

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
