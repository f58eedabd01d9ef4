"""The request list, cancellation and restricted keys, on one gateway with fake model servers."""

import contextlib
import hashlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, IncompleteRead

import pytest

from tests.support.gateway import HOTSEAT, build_fake_model, run_gateway, wait_until

ADMIN, CHAT, BATCH = ({"Authorization": f"Bearer {name}-secret"} for name in ("plain", "chat", "batch"))
MESSAGES = [{"role": "user", "content": "confidential prompt"}]


def build_config(batch_models=("shared-alias", "stuck", "remote/open")):
    return {
        "apiKeys": [
            "plain-secret",
            {"key": "chat-secret", "name": "alice", "priority": 10},
            {"key": "batch-secret", "name": "nightly", "priority": -5, "models": batch_models},
        ],
        "includeAliasesInList": True,
        "models": {
            "shared": build_fake_model("shared", aliases=["shared-alias"], slots=1),
            "private": build_fake_model("private", aliases=["private-alias"], drainTimeout=60),
            "stuck": build_fake_model("stuck", "--load-s", 600),
            "busy": build_fake_model("busy", busy={"path": "/queue", "fields": ["choices"]}),
            "broken": build_fake_model("broken", "--fail", "starting\nerror: no such weights\nexiting"),
        },
        "peers": {"remote": {"proxy": "http://127.0.0.1:9", "models": ["open", "private-remote"]}},
        "selectors": {"private-auto": {"strategy": "warm", "targets": ["shared", "private"]}},
        "profiles": {"redirect": {"pins": {"shared": "private", "private-pin": "private"}}},
    }


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    with run_gateway(tmp_path_factory.mktemp("activity"), build_config()) as gateway:
        gateway.client.headers.update(ADMIN)
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    yield shared_gateway
    wait_until(lambda: all(row["outcome"] for row in list_requests(shared_gateway)), timeout_s=10)


def list_requests(gateway, headers=None, **query):
    return gateway.get("/hotseat/requests", headers=headers, params=query).json()["requests"]


def wait_for_request(gateway, state, **query):
    return wait_until(lambda: [row for row in list_requests(gateway, **query) if row["state"] == state])[0]


def cancel_request(gateway, row, headers=None):
    return gateway.client.delete(f"/hotseat/requests/{row['id']}", headers=headers)


@contextlib.contextmanager
def open_request(gateway, model, headers, state="running", **fields):
    """Yield the connection and the row of a request that lasts until it is cancelled or closed."""
    fields = {"work_s": 600, "messages": MESSAGES, **fields}
    label = f"label-{len(list_requests(gateway))}"
    with contextlib.closing(
        gateway.send_request(model, headers=headers | {"X-Hotseat-Label": label}, **fields)
    ) as http:
        yield http, wait_for_request(gateway, state, label=label)


def run_cli(gateway, *arguments):
    env = gateway.env | {"HOTSEAT_URL": gateway.url, "HOTSEAT_API_KEY": "plain-secret"}
    return subprocess.run([*HOTSEAT, *arguments], env=env, capture_output=True, text=True, timeout=60)


def test_row_describes_client_and_outcome_without_content_or_key(gateway):
    gateway.chat("shared-alias", CHAT | {"User-Agent": "app chat-secret"}, messages=MESSAGES, stream=True)
    gateway.chat("shared", status=400)
    failed, completed = list_requests(gateway, limit=2)
    assert (completed["model"], completed["route"]) == ("shared", "/v1/chat/completions")
    assert completed["client"] == {"key": "alice", "user_agent": "app ***", "address": "127.0.0.1"}
    assert completed["queue_s"] <= completed["time_to_first_token_s"] <= completed["duration_s"]
    assert (completed["outcome"], completed["generated_tokens"], completed["prompt_tokens"]) == (
        "completed",
        None,
        None,
    )
    assert (failed["outcome"], failed["status"], failed["client"]["key"]) == ("failed", 400, "key-1")
    assert "confidential" not in gateway.get("/hotseat/requests").text
    with open_request(gateway, "shared", CHAT) as (_, row):
        pass
    assert wait_for_request(gateway, "finished", label=row["label"])["outcome"] == "disconnected"
    gateway.chat("shared", {"User-Agent": b"not UTF-8: \xff"})
    assert list_requests(gateway, limit=1)[0]["client"]["user_agent"] == "not UTF-8: ?"
    assert gateway.get("/hotseat/requests?limit=-1").status_code == 400


