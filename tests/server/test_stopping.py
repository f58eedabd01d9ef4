"""A stopped server is gone: containers, slow stop commands, daemons, and the death of the watchdog."""

import asyncio
import os
import shlex
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import aiohttp
import psutil
import pytest

from hotseat.backends.server import delegated_servers
from hotseat.backends.server.messages import LaunchRequest
from hotseat.config import ServerConfig
from hotseat.errors import LoadFailed
from hotseat.system import processes
from hotseat.system.process_tree import ProcessTree
from hotseat.system.tree_marker import mark_spawned_process, read_marker
from tests.server.test_supervisor import run_with_supervisor
from tests.support.gateway import build_fake_model, find_free_port, is_process_running, run_gateway, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs setsid and the tree marker")

OTHER_REQUEST = LaunchRequest("other", ServerConfig(tuple(shlex.split(build_fake_model("other")["cmd"]))))
HOTSEAT_WITHOUT_EXIT_TIMEOUT = [
    sys.executable,
    "-c",
    "from hotseat.backends.server import delegated_servers\n"
    "delegated_servers.MIN_EXIT_TIMEOUT_S = 0; from hotseat.cli import main; main()",
]
OWNER_SOURCE = """
import pathlib, sys, time
from hotseat.system.processes import ProcessReaper
from hotseat.system.tree_records import TreeRecordStore
reaper = ProcessReaper(TreeRecordStore(pathlib.Path(sys.argv[1])))
print(reaper.spawn(["sleep", "300"], stop_argv=["touch", sys.argv[2]]).popen.pid, flush=True)
time.sleep(300)
"""


async def start_container(supervisor, directory, stop_argv=()):
    """Run a fake `docker` client. Return the socket that stands for its container, outside its process tree."""
    port, client, start_marker = find_free_port(), directory / "docker", directory / "started"
    client.write_text(f"#!/bin/sh\ntouch {start_marker}\nsleep 300\n")
    client.chmod(0o755)
    url = f"http://127.0.0.1:{port}"
    server = ServerConfig((str(client),), {}, stop_argv, url, health_endpoint=None, unload_timeout_s=0.05)
    start_task = asyncio.ensure_future(supervisor.start_server(1, LaunchRequest("container", server)))
    await asyncio.to_thread(wait_until, start_marker.exists)
    listener = socket.create_server(("127.0.0.1", port))
    await start_task
    return listener


@pytest.mark.parametrize("stop_argv", [(), ("true",)])
def test_stop_waits_for_container_that_outlives_its_client(tmp_path, stop_argv):
    async def scenario(supervisor):
        listener = await start_container(supervisor, tmp_path, stop_argv)
        threading.Timer(0.4, listener.close).start()
        await supervisor.stop_server(1)
        assert listener.fileno() == -1

    run_with_supervisor(scenario)


@pytest.mark.parametrize("stop_argv", [(), ("true",), ("false",), ("no-such-program",), ("sleep", "300")])
def test_container_that_does_not_stop_blocks_loads_until_it_is_gone(tmp_path, monkeypatch, caplog, stop_argv):
    async def scenario(supervisor):
        with await start_container(supervisor, tmp_path, stop_argv):
            await supervisor.stop_server(1)
            assert "still listens" in caplog.text
            with pytest.raises(LoadFailed, match=r"'container' still listens.*cmdStop"):
                await supervisor.start_server(2, OTHER_REQUEST)
        await supervisor.start_server(3, OTHER_REQUEST)
        await supervisor.stop_server(3)

    monkeypatch.setattr(delegated_servers, "MIN_EXIT_TIMEOUT_S", 0)
    monkeypatch.setattr(processes, "MIN_STOP_COMMAND_TIMEOUT_S", 0)
    run_with_supervisor(scenario)


