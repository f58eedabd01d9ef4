"""Configuration reloads while requests are running."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.gateway import RunningGateway, build_fake_model, is_process_running, run_gateway, wait_until

# It replaces config.yaml with next.yaml after it has read the configuration, and before it listens.
GATEWAY_WITH_EARLY_SAVE = """
import os, sys
from hotseat.cli import main
from hotseat.gateway import server
path, build_app = sys.argv[2], server.build_app
def save_and_build_app(gateway):
    os.replace(path.replace("link.yaml", "next.yaml"), os.readlink(path))
    return build_app(gateway)
server.build_app = save_and_build_app
main()
"""


def build_config(**names):
    return {"budget": "9GiB", "models": {model: build_fake_model(name, memory="1GiB") for model, name in names.items()}}


def list_model_ids(gateway):
    return [model["id"] for model in gateway.get("/v1/models").json()["data"]]


def test_unchanged_models_keep_running_and_changed_models_drain(tmp_path):
    with run_gateway(tmp_path, build_config(kept="kept", changed="old", removed="removed")) as gateway:
        pids = {name: gateway.chat(name).json()["received"]["pid"] for name in list_model_ids(gateway)}
        streams = [gateway.send_request(name, stream=True, work_s=0.8).getresponse() for name in ("changed", "removed")]
        gateway.write_config(build_config(added="added", kept="kept", changed="new"))
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: list_model_ids(gateway) == ["added", "changed", "kept"])
        assert gateway.chat("removed").status_code == 404
        assert [gateway.chat(name).json()["model"] for name in ("added", "changed")] == ["added", "new"]
        assert all(stream.read().endswith(b"[DONE]\n\n") for stream in streams)
        assert gateway.chat("kept").json()["received"]["pid"] == pids["kept"]
        wait_until(lambda: not is_process_running(pids["removed"]) and not is_process_running(pids["changed"]))


def test_invalid_file_keeps_the_old_configuration(tmp_path):
    with run_gateway(tmp_path, build_config(a="a")) as gateway:
        gateway.write_config("models: {b: {}}")
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "kept the old configuration" in gateway.read_output())
        assert "cmd" in gateway.read_output()
        assert gateway.chat("a").is_success


def test_watcher_detects_an_atomic_save_during_startup_and_replaced_symlinks(tmp_path):
    gateway = RunningGateway(tmp_path)
    gateway.write_config(build_config(a="a"))
    link = tmp_path / "link.yaml"
    link.symlink_to(gateway.config_path)
    (tmp_path / "next.yaml").write_text(json.dumps(build_config(b="b")))
    program = [sys.executable, "-c", GATEWAY_WITH_EARLY_SAVE]
    with gateway.run_process("--config", link, "--port", gateway.port, "--watch-config", program=program):
        wait_until(lambda: list_model_ids(gateway) == ["b"])
        gateway.config_path = tmp_path / "other.yaml"
        gateway.write_config(build_config(c="c"))
        link.unlink()
        link.symlink_to(gateway.config_path)
        wait_until(lambda: list_model_ids(gateway) == ["c"])


def test_queued_requests_get_the_new_settings_and_run_time_state_is_kept(tmp_path):
    def build_version(version, profile="night"):
        queued = build_fake_model(
            version, useModelName=version, filters={"setParams": {"chunk_bytes": 2 * len(version)}}
        )
        return {
            "models": {"holder": build_fake_model("holder"), "queued": queued, "first": build_fake_model("first")},
            "profiles": {profile: {"pins": {"any": "holder"}}},
            "hooks": {"on_startup": {"preload": ["first"]}},
        }

    def reload_config(config):
        gateway.write_config(config)
        assert gateway.get("/models?reload=1").is_success

    with run_gateway(tmp_path, build_version("old")) as gateway:
        gateway.client.put("/api/profiles/active", json={"name": "night"})
        holder = gateway.send_request("holder", stream=True, work_s=1000).getresponse()
        chat, tokenize = gateway.send_request("queued"), gateway.send_request(None, "/tokenize?model=queued")
        ollama_chat = gateway.send_request("queued", "/api/generate", prompt="hi")
        wait_until(lambda: gateway.get("/hotseat/status").json()["waiting"] == 3)
        reload_config(build_version("newer"))
        assert gateway.get("/hotseat/status").json()["waiting"] == 3, "the preload was repeated"
        assert gateway.get("/api/profiles").json()["active"] == "night"
        reload_config(build_version("latest", profile="day"))
        assert gateway.get("/api/profiles").json()["active"] is None
        holder.close()
        assert json.load(chat.getresponse())["received"]["body"] == {"model": "latest", "chunk_bytes": 12}
        assert json.load(tokenize.getresponse())["received"]["path"] == "/tokenize?model=latest"
        assert json.loads(ollama_chat.getresponse().readline())["response"] == "latest".ljust(12, ".")


def test_requests_that_are_resent_after_a_reload_get_only_the_new_settings(tmp_path):
    def build_version(version, **parameters):
        return {"models": {"a": build_fake_model("a", useModelName=version, filters={"setParams": parameters})}}

    with run_gateway(tmp_path, build_version("old", chunk_bytes=6, seed=1)) as gateway:
        pid = gateway.chat("a").json()["received"]["pid"]
        os.kill(pid, signal.SIGSTOP)
        chat, tokenize = gateway.send_request("a"), gateway.send_request(None, "/tokenize?model=a")
        ollama_chat = gateway.send_request("a", "/api/generate", prompt="hi")
        wait_until(lambda: len(gateway.get("/hotseat/status").json()["leases"]) == 3)
        gateway.write_config(build_version("new", chunk_bytes=12))
        assert gateway.get("/models?reload=1").is_success
        os.kill(pid, signal.SIGKILL)
        assert json.load(chat.getresponse())["received"]["body"] == {"model": "new", "chunk_bytes": 12}
        assert json.load(tokenize.getresponse())["received"]["path"] == "/tokenize?model=new"
        assert json.loads(ollama_chat.getresponse().readline())["response"] == "a".ljust(12, ".")


def test_listing_is_consistent_while_a_reload_replaces_the_models(tmp_path):
    with run_gateway(tmp_path, build_config(a="a")) as gateway, ThreadPoolExecutor(1) as executor:
        for old_name, new_name in ["ab", "ba"] * 5:
            gateway.write_config(build_config(**{new_name: new_name}))
            reload = executor.submit(gateway.get, "/models?reload=1")
            while not reload.done():
                assert list_model_ids(gateway) in ([old_name], [new_name])
            assert reload.result().is_success and list_model_ids(gateway) == [new_name]
