"""The client commands, against a real gateway."""

import contextlib
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.gateway import HOTSEAT, find_free_port, wait_until
from tests.support.monitored_gateway import API_KEY, SPECIAL_NAME, get_status, open_long_stream, run_monitored_gateway


@pytest.fixture(scope="module")
def shared_gateway(tmp_path_factory):
    with run_monitored_gateway(tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway


@pytest.fixture
def gateway(shared_gateway, monkeypatch):
    monkeypatch.setenv("HOTSEAT_URL", shared_gateway.url)
    monkeypatch.setenv("HOTSEAT_API_KEY", API_KEY)
    shared_gateway.post("/hotseat/unload")
    return shared_gateway


def run_cli(*arguments, expected_status=0):
    result = subprocess.run([*HOTSEAT, *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == expected_status and "Traceback" not in result.stderr, result.stderr
    return result


@contextlib.contextmanager
def start_cli(*arguments):
    with subprocess.Popen([*HOTSEAT, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_ps_and_why_explain_a_wait_and_the_resulting_unload(gateway):
    with ThreadPoolExecutor() as executor, open_long_stream(gateway, "chat"):
        queued_response = executor.submit(gateway.chat, "coder")
        wait_until(lambda: get_status(gateway)["waiting"])
        table, explanation = run_cli("ps").stdout, run_cli("why", "coder").stdout
        assert json.loads(run_cli("ps", "--json").stdout)["queue"][0]["models"] == ["coder"]
    assert queued_response.result().status_code == 200
    assert "10 GiB of 24 GiB" in table and "18 GiB" in table.splitlines()[-1]
    assert explanation.startswith("coder is waiting ")
    assert "18 GiB" in explanation and "chat" in explanation.splitlines()[0]
    state, *_, last_decision = run_cli("why", "gpt").stdout.splitlines()
    assert state.startswith("chat is unloaded: to free capacity for coder")
    assert "unload" in last_decision and "coder" in last_decision


def test_load_reports_progress_and_returns_when_model_is_ready(gateway):
    result = run_cli("load", "slow")
    assert result.stdout.startswith("slow is ready, after ") and "loading" in result.stderr
    assert get_status(gateway)["models"]["slow"]["state"] == "ready"
    assert run_cli("load", "slow").stdout == "slow was already loaded\n"
    assert run_cli("unload").stdout == "unloaded slow\n"
    assert run_cli("unload", "slow").stdout == "slow was not loaded\n"


def test_unload_waits_for_running_request_and_reports_it(gateway):
    with contextlib.ExitStack() as stream:
        stream.enter_context(open_long_stream(gateway, "chat"))
        with start_cli("unload", "chat") as process:
            assert process.stderr.readline() == "chat is finishing 1 request\n"
            assert process.poll() is None
            stream.close()
            assert process.stdout.read() == "unloaded chat\n"


def test_interrupted_load_is_dequeued(gateway):
    with open_long_stream(gateway, "chat"), start_cli("load", "coder") as process:
        assert "chat" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) and "Traceback" not in process.stderr.read()
        wait_until(lambda: not get_status(gateway)["waiting"])


def test_errors_name_their_cause(gateway):
    assert "unknown flag --oops" in run_cli("load", "broken", expected_status=1).stderr
    assert "unknown flag --oops\n" in run_cli("why", "broken").stdout
    assert "'coder'" in run_cli("why", "codr", expected_status=1).stderr
    message = run_cli("ps", "--url", f"{gateway.url}/x", expected_status=1).stderr
    assert "Is that a hotseat gateway's address?" in message


def test_empty_name_does_not_unload_all_models(gateway):
    gateway.chat("chat")
    assert "No model is named ''" in run_cli("unload", "", expected_status=1).stderr
    assert get_status(gateway)["models"]["chat"]["state"] == "ready"


def test_logs_are_filtered_by_model_and_can_be_followed(gateway):
    gateway.chat("chat")
    with start_cli("logs", "-f", SPECIAL_NAME) as process:
        assert r"\x1b[2J is ready" in run_cli("load", SPECIAL_NAME).stdout
        assert process.stdout.readline() == "special is listening\n"
    assert set(run_cli("logs", "chat").stdout.splitlines()) == {"chat is listening"}
    assert "\x1b" not in run_cli("ps").stdout + run_cli("why", SPECIAL_NAME).stdout


def test_ps_watch_prints_state_changes(gateway):
    with start_cli("ps", "--watch", "--json") as process:
        states = (json.loads(line)["models"]["chat"]["state"] for line in process.stdout)
        assert next(states) == "unloaded"
        gateway.chat("chat")
        assert "ready" in states


def test_missing_api_key_and_unreachable_gateway_are_explained(gateway, monkeypatch):
    monkeypatch.delenv("HOTSEAT_API_KEY")
    assert "needs a key. Set HOTSEAT_API_KEY" in run_cli("ps", expected_status=1).stderr
    port = find_free_port()
    message = run_cli("ps", "--url", f"127.0.0.1:{port}", expected_status=1).stderr
    assert f"No gateway answers at http://127.0.0.1:{port}" in message and "hotseat serve" in message