def test_reservation_waits_for_a_container_that_does_not_stop(tmp_path):
    port, client, start_marker = find_free_port(), tmp_path / "docker", tmp_path / "started"
    client.write_text(f"#!/bin/sh\ntouch {start_marker}\nsleep 300\n")
    client.chmod(0o755)
    model = {"cmd": str(client), "proxy": f"http://127.0.0.1:{port}", "checkEndpoint": "none", "unloadTimeout": 0.05}

    async def reserve_memory(gateway, listener):
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{gateway.url}/hotseat/reserve") as connection,
        ):
            await connection.send_json({"type": "reserve", "memory": "all"})
            while "cmdStop" not in (message := await connection.receive_json(timeout=30)).get("reason", ""):
                assert message["type"] == "waiting"
            listener.close()
            assert (await connection.receive_json(timeout=30))["type"] == "granted"

    with run_gateway(tmp_path, {"models": {"a": model}}, program=HOTSEAT_WITHOUT_EXIT_TIMEOUT) as gateway:
        gateway.post("/models/load", {"model": "a"}).raise_for_status()
        wait_until(start_marker.exists)
        with socket.create_server(("127.0.0.1", port)) as listener:
            wait_until(lambda: gateway.get_states() == {"a": "ready"})
            asyncio.run(reserve_memory(gateway, listener))


@pytest.fixture
def reaper():
    yield (reaper := processes.ProcessReaper())
    reaper.close()


def test_stop_command_outlasts_grace_period(tmp_path, reaper):
    stop_argv = ["sh", "-c", f"sleep 2.2; kill ${{PID}} && touch {tmp_path}/stopped"]
    reaper.spawn(["sleep", "300"], stop_argv=stop_argv).stop(0.05)
    assert (tmp_path / "stopped").exists()


def test_daemon_without_session_environment_or_root_is_stopped(reaper):
    script = "(env -i setsid sh -c 'echo $$; exec sleep 300' &)"
    process = reaper.spawn(["sh", "-c", script], stdout=subprocess.PIPE)
    with process.popen.stdout as output:
        daemon_pid = int(output.readline())
    process.popen.wait()
    process.stop(1)
    assert not is_process_running(daemon_pid)


def test_child_that_another_thread_spawns_does_not_keep_marker():
    own_marker, tree = read_marker(os.getpid()), ProcessTree("TAG")
    with mark_spawned_process(tree.marker):
        unrelated = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    with unrelated:
        assert read_marker(unrelated.pid) == read_marker(os.getpid()) == own_marker != tree.marker


@pytest.fixture
def owner(tmp_path):
    """Yield a process that owns a tree, the tree's root, and a function that lists the owner's live watchdogs."""

    def list_watchdogs():
        children = psutil.Process(process.pid).children()
        return [child for child in children if child.pid != root_pid and is_process_running(child.pid)]

    arguments = [Path(os.environ["HOTSEAT_STATE_DIR"], "processes"), tmp_path / "stopped"]
    with subprocess.Popen([sys.executable, "-c", OWNER_SOURCE, *arguments], stdout=subprocess.PIPE) as process:
        root_pid = int(process.stdout.readline())
        yield process, root_pid, list_watchdogs
        process.kill()


def test_killed_watchdog_is_replaced(owner):
    process, root_pid, list_watchdogs = owner
    for _ in range(2):
        (watchdog,) = list_watchdogs()
        watchdog.kill()
        wait_until(lambda: set(list_watchdogs()) - {watchdog}, timeout_s=10)  # noqa: B023
    time.sleep(0.1)  # the owner writes the tasks after the watchdog has started
    process.kill()
    wait_until(lambda: not is_process_running(root_pid), timeout_s=10)


def test_next_supervisor_stops_only_trees_whose_owner_died(tmp_path, owner):
    process, root_pid, list_watchdogs = owner
    run_with_supervisor(lambda _: asyncio.sleep(0))
    assert is_process_running(root_pid)
    psutil.Process(process.pid).suspend()
    list_watchdogs()[0].kill()
    process.kill()
    process.wait()
    assert is_process_running(root_pid)
    run_with_supervisor(lambda _: asyncio.sleep(0))
    assert not is_process_running(root_pid) and (tmp_path / "stopped").exists()
    assert not list(Path(os.environ["HOTSEAT_STATE_DIR"], "processes").iterdir())
