"""Only the gateway can call a server whose command hotseat wrote, and no client sees another's prompt."""

import os
import sys
from types import SimpleNamespace

import httpx
import psutil
import pytest

from hotseat.backends.server.adapters import get_adapter
from hotseat.backends.server.adapters.transformers import ModelKind, build_transformers_model
from hotseat.backends.server.messages import LaunchRequest
from hotseat.config import ServerConfig
from tests.server.test_supervisor import run_with_supervisor
from tests.support.fake_gpu import send_chats
from tests.support.gateway import build_fake_model, run_gateway
from tests.support.gguf import get_smollm_path, needs_llama_server

# Starts uvicorn as `transformers serve` does, without the seconds that importing torch takes.
FAKE_TRANSFORMERS_CLI = """
import sys, uvicorn
async def app(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b""})
def main():
    uvicorn.Server(uvicorn.Config(app, port=int(sys.argv[-1]), lifespan="off")).run()
"""


def assert_rejects_other_clients(url):
    for headers in ({}, {"Origin": "https://example.com"}, {"Authorization": "Bearer wrong"}):
        response = httpx.post(f"{url}/v1/completions", json={"prompt": "a"}, headers=headers, trust_env=False)
        assert response.status_code == 401


@needs_llama_server
def test_llama_server_accepts_only_gateway_and_still_saves_slots(tmp_path):
    (tmp_path / "a.gguf").symlink_to(get_smollm_path("q8_0"))
    (tmp_path / "keys").write_text("# comment\nsk-gateway\n")
    env = {"LLAMA_ARG_API_KEY_FILE": str(tmp_path / "keys")}
    with run_gateway(tmp_path, None, tmp_path / "a.gguf", "-c", 512, "-t", 1, env=env) as gateway:
        for headers in ({}, {"Authorization": "Bearer # comment"}):
            assert gateway.chat("a", headers).status_code == 401
        gateway.client.headers["Authorization"] = "Bearer sk-gateway"
        send_chats(gateway, "a", max_tokens=1)
        server = next(child for child in psutil.Process(gateway.process.pid).children() if "--alias" in child.cmdline())
        argv, server_env = server.cmdline(), server.environ()
        assert server_env["LLAMA_API_KEY"] not in str(argv) and "LLAMA_ARG_API_KEY_FILE" not in server_env
        assert_rejects_other_clients(f"http://127.0.0.1:{argv[argv.index('--port') + 1]}")
        gateway.get("/unload")
        assert send_chats(gateway, "a", max_tokens=1)["timings"]["cache_n"] > 0


def test_transformers_serve_accepts_only_gateway(tmp_path, monkeypatch):
    async def scenario(supervisor):
        server = build_transformers_model(model).server
        started = await supervisor.start_server(1, LaunchRequest("a", server))
        assert_rejects_other_clients(started.url)
        assert httpx.post(f"{started.url}/v1/completions", headers=started.headers, trust_env=False).status_code == 200
        await supervisor.stop_server(1)

    pytest.importorskip("uvicorn")
    model = SimpleNamespace(metadata={}, name="a", kind=ModelKind.CHAT, repository=None, path=tmp_path)
    (tmp_path / "transformers/cli").mkdir(parents=True)
    (tmp_path / "transformers/__init__.py").touch()
    (tmp_path / "transformers/cli/transformers.py").write_text(FAKE_TRANSFORMERS_CLI)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (program := tmp_path / "transformers/cli/transformers").write_text(f"#!{sys.executable}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)  # for when transformers is not installed
    run_with_supervisor(scenario)


def test_transformers_of_another_environment_runs_with_its_own_interpreter(tmp_path):
    (program := tmp_path / "transformers").write_text("#!/opt/other/bin/python3.13\n")
    server = get_adapter("transformers").require_api_key(ServerConfig((str(program), "serve")), "key")
    assert server.argv[0] == "/opt/other/bin/python3.13" and "key" not in server.argv


def test_backend_lost_quotes_no_output(tmp_path):
    with run_gateway(tmp_path, {"models": {"a": build_fake_model("a")}}) as gateway:
        error = gateway.chat("a", crash_after=0).json()["error"]
        assert error["code"] == "backend_lost" and "status 1" in error["message"]
        assert "is listening" not in error["message"] + gateway.get("/hotseat/status").raise_for_status().text
