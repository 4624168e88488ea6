"""Documents on a real node with a real model, through the official SDK and the command line."""

import base64
import http.client
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from baton_agent.documents.extraction import PAGE_LIMIT_S
from tests.gguf_models import smol_gguf
from tests.harness import serving, wait_for
from tests.worker.documents.making import by_hand, column, drawn, placed, prose

# The SDK marks text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

NOTE = drawn("The name of the harbour cat is Marmalade.")
QUESTION = "What is the name of the harbour cat?"


@pytest.fixture(scope="module")
def node():
    with serving(smol_gguf(), "--context", 2048) as node:
        yield node


def ask(node, **file):
    content = [{"type": "file", "file": file}, {"type": "text", "text": QUESTION}]
    settings = {"model": node.deployment()["name"], "temperature": 0, "max_tokens": 20}
    reply = node.client().chat.completions.create(messages=[{"role": "user", "content": content}], **settings)
    return reply.choices[0].message.content


def inline(document):
    return {"filename": "note.pdf", "file_data": base64.b64encode(document).decode()}


def extractors(node):
    return [child for child in psutil.Process(node.process.pid).children() if "extract" in child.cmdline()]


def test_a_model_answers_from_a_pdf_however_it_is_given(node, tmp_path):
    (path := tmp_path / "note.pdf").write_bytes(NOTE)
    answer = ask(node, **inline(NOTE))
    assert "Marmalade" in answer
    assert ask(node, file_id=node.client().files.create(file=path, purpose="user_data").id) == answer
    chat = ("chat", node.deployment()["name"], QUESTION, "--temperature", 0, "--max-tokens", 20)
    assert node.run(*chat, "--file", path).stdout == f"{answer}\n"


def test_a_document_that_does_not_fit_the_context_is_refused(node):
    with pytest.raises(openai.BadRequestError, match=r"2,?048"):
        ask(node, **inline(drawn(*(placed(column(60, 780, prose(seed, 58, 475))) for seed in range(5)))))


def test_others_are_answered_while_an_extractor_hangs_and_its_crash_is_a_422(node):
    with ThreadPoolExecutor() as pool:
        victim = pool.submit(ask, node, **inline(by_hand(*["0 0 1 1 re f " * 100_000] * 50)))
        (extractor,) = wait_for(lambda: extractors(node))
        extractor.suspend()
        assert node.client().completions.create(model=node.deployment()["name"], prompt="Once", max_tokens=3).usage
        os.kill(extractor.pid, signal.SIGKILL)
        with pytest.raises(openai.UnprocessableEntityError, match="crashed the extractor"):
            victim.result()
    assert "The job that extracts" in node.output


def test_a_client_that_hangs_up_ends_its_extraction(node):
    content = [{"type": "file", "file": inline(by_hand(*["0 0 1 1 re f " * 100_000] * 50))}]
    body = {"model": node.deployment()["name"], "messages": [{"role": "user", "content": content}]}
    connection = http.client.HTTPConnection(urlsplit(node.url).netloc)
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Authorization": f"Bearer {node.key}"})
    (extractor,) = wait_for(lambda: extractors(node))
    extractor.suspend()
    connection.close()
    wait_for(lambda: not extractor.is_running(), timeout_s=PAGE_LIMIT_S / 2)
