import itertools
import random
import threading

import pytest

import hotseat
from tests.support.gateway import wait_until
from tests.support.pools import TIMEOUT_S, run_in_background


def start_first_request(harness, name, work_s):
    future = harness.submit_request(name, work_s)
    wait_until(lambda: harness.list_events("begin"))
    return future


def test_leased_replica_is_not_unloaded_by_a_swap_or_a_shutdown(harness):
    first = start_first_request(harness, "a", 0.7)
    second = harness.submit_request("b", 0.3, priority=5)
    wait_until(lambda: "begin b" in harness.list_events("begin"))
    harness.shut_down()
    assert [first.result(TIMEOUT_S), second.result(TIMEOUT_S)] == ["a", "b"]
    lifecycle = ("start", "begin", "end", "exit")
    assert harness.list_events(*lifecycle) == [f"{event} {name}" for name in "ab" for event in lifecycle]


def test_budget_is_never_exceeded_and_every_load_serves_a_request(harness):
    names = random.Random(1).choices(["a", "b", "c", "small"], k=24)
    futures = [harness.submit_request(name, 0.01) for name in names]
    assert [future.result(TIMEOUT_S) for future in futures] == names
    has_served = {}  # by loaded model
    for event, name in map(str.split, harness.list_events("start", "end", "exit")):
        if event == "exit":
            assert has_served.pop(name), f"{name} was unloaded before it served a request"
        else:
            has_served[name] = event == "end"
        assert len(has_served.keys() - {"small"}) <= 1


def test_no_request_starves_behind_a_continuously_requested_model(harness):
    start_first_request(harness, "a", 0)
    stopped = threading.Event()

    def request_repeatedly():
        while not stopped.is_set():
            harness.submit_request("a", 0.02).result(TIMEOUT_S)

    clients = [run_in_background(request_repeatedly) for _ in range(3)]
    wait_until(lambda: harness.get_status()["queue"])
    try:
        assert harness.submit_request("b").result(TIMEOUT_S) == "b"
    finally:
        stopped.set()
    assert [client.result(TIMEOUT_S) for client in clients] == [None] * 3
    assert all(earlier != later for earlier, later in itertools.pairwise(harness.list_events("begin", "end")))


def test_every_request_ends_and_an_error_names_its_cause(harness):
    for name, error_class, cause in [
        ("huge", hotseat.ModelTooLarge, "11 GiB"),
        ("smal", hotseat.UnknownModel, "small"),
        ("broken", hotseat.LoadFailed, "bad checkpoint"),
    ]:
        with pytest.raises(error_class, match=cause):
            harness.submit_request(name).result(TIMEOUT_S)
    assert harness.submit_request("a").result(TIMEOUT_S) == "a"
    wait_until(lambda: not harness.get_status()["leases"] and not harness.get_status()["queue"])


def test_waiting_request_has_a_reason_that_names_what_blocks_it(harness):
    futures = [harness.submit_request("small", 0.4) for _ in range(4)]
    wait_until(
        lambda: any("small has all 1 slot" in request["reason"] for request in harness.get_status()["queue"]), 20
    )
    assert [future.result(TIMEOUT_S) for future in futures] == ["small"] * 4
