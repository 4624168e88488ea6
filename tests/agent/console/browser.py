"""The system's Chromium, and what an operator does in it."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

# The limit only turns a hang into a failure.
PATIENCE_MS = 120_000
WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 360, "height": 740}
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("The console's tests need `chromium`.")
    expect.set_options(timeout=PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=program, args=_FLAGS)) as browser,
    ):
        yield browser


@contextlib.contextmanager
def tab(browser, url, **options):
    """A page that must raise no error, break no rule of its policy, and ask nothing of any other origin."""
    faults = []
    with contextlib.closing(browser.new_context(**{"viewport": WIDE, **options})) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda asked: asked.url.startswith((url, "data:", "blob:")) or faults.append(asked.url))
        page.goto(url)
        try:
            yield page
        finally:
            assert not faults


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation")).to_be_visible()


def visit(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def open_chat(page, model):
    """With greedy answers of a few tokens."""
    visit(page, "Chat")
    page.get_by_role("combobox", name="Model").select_option(model)
    button(page, "Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("20")


def attach(page, name, content):
    with page.expect_file_chooser() as chooser:
        button(page, "Attach a PDF").click()
    chooser.value.set_files({"name": name, "mimeType": "application/pdf", "buffer": content})


def say(page, words):
    """Gives the answer's element."""
    page.get_by_label("Message", exact=True).fill(words)
    page.keyboard.press("Enter")
    return page.locator(".said.assistant").last


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")
