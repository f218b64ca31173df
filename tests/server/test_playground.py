import json
import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.conftest import HOSTILE_NAME, KEY

NAMES = ("chromium-headless-shell", "chromium", "chromium-browser")
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
pytestmark = pytest.mark.skipif(not (CHROMIUM or os.environ.get("CI")), reason="needs Chromium")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, server):
    page, problems = browser.new_page(viewport={"width": 340, "height": 700}), []
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda r: r.url.startswith(server.url) or problems.append(r.url))
    yield page
    page.close()
    assert problems == []


def test_side_by_side_by_keyboard_with_a_curl_line_that_works(page, server, references):
    page.goto(f"{server.url}/playground")
    expect(page.get_by_label("Prompt")).to_be_focused()
    page.keyboard.type("it's <b>the</b> river")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#answers")).to_have_attribute("aria-busy", "false")
    expect(page.locator("article h2")).to_have_text(["base", "one", "two"])
    expected = [
        references[name].text("it's <b>the</b> river", 64) for name in ("base", "one", "two")
    ]
    assert page.locator(".text").all_text_contents() == expected
    assert page.locator(".text *").count() == 0
    expect(page.locator(".stats").first).to_contain_text("first token")
    curl = page.locator("pre").nth(1).text_content()
    answer = subprocess.run(curl, shell=True, capture_output=True, check=True).stdout
    assert json.loads(answer) == [{"generated_text": expected[1]}]


def test_a_key_a_prefix_errors_and_stopping_on_a_narrow_screen(page, server):
    page.goto(f"{server.url}/guarded/playground")
    for key, message in (("wrong", "key is wrong"), (KEY, "")):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#problem")).to_contain_text(message)
    page.get_by_label("Prompt").fill("one")
    page.get_by_label("Top p").fill("7")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("article .error").last).to_contain_text("top_p")
    expect(page.locator("article h2").last).to_have_text(HOSTILE_NAME)
    assert KEY not in page.locator("pre").last.text_content()

    page.get_by_label("Top p").fill("")
    page.get_by_role("button", name="Generate").click()
    page.keyboard.press("Escape")  # within the second that this application waits for a group
    expect(page.locator(".stats").last).to_contain_text("stopped")
    expect(page.get_by_role("button", name="Generate")).to_be_focused()
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
