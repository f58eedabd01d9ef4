"""A failed busy probe means unknown."""

import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fake_gpu import get_status, send_chats
from tests.support.gateway import build_fake_model, run_gateway, wait_until


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """Model `a` serves the files of the gateway's directory, so a test writes the responses of its probes."""
    directory = tmp_path_factory.mktemp("busy")
    command = shlex.join([sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", str(directory)])
    models = {"a": {"cmd": command + " ${PORT}", "busy": "comfyui"}, "b": build_fake_model("b")}
    with run_gateway(directory, {"models": models, "limits": {"stall": 1}}) as gateway:
        yield gateway


def start_job(gateway, queue_text):
    (gateway.directory / "health").touch()
    (gateway.directory / "submit").touch()
    (gateway.directory / "queue").write_text(queue_text)
    assert gateway.get("/upstream/a/submit").status_code == 200
    wait_until(lambda: "at work" in str(get_status(gateway)["leases"]), timeout_s=10)


def test_healthy_server_that_was_busy_is_not_evicted_while_its_probe_fails(gateway):
    start_job(gateway, '{"queue_running": [1]}')
    with ThreadPoolExecutor() as executor:
        response = executor.submit(send_chats, gateway, "b")
        (gateway.directory / "queue").unlink()
        with pytest.raises(TimeoutError):
            response.result(1.5)
        (gateway.directory / "queue").write_text("{}")
        response.result(5)


def test_server_that_also_fails_its_health_check_is_stopped(gateway):
    start_job(gateway, '{"queue_running": [1]}')
    (gateway.directory / "health").unlink()
    (gateway.directory / "queue").unlink()
    send_chats(gateway, "b", headers={"X-Hotseat-Priority": "9"})
    assert "fails its health check" in gateway.read_output()


def test_probe_that_never_works_delays_eviction_only_for_stall_timeout(gateway):
    start_job(gateway, "not JSON")
    send_chats(gateway, "b", headers={"X-Hotseat-Priority": "9"})
    assert "Check `busy`" in gateway.read_output()
