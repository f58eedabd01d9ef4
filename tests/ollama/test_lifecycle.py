import math
import re
from datetime import UTC, datetime

import pytest

from hotseat.gateway.ollama.requests import OllamaRequest
from tests.support.gateway import build_fake_model, run_gateway, wait_until

ollama = pytest.importorskip("ollama")


@pytest.fixture
def gateway(tmp_path):
    capabilities = {"in": ["text", "image"], "tools": True, "context": 4096}
    models = {
        "a": build_fake_model("a", capabilities=capabilities),
        "b:7b": build_fake_model("b"),
        "hidden": build_fake_model("hidden", unlisted=True),
    }
    with run_gateway(tmp_path, {"models": models}) as gateway:
        gateway.ollama = ollama.Client(gateway.url, trust_env=False)
        yield gateway


def test_listing_loads_no_model(gateway):
    assert [model.model for model in gateway.ollama.list().models] == ["a:latest", "b:7b"]
    description = gateway.ollama.show("a:latest")
    assert description.capabilities == ["completion", "tools", "vision"]
    assert description.modelinfo[description.modelinfo["general.architecture"] + ".context_length"] == 4096
    assert gateway.ollama.ps().models == []
    assert re.fullmatch(r"\d+\.\d+\.\d+", gateway.get("/api/version").json()["version"])
    assert gateway.list_event_models("start") == []


def test_empty_request_loads_or_unloads_and_keep_alive_sets_the_ttl(gateway):
    client = gateway.ollama
    assert client.generate("a", keep_alive="1h").done_reason == "load"
    (loaded,) = client.ps().models
    assert loaded.name == "a:latest"
    assert 3400 < (loaded.expires_at - datetime.now(UTC)).total_seconds() <= 3600
    assert client.chat("a", keep_alive=-1).done_reason == "load"
    assert client.ps().models[0].expires_at.year > 2100
    assert client.generate("a:latest", keep_alive=0).done_reason == "unload"
    assert (client.ps().models, gateway.list_event_models("exit"), gateway.list_event_models("begin")) == (
        [],
        ["a"],
        [],
    )

    assert client.generate("b:7b", "hi", keep_alive=0).response == "b"
    wait_until(lambda: gateway.list_event_models("exit") == ["a", "b"])


def test_server_crash_mid_stream_raises_in_the_client(tmp_path):
    with run_gateway(
        tmp_path, {"models": {"a": build_fake_model("a", filters={"setParams": {"crash_after": 2}})}}
    ) as gateway:
        texts = []
        with pytest.raises(ollama.ResponseError, match="'a'"):
            for chunk in ollama.Client(gateway.url, trust_env=False).generate("a", "hi", stream=True):
                texts.append(chunk.response)
        assert texts == ["a", "a"]


@pytest.mark.parametrize(
    ("keep_alive", "ttl_s"),
    [(None, None), (30, 30), ("30", 30), ("1h30m", 5400), ("1.5s", 1.5), ("500ms", 0.5), ("0s", 0), ("-1m", math.inf)],
)
def test_keep_alive_is_parsed(keep_alive, ttl_s):
    assert OllamaRequest(keep_alive=keep_alive).ttl_s == ttl_s
