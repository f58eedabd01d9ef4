"""The dashboard's playground, request list and cancellation, on one gateway with a real llama-server."""

import os
import re
import shutil
import threading

import pytest

from tests.support.dashboard import locate_lane, sign_in
from tests.support.fake_hub import run_fake_hub
from tests.support.gateway import build_fake_model, run_gateway, wait_until
from tests.support.gguf import get_smollm_path, needs_llama_server
from tests.support.model_stores import MODEL, build_store_environment

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = needs_llama_server

MARKUP = "<img src=x onerror=alert(1)> **bold**"
HUNG_MODELS = [f"hung-{index}" for index in range(6)]


@pytest.fixture(scope="module")
def hub():
    with run_fake_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, hub):
    directory = tmp_path_factory.mktemp("dashboard")
    command = f"{shutil.which('llama-server')} -m {get_smollm_path('q8_0')} -c 2048 -np 1 -t 1 --port ${{PORT}}"
    models = {
        "smol": {"cmd": f"{command} --ignore-eos", "memory": "1GiB", "name": "SmolLM2", "aliases": ["gpt-4o"]},
        "embedder": {"cmd": f"{command} --embeddings --pooling mean", "memory": "1GiB"},
        "fake": build_fake_model(MARKUP, memory="1GiB"),
        "oversized": build_fake_model("oversized", memory="20GiB"),
        **{name: build_fake_model(name, "--load-s", 600, memory="8GiB") for name in HUNG_MODELS},
    }
    config = {
        "budget": "12GiB",
        "models": models,
        "peers": {"remote": {"proxy": hub.url, "models": ["large"]}},
        "apiKeys": ["sk-admin", {"key": "sk-batch", "name": "batch", "models": ["smol"]}],
    }
    env = build_store_environment(directory)
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(directory), "HF_TOKEN": "", "PATH": os.environ["PATH"]}
    with run_gateway(directory, config, env=env) as gateway:
        gateway.client.headers["Authorization"] = "Bearer sk-admin"
        yield gateway


def open_dashboard(page, gateway, view="", key="sk-admin"):
    page.goto(f"{gateway.url}/ui/#/{view}")
    sign_in(page, key)
    expect(page.locator("#connection")).to_have_text("Live")


def send_message(page, model, text):
    page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")
    return page.locator(".exchange").last


def list_requests(gateway, state):
    return [row for row in gateway.get("/hotseat/requests").json()["requests"] if row["state"] == state]


def test_chat_is_streamed_with_its_history_and_can_be_stopped(page, gateway):
    open_dashboard(page, gateway, "playground")
    page.get_by_text("Options").click()
    page.get_by_label("Maximum tokens").fill("3")
    exchange = send_message(page, "smol", "Hi")
    expect(exchange.locator(".status")).to_contain_text(re.compile(r"3 tokens · [\d.]+ tokens/s"))
    answer = exchange.locator(".output").text_content()

    page.get_by_label("Maximum tokens").fill("")
    with page.expect_request("**/v1/chat/completions") as request:
        exchange = send_message(page, "smol", "Continue")
    assert [message["content"] for message in request.value.post_data_json["messages"]] == ["Hi", answer, "Continue"]
    expect(exchange.locator(".status")).to_contain_text(re.compile(r"Generating · about [\d.]+ tokens/s"))
    page.get_by_role("button", name="Stop").click()
    expect(exchange.locator(".status")).to_contain_text("stopped")
    expect(exchange.locator(".output")).not_to_be_empty()
    wait_until(lambda: not list_requests(gateway, "running"))

    expect(send_message(page, "fake", MARKUP).locator(".output")).to_have_text(MARKUP * 4)
    assert page.locator("main img").count() == 0

    exchange = send_message(page, HUNG_MODELS[0], "Hello")
    expect(exchange.locator(".status")).to_contain_text(re.compile("Waiting for .*hung-0 is loading"))
    gateway.post(f"/hotseat/unload?model={HUNG_MODELS[0]}&force=true")
    expect(exchange.get_by_role("alert")).to_contain_text("cancelled by key-1")
    expect(page.get_by_label("Message")).to_have_value("Hello")


def test_embedding_reranking_and_transcription(page, gateway):
    open_dashboard(page, gateway, "playground")
    model_select, send_button = page.get_by_label("Model", exact=True), page.get_by_role("button", name="Send")
    model_select.select_option("embedder")
    expect(page.get_by_label("Chat", exact=True)).to_be_hidden()
    page.get_by_label("Texts").fill("cat\n\ntax law\ncat")
    send_button.click()
    expect(page.locator(".scores b")).to_have_text(["1.000", re.compile(r"^0\.\d+"), "1.000"])
    expect(page.locator(".status")).to_contain_text("576 dimensions")

    # SmolLM2 can neither rerank nor transcribe, so the browser supplies these two responses.
    results = [{"index": 0, "relevance_score": -2}, {"index": 1, "relevance_score": 3}]
    page.route("**/v1/rerank", lambda route: route.fulfill(json={"results": results}))
    page.route("**/v1/audio/transcriptions", lambda route: route.fulfill(json={"text": MARKUP}))
    model_select.select_option("fake")
    page.get_by_label("Rerank").check()
    page.get_by_label("Query").fill("pet")
    page.get_by_label("Documents").fill("tax law\ncat")
    with page.expect_request("**/v1/rerank") as request:
        send_button.click()
    assert request.value.post_data_json == {"model": "fake", "query": "pet", "documents": ["tax law", "cat"]}
    expect(page.locator(".exchange").last.locator(".scores li")).to_have_text(["3.000cat", "-2.000tax law"])

    page.get_by_label("Transcribe").check()
    page.get_by_label("Audio file").set_input_files({"name": "a.wav", "mimeType": "audio/wav", "buffer": b"RIFF"})
    send_button.click()
    expect(page.locator(".output").last).to_have_text(MARKUP)


