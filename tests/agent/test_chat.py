"""`baton chat` as a process, against a control socket that answers from a script."""

import json
import os
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

import pytest

from baton_agent.node.folder import StateFolder, socket_address
from tests.harness import Node
from tests.worker.documents.making import drawn

DONE = "data: [DONE]\n\n"


def event(value):
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n"


def says(text, reason=None):
    return event({"choices": [{"delta": {"content": text}, "finish_reason": reason}]})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, json.dumps({"data": [{"id": "other"}, {"id": "m"}]}))

    def do_POST(self):
        self.server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.reply(*self.server.replies.pop(0))

    def reply(self, status, body):
        self.wfile.write(f"HTTP/1.0 {status} Scripted\r\n\r\n{body}".encode())


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.fixture
def server(node):
    with (
        socket_address(StateFolder(node.state).control_socket) as address,
        socketserver.UnixStreamServer(address, Handler) as server,
    ):
        server.requests, server.replies = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_answer_goes_to_standard_output_and_a_cut_to_standard_error(node, server):
    server.replies = [(200, ": keep-alive\n\n" + says("🙂\u2028") + says("猫", "length") + DONE)]
    result = node.run("chat", "M", "Hi", "--system", "Be brief.", "--temperature", 0, "--max-tokens", 2, "--seed", 0)
    assert result.stdout == "🙂\u2028猫\n"
    assert "cut short by --max-tokens" in result.stderr
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    settings = {"model": "m", "stream": True, "temperature": 0, "max_tokens": 2, "seed": 0}
    assert server.requests == [settings | {"messages": messages}]


def test_thinking_is_shown_as_progress_and_is_no_part_of_the_result(node, server):
    thinking = "".join(event({"choices": [{"delta": {"reasoning_content": text}}]}) for text in ("\nSo", " \x07four"))
    server.replies = [(200, says("") + thinking + says("4") + says(".", "stop") + DONE)]
    result = node.run("chat", "m", "2 + 2?")
    assert (result.stdout, result.stderr) == ("4.\n", "[Thinking: So \\x07four]\n")


def test_a_piped_prompt_is_read_as_windows_saves_it_and_the_answer_cannot_drive_a_terminal(node, server):
    server.replies = [(200, says("\x1b") + says("[2J\x9b\x07\r\n\tok", "stop") + DONE)]
    result = node.run("chat", "m", input="\ufeffone\r\ntwo\r\n")
    assert server.requests[0]["messages"] == [{"role": "user", "content": "one\ntwo"}]
    assert (result.stdout, result.stderr) == ("\\x1b[2J\\x9b\\x07\n\tok\n", "")


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((200, says("Half") + event({"error": {"message": "The worker was killed."}}) + DONE), "worker was killed"),
        ((200, says("Half", "stop")), "broke off"),
        ((404, json.dumps({"error": {"message": "No model m is deployed."}})), "No model m is deployed"),
    ],
)
def test_an_answer_that_fails_exits_non_zero_with_the_cause(node, server, reply, words):
    server.replies = [reply]
    assert words in node.refusal("chat", "m", "Hi")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["Hi"], "baton serve"), ([], "no prompt"), (["caf\udce9"], "not UTF-8"), (["Hi", "--temperature", "nan"], "nan")],
)
def test_what_cannot_be_sent_is_explained(node, arguments, words):
    assert words in node.refusal("chat", "m", *arguments)


def test_a_conversation_remembers_its_turns_but_not_a_failed_one(node, server):
    refusal = (400, json.dumps({"error": {"message": "Too long."}}))
    server.replies = [(200, says("A", "stop") + DONE), refusal, *[(200, says("B", "stop") + DONE)] * 2]
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"one\n\nlong\ntwo\n/new\nthree\n\x04")
    with node.start("chat", "m", stdin=terminal) as process:
        output, errors = process.communicate()
    os.close(keyboard), os.close(terminal)
    turns = [[message["content"] for message in request["messages"]] for request in server.requests]
    assert turns == [["one"], ["one", "A", "long"], ["one", "A", "two"], ["three"]]
    assert (process.returncode, output) == (0, "A\nB\nB\n")
    assert "Too long." in errors


def test_files_go_before_the_question_as_text(node, server, tmp_path):
    server.replies = [(200, says("Nine.", "stop") + DONE)]
    (tmp_path / "hours.pdf").write_bytes(drawn("We open at nine."))
    (tmp_path / "days.txt").write_text("Monday\r\nFriday\r\n", "utf-16")
    node.run("chat", "m", "When?", "--file", tmp_path / "hours.pdf", "--file", tmp_path / "days.txt")
    first, second = '"hours.pdf">\nWe open at nine.', '"days.txt">\nMonday\nFriday'
    expected = f"<document name={first}\n</document>\n<document name={second}\n</document>\nWhen?"
    assert server.requests[0]["messages"] == [{"role": "user", "content": expected}]
