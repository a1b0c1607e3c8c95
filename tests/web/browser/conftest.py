import pytest
from playwright.sync_api import expect, sync_playwright

from sooner.web import cache
from tests.conftest import or_skip
from tests.servers import program
from tests.web.serving import TOKEN

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    """No wider: Playwright keeps an event loop running on this thread, and other tests need it."""
    with or_skip():
        chromium = program("chromium")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=chromium, args=[only_loopback])


@pytest.fixture
def page(browser, monkeypatch):
    """A tab whose clock a test may move on, so as not to wait for the next update."""
    monkeypatch.setattr(cache, "MAX_AGE", 0.0)
    with browser.new_context() as context:
        page, complaints = context.new_page(), []
        page.clock.install()
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda line: "Content Security" in line.text and complaints.append(line))
        yield page
    assert not complaints


@pytest.fixture
def visit(page, api):
    """Sign in to `api`'s server and open a path of it."""

    def visit(path=""):
        page.goto(f"{api.base_url}/{path}{'&' if '?' in path else '?'}token={TOKEN}")
        return page.locator("main")

    return visit