@pytest.mark.parametrize(
    ("path", "is_streaming"),
    [
        ("/v1/chat/completions", False),
        ("/v1/chat/completions", True),
        ("/v1/messages", True),
        ("/v1/responses", True),
        ("/api/chat", False),
        ("/api/chat", True),
        ("/upstream/shared/anything", False),
    ],
)
def test_cancelled_waiting_request_reports_who_cancelled(gateway, path, is_streaming):
    with (
        open_request(gateway, "shared", ADMIN),
        open_request(gateway, "shared", ADMIN, "waiting", path=path, stream=is_streaming) as (http, row),
    ):
        assert "slot" in row["wait_reason"]
        assert cancel_request(gateway, row).json()["outcome"] == "cancelled"
        response = http.getresponse()
        assert response.status == 499 and b"cancelled by key-1 (127.0.0.1)" in response.read()
        assert cancel_request(gateway, row).status_code == 409


@pytest.mark.parametrize("model", ["shared", "private"])  # the second drains abandoned responses
def test_cancelled_stream_ends_with_error_event_and_stops_backend(gateway, model):
    hangup_count = gateway.list_event_models("hangup").count(model)
    with open_request(gateway, model, CHAT, stream=True) as (http, row):
        response = http.getresponse()
        assert cancel_request(gateway, row, CHAT).status_code == 200
        assert b"cancelled by alice" in next(line for line in response if b'"error"' in line)
        wait_until(lambda: gateway.list_event_models("hangup").count(model) > hangup_count, timeout_s=10)


def test_commands_list_cancel_and_force_an_unload(gateway):
    with (
        open_request(gateway, "shared", CHAT) as (running, _),
        open_request(gateway, "shared", BATCH, "waiting") as (first_waiting, row),
        open_request(gateway, "shared", BATCH, "waiting") as (second_waiting, _),
    ):
        line = next(line for line in run_cli(gateway, "requests").stdout.splitlines() if line.startswith(row["id"]))
        assert "waiting" in line and "nightly 127.0.0.1" in line
        assert run_cli(gateway, "cancel", row["id"]).stdout == f"cancelled request {row['id']} to shared\n"
        assert run_cli(gateway, "unload", "--force", "shared").stdout == "unloaded shared\n"
        assert [http.getresponse().status for http in (running, first_waiting, second_waiting)] == [499] * 3
    assert gateway.get_states() == {}
    assert "nightly" in run_cli(gateway, "requests", "--usage").stdout
    assert "No request has the id" in run_cli(gateway, "cancel", "a/b").stderr


@pytest.mark.parametrize("route", ["/hotseat/load?model=stuck&wait=false", "/models/load"])
def test_cancelled_load_stops_backend(gateway, route):
    assert gateway.post(route, {"model": "stuck"}, headers=BATCH).is_success
    wait_until(lambda: gateway.get_states() == {"stuck": "starting"})
    assert cancel_request(gateway, wait_for_request(gateway, "waiting"), BATCH).status_code == 200
    wait_until(lambda: not gateway.get_states(), timeout_s=10)


def test_cancelled_load_continues_for_other_requests_until_forced_unload(gateway):
    with ThreadPoolExecutor() as executor:
        load = executor.submit(gateway.post, "/hotseat/load?model=stuck")
        row = wait_for_request(gateway, "waiting")
        with open_request(gateway, "stuck", CHAT, "waiting") as (http, _):
            cancel_request(gateway, row)
            assert "cancelled by key-1" in load.result().text
            assert gateway.get_states() == {"stuck": "starting"}
            assert '"done"' in gateway.post("/hotseat/unload?force=true").text
            assert http.getresponse().status == 499
    assert gateway.get_states() == {}


def test_forced_unload_ends_background_work(gateway):
    gateway.chat("busy")
    wait_until(lambda: [lease["name"] for lease in gateway.get("/hotseat/status").json()["leases"]] == ["busy at work"])
    assert '"done"' in gateway.post("/hotseat/unload?model=busy&force=true").text
    assert gateway.get_states() == {}
    assert "failed" not in gateway.get("/v1/models/busy").json()["status"]


