"""Downloads from a fake hub, through a gateway and from the command line."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading

import ollama
import pytest

from tests.support.fake_hub import run_fake_hub
from tests.support.gateway import HOTSEAT, build_fake_model, run_gateway, wait_until
from tests.support.model_stores import CHAT_CONFIG, MODEL, PROJECTOR, build_store_environment, encode_gguf

MIB = 1 << 20
LARGE_MODEL = MODEL + bytes(range(256)) * 8192


@pytest.fixture(scope="module")
def hub():
    with run_fake_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def environment(hub, home):
    """The fake hub, an empty cache, and fakes of both engines."""
    command = build_fake_model("pulled")["cmd"].replace("${PORT}", '"$2"')
    for program in ("llama-server", "transformers"):
        (home / program).write_text(f'#!/bin/sh\nuntil [ "$1" = --port ]; do shift; done\nexec {command}')
        (home / program).chmod(0o755)
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_TOKEN": "", "PATH": f"{home}:{os.environ['PATH']}"}
    return build_store_environment(home) | variables


@pytest.fixture(scope="module")
def gateway(home, environment):
    with run_gateway(home, {"models": {"configured": build_fake_model("configured")}}, env=environment) as gateway:
        yield gateway


def pull_model(gateway, name, **options):
    return gateway.post("/api/pull", {"model": name, "stream": False}, **options)


def list_cached_files(home, repository):
    paths = (home / "hub" / f"models--{repository.replace('/', '--')}").glob("snapshots/*/**/*")
    return sorted(path.name for path in paths if path.is_file())


def test_pulled_model_is_served_at_once_and_after_a_reload(gateway, hub, home):
    shards = {f"Q4_K_M/a-Q4_K_M-0000{number}-of-00002.gguf": MODEL + bytes(number) for number in (1, 2)}
    others = {"a-Q8_0.gguf": MODEL, "mmproj-F32.gguf": PROJECTOR + b"0", "mmproj-F16.gguf": PROJECTOR}
    hub.repositories["org/a-GGUF"] = shards | others
    assert gateway.chat("configured").status_code == 200
    events = list(ollama.Client(gateway.url, trust_env=False).pull("hf.co/org/a-GGUF:q4_k_m", stream=True))
    assert (events[-1].status, events[-2].completed) == ("success", len(b"".join([*shards.values(), PROJECTOR])))
    assert list_cached_files(home, "org/a-GGUF") == [*(name.split("/")[1] for name in shards), "mmproj-F16.gguf"]
    assert gateway.get_states() == {"configured": "ready"}
    assert gateway.chat("hf.co/org/a-GGUF:q4_k_m").status_code == 200
    gateway.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in gateway.read_output())
    assert gateway.get_states() == {"org/a-GGUF:Q4_K_M": "ready"}


def test_transformers_model_is_downloaded_in_one_format(gateway, hub, home):
    names = ["model.safetensors", "tokenizer.json", "pytorch_model.bin", "onnx/model.onnx", "consolidated.safetensors"]
    hub.repositories["org/chat"] = {"config.json": CHAT_CONFIG} | {name: name.encode() for name in names}
    assert pull_model(gateway, "org/chat").json() == {"status": "success"}
    assert list_cached_files(home, "org/chat") == ["config.json", "model.safetensors", "tokenizer.json"]
    assert gateway.get("/v1/models/org/chat").status_code == 200


def test_interrupted_download_resumes(gateway, hub, home):
    hub.repositories["org/large"] = {"large-Q8_0.gguf": LARGE_MODEL}
    hub.interruptions["large-Q8_0.gguf"] = (MIB, cut_event := threading.Event())
    with gateway.client.stream("POST", "/hotseat/pull", params={"model": "org/large"}) as response:
        events = (json.loads(line.removeprefix("data:")) for line in response.iter_lines() if line)
        event = next(event for event in events if event["completed_bytes"] == MIB)
        assert gateway.get("/hotseat/pulls").json() == {"is_allowed": True, "pulls": [event]}
    wait_until(lambda: not gateway.get("/hotseat/pulls").json()["pulls"])
    cut_event.set()
    wait_until(lambda: "The pull of org/large was cancelled" in gateway.read_output())
    assert gateway.get("/v1/models/org/large").status_code == 404
    hub.downloads.clear()
    assert pull_model(gateway, "org/large").status_code == 200
    header_offset, resumed_offset = (offset for _, offset in hub.downloads)
    assert header_offset == 0 and MIB <= resumed_offset < len(LARGE_MODEL)
    assert next(home.glob("hub/models--org--large/snapshots/*/*")).read_bytes() == LARGE_MODEL


@pytest.mark.parametrize(
    ("name", "files", "expected_status", "expected_message"),
    [
        ("org/absent", None, 404, "Check the id"),
        ("org/tags:Q2_K", {"a-Q4_0.gguf": MODEL, "a-Q8_0.gguf": MODEL, "imatrix.gguf": b""}, 404, "Use Q4_0, Q8_0."),
        ("org/text", {"README.md": b""}, 400, "no GGUF model, and no weights"),
        ("org/image", {"a.gguf": encode_gguf("flux")}, 400, "architecture, flux"),
        (
            "org/vit",
            {"config.json": b'{"architectures": ["ViT"]}', "model.safetensors": b"0"},
            400,
            "architecture, ViT",
        ),
        ("org/shard", {"a-00001-of-00002.gguf": MODEL}, 400, "lacks its shard a-00002"),
        ("org/escape", {"../a.gguf": MODEL}, 400, "not a relative path"),
        ("org/huge", {"huge.gguf": MODEL}, 507, "of disk space"),
        ("org/corrupt", {"corrupt.gguf": MODEL}, 502, "does not match its checksum"),
        ("qwen3:8b", None, 501, "only from Hugging Face"),
        ("../../a.gguf", None, 501, "only from Hugging Face"),
    ],
)
def test_refused_pull_stores_nothing(gateway, hub, home, name, files, expected_status, expected_message):
    repository = name.partition(":")[0]
    hub.repositories[repository] = files
    hub.declared_sizes["huge.gguf"], hub.declared_hashes["corrupt.gguf"] = 1 << 60, "0" * 64
    response = pull_model(gateway, name)
    assert (response.status_code, expected_message in response.json()["error"]) == (expected_status, True), (
        response.text
    )
    assert list(home.glob(f"hub/models--{repository.replace('/', '--')}/*/*")) == []


@pytest.mark.parametrize(
    "headers", [{"X-Forwarded-For": "192.0.2.1"}, {"Origin": "http://192.168.1.9"}, {"Host": "gpu.lan"}]
)
def test_request_on_behalf_of_another_machine_may_pull_only_a_served_model(gateway, hub, headers):
    hub.repositories["org/remote"] = {"a.gguf": MODEL}
    assert pull_model(gateway, "org/remote", headers=headers).status_code == 403
    assert gateway.get("/hotseat/pulls", headers=headers).json()["is_allowed"] is False
    assert pull_model(gateway, "configured:latest", headers=headers).json() == {"status": "success"}


def test_pull_command_uses_the_gateway(gateway, hub):
    hub.repositories["org/command"] = {"a-Q4_0.gguf": MODEL}
    output = subprocess.check_output([*HOTSEAT, "pull", "org/command", "--url", gateway.url], text=True)
    assert output == "org/command:Q4_0 is served\n"


def test_pull_command_downloads_by_itself_without_a_gateway(hub, home, environment):
    hub.repositories["org/alone"] = {"a-Q4_0.gguf": MODEL}
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        code = (
            f"from hotseat.client import address; address.DEFAULT_URL = '127.0.0.1:{closed_socket.getsockname()[1]}'\n"
            "from hotseat.cli import main; main()"
        )
        variables = os.environ | environment | {"HOTSEAT_URL": ""}
        subprocess.run([sys.executable, "-c", code, "pull", "org/alone"], env=variables, check=True)
    assert list_cached_files(home, "org/alone") == ["a-Q4_0.gguf"]


def test_serve_downloads_its_argument_and_check_does_not(hub, home, environment, tmp_path):
    hub.repositories["org/named"] = {"named-Q4_K_M.gguf": LARGE_MODEL}
    hub.interruptions["named-Q4_K_M.gguf"] = (MIB, cut_event := threading.Event())
    cut_event.set()
    arguments = ["org/named:Q4_K_M", "--allow-pull", "none", "-ngl", "9", "--watch-config"]
    output = subprocess.check_output([*HOTSEAT, "check", "--json", *arguments], env=os.environ | environment)
    assert "--n-gpu-layers" in json.loads(output)["models"]["org/named:Q4_K_M"]["argv"]
    assert list_cached_files(home, "org/named") == []
    with run_gateway(tmp_path, None, *arguments, env=environment) as gateway:
        assert "downloading org/named:Q4_K_M: 2 MiB of 2 MiB" in gateway.read_output()
        assert gateway.chat("org/named:Q4_K_M").status_code == 200
        assert pull_model(gateway, "org/other").status_code == 403
