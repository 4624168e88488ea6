"""The console in Chromium, on one real node. What one node cannot show, such as a relay, is put in its answers."""

import json
import re
import tarfile
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect

from tests.agent.console.browser import (
    NARROW,
    attach,
    button,
    chromium,
    fits_the_screen,
    open_chat,
    region,
    say,
    sign_in,
    tab,
    visit,
)
from tests.gguf_models import smol_gguf
from tests.harness import serving, wait_for
from tests.worker.documents.making import drawn

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>&amp;"
CHAT = "**/v1/chat/completions"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def node(browser):
    with serving(smol_gguf(), "--name", "atlas", "--context", 4096, "--parallel", 1) as node:
        yield node


@pytest.fixture(scope="module")
def model(node):
    return node.deployment()["name"]


@pytest.fixture
def page(browser, node):
    with tab(browser, node.url) as page:
        yield page


def answer_with(page, route, body):
    page.route(f"**/console/api/{route}", lambda asked: asked.fulfill(json=body))


def test_a_key_is_asked_for_kept_out_of_urls_and_forgotten_on_signing_out(page, node, model):
    urls = []
    page.on("request", lambda asked: urls.append(asked.url))
    for wrong in ("wrong", "ключ"):
        page.get_by_label("API key").fill(wrong)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("not a key of this cluster")
    sign_in(page, f" {node.key} ")
    page.reload()
    expect(page.get_by_role("heading", name="The cluster is healthy")).to_be_visible()
    expect(page.get_by_role("table", name=f"Slices of {model}")).to_contain_text(re.compile(r"0–29atlas.*\d MB of \d"))
    with page.expect_download() as download:
        button(page, "Download bundle").click()
    with tarfile.open(download.value.path()) as bundle:
        assert any(name.endswith("summary.md") for name in bundle.getnames())

    page.context.set_offline(True)
    expect(page.get_by_role("alert").first).to_contain_text("Node atlas is not answering. What you see is from")
    expect(page.get_by_role("heading", name="The cluster is healthy")).to_be_hidden()
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)

    button(page, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_focused()
    assert node.key not in page.evaluate("JSON.stringify([sessionStorage, localStorage, document.cookie])")
    assert not [url for url in urls if node.key in url]


def test_the_keyboard_alone_undeploys_and_deploys_and_keeps_its_place_meanwhile(page, node, model):
    def press(name, role="button"):
        target = page.get_by_role(role, name=name, exact=True)
        expect(target).to_be_visible()
        for _ in range(20):
            if target.evaluate("element => element === document.activeElement"):
                return page.keyboard.press("Enter")
            page.keyboard.press("Tab")
        pytest.fail(f"Tab does not reach {name}.")

    sign_in(page, node.key)
    press("Models", "link")
    press(f"Undeploy {model}")
    press("Undeploy")
    expect(page.get_by_role("dialog")).to_be_hidden()
    press(f"Deploy {model}")
    assert node.status()["deployments"] == []
    page.keyboard.type("31")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("30 layers")
    for key in ("Backspace", "Backspace", "1", "Tab", *"4000", "Tab", "2"):
        page.keyboard.press(key)
    expect(page.get_by_role("dialog")).to_contain_text("1 slice · context 4,000 · 2 at once")
    page.set_viewport_size(NARROW | {"height": 480})
    page.get_by_role("dialog").evaluate("dialog => dialog.scrollTo(0, dialog.scrollHeight)")
    expect(button(page, "Deploy")).to_be_in_viewport(ratio=0.99)
    held = []
    page.route("**/console/api/deploy", lambda asked, _: held.append(asked))
    page.keyboard.press("Enter")
    wait_for(lambda: page.get_by_role("progressbar").is_visible() and held)[0].continue_()
    expect(page.get_by_role("cell", name="ready")).to_be_visible()
    expect(button(page, f"Redeploy {model}")).to_be_focused()
    assert [node.deployment()[name] for name in ("state", "context", "parallel")] == ["ready", 4000, 2]


def test_a_chat_reads_a_pdf_remembers_it_can_be_stopped_and_leaves_no_file(page, node, model):
    sign_in(page, node.key)
    open_chat(page, model)
    question = "What is the name of the harbour cat?"
    attach(page, "broken.pdf", b"%PDF-1.7 and no more")
    expect(say(page, question).get_by_role("alert")).to_contain_text("broken.pdf")
    expect(page.get_by_label("Message", exact=True)).to_have_value(question)
    button(page, "Remove broken.pdf").click()
    attach(page, "note.pdf", drawn("The name of the harbour cat is Marmalade."))
    expect(say(page, question)).to_contain_text(re.compile(r"Marmalade.*\d+ tokens in"))

    endless = {"ignore_eos": True, "max_tokens": 3500}
    page.route(CHAT, lambda asked: asked.continue_(post_data=asked.request.post_data_json | endless))
    with page.expect_request(CHAT) as sent:
        answer = say(page, "Go on.")
    first, reply, _ = sent.value.post_data_json["messages"]
    assert (first["content"][0]["type"], "Marmalade" in reply["content"]) == ("file", True)
    expect(answer.locator(".answer")).not_to_be_empty()
    button(page, "Stop").click()
    expect(answer).to_contain_text("Stopped.")
    page.route(CHAT, lambda *_: None)  # it is never answered
    expect(say(page, "Go on.")).not_to_contain_text("Stopped.")
    page.get_by_role("log").press("Escape")
    expect(answer).to_contain_text("Stopped.")
    wait_for(lambda: node.deployment()["slices"][0]["sequences"] == 0)
    assert "note.pdf" in [file.filename for file in node.client().files.list()]
    button(page, "New chat").click()
    expect(page.get_by_role("log")).to_contain_text("Ask anything")
    wait_for(lambda: page.title() and not node.client().files.list().data)  # the first call lets the page's requests go


def test_a_clients_key_gets_only_the_chat_which_shows_text_as_text_until_it_is_revoked(page, node, model):
    sign_in(page, node.run("key", "create", "ada").stdout.strip())
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Chat"])
    expect(button(page, "Download bundle")).to_have_count(0)
    open_chat(page, model)
    chunk = {"choices": [{"delta": {"content": f"{MARKUP}\u2028猫", "reasoning_content": MARKUP}}]}
    page.route(CHAT, lambda asked: asked.fulfill(body=f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n"))
    answer = say(page, MARKUP)
    expect(answer.get_by_role("alert")).to_contain_text("This answer is incomplete.")
    assert answer.locator(".answer").text_content() == f"{MARKUP}\u2028猫"
    expect(page.get_by_role("log").locator("img, b")).to_have_count(0)
    page.unroute(CHAT)
    node.run("key", "revoke", "ada")
    expect(page.get_by_label("API key")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("was revoked")


def test_a_troubled_cluster_is_drawn_and_explained_as_text_on_a_narrow_screen(page, node):
    status, long = node.status(), "n" * 63
    (own,), (deployment,) = status["nodes"], status["deployments"]
    own["links"] = [{"node": long, "path": "direct", "round_trip_ms": 41.5}]
    far = own | {"name": long, "links": [{"node": "atlas", "path": "relayed", "round_trip_ms": 43}]}
    status["nodes"] += [far | {"problems": [MARKUP]}, own | {"name": "cedar", "state": "dead", "links": None}]
    deployment |= {"name": MARKUP + long, "state": "waiting", "reason": f"Needs cedar. {MARKUP}"}
    deployment["slices"][0] |= {"node": long, "resident_bytes": 3 * 10**9, "estimated_bytes": 2 * 10**9}
    answer_with(page, "status", status)
    finding = {
        "kind": "worker",
        "node": long,
        "time_s": 0,
        "last_s": 9,
        "headline": MARKUP,
        "remedy": "Run `baton doctor` or `dmesg`.",
    }
    answer_with(
        page, "failures", [finding | {"evidence": [], "consequences": [], "last_lines": [MARKUP * 9], "count": 2}]
    )
    page.set_viewport_size(NARROW)
    sign_in(page, node.key)
    expect(page.get_by_role("heading", name="Node cedar is not responding, and 2 more problems")).to_be_visible()
    expect(region(page, "Nodes").get_by_role("img")).to_have_accessible_name(
        f"Nodes and links. atlas to {long}: relayed 41.5 ms. atlas to cedar: no link."
    )
    expect(region(page, "Deployments")).to_contain_text("3 GB of 2 GB (over)")
    page.get_by_text("Evidence").click()
    for words in (f"Needs cedar. {MARKUP}", "Run baton doctor or dmesg.", "2 times", MARKUP * 9):
        expect(region(page, "Failures")).to_contain_text(words)
    expect(page.get_by_role("main").locator("img")).to_have_count(0)
    assert fits_the_screen(page)
    for name, sign in (("Models", "30 layers"), ("Chat", "Ask anything")):
        visit(page, name)
        expect(page.get_by_role("main")).to_contain_text(sign)
        assert fits_the_screen(page)


def test_a_deployment_that_is_short_of_a_replica_is_not_called_healthy(page, node):
    status = node.status()
    (deployment,) = status["deployments"]
    deployment["slices"].append(deployment["slices"][0] | {"replica": 2})
    deployment["pipelines"].append({"replica": 2, "state": "waiting", "reason": "Needs cedar."})
    deployment |= {"name": "m", "replicas": 2}
    answer_with(page, "status", status)
    sign_in(page, node.key)
    expect(page.get_by_role("heading", name="m answers on 1 of its 2 replicas")).to_be_visible()
    for words in ("2 replicas · 2 slices", "replica 1", "replica 2"):
        expect(region(page, "Deployments")).to_contain_text(words)
    expect(region(page, "Deployments").locator(".layer-bar")).to_have_count(2)


def test_a_fault_that_stands_is_the_verdict_though_every_node_is_alive(page, node):
    full = {"kind": "disk_full", "node": "atlas", "time_s": 0, "last_s": 0, "headline": "The disk of atlas is full."}
    full |= {"lasting": True, "evidence": [], "consequences": [], "last_lines": []}
    past = [full | {"kind": "partition", "mended_s": 5}, full | {"kind": "worker_failed", "lasting": False}]
    answer_with(page, "failures", [*past, full])
    sign_in(page, node.key)
    expect(page.get_by_role("heading", name="The disk of atlas is full", exact=True)).to_be_visible()


def test_a_loss_curve_spans_pages_of_events_and_takes_the_later_figures_of_a_repeated_step(page, node):
    job = {"id": "ftjob-1", "model": "base", "status": "running", "created_at": 0}
    steps = [{"step": step, "train_loss": 9 if step > 1 else 4} for step in range(1, 1501)]

    def events(asked):
        query = parse_qs(urlsplit(asked.request.url).query)
        all_events = [
            {"id": str(index), "type": "metrics", "data": data | {"total_steps": 2000}}
            for index, data in enumerate(steps)
        ]
        older, limit = all_events[: int(query.get("after", [len(steps)])[0])][::-1], int(query["limit"][0])
        asked.fulfill(json={"data": older[:limit], "has_more": len(older) > limit})

    page.route("**/v1/fine_tuning/jobs?*", lambda asked: asked.fulfill(json={"data": [job], "has_more": False}))
    page.route("**/ftjob-1/events?*", events)
    page.set_viewport_size(NARROW)
    sign_in(page, node.key)
    visit(page, "Training")
    expect(page.get_by_role("img", name="Loss curve: training loss from 4 to 9")).to_be_visible()
    expect(page.get_by_role("progressbar", name="Step 1,500 of 2,000")).to_be_visible()
    steps += [{"step": step, "train_loss": 2} for step in range(2, 1501)] + [{"step": 1500, "valid_loss": 3}]
    job |= {"status": "failed", "error": {"message": "The loss is not finite."}}
    expect(page.get_by_role("img", name="training loss from 4 to 2, validation loss from 3 to 3")).to_be_visible()
    expect(page.get_by_role("article")).to_contain_text("The loss is not finite.")
    expect(page.locator(".levels span").last).to_have_text("4")  # and no longer 10
    assert fits_the_screen(page)


def test_rates_leave_out_a_node_that_restarted_or_did_not_answer(page):
    def figures(started_s, **tokens):
        zeros = dict.fromkeys(("prompt_tokens", "cached_tokens", "accepted_guesses", "rejected_guesses"), 0)
        tally = zeros | {"first_token_s": {"count": 0, "sum": 0}}
        models = {name: tally | {"generated_tokens": count} for name, count in tokens.items()}
        return {"started_s": started_s, "deployments": models}

    before = {"a": figures(1, m=100), "restarted": figures(1, m=5), "back": None, "gone": figures(1, m=9)}
    now = {"a": figures(1, m=130, new=4), "restarted": figures(2, m=50), "back": figures(1, m=900), "gone": None}
    gains = "async (readings) => (await import('console/rates.js')).gains(...readings)"
    assert page.evaluate(gains, [{"nodes": before}, {"nodes": now}])["generated"] == 34
