"""Requests that need a longer context, with the real llama-server."""

import json

import pytest

from tests.support.gateway import run_gateway, wait_until
from tests.support.gguf import get_smollm_path, needs_llama_server
from tests.support.model_stores import MODEL, build_store_environment, write_ollama_model

pytestmark = needs_llama_server


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    """Its model starts with 256 tokens and supports 8192, of which the budget holds about 6000."""
    directory = tmp_path_factory.mktemp("context")
    paths = write_ollama_model(directory / "ollama", "library/a/latest", model=MODEL, params=b'{"num_ctx": 256}')
    paths["model"].unlink()
    paths["model"].symlink_to(get_smollm_path("q8_0"))
    env = build_store_environment(directory) | {"CUDA_VISIBLE_DEVICES": ""}
    with run_gateway(directory, None, "--budget", "345MiB", "-t", 1, env=env) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.get("/unload")
    return shared_gateway


def get_context_length(gateway):
    """Return the running server's, after checking that every route reports it."""
    length = gateway.get("/props?model=a").json()["default_generation_settings"]["n_ctx"]
    assert gateway.get("/v1/models/a").json()["context_length"] == length
    assert gateway.get("/api/ps").json()["models"][0]["context_length"] == length
    assert gateway.post("/api/show", {"model": "a"}).json()["model_info"]["llama.context_length"] == length
    return length


def send_generate(gateway, num_ctx):
    body = {"model": "a", "prompt": "hi", "stream": False, "options": {"num_ctx": num_ctx, "num_predict": 1}}
    return gateway.post("/api/generate", body)


def test_num_ctx_restarts_the_model_after_its_running_requests(gateway):
    running = gateway.send_request("a", "/completion", prompt="a", n_predict=24, ignore_eos=True, stream=True)
    response = running.getresponse()
    assert get_context_length(gateway) == 256
    assert send_generate(gateway, 1000).status_code == 200
    assert json.loads(response.read().rsplit(b"data: ", 1)[1])["tokens_predicted"] == 24
    running.close()
    assert send_generate(gateway, 256).headers["X-Hotseat-Loaded"] == "false"
    assert get_context_length(gateway) == 1024
    wait_until(lambda: "a:latest gets a context of 1024 tokens" in gateway.read_output())


def test_prompt_that_exceeds_its_estimate_is_sent_again(gateway):
    messages = [{"role": "user", "content": "a " * 240}]  # two bytes per token
    response = gateway.post("/v1/messages", {"model": "a", "messages": messages, "max_tokens": 1, "stream": True})
    assert (response.status_code, "message_stop" in response.text) == (200, True)
    assert get_context_length(gateway) == 512


def test_context_that_cannot_be_provided_is_a_client_error(gateway):
    assert send_generate(gateway, 0).status_code == 200
    max_length = gateway.get("/v1/models/a").json()["max_context_length"]
    assert 4096 < max_length < 8192
    response = send_generate(gateway, 100_000)
    assert (response.status_code, "only 345 MiB is allocatable" in response.text) == (400, True)
    assert get_context_length(gateway) == 256
    error = gateway.post("/upstream/a/v1/completions", {"prompt": "7" * 9000}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert f"(9001 tokens) exceeds the available context size ({max_length} tokens)" in error["message"]
