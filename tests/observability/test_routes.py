"""The metrics and the feed, against a real gateway."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hotseat.gateway.observability.history import QUEUE_TRACK
from tests.support.gateway import build_fake_model, run_gateway, wait_until
from tests.support.monitored_gateway import CONFIG, get_status, open_long_stream, run_monitored_gateway


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    with run_monitored_gateway(tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway):
    shared_gateway.post("/hotseat/unload")
    return shared_gateway


def scrape_metrics(gateway):
    """Return each sample's value, keyed by its name and its label values in the order of the label names."""
    families = text_string_to_metric_families(gateway.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


@pytest.mark.parametrize("path", ["/hotseat/session", "/metrics", "/hotseat/status", "/hotseat/feed", "/hotseat/logs"])
def test_route_requires_api_key(gateway, path):
    assert gateway.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_metrics_count_a_swap_under_configured_names_only(gateway):
    before = scrape_metrics(gateway)
    for name in ("gpt", "gpt", "coder", "unknown"):
        gateway.chat(name)
    after = scrape_metrics(gateway)
    deltas = {key: value - before.get(key, 0) for key, value in after.items()}
    assert deltas["hotseat_loads_total", "chat"] == deltas["hotseat_loads_total", "coder"] == 1
    assert deltas["hotseat_evictions_total", "unload", "chat", "room"] == 1
    assert deltas["hotseat_requests_total", "200", "chat"] == deltas["hotseat_queue_wait_seconds_count", "chat"] == 2
    assert deltas["hotseat_requests_total", "404", ""] == 1
    assert deltas["hotseat_queue_wait_seconds_sum", "coder"] > deltas["hotseat_load_seconds_sum", "load", "coder"] > 0
    assert after["hotseat_model_memory_bytes", "coder"] == 18 << 30
    assert not {"gpt", "unknown"} & {label for key in after for label in key}


def test_metrics_have_fixed_buckets_zero_counters_and_no_created_series(gateway):
    gateway.chat("chat")
    samples = scrape_metrics(gateway)
    bounds = [key[1] for key in samples if key[0] == "hotseat_queue_wait_seconds_bucket" and key[2] == "chat"]
    assert " ".join(bounds) == "0.005 0.025 0.1 0.25 0.5 1.0 2.5 5.0 10.0 20.0 40.0 80.0 160.0 320.0 +Inf"
    assert samples["hotseat_loads_total", "slow"] == samples["hotseat_backend_failures_total", "slow"] == 0
    assert not [name for name, *_ in samples if name.endswith("_created")]


def test_feed_reports_every_activity_of_a_replica_in_order(gateway):
    with ThreadPoolExecutor() as executor, gateway.client.stream("GET", "/hotseat/feed") as feed:
        frames = (json.loads(line.removeprefix("data:")) for line in feed.iter_lines() if line)
        assert set(next(frames)["names"]) == set(CONFIG["models"])
        with open_long_stream(gateway, "chat"):
            executor.submit(gateway.post, "/hotseat/unload")
            wait_until(lambda: get_status(gateway)["models"]["chat"]["state"] == "draining")
        activities = []
        while "unloaded" not in activities:
            frame = next(frames)
            assert set(frame["models"]) <= {"chat"}
            for _, model, track, activity, _ in frame["changes"]:
                if model == "chat" and track != QUEUE_TRACK:
                    activities.append(activity)
    assert activities == ["loading", "busy", "draining", "freeing", "unloaded"]


def test_stalled_feed_reader_blocks_neither_requests_nor_shutdown(tmp_path):
    models = {f"{index}-{'x' * 200}": build_fake_model("x") for index in range(200)}
    config = {"models": {"chat": build_fake_model("chat"), **models}}
    with socket.socket() as reader, run_gateway(tmp_path, config) as gateway:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect(("127.0.0.1", gateway.port))
        reader.sendall(b"GET /hotseat/feed HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert reader.recv(12) == b"HTTP/1.1 200"
        assert all(gateway.chat("chat").status_code == 200 for _ in range(20))
    assert gateway.process.returncode == 0
