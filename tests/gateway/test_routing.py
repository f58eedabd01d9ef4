"""Routing and rewriting of requests, and proxying of responses."""

import asyncio
import gzip
import hashlib
import json
import socket
from types import SimpleNamespace

import httpx
import pytest

from hotseat.config import Config
from hotseat.gateway.payload import JsonPayload
from hotseat.gateway.request_body import RequestBody
from tests.support.gateway import build_fake_model, run_gateway, wait_until

FILTERS = {
    "stripParams": "top_k, extra.secret, absent.key",
    "setParams": {"temperature": 0.5, "extra.mode": "fast", "messages.0.role": "system"},
    "setParamsByID": {"deep": {"extra.mode": "deep"}},
}
CAPABILITIES = {"in": ["text", "image"], "out": ["text"], "tools": True, "context": 4096}
MODELS = {
    "chat": build_fake_model("chat", aliases=["gpt"], metadata={"size": 7}, capabilities=CAPABILITIES),
    "org/renamed": build_fake_model("renamed", useModelName="upstream-name"),
    "filtered": build_fake_model("filtered", filters=FILTERS),
    "hidden": build_fake_model("hidden", unlisted=True, concurrencyLimit=1),
    "cold": build_fake_model("cold"),
    "slow": build_fake_model("slow", "--load-s", 0.5, sendLoadingState=True),
    "huge": build_fake_model("huge", memory="20GiB"),
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    models = {name: {"memory": "1GiB", **model} for name, model in MODELS.items()}
    config = {"budget": "10GiB", "models": models, "limits": {"body": "32MiB"}}
    with run_gateway(tmp_path_factory.mktemp("gateway"), config) as running_gateway:
        yield running_gateway


def get_received_request(response):
    assert response.status_code == 200, response.text
    return response.json()["received"]


def build_form_body(model):
    audio = bytes(range(256)) * 1000 + b'\r\nContent-Disposition: form-data; name="model"\r\n\r\ndecoy\r\n'
    file = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="model"\r\n\r\n' + audio
    return file + b'\r\n--edge\r\nContent-Disposition: form-data; name="model"\r\n\r\n%s\r\n--edge--\r\n' % model


def test_every_inference_route_is_forwarded(gateway):
    paths = """/v1/chat/completions /v1/completions /v1/responses /v1/embeddings /v1/rerank /v1/audio/speech
        /v1/images/generations /v1/messages?beta=true /v1/messages/count_tokens /chat/completions /rerank /infill
        /completion /tokenize /slots/0?action=erase /sdapi/v1/txt2img"""
    for path in paths.split():
        assert get_received_request(gateway.post(path, {"model": "chat"}))["path"] == path
    assert get_received_request(gateway.post("/v/messages", {"model": "chat"}))["path"] == "/messages"
    assert get_received_request(gateway.post("/audioapi/v1/tasks/run", {"model": "chat"}))["path"] == "/v1/tasks/run"
    assert get_received_request(gateway.post("/lora-adapters?model=chat", []))["path"] == "/lora-adapters?model=chat"
    received = get_received_request(gateway.get("/props?model=org/renamed&autoload=true"))
    assert received["path"] == "/props?model=upstream-name&autoload=true"
    assert gateway.get("/props").json()["role"] == "router"


def test_unedited_body_is_forwarded_byte_for_byte_with_content_length(gateway):
    body = b'{ "prompt": "%s", "n": 1.10, "model": "gpt" }' % (b"x" * 20_000_000)
    for content, headers in [
        (body, {}),
        (iter([body[:9], body[9:]]), {}),
        (gzip.compress(body, 1), {"Content-Encoding": "gzip"}),
    ]:
        received = get_received_request(gateway.post("/v1/completions", content=content, headers=headers))
        assert received["sha256"] == hashlib.sha256(body).hexdigest()
        assert received["headers"]["content-length"] == str(len(body))
        assert not {"transfer-encoding", "content-encoding"} & received["headers"].keys()


@pytest.mark.parametrize(("name", "upstream_name"), [(b"chat", b"chat"), (b"org/renamed", b"upstream-name")])
def test_form_with_model_after_the_file_is_routed_and_otherwise_unchanged(gateway, name, upstream_name):
    headers = {"Content-Type": 'multipart/form-data; boundary="edge"'}
    response = gateway.post("/v1/audio/transcriptions", content=build_form_body(name), headers=headers)
    assert get_received_request(response)["sha256"] == hashlib.sha256(build_form_body(upstream_name)).hexdigest()


def test_use_model_name_and_filters_edit_only_the_named_fields(gateway):
    assert get_received_request(gateway.chat("org/renamed"))["body"]["model"] == "upstream-name"
    fields = {"top_k": 1, "temperature": 1, "seed": 2**70, "extra": {"secret": 1, "kept": "é"}}
    for name, mode in [("deep", "deep"), ("filtered", "fast")]:
        assert get_received_request(gateway.chat(name, **fields))["body"] == {
            "model": name,
            "messages": [{"role": "system", "content": "hi"}],
            "temperature": 0.5,
            "seed": 2**70,
            "extra": {"kept": "é", "mode": mode},
        }


@pytest.mark.parametrize(
    ("prefix", "value", "expected_value"),
    [(b"\xef\xbb\xbf", b"1", 1), (b"", b"NaN", None), (b"", rb'"\ud83d\ude00 cut \ud83d"', "😀 cut \ufffd")],
)
def test_nonstandard_json_is_routed(gateway, prefix, value, expected_value):
    body = prefix + b'{"prompt": %s, "model": "chat"}' % value
    assert (
        get_received_request(gateway.post("/v1/completions", content=body))["sha256"]
        == hashlib.sha256(body).hexdigest()
    )
    renamed = get_received_request(gateway.post("/v1/completions", content=body.replace(b"chat", b"org/renamed")))
    assert renamed["body"] == {"prompt": expected_value, "model": "upstream-name"}


def test_each_event_is_forwarded_immediately(gateway):
    connection = gateway.send_request("chat", stream=True, work_s=1000)
    response = connection.getresponse()
    assert response.getheader("X-Accel-Buffering") == "no"
    assert response.readline().startswith(b"data: {")
    connection.close()


def test_long_stream_is_complete_over_http_1_0(gateway):
    body = {"model": "chat", "stream": True, "chunks": 3000, "chunk_bytes": 3000}
    expected = gateway.post("/v1/completions", body).content
    assert expected.count(b"chat" + b"." * 2996 + b'"') == 3000
    with socket.create_connection(("127.0.0.1", gateway.port)) as client:
        data = json.dumps(body).encode()
        client.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data))
        assert client.makefile("rb").read().partition(b"\r\n\r\n")[2] == expected


