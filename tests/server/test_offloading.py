"""Offloading instead of stopping, and background work with no open request."""

import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.fake_gpu import (
    FAKE_GPU_DIRECTORY,
    FakeGpus,
    build_gpu_model,
    get_model_states,
    get_size_mib,
    get_status,
    send_chats,
)
from tests.support.gateway import is_process_running, wait_until

OTHER_MODEL = build_gpu_model("b", 7000, memory="7000MiB", suspend=False)
CUSTOM_CALLS = {
    "sleep": {"request": "POST /release_memory_occupation", "body": {}},
    "wake": {"request": "POST /resume_memory_occupation", "body": {}},
}


def build_sleeping_models(*flags, **settings):
    return {
        "a": build_gpu_model("a", 7000, *flags, "--asleep-mib", 1100, memory="7000MiB", **settings),
        "b": OTHER_MODEL,
    }


@pytest.mark.parametrize("method", ["vllm", "sglang", "comfyui", "calls"])
def test_sleeping_server_is_restored_in_same_process_and_its_remaining_memory_is_counted(tmp_path, method):
    with FakeGpus(tmp_path).run_gateway(
        build_sleeping_models(method, **CUSTOM_CALLS if method == "calls" else {"sleep": method})
    ) as gateway:
        pid = send_chats(gateway, "a")["pid"]
        send_chats(gateway, "b")
        assert get_model_states(gateway) == {"a": "parked", "b": "ready"}
        assert get_status(gateway)["devices"][0]["used_bytes"] == (7000 + 1100) << 20
        assert send_chats(gateway, "a")["pid"] == pid
        assert gateway.list_event_models("start") == ["a", "b"]


@pytest.mark.parametrize(
    "models, config",
    [
        (build_sleeping_models("vllm", "--broken", "/sleep?level=1", sleep="vllm"), {}),
        (build_sleeping_models("vllm", "--broken", "/wake_up", sleep="vllm"), {}),
        (build_sleeping_models("a-wrapper", sleep="sglang"), {}),
        (build_sleeping_models("vllm", sleep="vllm"), {"ram": "1GiB"}),
    ],
    ids=["sleep fails", "wake fails", "weights not retained", "insufficient RAM"],
)
def test_server_that_cannot_sleep_or_wake_is_restarted(tmp_path, models, config):
    with FakeGpus(tmp_path).run_gateway(models, **config) as gateway:
        send_chats(gateway, "a", "b", "a")
        assert gateway.list_event_models("start") == ["a", "b", "a"]


def test_sleeping_server_is_stopped_when_its_ram_is_needed(tmp_path):
    models = build_sleeping_models("vllm", sleep="vllm", ram="1GiB") | {
        "c": build_gpu_model("c", 100, memory="100MiB", ram="9500MiB")
    }
    with FakeGpus(tmp_path).run_gateway(models, ram="10GiB") as gateway:
        send_chats(gateway, "a", "b")
        assert get_model_states(gateway)["a"] == "parked"
        send_chats(gateway, "c")
        assert get_model_states(gateway) == {"a": "unloaded", "b": "ready", "c": "ready"}