def test_usage_and_metrics_count_requests_by_key(gateway):
    def get_request_count():
        usage = gateway.get("/hotseat/usage", headers=BATCH).json()["usage"]
        return sum(entry["requests"] for entry in usage if entry["model"] == "shared")

    expected_count = get_request_count() + 1
    for headers in (BATCH, CHAT):
        gateway.chat("shared", headers, stream=True)
    assert get_request_count() == expected_count
    metrics = gateway.get("/metrics").text
    assert f'hotseat_key_requests_total{{key="nightly",model="shared"}} {expected_count}.0' in metrics
    assert 'hotseat_time_to_first_token_seconds_count{model="shared"}' in metrics


def test_forced_unload_cancels_preloads(tmp_path):
    config = build_config() | {"apiKeys": [], "hooks": {"on_startup": {"preload": ["stuck", "shared"]}}}
    with run_gateway(tmp_path, config) as gateway:
        wait_until(lambda: gateway.get_states() == {"stuck": "starting"})
        assert '"done"' in gateway.post("/hotseat/unload?force=true").text
        assert gateway.get_states() == {}


def test_key_sets_priority_and_can_only_lower_it(gateway):
    with contextlib.ExitStack() as stack:
        stack.enter_context(open_request(gateway, "shared", ADMIN))
        for headers, priority in ((BATCH, None), (BATCH, "99"), (CHAT, None), (CHAT, "3"), (ADMIN, "99")):
            priority_header = {"X-Hotseat-Priority": priority} if priority else {}
            stack.enter_context(open_request(gateway, "shared", headers | priority_header, "waiting"))
        assert [entry["priority"] for entry in gateway.get("/hotseat/status").json()["queue"]] == [99, 10, 3, -5, -5]


def test_restricted_key_sees_and_cancels_only_its_own_requests(gateway):
    with (
        open_request(gateway, "private", CHAT, stream=True) as (_, other_row),
        open_request(gateway, "shared", BATCH, "waiting") as (_, own_row),
    ):
        assert {row["client"]["key"] for row in list_requests(gateway, BATCH)} == {"nightly"}
        assert cancel_request(gateway, other_row, BATCH).status_code == 404
        assert "private is serving" in own_row["wait_reason"]  # as the plain key reads it
        assert wait_for_request(gateway, "waiting", headers=BATCH)["wait_reason"] == "other work goes first"
        for path in (
            *("/v1/models", "/models", "/running", "/api/tags", "/api/ps", "/hotseat/models", "/hotseat/status"),
            *("/hotseat/ps", "/hotseat/why?model=shared", "/hotseat/requests", "/hotseat/usage", "/hotseat/feed"),
        ):
            with gateway.client.stream("GET", path, headers=BATCH) as response:
                text = next(response.iter_lines()) if "feed" in path else response.read().decode()
            assert response.status_code == 200, path
            assert not any(word in text for word in ("private", "alice", "broken")), (path, text)
        assert cancel_request(gateway, own_row, BATCH).status_code == 200
        cancel_request(gateway, other_row)
    names = [model["id"] for model in gateway.get("/v1/models", headers=BATCH).json()["data"]]
    assert names == ["remote/open", "shared", "shared-alias", "stuck"]


@pytest.mark.parametrize(
    "name",
    [
        "private",
        "private-alias",
        "private:latest",
        "PRIVATE",
        "private-auto",
        "private-remote",
        "remote/private-remote",
    ],
)
def test_restricted_key_cannot_use_other_models_by_any_name_or_route(gateway, name):
    body = {"model": name, "messages": MESSAGES, "input": "a"}
    paths = (
        "/v1/chat/completions",
        "/v1/messages",
        "/api/chat",
        "/api/embed",
        "/api/show",
        "/api/pull",
        "/models/load",
    )
    responses = [
        *(gateway.post(path, body, headers=BATCH) for path in paths),
        *(
            gateway.post(f"{path}?model={name}", {"model": "shared"}, headers=BATCH)
            for path in ("/hotseat/load", "/infill")
        ),
        *(
            gateway.get(f"{path}{name}", headers=BATCH)
            for path in ("/v1/models/", "/props?model=", "/hotseat/why?model=")
        ),
        gateway.post(f"/upstream/{name}/v1/chat/completions", body, headers=BATCH),
        gateway.post("/v1/audio/transcriptions", data={"model": name}, files={"file": b"a"}, headers=BATCH),
    ]
    assert [response.status_code for response in responses] == [403] * len(responses)


