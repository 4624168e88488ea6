"""`make acceptance`: the journal and the collector, from the installed package."""

import base64
import contextlib
import json
import os
import signal
import tarfile

import httpx
import openai
import pytest

from tests.agent.diagnostics.records import is_whole, own_records
from tests.agent.diagnostics.test_standalone import Collector
from tests.harness import Node, wait_for
from tests.killing import small_disk
from tests.models import SMOL, download
from tests.worker.documents.making import drawn

CANARY = "zebracanary"
ASKED = [{"role": "user", "content": f"Repeat the word {CANARY} many times."}]


@pytest.fixture
def collector(baton, tmp_path):
    collector = Collector(tmp_path / "collector")
    collector.node.baton = list(baton)
    collector.start()
    yield collector
    collector.kill()


def attached(content):
    data = f"data:application/pdf;base64,{base64.b64encode(content).decode()}"
    return [{"role": "user", "content": [{"type": "file", "file": {"filename": f"{CANARY}.pdf", "file_data": data}}]}]


def misuse(node, model):
    """Requests that fail in as many places as can be reached, each with the canary in what is at fault."""
    chat = node.client().chat.completions.create
    schema = {"type": "string", "pattern": f"({CANARY}", "description": CANARY}
    for wrong in (
        {"model": CANARY},
        {"messages": [{"role": CANARY, "content": CANARY}]},
        {"messages": [{"role": "user", "content": f"{CANARY} " * 2000}]},
        {"messages": attached(f"%PDF-1.7 {CANARY}".encode())},
        {"response_format": {"type": "json_schema", "json_schema": {"name": CANARY, "schema": schema}}},
        {"temperature": CANARY},
    ):
        with pytest.raises(openai.APIStatusError):
            chat(**{"model": model, "messages": ASKED} | wrong)
    for key, body in ((node.key, f'{{"{CANARY}'), (CANARY, "{}")):
        url, headers = f"{node.url}/v1/chat/completions?{CANARY}", {"Authorization": f"Bearer {key}"}
        assert httpx.post(url, content=body, headers=headers, trust_env=False).is_client_error


def test_no_prompt_answer_document_key_or_invite_enters_a_journal_a_log_or_a_bundle(baton, collector, tmp_path):
    first, second, late = (Node(tmp_path / name, baton=baton) for name in ("first", "second", "late"))
    reporting = ("--collector", collector.send)
    with first.running(download(SMOL), "--slices", 2, "--context", 512, "--mesh", "127.0.0.1:0", *reporting):
        model, chat = first.deployment()["name"], first.client().chat.completions.create
        invite, named_key = first.run("invite").stdout.strip(), first.run("key", "create", "app").stdout.strip()
        with second.running("--join", invite, "--name", "second", *reporting):
            for spent in (invite, invite[:-9]):
                late.refusal("serve", "--listen", "127.0.0.1:0", "--name", "late", "--join", spent, *reporting)
            chat(model=model, messages=attached(drawn(CANARY)), max_tokens=4)
            misuse(first, model)
            answer = ""
            for number, chunk in enumerate(chat(model=model, messages=ASKED, stream=True, max_tokens=60, seed=1)):
                answer += chunk.choices[0].delta.content or ""
                if number == 2:
                    os.kill(first.pids()[0], signal.SIGSEGV)
            wait_for(lambda: collector.records(None, kinds=("worker_exited",)))
            second.run("bundle", "-o", tmp_path / "bundle.tar.gz")
            shown = second.run("events", "--json").stdout + second.run("logs").stdout
            outputs = first.output + second.output
    assert all(word in shown for word in ("SIGSEGV", "Segmentation fault", '"refused"', "Refused to let late join"))
    assert len(collector.records("late", kinds=("join_failed",))) == 2
    files = [path for folder in ("journal", "collected", "logs") for path in tmp_path.glob(f"*/{folder}/**/*.*")]
    with tarfile.open(tmp_path / "bundle.tar.gz") as bundle:
        contents = [bundle.extractfile(member).read() for member in bundle if member.isfile()]
    everything = b"".join([*contents, *(path.read_bytes() for path in files), (shown + outputs).encode()])
    assert len(files) > 8 and len(answer) > 30
    # Nothing was struck out either: that is only the last defence.
    for secret in (CANARY, answer[:30], first.key, named_key, invite[:60], collector.send[11:43], "[secret]"):
        assert secret.encode() not in everything, secret


def test_a_full_disk_stops_no_event_and_a_follower_reads_the_logs_of_a_node_that_was_killed(baton, tmp_path):
    first = Node(tmp_path / "first", baton=baton)
    with small_disk(tmp_path / "disk", 8 << 20) as leave, first.running("--mesh", "127.0.0.1:0", "--name", "first"):
        second = Node(tmp_path / "disk/second", baton=baton)
        with (
            second.running("--join", first.run("invite").stdout.strip(), "--name", "second"),
            first.start("events", "--follow", "--json", "--node", "second") as follower,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(follower.terminate)
            leave(0)
            (second.state / "journal").rename(second.state / "aside")  # its last block still had room
            events = (json.loads(line) for line in follower.stdout)
            full = next(each for each in events if each["event"].get("condition") == "full")
            beat = next(each for each in events if each["kind"] == "heartbeat")
            second.process.kill()
        assert full["sequence"] < beat["sequence"]
        assert not list(own_records(second.state / "journal"))
        assert "second agent: Node second is listening" in first.run("logs", "--node", "second").stdout


def test_a_node_whose_collector_is_frozen_starts_and_stops_and_delivers_in_its_next_life(baton, collector, tmp_path):
    node = Node(tmp_path / "node", baton=baton, environment={"BATON_COLLECTOR": collector.send})
    collector.process.send_signal(signal.SIGSTOP)
    with node.running("--name", "patient"):
        pass
    assert node.process.returncode == 0
    collector.process.send_signal(signal.SIGCONT)
    with node.running():
        pass
    assert is_whole(records := collector.records("patient")) and len({each.process for each in records}) == 2
