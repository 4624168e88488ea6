"""One real cluster, whose worker crashes and whose node is then destroyed. `tests/acceptance` has the other faults."""

import base64
import os
import re
import shutil
import signal

import httpx
import openai
import pytest

from tests.agent.diagnostics.report.scenes import Bundle, deploy_tiny, until_collected
from tests.harness import Node
from tests.network.agents import NO_ROOM, Machine

PROMPT, DOCUMENT = "canaryinaprompt", "canaryinadocument"


def converse(node):
    """Gives the answer. A request that is refused quotes what was sent, and must leave no trace either."""
    attachment = {
        "filename": "notes.txt",
        "file_data": f"data:text/plain;base64,{base64.b64encode(DOCUMENT.encode()).decode()}",
    }
    messages = [{"role": "user", "content": [{"type": "text", "text": PROMPT}, {"type": "file", "file": attachment}]}]
    letters = {str(token): 100 for token in range(262, 287)}
    with node.client() as client:
        with pytest.raises(openai.APIStatusError):
            client.chat.completions.create(model="tiny", messages=[{"role": PROMPT, "content": PROMPT}])
        reply = client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=24, seed=1, logit_bias=letters
        )
    return reply.choices[0].message.content


def injected(causes):
    """A machine that is busy with other tests may really starve a node, which a summary rightly tells."""
    return [cause for cause in causes if not re.search("was frozen|delayed messages", cause)]


def test_a_crash_is_named_with_its_node_after_that_node_and_its_files_are_gone(tmp_path):
    hub, spoke = Machine(tmp_path, "hub"), Machine(tmp_path, "spoke")
    with hub.running("--name", "hub", "--mesh", "127.0.0.1:0", *NO_ROOM):
        invite = hub.run("invite").stdout.strip()
        with spoke.running("--name", "spoke", "--join", invite):
            worker = deploy_tiny(hub, 1)
            answer = converse(spoke)
            os.kill(worker["pid"], signal.SIGSEGV)
            until_collected(hub, "worker_exited", "spoke")
            spoke.kill()
        shutil.rmtree(spoke.state)
        until_collected(hub, "knocked", "hub")
        headers = {"Authorization": f"Bearer {hub.key}"}
        with httpx.Client(base_url=f"{hub.url}/console/api", headers=headers, timeout=None, trust_env=False) as console:
            failures = console.get("failures").raise_for_status().json()
            (tmp_path / "downloaded").write_bytes(console.get("bundle").raise_for_status().content)
    downloaded, from_files = Bundle(tmp_path / "downloaded"), Bundle.of(Node(hub.state))

    causes = [
        "The worker on node spoke for layers 0-3 of tiny crashed with a segmentation fault (SIGSEGV).",
        "Node spoke was killed: its process died with no clean stop.",
    ]
    assert injected(downloaded.causes) == injected(from_files.causes) == causes
    assert injected(failure["headline"] for failure in failures) == causes[::-1]
    assert from_files.printed.startswith(f"First cause: {from_files.causes[0]}\n  Node: ")
    assert b"Segmentation fault" in downloaded.files["nodes/spoke/logs/tiny.layers-0-3.log"]
    assert downloaded.lines("nodes/spoke/snapshots.jsonl")

    assert len(answer) >= 16
    secrets = (PROMPT, DOCUMENT, base64.b64encode(DOCUMENT.encode()).decode(), answer[:12], hub.key[-20:], invite[-20:])
    everything = b"".join(content for bundle in (downloaded, from_files) for content in bundle.files.values())
    assert [secret for secret in secrets if secret.encode() in everything] == []