def test_headers_report_queue_time_and_load(gateway):
    gateway.post("/api/models/unload/slow")
    first, second = gateway.chat("slow").headers, gateway.chat("slow").headers
    assert (first["X-Hotseat-Loaded"], second["X-Hotseat-Loaded"]) == ("true", "false")
    assert int(first["X-Hotseat-Queued-Ms"]) >= 500
    assert second["X-Hotseat-Queued-Ms"] == "0"
    for stream in (True, False):
        ollama_headers = gateway.post("/api/generate", {"model": "slow", "prompt": "hi", "stream": stream}).headers
        assert (ollama_headers["X-Hotseat-Loaded"], ollama_headers["X-Hotseat-Queued-Ms"]) == ("false", "0")


def test_loading_state_is_streamed_as_reasoning_only_while_loading(gateway):
    gateway.post("/api/models/unload/slow")
    events = gateway.chat("slow", stream=True).text.split("\n\n")
    deltas = [json.loads(event[6:])["choices"][0]["delta"] for event in events if event.startswith("data: {")]
    assert "slow" in deltas[0]["reasoning_content"]
    assert [delta["content"] for delta in deltas if "content" in delta] == ["slow"] * 4
    assert "reasoning_content" not in gateway.chat("slow", stream=True).text


@pytest.mark.parametrize(
    ("body", "status", "expected_text"),
    [
        (b'{"model": "chatt"}', 404, "Did you mean 'chat'"),
        (b'{"model": "chat"', 400, "not valid JSON"),
        (b"", 400, "not valid JSON"),
        (b'{"model": "\xff"}', 400, "not valid JSON"),
        (b"{}", 400, "names no `model`"),
        (b'{"model": 3}', 400, "$.model"),
        (b"[]", 400, "does not match the expected schema"),
        (b'{"model": "chat", "x": ' + b"[" * 1_000_000, 400, "nested too deeply"),
        (b'{"model": "chat", "x": ' + b"[" * 200_000 + b"]" * 200_000 + b"}", 400, "limit is 1,000 levels"),
        (b'{"model": "chat", "x": ' + b"[" * 1000 + b"]" * 1000 + b"}", 400, "limit is 1,000 levels"),
        (b'{"model": "chatt", "x": [NaN, ' + b"[" * 998 + b"]" * 999 + b"}", 404, "Did you mean 'chat'"),
        (b'{"model": "huge"}', 400, "20 GiB"),
        (b" " * (33 << 20), 413, "limits.body"),
        ([b" " * (1 << 20)] * 33, 413, "32 MiB"),
    ],
    ids=range(14),
)
def test_errors_use_the_openai_format_and_name_the_cause(gateway, body, status, expected_text):
    gateway.chat("chat")
    response = gateway.post("/v1/chat/completions", content=body)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert expected_text in response.json()["error"]["message"]
    assert gateway.get_states()["chat"] == "ready"


