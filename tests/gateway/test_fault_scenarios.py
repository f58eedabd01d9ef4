"""Failure scenarios reported against other gateways, each with its correct outcome."""

import http.client
import http.server
import json
import os
import shlex
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.gateway import (
    HOTSEAT_WITH_SHORT_TIMEOUTS,
    build_fake_model,
    find_free_port,
    is_process_running,
    run_gateway,
    wait_until,
)


@pytest.fixture
def executor():
    with ThreadPoolExecutor(120) as pool:
        yield pool


def build_two_model_config(a_flags=(), b_flags=(), **settings):
    """Return a configuration with no budget, so that only one model is loaded at a time."""
    return {"models": {"a": build_fake_model("a", *a_flags), "b": build_fake_model("b", *b_flags)}, **settings}


def is_complete_stream(response):
    return response.status_code == 200 and response.text.endswith("data: [DONE]\n\n")


def parse_last_error(stream):
    return json.loads(stream.rpartition(b"data: ")[2])["error"]


def read_truncated_stream(connection):
    """Return the partial body of a response that must be truncated."""
    with pytest.raises(http.client.IncompleteRead) as raised:
        connection.getresponse().read()
    return raised.value.partial


def test_models_that_do_not_fit_together_are_each_loaded_once(tmp_path, executor):
    models = {name: build_fake_model(name, "--load-s", 0.3, memory="600MiB") for name in "ab"}
    with run_gateway(tmp_path, {"budget": "1GiB", "models": models}) as gateway:
        first = executor.submit(gateway.chat, "a", stream=True, work_s=0.5)
        wait_until(lambda: gateway.list_event_models("begin"))
        others = [executor.submit(gateway.chat, "b", stream=True, work_s=0.2) for _ in range(4)]
        assert all(is_complete_stream(future.result()) for future in [first, *others])
        events = [(event["model"], event["event"]) for event in gateway.read_events()]
        assert gateway.list_event_models("start") == ["a", "b"]
        assert events.index(("a", "end")) < events.index(("a", "exit")) < events.index(("b", "start"))


def test_eviction_depends_on_total_memory_not_model_count(tmp_path):
    sizes = {"a": "300MiB", "b": "300MiB", "c": "300MiB", "large": "900MiB"}
    with run_gateway(
        tmp_path,
        {"budget": "1GiB", "models": {name: build_fake_model(name, memory=size) for name, size in sizes.items()}},
    ) as gateway:
        assert all(gateway.chat(name).is_success for name in "abc")
        assert gateway.get_states().keys() == {"a", "b", "c"}
        assert gateway.chat("large").is_success
        assert gateway.get_states().keys() == {"large"}


def test_request_during_a_ttl_unload_waits_for_a_new_replica(tmp_path):
    with run_gateway(tmp_path, {"models": {"a": build_fake_model("a", "--stop-s", 0.3, ttl=0.3)}}) as gateway:
        gateway.chat("a")
        wait_until(lambda: gateway.list_event_models("term"))
        assert gateway.chat("a").is_success
        assert gateway.list_event_models("start") == ["a", "a"]


def test_continuously_busy_model_does_not_starve_another(tmp_path, executor):
    with run_gateway(tmp_path, build_two_model_config(patience=0.5)) as gateway:
        done = threading.Event()

        def send_continuously():
            while not done.is_set():
                assert is_complete_stream(gateway.chat("a", stream=True, work_s=0.2))

        senders = [executor.submit(send_continuously) for _ in range(4)]
        wait_until(lambda: len(gateway.list_event_models("begin")) > 4)
        try:
            assert gateway.chat("b").is_success
        finally:
            done.set()
        assert not any(future.exception() for future in senders)


def test_no_model_is_loaded_for_a_disconnected_client(tmp_path):
    with run_gateway(tmp_path, build_two_model_config()) as gateway:
        holder = gateway.send_request("a", work_s=60)
        wait_until(lambda: gateway.list_event_models("begin"))
        waiter = gateway.send_request("b")
        wait_until(lambda: gateway.get("/hotseat/status").json()["waiting"])
        waiter.close()
        wait_until(lambda: not gateway.get("/hotseat/status").json()["waiting"])
        holder.close()
        assert gateway.chat("a").is_success
        assert gateway.list_event_models("start") == ["a"]


@pytest.mark.parametrize("stream", [True, False])
def test_client_disconnect_reaches_the_server_and_releases_the_lease(tmp_path, stream):
    with run_gateway(tmp_path, build_two_model_config()) as gateway:
        connection = gateway.send_request("a", stream=stream, work_s=1000)
        wait_until(lambda: gateway.list_event_models("begin"))
        connection.close()
        wait_until(lambda: gateway.list_event_models("hangup"))
        assert gateway.chat("b").is_success


