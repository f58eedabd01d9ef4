"""A real Chromium for the dashboard's tests."""

import shutil

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


# Not for the session: Playwright's event loop would prevent `asyncio.run` in other modules.
@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not CHROMIUM:
        pytest.skip("Chromium is not on the PATH")
    playwright.expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    """Fail on an uncaught error, a dialog, a CSP violation or a request to another host."""
    with browser.new_context() as context:
        page, errors, hosts = context.new_page(), [], set()
        page.on("pageerror", errors.append)
        page.on("dialog", lambda dialog: errors.append(dialog) or dialog.dismiss())
        page.on("console", lambda message: "Content Security" in message.text and errors.append(message))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
    assert not errors and len(hosts) == 1
