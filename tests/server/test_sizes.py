"""Measured sizes, changing capacity and placement, on fake GPUs."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.fake_gpu import FakeGpus, build_gpu_model, get_model_states, get_size_mib, get_status, send_chats
from tests.support.gateway import build_fake_model, run_gateway, wait_until


@pytest.mark.parametrize("ids", ["true", "hidden", "foreign"])
def test_models_load_alone_until_measured_and_are_then_colocated(tmp_path, ids):
    gpus = FakeGpus(tmp_path, ids=ids)
    gpus.allocate_external(500)
    with gpus.run_gateway(
        {"a": build_gpu_model("a", 3000), "b": build_gpu_model("b", 4000), "c": build_gpu_model("c", 7000)}
    ) as gateway:
        send_chats(gateway, "a", "b")
        assert get_model_states(gateway)["a"] == "unloaded"
        send_chats(gateway, "a")
        assert get_model_states(gateway) == {"a": "ready", "b": "ready", "c": "unloaded"}
        send_chats(gateway, "c", "b")
        assert get_model_states(gateway)["c"] == "unloaded"
        assert [get_size_mib(gateway, name) for name in "abc"] == [3000, 4000, 7000]
        assert get_status(gateway)["devices"][0]["taken_bytes"] == 500 << 20


def test_sizes_are_kept_between_runs_until_the_command_changes(tmp_path):
    gpus = FakeGpus(tmp_path)
    with gpus.run_gateway({"a": build_gpu_model("a", 3000), "b": build_gpu_model("b", 4000)}) as gateway:
        send_chats(gateway, "a", "b")
    with gpus.run_gateway({"renamed": build_gpu_model("a", 3000), "b": build_gpu_model("b", 4001)}) as gateway:
        assert (get_size_mib(gateway, "renamed"), get_size_mib(gateway, "b")) == (3000, None)
        assert get_status(gateway)["models"]["renamed"]["load_s"] > 0


@pytest.mark.parametrize("ids", ["true", "hidden"])
def test_growing_model_evicts_idle_model(tmp_path, ids):
    models = {"a": build_gpu_model("a", 3000, memory="3500MiB"), "b": build_gpu_model("b", 4000, memory="1GiB")}
    with FakeGpus(tmp_path, ids=ids).run_gateway(models, budget="9000MiB") as gateway, ThreadPoolExecutor() as executor:
        send_chats(gateway, "a", "b")
        assert (get_size_mib(gateway, "a"), get_size_mib(gateway, "b")) == (3500, 4000)
        (job_file := tmp_path / "job").touch()
        response = executor.submit(send_chats, gateway, "b", mib=6000, **{"while": str(job_file)})
        try:
            wait_until(lambda: get_model_states(gateway) == {"a": "unloaded", "b": "ready"})
        finally:
            job_file.unlink()
        response.result()
        assert get_size_mib(gateway, "b") == 6000


def test_out_of_memory_load_is_retried_with_more_capacity_and_its_size_is_stored(tmp_path):
    models = {"a": build_gpu_model("a", 5000, memory="5000MiB"), "b": build_gpu_model("b", 7000, memory="2000MiB")}
    with FakeGpus(tmp_path).run_gateway(models) as gateway:
        send_chats(gateway, "a", "b", "a", "b")
        assert gateway.list_event_models("start") == ["a", "b", "b", "a", "b"]
    records = json.loads((tmp_path / "state" / "learned-v1.json").read_text())["records"]
    assert 7000 << 20 in [record["loaded_bytes"] for record in records.values()]


def test_out_of_memory_under_larger_budget_does_not_make_model_unschedulable(tmp_path):
    oom_marker = tmp_path / "oom_marker"
    script = f"if rm {oom_marker}; then echo out of memory; exit 1; fi; exec {build_fake_model('a')['cmd']}"
    models = {"a": {"cmd": f"sh -c {shlex.quote(script)}", "memory": "1GiB"}, "b": build_fake_model("b", memory="1GiB")}
    oom_marker.touch()
    for budget in ("8GiB", "2GiB"):
        with run_gateway(tmp_path, {"budget": budget, "models": models}, env={"CUDA_VISIBLE_DEVICES": ""}) as gateway:
            send_chats(gateway, "b", "a")
            assert get_model_states(gateway) == {"a": "ready", "b": "unloaded"}


@pytest.mark.parametrize("ids", ["true", "hidden"])
def test_next_load_waits_for_memory_that_is_freed_late(tmp_path, ids):
    models = {name: build_gpu_model(name, 7000, memory="7000MiB") for name in "ab"}
    with FakeGpus(tmp_path, late_s=1.5, ids=ids).run_gateway(models) as gateway:
        send_chats(gateway, "a", "b")
        first, second = (event["t"] for event in gateway.read_events())
        assert second - first >= 1.5
        assert get_size_mib(gateway, "b") == 7000


def test_external_allocation_evicts_idle_replicas_but_not_leased_ones(tmp_path):
    gpus = FakeGpus(tmp_path)
    models = {name: build_gpu_model(name, 3000, memory="3000MiB") for name in "ab"}
    with gpus.run_gateway(models) as gateway, ThreadPoolExecutor() as executor:
        send_chats(gateway, "a", "b")
        (job_file := tmp_path / "job").touch()
        response = executor.submit(send_chats, gateway, "a", **{"while": str(job_file)})
        try:
            wait_until(lambda: get_status(gateway)["leases"])
            gpus.allocate_external(3900)
            wait_until(lambda: get_model_states(gateway) == {"a": "ready", "b": "unloaded"})
        finally:
            job_file.unlink()
        response.result()


def test_replicas_are_placed_on_visible_gpus(tmp_path):
    models = {
        "a": build_gpu_model("a", 7000, memory="7000MiB"),
        "b": build_gpu_model("b", 7000, memory="7000MiB"),
        "named": build_gpu_model("named", 100, memory="100MiB", devices=["cuda:0"]),
        "own": build_gpu_model("own", 100, memory="100MiB", env=["CUDA_VISIBLE_DEVICES=1"]),
        "wide": build_gpu_model("wide", 15_000, memory="15000MiB"),
    }
    with FakeGpus(tmp_path, mib=[10_000] * 3).run_gateway(models, env={"CUDA_VISIBLE_DEVICES": "2,1"}) as gateway:
        gpus_by_model = {name: send_chats(gateway, name)["gpus"] for name in ("a", "b", "named", "own")}
        assert sorted([gpus_by_model["a"], gpus_by_model["b"]]) == [["1"], ["2"]]
        assert (gpus_by_model["named"], gpus_by_model["own"]) == (["2"], ["1"])
        device_bytes = {replica["model"]: replica["device_bytes"] for replica in get_status(gateway)["seats"]}
        assert len(device_bytes) == 4 and device_bytes["own"] == {"cuda:1": 100 << 20}
        assert send_chats(gateway, "wide")["gpus"] == ["2", "1"]


def test_long_queue_gets_second_replica_on_idle_gpu(tmp_path):
    gpus = FakeGpus(tmp_path, mib=[10_000] * 2)
    with gpus.run_gateway({"a": build_gpu_model("a", 3000, slots=1)}) as gateway, ThreadPoolExecutor(8) as executor:
        (job_file := tmp_path / "job").touch()
        responses = [executor.submit(send_chats, gateway, "a", **{"while": str(job_file)}) for _ in range(8)]
        try:
            wait_until(lambda: len(get_status(gateway)["leases"]) == 2)
        finally:
            job_file.unlink()
        assert {response.result()["gpus"][0] for response in responses} == {"0", "1"}