def test_invalid_headers_routes_and_encodings_are_rejected(gateway):
    assert gateway.chat("chat", {"X-Hotseat-Priority": "high"}).json()["error"]["code"] == "bad_priority"
    assert gateway.get("/nothing").json()["error"]["code"] == "no_route"
    assert gateway.get("/health", headers={"Cookie": "private" * 6000}).status_code == 400
    assert (
        gateway.post("/v1/images/edits", content=b"x", headers={"Content-Type": "multipart/form-data"}).status_code
        == 400
    )
    corrupt = gateway.post("/v1/completions", content=b"not gzip", headers={"Content-Encoding": "gzip"})
    assert (corrupt.status_code, corrupt.headers["Connection"]) == (400, "close")
    assert "private" not in gateway.read_output()


def test_upstream_error_is_forwarded_unchanged(gateway):
    response = gateway.chat("chat", status=422)
    assert (response.status_code, response.json()) == (422, {"error": {"message": "chat rejected the request"}})


def test_concurrency_limit_rejects_excess_requests(gateway):
    holder = gateway.send_request("hidden", work_s=1000)
    wait_until(lambda: "hidden" in gateway.list_event_models("begin"))
    rejected = gateway.chat("hidden")
    assert (rejected.status_code, rejected.headers["Retry-After"]) == (429, "1")
    holder.close()
    wait_until(lambda: gateway.chat("hidden").is_success)


def test_model_lists_describe_models_without_loading_them(gateway):
    gateway.chat("chat")
    listed = {model["id"]: model for model in gateway.get("/v1/models").json()["data"]}
    assert list(listed) == sorted(MODELS.keys() - {"hidden"})
    assert (listed["chat"]["status"], listed["cold"]["status"]) == ({"value": "loaded"}, {"value": "unloaded"})
    assert listed["chat"]["meta"] == {"llamaswap": {"size": 7, "type": "model", "aliases": ["gpt"]}, "n_ctx": 4096}
    assert listed["chat"]["capabilities"] == {"vision": True, "function_calling": True}
    assert gateway.get("/v1/models/org/renamed").json()["id"] == "org/renamed"
    assert gateway.get("/health").text == "OK"
    assert gateway.get("/upstream/cold/app.js").status_code == 409
    assert "cold" not in gateway.list_event_models("start")


def test_upstream_route_forwards_any_request_unedited(gateway):
    received = get_received_request(gateway.client.put("/upstream/org/renamed/a%2Fb/c?x=%20", json={"model": "other"}))
    assert (received["method"], received["path"], received["body"]) == ("PUT", "/a%2Fb/c?x=%20", {"model": "other"})
    assert get_received_request(gateway.get("/upstream/org/renamed?x=1", follow_redirects=True))["path"] == "/?x=1"
    assert get_received_request(gateway.get("/upstream/org%2Frenamed/app.js"))["path"] == "/app.js"
    head = gateway.client.head("/upstream/chat/page")
    assert (head.status_code, head.content, int(head.headers["Content-Length"]) > 0) == (200, b"", True)
    assert gateway.get("/upstream/nothing/").status_code == 404


def test_logs_contain_decisions_and_output_but_no_prompt(gateway):
    gateway.chat("chat", prompt="my private words")
    history = gateway.get("/logs").text
    assert "load chat" in history
    assert "chat is listening" in history
    assert "private words" not in history + gateway.read_output()
    gateway.post("/api/models/unload/filtered")
    with httpx.stream(
        "GET", f"{gateway.url}/logs/stream/upstream?no-history", trust_env=False, timeout=60
    ) as log_stream:
        gateway.chat("filtered")
        assert next(log_stream.iter_lines()) == "filtered is listening"


def test_requests_of_one_conversation_share_an_affinity():
    async def compute_messages_affinity(messages):
        body = RequestBody(SimpleNamespace(config=Config(), buffered_body_bytes=0))
        body.append(json.dumps({"messages": messages}).encode())
        return JsonPayload(body).compute_affinity()

    def compute_text_affinity(*texts):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return asyncio.run(compute_messages_affinity(messages))

    assert (
        compute_text_affinity("Be brief.", "Hi")
        == compute_text_affinity("Be brief.", "Hi", "Hello", "More")
        != compute_text_affinity("Be brief.", "Ho")
    )
    assert asyncio.run(compute_messages_affinity(3)) is None
