"""Requests that observe a model server neither load it, keep it loaded nor count as its use."""

import pytest

from tests.support.gateway import build_fake_model, run_gateway, wait_until

MONITORING_REQUESTS = [
    *(("GET", f"{path}?model=a") for path in ("/metrics", "/props", "/slots")),
    *(("GET", f"/upstream/a{path}") for path in ("/metrics", "/health", "/slots", "/status-check", "/poll")),
    ("HEAD", "/upstream/a/props"),
    ("POST", "/upstream/a/poll"),
]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    model = build_fake_model("a", ttl=1, checkEndpoint="/status-check")
    config = {"models": {"a": model}, "upstream": {"ignorePaths": ["^/poll"]}}
    with run_gateway(tmp_path_factory.mktemp("monitoring"), config) as running_gateway:
        yield running_gateway


def collect_statuses(gateway):
    return {gateway.client.request(method, path).status_code for method, path in MONITORING_REQUESTS}


def list_request_counters(gateway):
    prefixes = ("hotseat_requests_total", "hotseat_queue_wait_seconds_count")
    return [line for line in gateway.get("/metrics").text.splitlines() if line.startswith(prefixes)]


def test_monitoring_does_not_load_a_model(gateway):
    assert gateway.get("/unload").is_success
    assert collect_statuses(gateway) == {409}
    assert not gateway.get_states()


def test_monitoring_does_not_reset_the_ttl_or_count_as_a_request(gateway):
    assert gateway.get("/metrics?model=a&autoload=true").is_success
    assert gateway.get("/slots?model=a").json()["received"]["path"] == "/slots?model=a"
    counters = list_request_counters(gateway)
    wait_until(lambda: collect_statuses(gateway) == {409}, timeout_s=10)
    assert list_request_counters(gateway) == counters != []