def test_stalled_client_is_aborted_only_when_another_request_is_starving(tmp_path):
    with run_gateway(tmp_path, build_two_model_config(patience=0.1, limits={"stall": 0.5})) as gateway:
        stalled = gateway.send_request("a", stream=True, chunks=10_000, chunk_bytes=100_000)
        wait_until(lambda: gateway.list_event_models("begin"))
        # With no other request waiting, the lease outlives the stall timeout and the next watchdog check.
        wait_until(lambda: gateway.get("/hotseat/status").json()["leases"][0]["age_s"] > 1.2)
        assert not gateway.list_event_models("end"), "no back-pressure was applied to the model server"
        assert not gateway.list_event_models("hangup")
        assert gateway.chat("b").is_success
        with pytest.raises(http.client.IncompleteRead):
            stalled.getresponse().read()
        assert "limits.stall" in gateway.read_output()


def test_silent_but_healthy_server_is_not_aborted(tmp_path, executor):
    with run_gateway(tmp_path, build_two_model_config(patience=0.1, limits={"stall": 0.2})) as gateway:
        slow_request = executor.submit(gateway.chat, "a", work_s=1.3)
        wait_until(lambda: gateway.list_event_models("begin"))
        assert gateway.chat("b").is_success
        assert slow_request.result().is_success


@pytest.mark.parametrize(
    ("limits", "is_unhealthy", "code"),
    [({"stall": 0.2}, True, "backend_hung"), ({"silence": 0.2}, False, "backend_silent")],
)
def test_silent_server_is_aborted_if_unhealthy_or_past_the_silence_timeout(
    tmp_path, executor, limits, is_unhealthy, code
):
    with run_gateway(tmp_path, build_two_model_config(patience=0.1, limits=limits)) as gateway:
        silent = executor.submit(gateway.chat, "a", work_s=1000, unhealthy=is_unhealthy)
        wait_until(lambda: gateway.list_event_models("begin"))
        assert gateway.chat("b").is_success
        assert (silent.result().status_code, silent.result().json()["error"]["code"]) == (504, code)


def test_long_wait_sends_keep_alives_and_then_the_response_or_an_error_event(tmp_path):
    models = {
        "a": build_fake_model("a"),
        "b": build_fake_model("b"),
        "broken": build_fake_model("broken", "--fail", "no such flag"),
    }
    with run_gateway(tmp_path, {"models": models}, program=HOTSEAT_WITH_SHORT_TIMEOUTS) as gateway:
        holder = gateway.send_request("a", work_s=1000)
        wait_until(lambda: gateway.list_event_models("begin"))
        waiters = [
            gateway.send_request("b", stream=True),
            gateway.send_request("b", stream=True, status=400),
            gateway.send_request("broken", "/v1/messages", stream=True),
        ]
        non_streaming, ollama_response = (
            gateway.send_request("broken"),
            gateway.send_request("broken", "/api/generate", prompt="hi").getresponse(),
        )
        assert json.loads(ollama_response.readline())["response"] == ""
        responses = [waiter.getresponse() for waiter in waiters]
        assert [response.readline() for response in responses] == [b": waiting\n"] * 3
        holder.close()
        completed, rejected, failed = (response.read() for response in responses)
        assert completed.endswith(b"data: [DONE]\n\n")
        assert "b rejected the request" in parse_last_error(rejected)["message"]
        assert b"event: error\n" in failed
        assert "no such flag" in parse_last_error(failed)["message"]
        assert non_streaming.getresponse().status == 502
        assert "no such flag" in json.loads(ollama_response.read().splitlines()[-1])["error"]


def test_retry_joins_the_load_that_the_first_attempt_started(tmp_path):
    with run_gateway(tmp_path, build_two_model_config(a_flags=["--load-s", 0.8])) as gateway:
        first_attempt = gateway.send_request("a")
        wait_until(lambda: gateway.list_event_models("start"))
        first_attempt.close()
        wait_until(lambda: not gateway.get("/hotseat/status").json()["waiting"])
        assert gateway.chat("a").is_success
        assert gateway.list_event_models("start") == ["a"]


def test_ttl_counts_from_the_end_of_a_request(tmp_path):
    with run_gateway(tmp_path, {"models": {"a": build_fake_model("a", ttl=0.4)}}) as gateway:
        assert is_complete_stream(gateway.chat("a", stream=True, work_s=0.6))
        wait_until(lambda: gateway.list_event_models("exit"))
        times = {event["event"]: event["t"] for event in gateway.read_events()}
        assert times["term"] - times["end"] >= 0.39


def test_load_failure_quotes_the_server_output_and_backs_off(tmp_path):
    with run_gateway(tmp_path, build_two_model_config(b_flags=["--fail", "unknown flag --colour"])) as gateway:
        for _ in range(8):
            assert gateway.chat("a").is_success
            failed = gateway.chat("b")
            assert failed.status_code == 502
            assert "unknown flag --colour" in failed.json()["error"]["message"]
        assert gateway.list_event_models("start").count("a") < 6


