"""The gateway starts Python servers from a fork server, which the core counts and evicts."""

import signal
import sys

import psutil
import pytest

from tests.support.environments import VirtualEnvironment
from tests.support.gateway import is_process_running, run_gateway, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="fork servers need Linux")

FORK_SERVER = "fork server (server.py)"
SERVER = """
import json, os, sys
if sys.argv[1].startswith("mode="):
    os.environ["MODE"] = sys.argv[1]
import http.server, probe, settings
is_warm = probe.IMPORTER_PID != os.getpid()
if is_warm and sys.argv[1] == "fails-warm":
    sys.exit("cannot be forked")

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        fields = {"is_warm": is_warm, "importer": probe.IMPORTER_PID, "mode": settings.MODE, "pid": os.getpid()}
        self.wfile.write(json.dumps(fields).encode())

http.server.HTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
"""


@pytest.fixture
def build_model(tmp_path):
    venv = VirtualEnvironment(tmp_path)
    venv.install_module("settings", "import os; MODE = os.getenv('MODE')")
    script = venv.write_script("server.py", SERVER)

    def build_model(argument="plain", env=(), **settings):
        command = f"{venv.python} {script} {argument} ${{PORT}}"
        return {"cmd": command, "env": ["PORT=${PORT}", *env], "warmStart": True, **settings}

    return build_model


def describe_server(gateway, model):
    return gateway.get(f"/upstream/{model}/").raise_for_status().json()


def get_model_statuses(gateway):
    return gateway.get("/hotseat/status").json()["models"]


def test_fork_server_is_shared_counted_evicted_and_stopped_with_the_gateway(tmp_path, build_model):
    models = {name: build_model(name, memory="600MiB") for name in "ab"}
    models["whole"] = build_model(memory="1GiB", warmStart=False)
    with run_gateway(tmp_path, {"models": models, "budget": {"cpu": "1GiB"}}) as gateway:
        cold, first, second = (describe_server(gateway, name) for name in "aba")
        assert [response["is_warm"] for response in (cold, first, second)] == [False, True, True]
        assert first["importer"] == second["importer"]
        assert psutil.Process(second["pid"]).ppid() == gateway.process.pid
        statuses = get_model_statuses(gateway)
        assert statuses.keys() - models.keys() == {FORK_SERVER}
        assert 1 << 20 < statuses[FORK_SERVER]["resident_bytes"] < psutil.Process(first["importer"]).memory_info().rss
        assert {entry["id"] for entry in gateway.get("/v1/models").json()["data"]} == models.keys()
        assert gateway.get_states() == {"a": "ready"}

        assert not describe_server(gateway, "whole")["is_warm"]
        assert not is_process_running(first["importer"])
        assert get_model_statuses(gateway)[FORK_SERVER]["state"] == "unloaded"

        assert describe_server(gateway, "a")["is_warm"]
        children = psutil.Process(gateway.process.pid).children(recursive=True)
        gateway.process.kill()
        wait_until(lambda: not any(is_process_running(child.pid) for child in children))


def test_fork_server_that_outgrows_the_free_ram_stops_instead_of_a_model(tmp_path, build_model):
    (settings_path,) = tmp_path.glob("venv/lib/*/site-packages/settings.py")
    settings_path.write_text("MODE = None; TABLE = b'x' * (64 << 20)")
    with run_gateway(tmp_path, {"models": {"a": build_model(memory="990MiB")}, "budget": {"cpu": "1GiB"}}) as gateway:
        pid = describe_server(gateway, "a")["pid"]
        wait_until(lambda: f"unload {FORK_SERVER}" in gateway.read_output())
        assert describe_server(gateway, "a")["pid"] == pid


def test_servers_never_get_modules_that_were_imported_with_other_variables(tmp_path, build_model):
    models = {name: build_model(f"mode={name}") for name in "ab"} | {"c": build_model(env=["MODE=mode=c"])}
    with run_gateway(tmp_path, {"models": models}) as gateway:
        servers = [describe_server(gateway, name) for name in "abcabc"]
        assert [server["mode"] for server in servers] == [f"mode={name}" for name in "abcabc"]
        assert [server["is_warm"] for server in servers] == [False] * 3 + [True] * 3

        gateway.write_config({"models": {"c": models["c"]}})
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(get_model_statuses(gateway)) == 2)
        wait_until(lambda: [is_process_running(server["importer"]) for server in servers[3:]] == [False, False, True])


def test_failed_warm_start_falls_back_to_a_normal_one(tmp_path, build_model):
    models = {"fragile": build_model("fails-warm"), "shell": build_model()}
    models["shell"]["cmd"] = f"sh -c '{models['shell']['cmd']}'"
    with run_gateway(tmp_path, {"models": models}) as gateway:
        assert not any(describe_server(gateway, name)["is_warm"] for name in ("fragile", "shell", "fragile"))
        output = gateway.read_output()
        assert "fragile starts again, normally, since its warm start failed" in output
        assert "shell starts normally: a warm start needs" in output


def test_killed_fork_server_is_no_longer_counted_and_is_started_again(tmp_path, build_model):
    with run_gateway(tmp_path, {"models": {name: build_model(name) for name in "ab"}}) as gateway:
        _, warm = (describe_server(gateway, name) for name in "ab")
        gateway.post("/api/models/unload/b").raise_for_status()
        assert get_model_statuses(gateway)[FORK_SERVER]["state"] != "unloaded"
        for path in ("/models/load", "/models/unload", "/v1/chat/completions"):
            assert gateway.post(path, {"model": FORK_SERVER}).status_code in (400, 404)
        psutil.Process(warm["importer"]).kill()
        wait_until(lambda: get_model_statuses(gateway)[FORK_SERVER]["state"] == "unloaded", timeout_s=15)
        assert describe_server(gateway, "a")["is_warm"]
