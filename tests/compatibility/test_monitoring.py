"""Status and feed fields, metrics, and the strings for states, actions and eviction reasons."""

import json

from tests.compatibility.harness import (
    GIB,
    MIB,
    STATUS_FIELDS,
    STATUS_ITEM_FIELDS,
    Gateway,
    assert_contains,
    build_model,
    get_error,
    get_stdout,
    read_events,
    wait_until,
)

METRICS = {
    "hotseat_requests_total": ("counter", {"model", "code"}),
    "hotseat_queue_wait_seconds": ("histogram", {"model"}),
    "hotseat_loads_total": ("counter", {"model"}),
    "hotseat_load_seconds": ("histogram", {"model", "action"}),
    "hotseat_evictions_total": ("counter", {"model", "action", "reason"}),
    "hotseat_backend_failures_total": ("counter", {"model"}),
    "hotseat_model_state": ("gauge", {"model", "state"}),
    "hotseat_model_memory_bytes": ("gauge", {"model"}),
    "hotseat_running_requests": ("gauge", {"model"}),
    "hotseat_waiting_requests": ("gauge", {"model"}),
    "hotseat_device_capacity_bytes": ("gauge", {"device", "node"}),
    "hotseat_device_used_bytes": ("gauge", {"device", "node"}),
    "hotseat_device_taken_bytes": ("gauge", {"device", "node"}),
    "hotseat_reservations": ("gauge", set()),
}
SAMPLE_SUFFIXES = {"counter": [""], "gauge": [""], "histogram": ["_bucket", "_count", "_sum"]}


def wait_for_state(gateway, model, state, listed_state):
    gateway.wait_for_model(model, state=state)
    assert [seat["state"] for seat in gateway.get_status()["seats"] if seat["model"] == model] in ([state], [])
    assert gateway.get_metric("hotseat_model_state", model=model, state=state) == 1
    assert gateway.client.get(f"/v1/models/{model}").json()["status"]["value"] == listed_state


def wait_for_eviction(gateway, model, action, reason):
    wait_until(lambda: gateway.get_metric("hotseat_evictions_total", model=model, action=action, reason=reason))


def test_status_fields(gateway):
    gateway.client.get("/unload")
    with gateway.block_phase("chat", "request"):
        gateway.submit_chat("chat", {"X-Hotseat-Priority": "7"})
        gateway.wait_for_model("chat", leases=1)
        gateway.submit_chat("chat", {"X-Hotseat-Priority": "-3"})
        gateway.wait_for_model("chat", waiting=1)
        statuses = [gateway.get_status(), json.loads(get_stdout("ps", "--json", "--url", gateway.url))]
        assert "chat" in gateway.client.get("/hotseat/why?model=chat").text
    expected = {
        "devices": [{"name": "cuda:0", "node": "", "capacity_bytes": GIB, "used_bytes": 600 * MIB, "taken_bytes": 0}],
        "limits": {"ram": [..., 8 * GIB]},
        "models": {"chat": {"resident_bytes": 600 * MIB, "size_bytes": 600 * MIB, "leases": 1, "waiting": 1}},
        "seats": [{"model": "chat", "device_bytes": {"cuda:0": 600 * MIB}, "leases": 1, "held": False}],
        "leases": [{"models": ["chat"], "priority": 7, "memory_bytes": 0, "exclusive": False, "paused": False}],
        "queue": [{"models": ["chat"], "priority": -3, "place": 1}],
        "waiting": 1,
    }
    for status in statuses:
        assert_contains(status, expected)
        for name, fields in STATUS_ITEM_FIELDS.items():
            assert fields <= status[name]["chat" if name == "models" else 0].keys(), name


def test_feed_fields(gateway):
    gateway.send_chat("chat")
    gateway.client.post("/api/models/unload/chat")
    with gateway.client.stream("GET", "/hotseat/feed") as response:
        frame = next(read_events(response))
    assert STATUS_FIELDS | {"now_s", "names", "changes", "decisions", "advice"} <= frame.keys()
    assert STATUS_ITEM_FIELDS["models"] <= frame["models"]["chat"].keys()
    assert {"at_s", "kind", "model", "text"} <= frame["decisions"][0].keys()
    assert {"load", "ready", "unload"} <= {decision["kind"] for decision in frame["decisions"]}
    # A change is the array [at_s, model, track, activity, reason].
    activities = {change[3] for change in frame["changes"] if change[1] == "chat"}
    assert {"loading", "busy", "freeing", "unloaded"} <= activities


