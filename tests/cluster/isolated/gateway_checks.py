import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import psutil
import pytest

from tests.support.gateway import HOTSEAT, build_fake_model, find_free_port, is_process_running, run_gateway, wait_until
from tests.support.ray_cluster import count_free_gpus, get_node_name


@contextmanager
def run_cluster_gateway(cluster, directory, models):
    """`models` maps a name to its flags and settings. By default, a model's `memory` fills a node."""
    models = {
        name: build_fake_model(name, "--events", directory / "events.jsonl", *flags, **{"memory": "1GiB", **settings})
        for name, (flags, settings) in models.items()
    }
    wait_until(lambda: count_free_gpus() >= 3)
    with run_gateway(directory, {"budget": "1GiB", "models": models}, "--ray", cluster.address) as gateway:
        yield gateway


def get_status(gateway):
    return gateway.get("/hotseat/status").json()


def list_nodes(gateway):
    return sorted(device["node"] for device in get_status(gateway)["devices"])


def get_server_pid(response):
    assert response.status_code == 200, response.text
    return response.json()["received"]["pid"]


def test_node_is_lost_and_rejoins_under_load(cluster, tmp_path):
    models = {name: (["--load-s", 0.2], {"slots": 2}) for name in "abcd"}
    responses, done = [], threading.Event()

    def send_until_done(name):
        while not done.is_set():
            responses.append(gateway.chat(name, work_s=0.2))

    def has_response_from(node):
        return any(
            response.status_code == 200 and get_node_name(get_server_pid(response)) == node
            for response in responses[-8:]
        )

    with run_cluster_gateway(cluster, tmp_path, models) as gateway, ThreadPoolExecutor(12) as executor:
        assert list_nodes(gateway) == ["n1", "n2", "n3"]
        long_request = executor.submit(gateway.chat, "a", work_s=600)
        [begin_event] = wait_until(lambda: [event for event in gateway.read_events() if event["event"] == "begin"])
        victim = get_node_name(begin_event["pid"])
        clients = [executor.submit(send_until_done, name) for name in "abcd" * 2]
        try:
            wait_until(lambda: len(responses) > 20)
            cluster.kill_node(victim)
            assert long_request.result(60).status_code == 502
            assert victim in long_request.result().json()["error"]["message"]
            assert victim not in list_nodes(gateway)
            start_index = len(responses)
            wait_until(lambda: {response.json().get("model") for response in responses[start_index:]} >= set("abcd"))

            cluster.add_nodes(victim, cpu_count=0, gpu_count=1)
            wait_until(lambda: has_response_from(victim))
        finally:
            done.set()
        for client in clients:
            client.result()

        failures = [response.json()["error"]["message"] for response in responses if response.status_code != 200]
        assert len(failures) <= 1, failures  # the long request had one of the victim's two slots
        assert all(victim in message for message in failures), failures
        assert list_nodes(gateway) == ["n1", "n2", "n3"]


@pytest.fixture(scope="class")
def shared_gateway(cluster, tmp_path_factory):
    models = {
        "a": ([], {}),
        "b": ([], {}),
        "busy": ([], {"slots": 1}),
        "pinned": ([], {"devices": ["n2"]}),
        "slow": (["--load-s", 600], {}),
        "broken": (["--fail", "unknown flag"], {}),
    }
    with run_cluster_gateway(cluster, tmp_path_factory.mktemp("gateway"), models) as gateway:
        yield gateway


class TestOneGateway:
    @pytest.fixture
    def gateway(self, shared_gateway):
        assert shared_gateway.get("/unload").status_code == 200
        return shared_gateway

    def test_gpus_are_claimed_and_head_is_not_used(self, gateway):
        wait_until(lambda: count_free_gpus() == 0)
        assert psutil.Process(get_server_pid(gateway.chat("a"))).environ()["CUDA_VISIBLE_DEVICES"] == "0"
        table = subprocess.run([*HOTSEAT, "ps", "--url", gateway.url], capture_output=True, text=True).stdout
        assert all(node in table for node in ("NODE", "n1", "n2", "n3")) and "head" not in table

    def test_models_spread_over_nodes_and_return_to_their_previous_node(self, gateway):
        placements = {name: get_node_name(get_server_pid(gateway.chat(name))) for name in ("pinned", "a", "b")}
        assert placements["pinned"] == "n2" and sorted(placements.values()) == ["n1", "n2", "n3"]
        gateway.get("/unload")
        assert get_node_name(get_server_pid(gateway.chat("b"))) == placements["b"]

    def test_busy_model_gets_more_replicas_with_conversation_affinity(self, gateway):
        with ThreadPoolExecutor(9) as executor:
            wait_until(
                lambda: (
                    len(set(executor.map(lambda _: get_server_pid(gateway.chat("busy", work_s=0.3)), range(9)))) == 3
                )
            )

            def send_conversation(topic, work_s=0):
                return get_server_pid(
                    gateway.chat("busy", messages=[{"role": "user", "content": topic}], work_s=work_s)
                )

            placements = dict(zip("xyz", executor.map(send_conversation, "xyz", [1.5] * 3), strict=True))
        assert len(set(placements.values())) > 1
        assert {topic: send_conversation(topic) for topic in "zxy"} == placements

    def test_server_requires_its_token_and_never_receives_it(self, gateway):
        for _ in range(2):  # the second request reuses the connection
            received = gateway.chat("a", {"X-Hotseat-Pass": "guess"}).json()["received"]
            assert "x-hotseat-pass" not in received["headers"]
        [running] = gateway.get("/running").json()["running"]
        initial_events = gateway.list_event_models("begin")
        for headers in ({}, {"X-Hotseat-Pass": "guess"}):
            assert httpx.get(running["proxy"], headers=headers, trust_env=False).status_code == 401
        assert gateway.list_event_models("begin") == initial_events

    def test_streams_and_disconnects_are_relayed(self, gateway):
        assert gateway.chat("a", stream=True, chunks=50, chunk_bytes=100_000).text.count("data: {") == 50
        connection = gateway.send_request("a", stream=True, work_s=600)
        assert b"data:" in connection.getresponse().readline()
        connection.close()
        wait_until(lambda: gateway.list_event_models("hangup") == ["a"])

    def test_failures_and_output_are_reported_with_their_node(self, gateway):
        message = gateway.chat("broken").json()["error"]["message"]
        assert "unknown flag" in message and "On node n" in message
        assert "exited with status 1" in gateway.chat("b", crash_after=0).json()["error"]["message"]
        assert gateway.chat("b").status_code == 200
        assert "b is listening" in gateway.get("/logs").text

    def test_reserved_command_gets_the_claimed_gpu(self, gateway):
        command = [*HOTSEAT, "run", "--url", gateway.url, "--memory", "1GiB", "--", "printenv", "CUDA_VISIBLE_DEVICES"]
        assert subprocess.run(command, capture_output=True, text=True).stdout == "0\n"

    def test_abandoned_load_is_stopped(self, gateway):
        connection = gateway.send_request("slow")
        [start] = wait_until(lambda: [event for event in gateway.read_events() if event["model"] == "slow"])
        connection.close()
        wait_until(lambda: not get_status(gateway)["waiting"])
        gateway.get("/unload")
        assert not is_process_running(start["pid"])


