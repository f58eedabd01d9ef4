"""What existing clients and monitors rely on: listed names, probes, events, metrics and unlabeled JSON."""

import json
import os
import signal

import pytest

from tests.support.gateway import build_fake_model, run_gateway, wait_until


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    config = {
        "models": {
            "org/a": build_fake_model("a", aliases=["alias"]),
            "b:latest": build_fake_model("b", capabilities={"in": ["text"]}),
        },
        "selectors": {"any": {"strategy": "pin", "targets": ["org/a"]}},
        "profiles": {"work": {"pins": {"pinned": "org/a"}}},
        "includeAliasesInList": True,
    }
    with run_gateway(tmp_path_factory.mktemp("conventions"), config) as gateway:
        gateway.client.put("/api/profiles/active", json={"name": "work"}).raise_for_status()
        yield gateway


def test_every_listed_name_works_on_every_route(gateway):
    names = [model["name"] for model in gateway.get("/api/tags").json()["models"]]
    assert names == ["alias:latest", "any:latest", "b:latest", "org/a:latest", "pinned:latest"]
    for name in names:
        responses = [
            gateway.chat(name),
            gateway.post("/v1/messages", {"model": name}),
            gateway.post("/v1/audio/transcriptions", data={"model": name}, files={"file": b"x"}),
            gateway.get("/props", params={"model": name}),
            gateway.get(f"/upstream/{name}/page"),
        ]
        assert {response.json().get("model") for response in responses} == {"b" if name == "b:latest" else "a"}, name
        for path in ("/v1/models/", "/hotseat/why?model=", "/hotseat/logs?model="):
            assert gateway.get(path + name).is_success, (path, name)
    assert gateway.chat("alias:latest").json()["received"]["body"]["model"] == "alias"
    assert gateway.chat("alias:other").status_code == 404
    assert gateway.post("/api/models/unload/any:latest").is_success
    assert gateway.get_states() == {}


@pytest.mark.parametrize("headers", [{}, {"Content-Type": "application/x-www-form-urlencoded"}])
def test_json_body_is_labeled_as_json_upstream(gateway, headers):
    response = gateway.post("/v1/chat/completions", content=b'{"model": "alias"}', headers=headers)
    assert response.json()["received"]["headers"]["content-type"] == "application/json"


def test_root_serves_ollama_probes_and_redirects_browsers(gateway):
    assert (gateway.get("/").text, gateway.client.head("/").status_code) == ("Ollama is running", 200)
    assert gateway.get("/", headers={"Accept": "text/html,*/*"}).headers["Location"] == "ui/"


def test_image_for_a_text_model_is_rejected(gateway):
    response = gateway.post("/api/generate", {"model": "b", "prompt": "hi", "images": ["AAAA"]})
    assert response.status_code == 400
    assert "does not accept images" in response.json()["error"]


def test_events_report_model_states_and_logs(gateway):
    gateway.get("/unload")
    with gateway.client.stream("GET", "/api/events", timeout=20) as response:
        assert response.status_code == 200
        envelopes = (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))
        states, log_text = [], ""
        while "ready" not in states or "b is listening" not in log_text:
            envelope = next(envelopes)
            value = json.loads(envelope["data"])
            if envelope["type"] == "modelStatus":
                states += [model["state"] for model in value if model["id"] == "b:latest"]
                if states == ["stopped"]:
                    gateway.post("/models/load", {"model": "b:latest"})
            elif envelope["type"] == "logData" and value["source"] == "upstream":
                log_text += value["data"]
    assert list(dict.fromkeys(states)) == ["stopped", "starting", "ready"]


def test_each_backend_death_is_counted_once(gateway):
    def wait_for_failure_count(count):
        wait_until(lambda: gateway.get_states() == {})
        assert f'hotseat_backend_failures_total{{model="org/a"}} {count}.0' in gateway.get("/metrics").text

    gateway.get("/unload")
    wait_for_failure_count(0)
    os.kill(gateway.chat("org/a").json()["received"]["pid"], signal.SIGKILL)
    wait_for_failure_count(1)
    assert gateway.chat("org/a", crash_after=0).status_code == 502
    wait_for_failure_count(2)
    assert gateway.get("/v1/models/org/a").json()["status"]["failed"]
