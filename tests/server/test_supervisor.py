"""The local supervisor, without a driver."""

import asyncio
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from hotseat.backends.http import HttpClient
from hotseat.backends.server import local_supervisor
from hotseat.backends.server.adapters.llama_cpp import prompt_cache
from hotseat.backends.server.messages import LaunchRequest
from hotseat.backends.server.supervisor import SupervisorCallbacks
from hotseat.config import ServerConfig
from hotseat.errors import LoadFailed
from hotseat.memory.process_meter import ProcessMeter
from tests.support.fake_gpu import send_chats
from tests.support.gateway import build_fake_model, run_gateway, wait_until
from tests.support.gguf import get_smollm_path, needs_llama_server


def run_with_supervisor(scenario):
    async def run_scenario():
        supervisor = local_supervisor.LocalSupervisor(SupervisorCallbacks(*[lambda *_: None] * 3))
        try:
            await supervisor.configure(None, None, ())
            await scenario(supervisor)
        finally:
            await supervisor.close()

    asyncio.run(run_scenario())


def build_llama_command(slot_directory):
    return f"llama-server -m {get_smollm_path('q8_0')} -c 512 -t 1 --port ${{PORT}} --slot-save-path {slot_directory}"


async def run_prompt_and_stop(supervisor, replica_id, server, prompt, model_id="a"):
    started = await supervisor.start_server(replica_id, LaunchRequest(model_id, server))
    client = HttpClient(started.url)
    await client.fetch("POST", "/completion", {"prompt": prompt, "n_predict": 1})
    client.close()
    await supervisor.stop_server(replica_id, may_restart=True)


def test_start_times_out_if_server_is_never_ready():
    async def scenario(supervisor):
        argv = tuple(shlex.split(build_fake_model("slow", "--load-s", 300)["cmd"]))
        with pytest.raises(LoadFailed, match="raise healthCheckTimeout"):
            await supervisor.start_server(1, LaunchRequest("slow", ServerConfig(argv, health_timeout_s=0.3)))
        await supervisor.stop_server(1)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    run_with_supervisor(scenario)


def test_failed_start_quotes_output_that_arrives_after_the_exit():
    async def scenario(supervisor):
        server = ServerConfig(("sh", "-c", "(sleep 0.3; echo the cause) & exit 1", "${PORT}"))
        with pytest.raises(LoadFailed, match="the cause"):
            await supervisor.start_server(1, LaunchRequest("a", server))
        await supervisor.stop_server(1)

    run_with_supervisor(scenario)


def test_failed_start_names_a_missing_file_although_llama_server_printed_nothing(tmp_path):
    async def scenario(supervisor):
        server = ServerConfig((str(program), "-m", str(program), "--mmproj", "missing.gguf", "--port", "${PORT}"))
        with pytest.raises(LoadFailed, match=r"status 1\. The file 'missing\.gguf' does not exist\."):
            await supervisor.start_server(1, LaunchRequest("a", server))
        await supervisor.stop_server(1)

    program = tmp_path / "llama-server"
    program.write_text("#!/bin/sh\nexit 1\n")
    program.chmod(0o755)
    run_with_supervisor(scenario)


def test_start_can_be_cancelled_at_any_time(monkeypatch):
    async def scenario(supervisor):
        request = LaunchRequest("a", ServerConfig(("sh", "-c", "sleep 300", "${PORT}")))
        for replica_id in range(12):
            start_task = asyncio.ensure_future(supervisor.start_server(replica_id, request))
            await asyncio.sleep(replica_id / 1000)
            while not start_task.done():
                start_task.cancel()
                await asyncio.sleep(0)
            await supervisor.stop_server(replica_id)
        assert meter.get_own_usage() is not None  # no account is left in transition

    meter = ProcessMeter(())
    monkeypatch.setattr(local_supervisor, "ProcessMeter", lambda _: meter)
    run_with_supervisor(scenario)


@needs_llama_server
@pytest.mark.parametrize("limit", ["size", "time"])
def test_slots_are_not_saved_beyond_size_limit_or_if_recomputation_is_faster(tmp_path, monkeypatch, limit):
    server = ServerConfig(tuple(build_llama_command(tmp_path).split()), saves_slots=True)

    async def scenario(supervisor):
        for replica_id in range(2):
            await run_prompt_and_stop(supervisor, replica_id, server, "Once upon a time " * 26)
            assert len(list(tmp_path.iterdir())) == (limit == "time" and replica_id == 0)

    monkeypatch.setattr(prompt_cache, *(("MAX_TOTAL_BYTES", 1000) if limit == "size" else ("ROUND_TRIP_FACTOR", 1e9)))
    run_with_supervisor(scenario)


@needs_llama_server
def test_wrapped_and_direct_servers_share_the_slot_size_limit(tmp_path, monkeypatch):
    slot_directory, wrapper_path = tmp_path / "slots", tmp_path / "wrapper"
    slot_directory.mkdir()
    wrapper_path.write_text('#!/bin/sh\nexec llama-server "$@"\n')
    wrapper_path.chmod(0o755)
    argv, prompt = tuple(build_llama_command(slot_directory).split()), "Once upon a time " * 26

    async def run_scenario(supervisor):
        await run_prompt_and_stop(supervisor, 1, ServerConfig(argv, saves_slots=True), prompt)
        (first_path,) = slot_directory.iterdir()
        monkeypatch.setattr(prompt_cache, "MAX_TOTAL_BYTES", first_path.stat().st_size * 3 // 2)
        wrapped_server = ServerConfig((str(wrapper_path), *argv[1:]), saves_slots=True)
        await run_prompt_and_stop(supervisor, 2, wrapped_server, prompt, model_id="b")
        (remaining_path,) = slot_directory.iterdir()
        assert remaining_path != first_path

    run_with_supervisor(run_scenario)


@needs_llama_server
@pytest.mark.skipif(sys.platform == "win32", reason="needs a file size limit")
def test_slot_truncated_by_full_disk_is_deleted(tmp_path):
    script = f"trap '' XFSZ; ulimit -f 100; exec {build_llama_command(tmp_path)}"
    server = ServerConfig(("sh", "-c", script), saves_slots=True)

    async def scenario(supervisor):
        await run_prompt_and_stop(supervisor, 1, server, "Once upon a time " * 5)
        assert not list(tmp_path.iterdir())

    run_with_supervisor(scenario)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("fincore"), reason="needs fincore")
def test_weights_of_waiting_model_are_prefetched_into_page_cache(tmp_path):
    def get_cached_bytes():
        return int(subprocess.check_output(["fincore", "-nbo", "RES", weights_path]))

    with (weights_path := tmp_path / "weights.bin").open("wb") as file:
        file.write(bytes(8 << 20))
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if get_cached_bytes():
        pytest.skip("this file system is in RAM")
    models = {"a": build_fake_model("a"), "b": build_fake_model("b", "--events", os.devnull, "--name", weights_path)}
    with run_gateway(tmp_path, {"models": models}) as gateway:
        send_chats(gateway, "a")
        running_request = gateway.send_request("a", work_s=300)
        wait_until(lambda: len(gateway.list_event_models("begin")) == 2)
        waiting_request = gateway.send_request("b")
        wait_until(lambda: get_cached_bytes() == 8 << 20)
        assert gateway.get_states() == {"a": "ready"}
        waiting_request.close()
        running_request.close()