def test_server_crash_truncates_the_stream_and_restarts_the_server(tmp_path):
    with run_gateway(tmp_path, build_two_model_config()) as gateway:
        for unframed in (False, True):
            stream = read_truncated_stream(
                gateway.send_request("a", stream=True, crash_after=2, work_s=0.2, unframed=unframed)
            )
            assert stream.count(b'"delta"') == 2
            assert parse_last_error(stream)["code"] == "backend_lost"
        assert gateway.chat("a", crash_after=0).status_code == 502
        assert is_complete_stream(gateway.chat("a", stream=True, unframed=True))
        assert gateway.list_event_models("start") == ["a"] * 4


def test_server_that_died_while_idle_is_restarted(tmp_path):
    with run_gateway(tmp_path, build_two_model_config()) as gateway:
        for _ in range(3):
            pid = gateway.chat("a").json()["received"]["pid"]
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda: not is_process_running(pid))  # noqa: B023
        assert gateway.chat("a").is_success


def build_process_tree_config():
    """Return a configuration whose model `a` is a shell, a server that ignores SIGTERM, and that server's child."""
    command = build_fake_model("a", "--ignore-sigterm", "--child")["cmd"]
    return {
        "models": {"a": {"cmd": shlex.join(["sh", "-c", f"{command}; true"])}, "b": build_fake_model("b")},
        "unloadTimeout": 0.3,
    }


def get_process_ids(gateway, model):
    wait_until(lambda: gateway.list_event_models("child"))
    return {event["pid"] for event in gateway.read_events() if event["model"] == model}


def test_process_tree_exits_before_the_next_model_starts(tmp_path):
    with run_gateway(tmp_path, build_process_tree_config()) as gateway:
        gateway.chat("a")
        tree = get_process_ids(gateway, "a")
        waiter = gateway.send_request("b")
        wait_until(lambda: "b" in gateway.list_event_models("start"))
        assert len(tree) == 2
        assert not any(map(is_process_running, tree))
        assert waiter.getresponse().status == 200


def test_no_server_outlives_a_killed_gateway(tmp_path):
    with run_gateway(tmp_path, build_process_tree_config()) as gateway:
        gateway.chat("a")
        tree = get_process_ids(gateway, "a")
        gateway.process.kill()
        assert wait_until(lambda: not any(map(is_process_running, tree)))


@pytest.mark.parametrize("has_fixed_port", [False, True])
def test_foreign_process_on_the_server_port_receives_no_prompt(tmp_path, executor, has_fixed_port):
    post_paths = []

    class ForeignHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def do_POST(self):
            post_paths.append(self.path)

    port, model = find_free_port(), build_fake_model("a")
    if has_fixed_port:
        model = {"cmd": model["cmd"].replace("${PORT}", str(port)), "proxy": f"http://127.0.0.1:{port}"}
    with http.server.HTTPServer(("127.0.0.1", port), ForeignHandler) as foreign_server:
        executor.submit(foreign_server.serve_forever, 0.05)
        try:
            with run_gateway(tmp_path, {"startPort": port, "models": {"a": model}}) as gateway:
                assert gateway.chat("a").status_code == (502 if has_fixed_port else 200)
        finally:
            foreign_server.shutdown()
    assert not post_paths


def test_burst_is_queued_and_served(tmp_path, executor):
    with run_gateway(
        tmp_path, {"models": {name: build_fake_model(name, "--load-s", 0.3, slots=8) for name in "ab"}}
    ) as gateway:
        names = ["a", "b"] * 60
        responses = executor.map(gateway.chat, names)
        assert [response.json()["model"] for response in responses] == names


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_shutdown_drains_running_requests_and_leaves_no_process(tmp_path, executor, signal_number):
    with run_gateway(tmp_path, build_two_model_config()) as gateway:
        running = executor.submit(gateway.chat, "a", stream=True, work_s=0.7)
        wait_until(lambda: gateway.list_event_models("begin"))
        waiting = gateway.send_request("b")
        wait_until(lambda: gateway.get("/hotseat/status").json()["waiting"] or running.done())
        gateway.process.send_signal(signal_number)
        assert is_complete_stream(running.result())
        assert waiting.getresponse().status in (200, 503)
        assert gateway.process.wait(30) == 0
        assert not any(is_process_running(event["pid"]) for event in gateway.read_events())


def test_second_signal_stops_immediately(tmp_path, executor):
    with run_gateway(tmp_path, build_two_model_config()) as gateway:
        running = executor.submit(gateway.chat, "a", stream=True, work_s=1000)
        wait_until(lambda: gateway.list_event_models("begin"))
        gateway.process.terminate()
        wait_until(lambda: gateway.get("/health").status_code == 503)
        assert gateway.chat("a").json()["error"]["code"] == "shutting_down"
        gateway.process.terminate()
        gateway.process.wait(30)
        assert isinstance(running.exception(), httpx.TransportError)
        assert not any(is_process_running(event["pid"]) for event in gateway.read_events())
