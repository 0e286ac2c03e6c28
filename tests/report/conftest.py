"""Opens reports from their files in headless Chromium. Any error or request fails the test."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import sparring

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
SCREENS = {
    "wide": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True},
}


@pytest.fixture(scope="module")
def chromium():
    """Not for the session: Playwright keeps an event loop running, which other tests must not find."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)


@pytest.fixture
def screen():
    """The mark `on_both_screens` overrides it."""
    return "wide"


@pytest.fixture
def browser(chromium, screen):
    with chromium.new_context(offline=True, reduced_motion="reduce", **SCREENS[screen]) as context:
        yield context


@pytest.fixture
def show(browser, tmp_path):
    page, opened = browser.new_page(), set()
    page.set_default_timeout(120_000)
    page.complaints, page.requests = [], []
    page.on("console", lambda message: page.complaints.append(message.text))
    page.on("pageerror", lambda error: page.complaints.append(error))
    page.on("dialog", lambda dialog: (page.complaints.append(dialog), dialog.dismiss()))
    page.on("request", lambda request: page.requests.append(request.url))

    def show(source):
        written = getattr(source, "suffix", "") == ".html"
        path = source if written else sparring.report(source, out=tmp_path / f"{len(opened)}.html").path
        opened.add(path.as_uri())
        page.goto(path.as_uri())
        return page

    yield show
    if opened:  # a test that was skipped leaves a blank page
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, "a phone would have to scroll sideways"
    page.close()
    assert (page.complaints, set(page.requests)) == ([], opened)
