"""Routes, methods, headers, error codes and response fields."""

import http.client
import json
from contextlib import closing, contextmanager

import pytest

from tests.compatibility.harness import MIB, TIMEOUT_S, assert_contains, get_error, read_events, wait_until

TEXT_ROUTES = (
    "chat/completions completions responses messages messages/count_tokens embeddings rerank reranking "
    "audio/transcriptions"
)
OTHER_BODY_ROUTES = (
    "/v1/audio/speech /v1/images/generations /v1/any/other /completion /embedding /infill /tokenize /detokenize "
    "/apply-template /lora-adapters /slots/0 /sdapi/v1/txt2img /sdapi/v1/img2img"
)
QUERY_ROUTES = "/props /slots /metrics /lora-adapters /v1/audio/voices /sdapi/v1/loras"


@contextmanager
def start_upload(gateway, content_length):
    """Send the headers of a request, and none of its body."""
    address = gateway.client.base_url
    with closing(http.client.HTTPConnection(address.host, address.port, timeout=TIMEOUT_S)) as connection:
        connection.request("POST", "/v1/chat/completions", headers={"Content-Length": str(content_length)})
        yield connection


def read_upload_error(connection):
    response = connection.getresponse()
    return response.status, json.load(response)["error"]["code"]


def test_routes_with_the_model_in_the_body(gateway):
    backend_paths = {path: path for path in OTHER_BODY_ROUTES.split()} | {"/audioapi/v1/tasks/run": "/v1/tasks/run"}
    for route in TEXT_ROUTES.split():
        backend_paths |= {f"/v1/{route}": f"/v1/{route}", f"/{route}": f"/{route}", f"/v/{route}": f"/{route}"}
    for path, backend_path in backend_paths.items():
        assert_contains(gateway.client.post(path, json={"model": "chat"}).json(), {"path": backend_path}, path)


def test_routes_with_the_model_in_the_query(gateway):
    for method, path in [("POST", "/lora-adapters"), *(("GET", path) for path in QUERY_ROUTES.split())]:
        response = gateway.client.request(method, f"{path}?model=chat")
        assert_contains(response.json(), {"method": method, "path": f"{path}?model=chat"}, path)


def test_routes_with_the_model_in_the_path(gateway):
    for method in ("GET", "POST", "PUT", "DELETE"):
        assert_contains(gateway.client.request(method, "/upstream/chat/a/b").json(), {"method": method, "path": "/a/b"})
    assert gateway.client.get("/comfyui/").json()["path"] == "/"
    assert gateway.client.post("/comfyui/prompt").json()["path"] == "/prompt"


@pytest.mark.parametrize(
    "path",
    [
        *("/health", "/v1/health", "/wol-health", "/prefix/health", "/ui", "/ui/", "/metrics", "/logs", "/logs/stream"),
        *("/logs/stream?no-history", "/logs/stream/proxy", "/logs/stream/upstream", "/logs/stream/chat"),
        *("/hotseat/ps", "/hotseat/why?model=chat", "/hotseat/logs", "/hotseat/logs?model=chat&follow"),
    ],
)
def test_get_route(gateway, path):
    with gateway.client.stream("GET", path, follow_redirects=True) as response:
        assert response.status_code == 200


def test_model_lists(gateway):
    gateway.send_chat("chat")
    description = {"name": "Chat", "description": "A model"}
    expected = {
        **{"id": "chat", "object": "model", "created": ..., "owned_by": "hotseat", "aliases": ["assistant"]},
        **{"tags": [], "status": {"value": "loaded"}, "meta": {"llamaswap": {"type": "model"}}, **description},
    }
    assert_contains(gateway.client.get("/v1/models/chat").json(), expected)
    for path in ("/v1/models", "/models"):
        listing = gateway.client.get(path).json()
        assert listing["object"] == "list"
        assert_contains({model["id"]: model for model in listing["data"]}, {"chat": expected})
    running = {model["model"]: model for model in gateway.client.get("/running").json()["running"]}
    assert_contains(running, {"chat": {"state": "ready", "cmd": ..., "proxy": ..., "ttl": 0, **description}})
    assert_contains(
        gateway.client.get("/props").json(), {"role": "router", "max_instances": 0, "models_autoload": True}
    )


@pytest.mark.parametrize(
    ("method", "path"),
    [("GET", "/unload"), ("POST", "/api/models/unload"), ("POST", "/api/models/unload/chat")],
)
def test_unload_route(gateway, method, path):
    gateway.send_chat("chat")
    assert gateway.client.request(method, path).status_code == 200
    assert gateway.get_status()["models"]["chat"]["state"] == "unloaded"


def test_llama_cpp_load_routes_and_events(gateway):
    gateway.client.post("/api/models/unload/limited")
    with gateway.client.stream("GET", "/models/sse") as response:
        events = read_events(response)
        for path, state in [("/models/load", "loaded"), ("/models/unload", "unloaded")]:
            assert_contains(gateway.client.post(path, json={"model": "limited"}).json(), {"success": True})
            event = next(each for each in events if (each["model"], each["data"]["status"]) == ("limited", state))
            assert event["event"] == "model_status"


def test_load_and_unload_events(gateway):
    gateway.client.post("/api/models/unload/limited")
    for action, phase, result in [
        ("load", "load", {"was_ready": False}),
        ("unload", "stop", {"unloaded": ["limited"]}),
    ]:
        with gateway.block_phase("limited", phase):
            request = gateway.client.build_request("POST", f"/hotseat/{action}?model=limited")
            events = read_events(gateway.client.send(request, stream=True))
            assert "reason" in next(events)
        assert_contains(list(events)[-1], {"done": True, "took_s": ..., **result})
    assert "error" in list(read_events(gateway.client.post("/hotseat/load?model=oversized")))[-1]


