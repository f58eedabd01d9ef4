"""The phases of a swap: their overlap, and their report in `hotseat why`."""

import re
import sys

import pytest

from tests.support.gateway import build_fake_model, run_gateway, wait_until
from tests.support.swap_phases import read_swap_phases


def test_explanation_attributes_each_wait_to_its_phase(tmp_path):
    models = {"a": build_fake_model("a"), "b": build_fake_model("b", "--load-s", 0.3)}
    with run_gateway(tmp_path, {"models": models}) as gateway:
        gateway.chat("a")
        summary, durations_s = read_swap_phases(gateway, "a")
        assert summary.startswith("its latest load took")
        assert durations_s.keys() - {"queue"} == {"start", "ready", "restore", "first token"}

        running_request = gateway.send_request("a", work_s=300)
        wait_until(lambda: len(gateway.list_event_models("begin")) == 2)
        waiting_request = gateway.send_request("b", work_s=0.2)
        wait_until(lambda: re.search(r"waiting (0\.[3-9]|[1-9])", gateway.get("/hotseat/why?model=b").text))
        running_request.close()
        assert waiting_request.getresponse().read()
        waiting_request.close()
        summary, durations_s = read_swap_phases(gateway, "b")
        assert summary.startswith("its latest swap, in place of a, took")
        durations_s.pop("queue", None)
        assert list(durations_s) == [
            "drain",
            "save",
            "stop",
            "memory freed",
            "start",
            "ready",
            "restore",
            "first token",
        ]
        assert min(durations_s["drain"], durations_s["ready"]) >= 0.29
        assert durations_s["first token"] >= 0.2


@pytest.mark.skipif(sys.platform != "linux", reason="a warm start needs Linux")
def test_fork_server_starts_while_victim_drains(tmp_path):
    warm_model = build_fake_model("b", warmStart=True)
    warm_model["cmd"] = warm_model["cmd"].replace(" -IS ", " ")
    config = {"models": {"a": build_fake_model("a"), "b": warm_model}}
    with run_gateway(tmp_path, config) as gateway:
        gateway.chat("b")  # stores its imports
    with run_gateway(tmp_path, config) as gateway:
        running_request = gateway.send_request("a", work_s=300)
        wait_until(lambda: "a" in gateway.list_event_models("begin"))
        waiting_request = gateway.send_request("b")
        wait_until(lambda: "fork server" in gateway.get("/hotseat/status").text, timeout_s=20)
        assert gateway.get_states()["a"] == "ready"
        running_request.close()
        assert waiting_request.getresponse().status == 200
        waiting_request.close()
        assert "b starts warm" in gateway.read_output()
        assert "#2" not in gateway.get("/hotseat/status").text  # the launch used the same fork server