@pytest.fixture
def driver_env(tmp_path):
    """Return the environment of a gateway that loads a fake CUDA driver."""
    if not shutil.which("cc") or platform.machine() != "x86_64":
        pytest.skip("the fake CUDA driver requires a C compiler and x86-64")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", FAKE_GPU_DIRECTORY / "libcuda.c"], check=True
    )
    return {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_CUDA_FAILS": "", "FAKE_CUDA_HANGS": "", "FAKE_CUDA_DELAY_S": "0"}


@pytest.mark.parametrize("failing_call, expected_starts", [("", "ab"), ("Checkpoint", "aba"), ("Restore", "aba")])
def test_server_is_checkpointed_or_restarted_if_a_driver_call_fails(
    tmp_path, driver_env, failing_call, expected_starts
):
    models = {"a": build_gpu_model("a", 7000, suspend=True), "b": OTHER_MODEL}
    with FakeGpus(tmp_path).run_gateway(models, env=driver_env | {"FAKE_CUDA_FAILS": failing_call}) as gateway:
        send_chats(gateway, "a", "b", "a")
        assert gateway.list_event_models("start") == list(expected_starts)
        assert get_status(gateway)["devices"][0]["used_bytes"] == 7000 << 20


@pytest.mark.parametrize(
    "settings, config, expected_state",
    [
        ({}, {}, "parked"),
        ({}, {"budget": "10000MiB"}, "parked"),
        ({"suspend": False}, {}, "unloaded"),
        ({"cmdStop": "kill ${PID}"}, {}, "unloaded"),
        ({"cmdStop": "kill ${PID}", "suspend": True}, {}, "parked"),
        ({}, {"budget": None}, "unloaded"),
        ({}, {"ram": "7500MiB"}, "unloaded"),
    ],
    ids=["auto", "fixed budget", "disabled", "cmdStop", "cmdStop, enabled", "no budget", "no RAM for the first load"],
)
def test_suspend_default(tmp_path, driver_env, settings, config, expected_state):
    models = {"a": build_gpu_model("a", 7000, **settings), "b": OTHER_MODEL}
    with FakeGpus(tmp_path).run_gateway(models, env=driver_env, **config) as gateway:
        send_chats(gateway, "a", "b")
        assert get_model_states(gateway) == {"a": expected_state, "b": "ready"}


def test_server_is_restarted_once_that_is_measured_as_faster_than_suspend(tmp_path, driver_env):
    models = {"a": build_gpu_model("a", 7000), "b": OTHER_MODEL}
    with FakeGpus(tmp_path).run_gateway(models, env=driver_env | {"FAKE_CUDA_DELAY_S": "5"}) as gateway:
        send_chats(gateway, "a", "b", "a")
        assert gateway.list_event_models("start") == ["a", "b"]
        send_chats(gateway, "b")
        assert get_model_states(gateway)["a"] == "unloaded"


@pytest.mark.parametrize("hanging_call", ["Checkpoint", "Restore"])
def test_hanging_driver_call_times_out_and_server_is_restarted(tmp_path, driver_env, hanging_call):
    script = (
        "from hotseat.backends.server.offloaders import cuda_checkpoint; from hotseat.cli import main\n"
        "cuda_checkpoint.CHECKPOINT_TIMEOUT_S, cuda_checkpoint.MIN_CHECKPOINT_BYTES_PER_S = 1, 1e12; main()"
    )
    models = {"a": build_gpu_model("a", 7000, suspend=True), "b": OTHER_MODEL}
    env = driver_env | {"FAKE_CUDA_HANGS": hanging_call}
    with FakeGpus(tmp_path).run_gateway(models, env=env, program=[sys.executable, "-c", script]) as gateway:
        send_chats(gateway, "a", "b", "a")
        assert gateway.list_event_models("start") == ["a", "b", "a"]
        assert "timed out after 1 s" in gateway.read_output()


def test_suspended_server_receives_sigterm_and_is_killed_before_its_unload_timeout(tmp_path, driver_env):
    models = {"a": build_gpu_model("a", 7000, "--hang-on-sigterm", suspend=True, unloadTimeout=600), "b": OTHER_MODEL}
    with FakeGpus(tmp_path).run_gateway(models, env=driver_env) as gateway:
        pid = send_chats(gateway, "a")["pid"]
        send_chats(gateway, "b")
        assert get_model_states(gateway)["a"] == "parked"
        gateway.get("/unload")
        wait_until(lambda: not is_process_running(pid))
        assert gateway.list_event_models("sigterm") == ["a"]


def test_comfyui_runs_alone_until_a_job_has_been_measured(tmp_path):
    with FakeGpus(tmp_path).run_gateway({"a": build_gpu_model("a", 100, busy="comfyui")}) as gateway:
        send_chats(gateway, "a")
        gateway.get("/unload")
        assert get_size_mib(gateway, "a") is None
        (job_file := tmp_path / "job").touch()
        send_chats(gateway, "a", busy_while=str(job_file), mib=6000)
        wait_until(lambda: "at work" in str(get_status(gateway)["leases"]))
        job_file.unlink()
        gateway.get("/unload")
        send_chats(gateway, "a")
        assert get_size_mib(gateway, "a") == 6000


@pytest.mark.parametrize("is_through_gateway", [True, False])
def test_server_is_not_evicted_while_its_probe_reports_busy(tmp_path, is_through_gateway):
    models = {"a": build_gpu_model("a", 100, memory="100MiB", busy="comfyui", slots=1), "b": OTHER_MODEL}
    with FakeGpus(tmp_path).run_gateway(models) as gateway, ThreadPoolExecutor() as executor:
        (job_file := tmp_path / "job").touch()
        try:
            port = send_chats(gateway, "a")["port"]
            wait_until(lambda: not get_status(gateway)["leases"])
            if is_through_gateway:
                send_chats(gateway, "a", busy_while=str(job_file), mib=8000)
                wait_until(lambda: get_size_mib(gateway, "a") == 8000)
                send_chats(gateway, "a")  # background work uses no slot
            else:
                body = {"busy_while": str(job_file), "mib": 8000}
                httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=body, trust_env=False)
                wait_until(lambda: get_size_mib(gateway, "a") == 8000)
            response = executor.submit(send_chats, gateway, "b")
            wait_until(lambda: get_status(gateway)["queue"] and get_status(gateway)["leases"])
            probe_count = len(gateway.list_event_models("busy"))
            wait_until(lambda: len(gateway.list_event_models("busy")) >= probe_count + 3)
            assert get_model_states(gateway) in ({"a": state, "b": "unloaded"} for state in ("ready", "draining"))
            assert gateway.list_event_models("start") == ["a"]
        finally:
            job_file.unlink()
        response.result()
        assert get_size_mib(gateway, "a") == 8000
