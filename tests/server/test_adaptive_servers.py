"""Servers that size themselves or name their GPUs, on fake GPUs."""

import json

import psutil

from tests.support.fake_gpu import FakeGpus, build_gpu_model, get_size_mib, get_status, send_chats
from tests.support.gateway import wait_until


def test_size_of_a_constrained_load_is_not_learned(tmp_path):
    gpus = FakeGpus(tmp_path)
    with gpus.run_gateway({"a": build_gpu_model("a", 8900, "llama-server", "--keep-free-mib", 1024)}) as gateway:
        send_chats(gateway, "a")
        gateway.get("/unload")
        assert get_size_mib(gateway, "a") is None  # it filled the GPU, so it may have needed more
    (tmp_path / "gpus/gpus.json").write_text(json.dumps({"mib": [12_000]}))
    with gpus.run_gateway({"a": build_gpu_model("a", 8900, "llama-server", "--keep-free-mib", 1024)}) as gateway:
        send_chats(gateway, "a")
        gateway.get("/unload")
        gpus.allocate_external(5000)
        wait_until(lambda: get_size_mib(gateway, "a") is None)
        send_chats(gateway, "a")
        wait_until(lambda: "of the 8.69 GiB that it needs" in gateway.read_output())
        gateway.get("/unload")
    (record,) = json.loads((tmp_path / "state/learned-v1.json").read_text())["records"].values()
    assert record["loaded_bytes"] >> 20 == 8900


def test_server_runs_on_the_gpu_that_it_is_accounted_on(tmp_path):
    models = {
        "uuid": build_gpu_model("uuid", 100, memory="100MiB", env=["CUDA_VISIBLE_DEVICES=GPU-2a"]),
        "flag": build_gpu_model("flag", 100, "llama-server", "-c", 512, "--device", "CUDA1", memory="100MiB"),
    }
    with FakeGpus(tmp_path, mib=[16_000] * 3).run_gateway(models) as gateway:
        environment = psutil.Process(send_chats(gateway, "uuid", "flag")["pid"]).environ()
        placements = {replica["model"]: list(replica["device_bytes"]) for replica in get_status(gateway)["seats"]}
    assert placements == {"uuid": ["cuda:2"], "flag": ["cuda:1"]}
    assert "CUDA_VISIBLE_DEVICES" not in environment
    assert environment["LLAMA_ARG_FIT_TARGET"] == "250"  # half of the budget's margin
