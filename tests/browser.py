"""A real Chromium for the tests of the console, the review page and the report."""

import re
import shutil
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.harness import TIMEOUT_S, require_tool

VIEWPORT_WIDTHS = 1440, 768, 390
MARKUP = '<img src=x onerror="document.body.remove()"><b id="injected">'
_OFFLINE_ARGS = ["--disable-background-networking", "--disable-component-update", "--disable-gpu"]

expect.set_options(timeout=TIMEOUT_S * 1000)


@pytest.fixture(scope="module")
def browser():
    path = require_tool(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_OFFLINE_ARGS)


@pytest.fixture
def page(browser):
    """A browser page. Teardown asserts that it raised no script error and requested only loopback URLs."""
    page = browser.new_page(viewport={"width": VIEWPORT_WIDTHS[0], "height": 900})
    errors = []
    hosts = set()
    page.set_default_timeout(TIMEOUT_S * 1000)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: hosts.update(re.findall(r"^\w+://([^:/]+)", request.url)))
    yield page
    page.close()
    assert (errors, hosts - {"127.0.0.1"}) == ([], set())


def assert_no_overflow(page, exempt="select, option"):
    """Assert that at each of `VIEWPORT_WIDTHS` no element overflows horizontally, except those matching `exempt`."""
    for width in reversed(VIEWPORT_WIDTHS):
        page.set_viewport_size({"width": width, "height": 900})
        overflowing = page.locator(f"html, body :not({exempt})").evaluate_all(
            "elements => elements.filter(element => element.scrollWidth > element.clientWidth + 1)"
            ".map(element => element.outerHTML.slice(0, 200))"
        )
        assert overflowing == [], width


def fetch(url, **options):
    return build_opener(ProxyHandler({})).open(Request(url, **options), timeout=TIMEOUT_S)


def start_review(start_command, recording, output_directory):
    """Start `chipnode review` on `recording`, and return the process and its URL."""
    review = start_command("review", recording, "--out", output_directory, "--http", 0)
    return review, review.wait_for_log(r"(http://\S+)\n")[1]
