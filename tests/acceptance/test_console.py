"""An operator's walk through the console of three installed nodes with a real model, down to the loss of two.

`BATON_SCREENSHOT=docs/console.png pytest tests/acceptance/test_console.py -k walk` makes the README's picture again.
"""

import contextlib
import json
import os
import re
import signal
import tarfile
import threading

import pytest
from playwright.sync_api import expect

from tests.agent.console.browser import attach, button, chromium, open_chat, region, say, sign_in, tab, visit
from tests.gguf_models import smol_gguf
from tests.harness import Node
from tests.models import SMOL, download
from tests.worker.documents.making import drawn

MODEL = "SmolLM2-135M-Instruct"
TOPICS = ("the tides", "sourdough", "a lighthouse", "prime numbers", "bees", "the Nile", "chess")


@pytest.fixture
def nodes(baton, tmp_path):
    with contextlib.ExitStack() as stack:
        nodes = {}
        for name in ("atlas", "birch", "cedar"):
            join = ("--join", nodes["atlas"].run("invite").stdout.strip()) if nodes else ()
            running = Node(tmp_path / name, baton=baton).running("--name", name, "--mesh", "127.0.0.1:0", *join)
            nodes[name] = stack.enter_context(running)
        yield nodes


@contextlib.contextmanager
def traffic(node):
    done = threading.Event()

    def ask():
        with node.client() as client:
            while not done.is_set():
                for topic in (topic for topic in TOPICS if not done.is_set()):
                    messages = [{"role": "user", "content": f"Tell me about {topic}."}]
                    client.chat.completions.create(model=MODEL, messages=messages, max_tokens=48)

    threads = [threading.Thread(target=ask) for _ in range(2)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


def deploy(page, name, slices=None):
    visit(page, "Models")
    button(page, f"Deploy {name}").click()
    if slices:
        page.get_by_label("Slices", exact=True).fill(str(slices))
        page.get_by_label("Context, in tokens").fill("2048")
        expect(page.get_by_role("table", name="Plan").get_by_role("row")).to_have_count(1 + slices)
    button(page, "Deploy").click()
    expect(page.get_by_role("row").filter(has=button(page, f"Redeploy {name}"))).to_contain_text("ready")


def test_a_walk_deploys_chats_and_explains_a_crash_a_lost_node_and_its_own_nodes_silence(nodes):
    atlas, birch, cedar = nodes.values()
    atlas.run("import", smol_gguf(), "--name", MODEL)
    with chromium() as browser, tab(browser, birch.url, device_scale_factor=1.5) as page:
        sign_in(page, birch.key)
        deploy(page, MODEL, slices=3)
        open_chat(page, MODEL)
        attach(page, "note.pdf", drawn("The name of the harbour cat is Marmalade."))
        expect(say(page, "What is the name of the harbour cat?")).to_contain_text(re.compile("Marmalade.*tokens in"))

        visit(page, "Overview")
        with traffic(atlas):
            expect(page.get_by_role("group", name="Cache hits")).to_contain_text(re.compile(r"[5-9]\d%"))
            expect(page.get_by_role("group", name="Output")).to_contain_text(re.compile(r"[1-9].* tokens/s"))
            expect(page.get_by_role("heading", name="The cluster is healthy")).to_be_visible()
            expect(region(page, "Failures")).to_contain_text("None lately.")
            expect(page.locator(".link.direct")).to_have_count(3)
            if path := os.environ.get("BATON_SCREENSHOT"):
                page.wait_for_timeout(30_000)  # for the rates to have a history
                page.screenshot(path=path, full_page=True)

        (victim,) = (part["pid"] for part in atlas.deployment()["slices"] if part["node"] == "cedar")
        os.kill(victim, signal.SIGSEGV)
        expect(region(page, "Failures")).to_contain_text(re.compile("cedar.*(SIGSEGV|segmentation)", re.IGNORECASE))
        cedar.process.kill()
        expect(page.get_by_role("heading", name="Node cedar is not responding")).to_be_visible()
        expect(page.locator(".node.bad")).to_contain_text("cedar")
        with page.expect_download() as saved:
            button(page, "Download bundle").click()
        with tarfile.open(saved.value.path()) as bundle:
            (summary,) = (bundle.extractfile(each).read() for each in bundle if each.name.endswith("summary.md"))
        assert b"cedar" in summary[:500]

        button(page, f"Undeploy {MODEL}").click()
        button(page, "Undeploy").click()
        expect(region(page, "Deployments")).to_contain_text("Nothing is deployed.")
        birch.process.send_signal(signal.SIGSTOP)
        try:
            expect(page.get_by_role("alert").first).to_contain_text("Node birch is not answering.")
        finally:
            birch.process.send_signal(signal.SIGCONT)
        expect(page.get_by_text("Live from birch")).to_be_visible()


def test_a_job_gets_its_loss_curve_and_its_adapter_is_deployed_and_answers(baton, tmp_path):
    lines = ({"prompt": f"Say {topic}.", "completion": f"Here is {topic}."} for topic in TOPICS * 2)
    (data := tmp_path / "data.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    with Node(tmp_path / "node", baton=baton).running() as node, chromium() as browser, tab(browser, node.url) as page:
        node.run("import", download(SMOL), "--name", MODEL)
        sign_in(page, node.key)
        visit(page, "Training")
        expect(page.get_by_text("There are none yet.")).to_be_visible()
        node.run("train", MODEL, data, "--name", "tuned", "--epochs", 1, "--batch-size", 2, "--validation", "20%")
        expect(page.get_by_role("article")).to_contain_text("succeeded")
        expect(page.get_by_role("img", name=re.compile(r"training loss from \d.*validation loss"))).to_be_visible()
        deploy(page, "tuned")
        expect(page.get_by_role("table")).to_contain_text(f"adapter of {MODEL}")
        open_chat(page, "tuned")
        expect(say(page, "Say bees.")).to_contain_text(re.compile("tuned.*tokens in", re.DOTALL))
