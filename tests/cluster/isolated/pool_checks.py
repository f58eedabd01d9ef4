import os
import subprocess
import sys
import time

import pytest

import hotseat
from tests.support.gateway import is_process_running, wait_until
from tests.support.ray_cluster import count_free_gpus


def define_jobs():
    """Local functions are sent by value, as a script's are."""

    def describe_worker(model):
        import ray

        context = ray.get_runtime_context()
        return model, os.environ["NODE_NAME"], os.environ["CUDA_VISIBLE_DEVICES"], bool(context.get_actor_id())

    def wait_for_preemption(model):
        hotseat.progress(os.environ["NODE_NAME"])
        while not hotseat.give_way():
            time.sleep(0.01)
        return "resumed"

    return describe_worker, wait_for_preemption


describe_worker, wait_for_preemption = define_jobs()


def list_worker_nodes(pool):
    return sorted(worker.node for worker in pool.status().workers if worker.state != "starting")


@pytest.fixture(scope="module")
def pool(cluster):
    with hotseat.ProcessPool(3, budget="1GiB", ray=cluster.address) as pool:
        for name in "abc":
            pool.add(name, load=lambda name=name: name, memory="1GiB", slots=1)
        wait_until(lambda: list_worker_nodes(pool) == ["n1", "n2", "n3"])
        yield pool
    wait_until(lambda: count_free_gpus() == 3)


def test_no_process_outlives_killed_program(cluster, tmp_path):
    program = """if True:
        import hotseat, os, pathlib, subprocess, sys
        def job(_):
            shell = subprocess.Popen("sleep 600 & echo $!; wait", shell=True, start_new_session=True, stdout=-1)
            return f"{os.getpid()} {int(shell.stdout.readline())}"
        pool = hotseat.ProcessPool(1, budget="1GiB", ray="auto")
        pool.add("a", load=int, memory="1GiB")
        pathlib.Path(sys.argv[1]).write_text(pool.submit("a", job).result())
        os.kill(os.getpid(), 9)
    """
    subprocess.run([sys.executable, "-c", program, tmp_path / "pids"])
    worker, grandchild = map(int, (tmp_path / "pids").read_text().split())
    wait_until(lambda: not is_process_running(worker) and not is_process_running(grandchild) and count_free_gpus() >= 3)


def test_workers_are_actors_on_the_claimed_gpus(pool):
    results = [pool.submit(name, describe_worker).result() for name in "abc"]
    assert sorted(node for _, node, _, _ in results) == ["n1", "n2", "n3"]
    assert [(model, gpu, is_actor) for model, _, gpu, is_actor in results] == [(name, "0", True) for name in "abc"]
    wait_until(lambda: count_free_gpus() == 0)


def test_data_and_errors_are_serialized_as_on_one_machine(pool):
    data = bytearray(os.urandom(5 << 20))
    assert pool.submit("a", lambda _, data: data[::-1], data).result() == data[::-1]
    with pytest.raises(ZeroDivisionError):
        pool.submit("a", lambda _: 1 / 0).result()


def test_job_can_be_preempted(pool):
    progress_values = []
    long_job = pool.submit("a", wait_for_preemption, on_progress=progress_values.append)
    wait_until(lambda: progress_values)
    with pool.reserve(exclusive=True, priority=1):
        assert not long_job.done()
    assert long_job.result() == "resumed"


def test_crashed_or_hung_worker_is_replaced_and_leaves_no_child(pool, tmp_path):
    def spawn_child_and_exit(_, pid_file):
        with pid_file.open("a") as file:
            print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, file=file)
        os._exit(1)

    with pytest.raises(hotseat.WorkerLost, match=r"died on node n\d while running a"):
        pool.submit("a", spawn_child_and_exit, tmp_path / "pid_file").result()
    [child] = (tmp_path / "pid_file").read_text().split()
    assert not is_process_running(int(child))
    with pytest.raises(hotseat.WorkerLost, match="run_timeout"):
        pool.submit("b", lambda _: time.sleep(600), run_timeout=0.5).result()
    wait_until(lambda: list_worker_nodes(pool) == ["n1", "n2", "n3"])


def test_workers_are_rebalanced_when_nodes_leave_and_join(pool, cluster):
    progress_values = []
    running_job = pool.submit("a", wait_for_preemption, on_progress=progress_values.append)
    [victim] = wait_until(lambda: progress_values)
    queued_jobs = [pool.submit("a", describe_worker) for _ in range(3)]
    cluster.kill_node(victim)
    with pytest.raises(hotseat.WorkerLost, match=f"lost with node {victim}"):
        running_job.result()
    assert victim not in [future.result()[1] for future in queued_jobs]
    assert victim not in [device.node for device in pool.status().devices]
    wait_until(lambda: len(list_worker_nodes(pool)) == 3)

    cluster.add_nodes(victim, cpu_count=0, gpu_count=1)
    wait_until(lambda: list_worker_nodes(pool) == ["n1", "n2", "n3"])
    assert [pool.submit(name, describe_worker).result()[0] for name in "abc"] == list("abc")