def test_peer_receives_no_other_model_name_or_priority_from_restricted_key(gateway, tmp_path):
    gateway.chat("shared")
    backend_url = gateway.get("/running").json()["running"][0]["proxy"]
    config = build_config() | {"models": {}, "selectors": {}, "profiles": {}}
    config["peers"]["remote"]["proxy"] = backend_url
    with run_gateway(tmp_path, config) as front_gateway:
        body = b'{"model": "private-remote", "model": "open", "Model": "private-remote"}'
        headers = BATCH | {"X-Hotseat-Priority": "99"}
        received = front_gateway.post("/v1/completions", content=body, headers=headers).json()["received"]
        form = {"data": {"model": ["open", "private-remote"]}, "files": {"file": b"a"}}
        assert front_gateway.post("/v1/audio/transcriptions", **form, headers=BATCH).status_code == 400
    assert received["sha256"] == hashlib.sha256(b'{"model":"open"}').hexdigest()
    assert "x-hotseat-priority" not in received["headers"]


def test_profile_does_not_extend_a_key_to_other_models(gateway):
    gateway.client.put("/api/profiles/active", json={"name": "redirect"})
    statuses = [gateway.chat(name, BATCH).status_code for name in ("shared", "private-pin")]
    listing = gateway.get("/v1/models", headers=BATCH).text
    gateway.client.put("/api/profiles/active", json={"name": None})
    assert statuses == [403, 403] and "private" not in listing


def test_restricted_key_cannot_manage_gateway_or_read_backend_state(gateway):
    assert gateway.post("/upstream/shared/v1/chat/completions", {}, headers=BATCH).status_code == 200
    for route in (
        *("GET /unload", "POST /api/models/unload", "POST /api/models/unload/shared", "POST /models/unload"),
        *("POST /hotseat/unload", "PUT /api/profiles/active", "GET /api/profiles", "GET /hotseat/reserve"),
        *("GET /logs", "GET /logs/stream/shared", "GET /hotseat/logs", "GET /api/events", "GET /metrics"),
        *("GET /slots?model=shared", "POST /slots/0", "POST /lora-adapters", "POST /v1/load_lora_adapter"),
        *("GET /upstream/shared/slots", "GET /upstream/shared/%73lots", "POST /upstream/shared/sleep"),
        *("POST /upstream/remote/open/v1/chat/completions", "GET /comfyui/history", "POST /api/generate"),
    ):
        with gateway.client.stream(*route.split(), json={"model": "shared", "keep_alive": 0}, headers=CHAT) as response:
            assert response.status_code == 403, route
    gateway.post("/api/chat", {"model": "shared", "messages": MESSAGES, "keep_alive": 0, "stream": False}, headers=CHAT)
    assert gateway.get_states() == {"shared": "ready"}


def test_reload_closes_streams_of_a_key_whose_models_changed(gateway):
    with contextlib.closing(HTTPConnection("127.0.0.1", gateway.port, timeout=10)) as http:
        http.request("GET", "/hotseat/feed", headers=BATCH)
        response = http.getresponse()
        for models in (["stuck"], build_config()["apiKeys"][2]["models"]):
            gateway.write_config(build_config(models))
            gateway.get("/v1/models?reload=1")
        with pytest.raises((IncompleteRead, ConnectionResetError)):
            response.read()


def test_dashboard_loads_without_key_and_identifies_one(gateway):
    wrong_key = {"Authorization": "Bearer wrong", "X-Requested-With": "hotseat"}
    assert gateway.get("/ui/", headers=wrong_key).status_code == 200
    response = gateway.get("/hotseat/session", headers=wrong_key)
    assert response.status_code == 401 and "WWW-Authenticate" not in response.headers
    session = gateway.get("/hotseat/session", headers=BATCH).json()
    assert (session["key"], session["is_restricted"]) == ("nightly", True)


def test_failed_and_crashed_models_report_their_cause(gateway):
    def get_failures():
        with gateway.client.stream("GET", "/hotseat/feed") as response:
            return json.loads(next(response.iter_lines()).removeprefix("data:"))["failures"]

    gateway.chat("broken")
    gateway.chat("shared", crash_after=0)
    failures = get_failures()
    assert failures["broken"]["cause"] == "error: no such weights"
    assert "status 1" in failures["shared"]["summary"]
    gateway.chat("shared")
    assert list(get_failures()) == ["broken"]


def test_eviction_by_colocation_rule_is_not_reported_as_freeing_capacity(gateway):
    for name in ("shared", "private"):
        gateway.chat(name)
    reason = gateway.get("/hotseat/status").json()["models"]["shared"]["reason"]
    assert reason == "the colocation rules do not allow it beside private"
