"""A real Chromium, whose page may show no error and may call only the server."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser")
_CHROMIUM = next(filter(None, map(shutil.which, _NAMES)), None)
needs_chromium = pytest.mark.skipif(
    not (_CHROMIUM or os.environ.get("CI")), reason="needs Chromium"
)
expect.set_options(timeout=60_000)


@contextmanager
def launched():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=_CHROMIUM)


@contextmanager
def phones_page(browser, url):
    page, problems = browser.new_page(viewport={"width": 340, "height": 700}), []
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda r: r.url.startswith(url) or problems.append(r.url))
    yield page
    page.close()
    assert problems == []