def test_profile_routes(gateway):
    assert gateway.client.put("/api/profiles/active", json={"name": "away"}).json()["active"] == "away"
    expected = {"active": "away", "profiles": [{"id": "away", "description": "A profile", "pins": {"pinned": "chat"}}]}
    assert_contains(gateway.client.get("/api/profiles").json(), expected)
    assert gateway.client.put("/api/profiles/active", json={"name": None}).json()["active"] is None
    assert get_error(gateway.client.put("/api/profiles/active", json={"name": "x"})) == (404, "profile_not_found")


@pytest.mark.parametrize(
    ("path", "fields", "expected"),
    [
        ("/api/chat", {"messages": [{"role": "user", "content": "Hi"}]}, {"message": {"content": "Hello"}}),
        ("/api/generate", {"prompt": "Hi"}, {"response": "Hello", "done": True}),
        ("/api/embed", {"input": "Hi"}, {"embeddings": [[1, 0]]}),
        ("/api/embeddings", {"prompt": "Hi"}, {"embedding": [1, 0]}),
        ("/api/show", {}, {"details": ...}),
        ("/api/tags", None, {"models": ...}),
        ("/api/ps", None, {"models": ...}),
        ("/api/version", None, {"version": ..., "commit": ...}),
    ],
)
def test_ollama_route(gateway, path, fields, expected):
    if fields is None:
        response = gateway.client.get(path)
    else:
        response = gateway.client.post(path, json={"model": "chat", "stream": False, **fields})
    assert_contains(response.json(), expected)


def test_ollama_store_routes(gateway):
    for name in ("pull", "push", "create", "copy", "delete", "blobs"):
        assert gateway.client.post(f"/api/{name}").status_code == 501


def test_response_headers(gateway):
    gateway.client.post("/api/models/unload/chat")
    first_headers, second_headers = gateway.send_chat("chat").headers, gateway.send_chat("chat").headers
    assert (first_headers["X-Hotseat-Loaded"], second_headers["X-Hotseat-Loaded"]) == ("true", "false")
    assert int(first_headers["X-Hotseat-Queued-Ms"]) > 0


def test_error_shape(gateway):
    error = {"message": ..., "type": "invalid_request_error", "param": None, "code": "model_not_found"}
    assert_contains(gateway.send_chat("missing").json(), {"type": "error", "error": error})


@pytest.mark.parametrize(
    ("status_code", "code", "options"),
    [
        (400, "bad_json", {"content": "{"}),
        (400, "bad_request", {"json": {"model": 1}}),
        (400, "bad_form", {"content": "x", "headers": {"Content-Type": "multipart/form-data"}}),
        (400, "bad_body", {"content": "not gzip data", "headers": {"Content-Encoding": "gzip"}}),
        (400, "bad_priority", {"json": {"model": "chat"}, "headers": {"X-Hotseat-Priority": "high"}}),
        (400, "model_missing", {"json": {}}),
        (400, "model_too_large", {"json": {"model": "oversized"}}),
        (400, "model_not_loaded", {"json": {"model": "oversized"}, "params": {"autoload": "false"}}),
        (403, "origin_not_allowed", {"headers": {"Origin": "https://example.org"}}),
        (403, "host_not_allowed", {"headers": {"Host": "example.org"}}),
        (404, "model_not_found", {"json": {"model": "missing"}}),
        (404, "no_route", {"url": "/missing"}),
        (409, "model_not_loaded", {"url": "/upstream/oversized/app.js"}),
        (502, "load_failed", {"json": {"model": "broken"}}),
        (502, "backend_lost", {"json": {"model": "limited", "fault": "crash"}}),
        (502, "backend_failed", {"json": {"model": "chat", "fault": "disconnect"}}),
    ],
)
def test_error_code(gateway, status_code, code, options):
    assert get_error(gateway.client.post(**{"url": "/v1/chat/completions", **options})) == (status_code, code)


def test_upload_error_codes(gateway):
    with start_upload(gateway, 2 * MIB) as connection:
        assert read_upload_error(connection) == (413, "body_too_large")
    # The upload that arrives first reserves all of `limits.waitingBodies`, and times out after `limits.stall`.
    with start_upload(gateway, MIB) as first, start_upload(gateway, MIB) as second:
        assert {read_upload_error(first), read_upload_error(second)} == {(408, "client_stalled"), (503, "overloaded")}


def test_concurrency_limit_error_code(gateway):
    with gateway.block_phase("limited", "request"):
        gateway.submit_chat("limited")
        gateway.wait_for_model("limited", leases=1)
        assert get_error(gateway.send_chat("limited")) == (429, "concurrency_limit")


def test_queue_full_error_code(gateway):
    gateway.send_chat("chat")
    with gateway.block_phase("chat", "request"):
        for _ in range(3):
            gateway.submit_chat("chat")
        wait_until(lambda: gateway.get_status()["waiting"] == 2)
        response = gateway.send_chat("chat")
    assert get_error(response) == (503, "queue_full") and "Retry-After" in response.headers


def test_backend_silent_error_code(gateway):
    with gateway.block_phase("slow", "request"):
        assert get_error(gateway.send_chat("slow")) == (504, "backend_silent")


def test_backend_hung_error_code(gateway):
    hung_request = gateway.submit_chat("limited", fault="hang")
    gateway.wait_for_model("limited", leases=1)
    gateway.client.post("/api/models/unload/limited")
    assert get_error(hung_request.result()) == (504, "backend_hung")
