"""Compatibility with llama-swap and llama.cpp's router: flags, routes and routing by name."""

import json
import ssl
import subprocess

import httpx
import pytest

from tests.support.gateway import (
    HOTSEAT,
    RunningGateway,
    build_fake_model,
    create_certificate,
    find_free_port,
    run_gateway,
    wait_until,
)
from tests.support.model_stores import MODEL, write_files


def build_models(*names):
    return {name: build_fake_model(name, memory="1GiB") for name in names}


def get_responding_model(gateway, name):
    return gateway.chat(name).json()["model"]


def test_llama_swap_command_line_works_unchanged_with_tls(tmp_path):
    gateway = RunningGateway(tmp_path)
    gateway.write_config({"models": {"a": build_fake_model("a")}})
    cert, key = create_certificate(tmp_path)
    flags = ["-config", gateway.config_path, f"-listen=127.0.0.1:{gateway.port}", "-watch-config"]
    with gateway.run_process(*flags, "-tls-cert-file", cert, "--tls-key-file", key):
        url, ssl_context = gateway.url.replace("http", "https"), ssl.create_default_context(cafile=cert)
        body = {"model": "a", "stream": True}
        assert (
            "[DONE]"
            in httpx.post(f"{url}/v1/completions", json=body, verify=ssl_context, trust_env=False, timeout=60).text
        )
        assert f"curl {url}/v1/chat/completions" in gateway.read_output()


def test_router_flags_and_routes(tmp_path):
    gateway = RunningGateway(tmp_path)
    gateway.write_config({"models": {name: build_fake_model(name) for name in "abc"}})
    flags = ["--config", gateway.config_path, "--host", "127.0.0.1", "--port", gateway.port]
    with gateway.run_process(*flags, "--models-max", 2, "--no-models-autoload", env={"LLAMA_API_KEY": "sk-router"}):
        assert gateway.get("/models").status_code == 401
        gateway.client.headers["Authorization"] = "Bearer sk-router"

        def list_loaded_models():
            return [
                model["id"] for model in gateway.get("/models").json()["data"] if model["status"]["value"] == "loaded"
            ]

        assert gateway.get("/health").json() == {"status": "ok"}
        assert gateway.get("/props").json()["max_instances"] == 2
        assert gateway.chat("a").json()["error"]["code"] == "model_not_loaded"
        assert gateway.post("/models/load", {"model": "a"}).json() == {"success": True}
        assert get_responding_model(gateway, "a") == "a"
        assert [gateway.post("/models/load", {"model": name}).status_code for name in ("a", "z")] == [400, 404]
        assert gateway.post("/v1/completions?autoload=true", {"model": "b"}).is_success
        assert list_loaded_models() == ["a", "b"]
        assert [gateway.post("/models/unload", {"model": name}).status_code for name in "acz"] == [200, 400, 400]
        wait_until(lambda: list_loaded_models() == ["b"])


def test_router_model_flags_path_prefix_and_state_events(tmp_path):
    program = tmp_path / "llama-server"
    command = build_fake_model("a")["cmd"].replace("${PORT}", '"$2"')
    program.write_text(
        f'#!/bin/sh\ncase "$*" in *bad.gguf*) exit 1;; esac\nuntil [ "$1" = --port ]; do shift; done\nexec {command}'
    )
    program.chmod(0o755)
    write_files(tmp_path, dict.fromkeys(("a.gguf", "bad.gguf"), MODEL))
    flags = ["-ngl", "-1", "--models-dir", tmp_path, "-c", 4096, "--jinja", "--api-prefix", "/llm"]
    with run_gateway(tmp_path, None, *flags, env={"PATH": str(tmp_path)}) as gateway:
        with gateway.client.stream("GET", "/llm/models/sse") as stream:
            assert (
                gateway.post("/llm/v1/completions?x=1", {"model": "a"}).json()["received"]["path"]
                == "/v1/completions?x=1"
            )
            events = (json.loads(line[6:]) for line in stream.iter_lines() if line)
            for status in ("loading", "loaded"):
                assert next(events) == {"model": "a", "event": "model_status", "data": {"status": status}}
        assert "--n-gpu-layers -1 --ctx-size 4096 --jinja" in gateway.get("/running").json()["running"][0]["cmd"]
        assert gateway.post("/models/load", {"model": "bad"}).is_success
        wait_until(lambda: gateway.get("/models").json()["data"][1]["status"] == {"value": "unloaded", "failed": True})