def test_requests_are_listed_and_cancelled_without_moving_rows(page, gateway):
    headers = {"Authorization": "Bearer sk-batch", "User-Agent": MARKUP}
    usage = gateway.chat("smol", headers, max_tokens=2).json()["usage"]
    open_dashboard(page, gateway)
    rows = page.locator(".request")
    expect(rows.first.locator(".client")).to_have_text(f"batch · 127.0.0.1 · {MARKUP}")
    expect(rows.first.locator(".prompt, .generated")).to_have_text([str(usage["prompt_tokens"]), "2"])
    usage_cells = page.locator("#usage .total").filter(has_text="batch").locator("td")
    assert [usage_cells.nth(index).text_content() for index in (0, 1, 3)] == ["1", str(usage["prompt_tokens"]), "2"]

    generation = gateway.send_request("smol", headers=headers, messages=[{"role": "user", "content": "hi"}])
    expect(rows.first.locator(".tag")).to_have_text("running")
    other_request = gateway.send_request("fake", headers={"Authorization": "Bearer sk-admin"}, work_s=600)
    expect(rows.nth(1).locator(".tag")).to_have_text("running")
    rows.first.get_by_role("button", name="Cancel").click()
    assert b"cancelled by key-1" in generation.getresponse().read()
    expect(rows.first.locator(".tag")).to_have_text("cancelled")
    assert [row["model"] for row in list_requests(gateway, "running")] == ["fake"]

    page.get_by_role("button", name="Unload fake", exact=True).click()
    page.get_by_role("button", name="Force fake", exact=True).click()
    assert b"cancelled by key-1" in other_request.getresponse().read()
    for connection in (generation, other_request):
        connection.close()


def test_pending_loads_hold_no_connections_and_can_be_cancelled(page, gateway):
    open_dashboard(page, gateway)
    page.get_by_label("Filter models").fill("oversized")
    page.get_by_role("button", name="Load oversized").click()
    expect(page.get_by_role("alert")).to_contain_text("requires 20 GiB")
    page.get_by_label("Filter models").fill("hung")
    for name in HUNG_MODELS:
        page.get_by_role("button", name=f"Load {name}", exact=True).click()
    wait_until(lambda: len(list_requests(gateway, "waiting")) == len(HUNG_MODELS))
    for name in HUNG_MODELS[:0:-1]:
        page.get_by_role("button", name=f"Cancel {name}", exact=True).click()
    wait_until(lambda: len(list_requests(gateway, "waiting")) == 1)
    page.reload()
    page.get_by_role("button", name=f"Cancel {HUNG_MODELS[0]}", exact=True).click()
    expect(locate_lane(page, HUNG_MODELS[0]).locator(".state")).to_have_text("unloaded")
    assert not list_requests(gateway, "waiting")


def test_names_peers_crashes_and_log_after_resize(page, gateway):
    gateway.chat("smol", max_tokens=1)
    gateway.chat("fake", crash_after=0)
    open_dashboard(page, gateway)
    expect(locate_lane(page, "smol")).to_contain_text("SmolLM2 · alias gpt-4o")
    expect(page.locator("#peers")).to_have_text("remote/large")
    locate_lane(page, "fake").locator(".failure").click()
    expect(page.get_by_role("dialog")).to_contain_text("status 1")
    page.keyboard.press("Escape")

    log = page.locator("#log")
    expect(log).to_contain_text("smol is ready")
    page.set_viewport_size({"width": 360, "height": 740})
    gateway.post("/hotseat/load?model=fake")
    expect(log).to_contain_text(re.compile("fake is ready[^\n]*\n$"))
    assert log.evaluate("(log) => log.scrollHeight - log.scrollTop - log.clientHeight") < 2
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    log.evaluate("(log) => log.scrollTo(0, 0)")
    page.get_by_role("button", name="Paused").click()
    assert log.evaluate("(log) => log.scrollTop") > 0


def test_restricted_key_is_offered_only_what_it_may_use(page, gateway):
    gateway.post("/hotseat/load?model=smol")
    open_dashboard(page, gateway, key="sk-batch")
    expect(page.locator(".lane .name")).to_have_text(["smol"])
    for selector in (".load-toggle", "#logs-card", "#decisions"):
        expect(page.locator(selector)).to_be_hidden()
    page.get_by_label("Try smol").click()
    expect(page.locator("#pull-forbidden")).to_be_visible()
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_pull_shows_progress_and_selects_the_model(page, gateway, hub):
    resume_event = threading.Event()
    hub.repositories["org/new-GGUF"] = {"new-Q4_K_M.gguf": MODEL + bytes(1 << 21)}
    hub.interruptions["new-Q4_K_M.gguf"] = (1 << 20, resume_event)
    open_dashboard(page, gateway, "playground")
    name_input = page.get_by_label("Model to pull")
    name_input.fill("org/missing")
    name_input.press("Enter")
    expect(page.locator("#pull-result.error")).to_contain_text("org/missing")
    name_input.fill("org/new-GGUF")
    page.get_by_role("button", name="Pull").click()
    expect(page.locator("#pulls")).to_contain_text("of 2 MiB")
    resume_event.set()
    expect(page.locator("#pull-result")).to_contain_text("is ready to use")
    expect(page.get_by_label("Model", exact=True)).to_have_value(re.compile("^org/new-GGUF"))
