"""Downloads, the causes of failed starts, and the engines' own conventions."""

import shlex
import sys

import pytest

from hotseat.backends.server import download_monitor
from hotseat.backends.server.adapters import find_adapter
from hotseat.backends.server.inspection import inspect_command
from hotseat.backends.server.messages import LaunchRequest
from hotseat.backends.server.server_model import ServerModel
from hotseat.config import ModelConfig, ServerConfig
from hotseat.core import DeviceSpec, MachineSpec
from hotseat.errors import LoadFailed, OutOfMemory
from hotseat.formats.command_line import CommandLine
from hotseat.memory.profile_store import MemoryProfile
from tests.server.test_supervisor import run_with_supervisor
from tests.support.gateway import build_fake_model


def start_and_stop(argv, **settings):
    async def scenario(supervisor):
        try:
            await supervisor.start_server(1, LaunchRequest("a", ServerConfig(argv, **settings)))
            assert await supervisor.is_healthy(1)
        finally:
            await supervisor.stop_server(1)

    run_with_supervisor(scenario)


@pytest.mark.parametrize("step", ["printf 'downloading %s%%\\r' $i", "echo data >&3"], ids=["output", "silent"])
def test_download_does_not_count_against_health_timeout(tmp_path, step):
    download = f"exec 3>{tmp_path}/a.downloadInProgress; for i in $(seq 12); do {step}; sleep 0.1; done"
    start_and_stop(("sh", "-c", f"{download}; exec {build_fake_model('a')['cmd']}"), health_timeout_s=1)


def test_stalled_download_times_out(tmp_path):
    script = f"exec 3>{tmp_path}/a.incomplete; while :; do echo $(date +%N) downloading 5% | tee -a {tmp_path}/a.log"
    with pytest.raises(LoadFailed, match="healthCheckTimeout"):
        start_and_stop(("sh", "-c", f"{script}; sleep 0.05; done", "${PORT}"), health_timeout_s=0.3)


@pytest.mark.parametrize(
    ("first_line", "second_line", "is_progress"),
    [
        ("a.bin: 4%| | 200M/5.0G [00:02<01:00, 80MB/s]", "a.bin: 4%| | 210M/5.0G [00:03<01:00, 80MB/s]", True),
        ("a.bin: 4%| | 200M/5.0G [00:02<01:00, 80MB/s]", "a.bin: 4%| | 200M/5.0G [00:09<09:00, 12MB/s]", False),
        ("Downloading part-1.gguf 100%", "Downloading part-2.gguf 100%", True),
        ("download failed, retry 1/99", "download failed, retry 2/99", False),
        ("waiting 1%", "waiting 2%", False),
        ("4f4fb700ef54: Pulling fs layer", "", True),
        ("4f4fb700ef54: Pulling fs layer\nStatus: Downloaded newer image for a:latest", "", False),
    ],
)
def test_only_a_new_amount_or_an_image_pull_is_progress(monkeypatch, first_line, second_line, is_progress):
    monitor = download_monitor.DownloadMonitor()
    for line in first_line.split("\n"):
        monitor.inspect_line(line)
    later_s = download_monitor.time.monotonic() + 100
    monkeypatch.setattr(download_monitor.time, "monotonic", lambda: later_s)
    monitor.inspect_line(second_line)
    assert (monitor.get_seconds_without_progress() == 0) == is_progress


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("ValueError: No available memory for the cache blocks.", OutOfMemory),
        ("Loaded weights leave no GPU memory for the KV cache", OutOfMemory),
        ("ValueError: unknown architecture", LoadFailed),
    ],
)
def test_cause_before_long_traceback_is_classified_and_quoted(line, expected_error):
    advice = "If you are running out of memory, decrease max_num_seqs"
    with pytest.raises(expected_error, match=line) as raised:
        start_and_stop(("sh", "-c", f"echo {advice}; echo {line}; seq 5000; exit 1", "${PORT}"))
    assert type(raised.value) is expected_error


def test_replayed_log_is_not_quoted(tmp_path):
    (tmp_path / "server.log").write_text("a private prompt\n")
    with pytest.raises(LoadFailed) as raised:
        start_and_stop(("sh", "-c", f"tail {tmp_path}/server.log", "${PORT}"))
    assert "private" not in str(raised.value)


def test_comfyui_is_ready_without_health_route(tmp_path):
    (tmp_path / "system_stats").write_text("{}")
    argv = (sys.executable, "-m", "http.server", "-b", "127.0.0.1", "-d", str(tmp_path), "${PORT}")
    start_and_stop(argv, health_timeout_s=20)


@pytest.mark.parametrize(
    ("command", "expected_command"),
    [
        ("/opt/bin/vllm serve a --port 1", "/opt/bin/vllm serve a --port 1 --host 127.0.0.1"),
        ("python3.12 -m vllm.entrypoints.api_server", "python3.12 -m vllm.entrypoints.api_server --host 127.0.0.1"),
        ("sh -c 'vllm serve a --port 1 | cat'", "sh -c 'vllm serve a --host 127.0.0.1 --port 1 | cat'"),
        ("vllm serve a --host=0.0.0.0", None),
        ("docker run image vllm serve a --port 1", None),
        ("sh -c 'docker run image vllm serve a --port 1'", None),
        ("python proxy.py --backend vllm", None),
    ],
)
def test_local_vllm_listens_on_loopback(command, expected_command):
    server = ServerConfig(tuple(shlex.split(command)))
    bound = find_adapter(CommandLine(server.argv, {})).bind_to_loopback(server, "127.0.0.1")
    assert shlex.join(bound.argv) == (expected_command or command)


@pytest.mark.parametrize(("program", "is_expected"), [("vllm", True), ("llama-server", False)])
def test_vllm_needs_stable_memory(program, is_expected):
    inspection = inspect_command(CommandLine((program,), {}), {})
    model = ServerModel(ModelConfig("a", ServerConfig((program,))), None, inspection, MemoryProfile())
    assert model.build_spec(MachineSpec((DeviceSpec("cuda:0"),))).needs_stable_memory is is_expected


def test_llama_serve_is_recognized_with_its_key_file_variable(tmp_path):
    (tmp_path / "keys").write_text("# a comment\n\none\n")
    command = CommandLine(("/opt/llama", "serve", "-np", "3"), {"LLAMA_ARG_API_KEY_FILE": str(tmp_path / "keys")})
    adapter = find_adapter(command)
    assert (adapter.name, adapter.get_slot_count(command), adapter.get_api_key(command)) == ("llama_cpp", 3, "one")