@pytest.mark.parametrize(
    ("flags", "expected_text"),
    [
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--listen", "localhost"], "HOST:PORT"),
        (["--tls-key-file", "key.pem"], "--tls-cert-file"),
        (["--api-key", ""], "empty"),
        (["--confg", "config.yaml"], "Did you mean '--config'"),
    ],
)
def test_invalid_option_prints_a_remedy_and_no_traceback(flags, expected_text):
    result = subprocess.run([*HOTSEAT, "serve", *flags], capture_output=True, text=True)
    assert result.returncode == 1
    assert expected_text in result.stderr
    assert "Traceback" not in result.stderr


def test_port_in_use_is_reported_and_starts_no_model(tmp_path):
    config = {"models": {"a": build_fake_model("a")}, "hooks": {"on_startup": {"preload": ["a"]}}}
    with run_gateway(tmp_path, config) as gateway:
        command = [*HOTSEAT, "serve", "--config", gateway.config_path, "--port", str(gateway.port)]
        result = subprocess.run(command, capture_output=True, text=True, env=gateway.env)
        assert (result.returncode, result.stdout) == (1, "")
        assert "--listen" in result.stderr


def test_preload_running_and_unload_routes(tmp_path):
    config = {
        "budget": "9GiB",
        "models": build_models("a", "b", "c"),
        "hooks": {"on_startup": {"preload": ["c", "a", "b"]}},
    }
    with run_gateway(tmp_path, config) as gateway:
        wait_until(lambda: gateway.get_states() == dict.fromkeys("abc", "ready"))
        assert gateway.list_event_models("start") == ["c", "a", "b"]
        assert httpx.get(gateway.get("/running").json()["running"][0]["proxy"], trust_env=False).json()["model"] == "a"
        stream = gateway.send_request("a", stream=True, work_s=0.5).getresponse()
        assert gateway.post("/api/models/unload/a").text == "OK"
        assert gateway.get_states().keys() == {"b", "c"}
        assert stream.read().endswith(b"[DONE]\n\n")
        assert gateway.post("/api/models/unload/z").status_code == 404
        assert gateway.get("/unload").text == "OK"
        assert gateway.get_states() == {}
        assert gateway.post("/api/models/unload").json() == {"msg": "ok"}


def test_profiles_and_selectors(tmp_path):
    config = {
        "budget": "9GiB",
        "models": build_models("a", "b"),
        "selectors": {
            strategy: {"strategy": strategy, "targets": ["a", "b"]} for strategy in ("pin", "warm", "spillover")
        },
        "profiles": {"night": {"pins": {"helper": "pin", "a": "b", "b": None}}},
    }
    with run_gateway(tmp_path, config) as gateway:
        assert [get_responding_model(gateway, name) for name in ("b", "warm", "spillover", "pin", "warm")] == list(
            "bbbaa"
        )
        holder = gateway.send_request("spillover", stream=True, work_s=1000)
        assert b'"a"' in holder.getresponse().readline()
        assert gateway.chat("spillover").json()["received"]["body"]["model"] == "b"
        holder.close()

        assert gateway.chat("helper").status_code == 404
        assert gateway.client.put("/api/profiles/active", json={"name": "day"}).status_code == 404
        assert gateway.client.put("/api/profiles/active", json={"name": "night"}).json() == {"active": "night"}
        assert (
            get_responding_model(gateway, "helper"),
            get_responding_model(gateway, "a"),
            gateway.chat("b").status_code,
        ) == ("a", "b", 404)
        assert "helper" in [model["id"] for model in gateway.get("/v1/models").json()["data"]]
        gateway.client.put("/api/profiles/active", json={"name": None})
        assert gateway.get("/api/profiles").json()["active"] is None


def test_peer_receives_its_own_key_and_model_name(tmp_path_factory):
    with run_gateway(
        tmp_path_factory.mktemp("remote"), {"models": {"x": build_fake_model("x")}, "apiKeys": ["sk-far-key"]}
    ) as remote:
        peers = {
            "far": {
                "proxy": remote.url,
                "models": ["x"],
                "apiKey": "sk-far-key",
                "filters": {"setParams": {"seed": 1}},
            },
            "slow": {"proxy": remote.url, "models": ["x"], "apiKey": "sk-far-key", "timeouts": {"responseHeader": 0.3}},
            "down": {"proxy": f"http://127.0.0.1:{find_free_port()}", "models": ["y"]},
        }
        with run_gateway(tmp_path_factory.mktemp("local"), {"peers": peers}) as local:
            response = local.chat("far/x", {"Authorization": "Bearer mine"})
            assert response.json()["received"]["body"].items() >= {"model": "x", "seed": 1}.items()
            assert local.chat("far/x", stream=True).headers.get_list("X-Accel-Buffering") == ["no"]
            assert local.chat("slow/x", work_s=1000).status_code == 504
            assert "cannot connect" in local.chat("y").json()["error"]["message"]
            assert [model["id"] for model in local.get("/v1/models").json()["data"]] == ["down/y", "far/x", "slow/x"]