def test_metric_names_types_and_labels(gateway):
    gateway.send_chat("chat")
    gateway.client.post("/api/models/unload/chat")
    samples = {each.name: (family.type, each) for family in gateway.get_metric_families() for each in family.samples}
    for name, (expected_type, expected_labels) in METRICS.items():
        for suffix in SAMPLE_SUFFIXES[expected_type]:
            metric_type, sample = samples[name + suffix]
            assert metric_type == expected_type and expected_labels <= sample.labels.keys(), name
    assert gateway.get_metric("hotseat_requests_total", model="chat", code="200")


def test_states_actions_and_eviction_reasons(tmp_path):
    models = {
        "chat": build_model(tmp_path, "chat", memory="600MiB", sleep="POST /sleep", wake="POST /wake"),
        "coder": build_model(tmp_path, "coder", memory="600MiB", patience=0),
        "expiring": build_model(tmp_path, "expiring", memory="100MiB", ttl=0.01),
        "small": build_model(tmp_path, "small", memory="100MiB"),
    }
    config = {"budget": {"cuda:0": "1GiB"}, "ram": "8GiB", "patience": 0, "models": models}
    with Gateway(tmp_path, config) as gateway:
        wait_for_state(gateway, "chat", "unloaded", "unloaded")
        with gateway.block_phase("chat", "load"):
            gateway.submit_chat("chat")
            wait_for_state(gateway, "chat", "loading", "loading")
        wait_for_state(gateway, "chat", "ready", "loaded")
        with gateway.block_phase("chat", "park"):
            request = gateway.submit_chat("coder")
            wait_for_state(gateway, "chat", "parking", "sleeping")
        request.result()
        wait_for_state(gateway, "chat", "parked", "sleeping")
        wait_for_eviction(gateway, "chat", "park", "room")
        with gateway.block_phase("chat", "wake"):
            request = gateway.submit_chat("chat")
            wait_for_state(gateway, "chat", "waking", "loading")
        request.result()
        for action in ("load", "wake"):
            assert gateway.get_metric("hotseat_load_seconds_count", model="chat", action=action) == 1

        with gateway.block_phase("chat", "stop"):
            with gateway.block_phase("chat", "request"):
                gateway.submit_chat("chat")
                gateway.wait_for_model("chat", leases=1)
                gateway.client.post("/models/unload", json={"model": "chat"})
                wait_for_state(gateway, "chat", "draining", "loaded")
            wait_for_state(gateway, "chat", "freeing", "unloaded")
        wait_for_eviction(gateway, "chat", "unload", "asked")

        gateway.send_chat("expiring")
        wait_for_eviction(gateway, "expiring", "unload", "ttl")
        gateway.send_chat("small", fault="crash")
        wait_for_eviction(gateway, "small", "unload", "failed")

        gateway.send_chat("small")
        models["small"]["env"] = ["CHANGED=1"]
        gateway.reload_config(config)
        wait_for_eviction(gateway, "small", "unload", "changed")

        gateway.send_chat("small")
        gateway.send_chat("coder")
        gateway.reload_config(config | {"budget": {"cuda:0": "650MiB"}})
        wait_until(lambda: gateway.get_metric("hotseat_evictions_total", reason="overdrawn"))

        gateway.reload_config(config)
        wait_until(lambda: gateway.get_status()["devices"][0]["capacity_bytes"] == GIB)
        gateway.send_chat("small")
        with gateway.block_phase("coder", "request"):
            gateway.submit_chat("coder")
            gateway.wait_for_model("coder", leases=1)
            gateway.process.terminate()
            wait_for_eviction(gateway, "small", "unload", "shutdown")
            assert get_error(gateway.send_chat("small")) == (503, "shutting_down")
            assert gateway.client.get("/health").status_code == 503
        assert gateway.process.wait() == 0
