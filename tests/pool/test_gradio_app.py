"""The example app, with real models, in a real Chromium."""

import runpy
import shutil
from pathlib import Path

import pytest

from tests.support.gateway import find_free_port, wait_until
from tests.support.pools import is_idle

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
TOKEN_COUNT = 12
LONG_TIMEOUT = {"timeout": 120_000}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    for package in ("gradio", "transformers"):
        pytest.importorskip(package)
    try:
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gradio_app.py"))
    except OSError as error:
        pytest.skip(f"the models cannot be downloaded: {error}")
    with example["pool"]:
        yield example
        example["app"].close()


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
@pytest.mark.timeout(400)
def test_story_is_preempted_by_another_tab_shows_why_and_is_unchanged(example):
    pool = example["pool"]
    with pool.use("writer") as model:
        *_, (expected_story, _) = example["generate_story"](model, example["opening"].value, TOKEN_COUNT)
    _, url, _ = example["app"].launch(server_name="127.0.0.1", server_port=find_free_port(), prevent_thread_lock=True)
    with playwright.sync_playwright() as runtime:
        browser = runtime.chromium.launch(executable_path=CHROMIUM).new_context()
        browser.route(lambda address: not address.startswith(url), lambda route: route.abort())
        writer, other_page = browser.new_page(), browser.new_page()
        for page in (writer, other_page):
            page.goto(url, **LONG_TIMEOUT)
        writer.get_by_label("Tokens").fill(str(TOKEN_COUNT), **LONG_TIMEOUT)
        other_page.get_by_label("Similarity").wait_for(**LONG_TIMEOUT)

        # On any machine, the story must not end before the second tab has sent its request.
        def wait_for_other_request(*_):
            wait_until(lambda: pool.status().waiting or pool.status().models["embedder"].loads)

        with pool.use("writer") as model:
            model.register_forward_hook(wait_for_other_request)
        writer.get_by_role("button", name="Write").click()
        wait_until(lambda: writer.wait_for_timeout(20) or pool.status().leases)
        other_page.get_by_role("button", name="Compare").click()

        playwright.expect(writer.get_by_text("Suspended while Comparison runs")).to_be_visible(**LONG_TIMEOUT)
        playwright.expect(other_page.get_by_label("Similarity")).not_to_have_value("", **LONG_TIMEOUT)
        playwright.expect(writer.get_by_label("Written")).to_have_value(
            f"{TOKEN_COUNT} of {TOKEN_COUNT} tokens", **LONG_TIMEOUT
        )
        playwright.expect(writer.get_by_label("Story")).to_have_value(expected_story)
        assert pool.status().models["writer"].loads == 2

        writer.get_by_label("Tokens").fill("2000")
        writer.get_by_role("button", name="Write").click()
        playwright.expect(writer.get_by_label("Written")).not_to_have_value(
            f"{TOKEN_COUNT} of {TOKEN_COUNT} tokens", **LONG_TIMEOUT
        )
        writer.get_by_role("button", name="Stop").click()
        wait_until(lambda: writer.wait_for_timeout(20) or is_idle(pool))

        other_page.get_by_label("Tokens").fill("2000")
        other_page.get_by_role("button", name="Write").click()
        playwright.expect(other_page.get_by_label("Written")).not_to_have_value("", **LONG_TIMEOUT)
        other_page.close()
        wait_until(lambda: is_idle(pool))