def test_reloaded_budget_applies_to_every_node(cluster, tmp_path):
    with run_cluster_gateway(cluster, tmp_path, {"a": ([], {})}) as gateway:
        gateway.write_config({"budget": "2GiB", "models": {"b": build_fake_model("b", memory="2GiB")}})
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "b" in get_status(gateway)["models"])
        assert [device["capacity_bytes"] for device in get_status(gateway)["devices"]] == [2 << 30] * 3
        assert gateway.chat("b").status_code == 200


def test_gpu_of_another_ray_job_is_not_used(cluster, tmp_path):
    import ray

    @ray.remote(num_gpus=1, num_cpus=0)
    class Job:
        def get_node(self):
            return os.environ["NODE_NAME"]

    job = Job.remote()
    occupied_node = ray.get(job.get_node.remote())
    wait_until(lambda: count_free_gpus() == 2)
    with run_gateway(
        tmp_path, {"models": {name: build_fake_model(name) for name in "abc"}}, "--ray", "auto"
    ) as gateway:
        assert list_nodes(gateway) == sorted({"n1", "n2", "n3"} - {occupied_node})
        assert f"Node {occupied_node} is not used until" in gateway.read_output()
        # With no budget, a node runs one model at a time.
        assert [gateway.chat(name).status_code for name in "abc"] == [200] * 3
        assert len(gateway.get_states()) == 2
        ray.kill(job)
        wait_until(lambda: occupied_node in list_nodes(gateway))


def test_load_is_rescheduled_when_its_node_dies_and_no_process_outlives_gateway(cluster, tmp_path):
    def list_pids():
        return [event["pid"] for event in gateway.read_events() if event["event"] in ("start", "child")]

    models = {"a": (["--child", "--ignore-sigterm", "--load-s", 2], {})}
    with run_cluster_gateway(cluster, tmp_path, models) as gateway, ThreadPoolExecutor() as executor:
        waiting_request = executor.submit(gateway.chat, "a")
        wait_until(lambda: len(list_pids()) == 2)
        initial_pids, victim = list_pids(), get_node_name(list_pids()[0])
        psutil.Process(initial_pids[0]).suspend()  # so that it is still loading, however late Ray notices
        [raylet] = [process for process in cluster.list_processes(victim) if process.name() == "raylet"]
        raylet.kill()
        assert get_node_name(get_server_pid(waiting_request.result())) != victim
        wait_until(lambda: not any(map(is_process_running, initial_pids)))
        cluster.kill_node(victim)

        assert len(list_pids()) == 4
        gateway.process.kill()
        wait_until(lambda: not any(map(is_process_running, list_pids())))
        wait_until(lambda: count_free_gpus() >= 2)


@pytest.mark.parametrize(
    ("address", "cause"),
    [("127.0.0.1:{port}", "No Ray cluster answers"), ("ray://127.0.0.1:{port}", "not the address"), ("x", "not the")],
)
def test_invalid_address_error_names_the_remedy(tmp_path, address, cause):
    (tmp_path / "c.yaml").write_text(json.dumps({"models": {"a": build_fake_model("a")}}))
    command = [*HOTSEAT, "serve", "--config", tmp_path / "c.yaml", "--ray", address.format(port=find_free_port())]
    process = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert process.returncode == 1 and cause in process.stderr and "ray start --head" in process.stderr
    assert "Traceback" not in process.stderr


def test_missing_ray_error_names_the_remedy():
    program = "import sys, hotseat; sys.modules['ray'] = None; hotseat.ProcessPool(ray='auto')"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install ".[ray]"' in process.stderr.splitlines()[-1]
