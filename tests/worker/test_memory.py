"""The budget as the workers' real resident size shows it, and worker recycling."""

import os
from concurrent.futures import wait

import psutil
import pytest

import hotseat
from tests.support.gateway import is_process_running, wait_until

MIB = 1 << 20
MODEL_BYTES = 100 * MIB
BUDGET_BYTES = 150 * MIB

leaked_buffers = []  # in a worker


@pytest.fixture
def pool():
    """It is not shared, because the order of an earlier test's jobs would make it preload a predicted model."""
    with hotseat.ProcessPool(workers=2, budget=BUDGET_BYTES, device="cpu") as pool:
        yield pool


def load_model():
    return [b"x" * MODEL_BYTES]


def leak_memory(_, size_bytes):
    leaked_buffers.append(b"x" * size_bytes)
    return os.getpid()


def count_loaded_workers(pool):
    return sum(psutil.Process(worker.pid).memory_info().rss > MODEL_BYTES for worker in pool.status().workers)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loads_to_ram": True},
        {"wake": len, "park": len},
        {"wake": len, "park": len, "memory": MODEL_BYTES},
        {"memory": MIB},
    ],
    ids=repr,
)
def test_two_models_that_exceed_the_budget_are_never_in_ram_together(pool, event_log, options):
    for name in "ab":
        pool.add(name, load=load_model, **options)
        if options.get("memory") == MIB:  # only a load can show that the declared size is wrong
            pool.submit(name, len).result()
    running_job = pool.submit("a", lambda _: event_log.run_job("a", "go"))
    wait_until(lambda: event_log.get_pid("begin", "a"))
    queued_job = pool.submit("b", lambda _: None)
    try:
        assert [replica.model for replica in pool.status().seats] == ["a"]
    finally:
        event_log.open_gate("go")
    wait([running_job, queued_job])
    assert queued_job.result() is None
    assert count_loaded_workers(pool) == 1


def test_memory_that_a_job_leaves_counts_against_the_budget(pool):
    pool.add("a", load=list, memory=MIB)
    pool.submit("a", lambda model: model.append(b"x" * 40 * MIB)).result()
    assert pool.status().devices[0].used_bytes == pytest.approx(40 * MIB, rel=0.1)


def test_undeclared_host_ram_counts_against_the_ram_budget(create_pool, event_log):
    pool = create_pool(workers=2, budget={"cuda:0": "24GiB", "ram": BUDGET_BYTES})
    for name in "ab":
        pool.add(name, load=load_model, wake=len, park=len, memory="1GiB")
    for name in "aba":
        pool.submit(name, len).result()
        assert count_loaded_workers(pool) == 1
    assert pool.status().limits["ram"][0] == pytest.approx(MODEL_BYTES, rel=0.1)


def test_large_result_and_argument_do_not_recycle_the_worker(pool):
    pool.add("a", load=list, memory=MIB)
    pid = pool.submit("a", lambda _: os.getpid()).result()
    pool.submit("a", lambda _, data: data * 2, bytes(40 * MIB)).result()
    assert pool.submit("a", lambda _: os.getpid()).result() == pid
    assert pool.status().devices[0].used_bytes == MIB


def test_worker_is_recycled_when_jobs_leak_more_than_the_model_size(pool, caplog):
    pool.add("a", load=list, memory=100 * MIB)
    pids = list(pool.map("a", leak_memory, [40 * MIB] * 4))
    assert pids[0] == pids[1] == pids[2] != pids[3]
    wait_until(lambda: not is_process_running(pids[0]))
    assert "max_memory_growth" in caplog.text
    assert pool.status().devices[0].used_bytes == 100 * MIB


def test_first_job_that_always_allocates_recycles_only_one_worker(pool):
    def fill_cache(model):
        model[:] = model or [b"x" * 80 * MIB]
        return os.getpid()

    pool.add("a", load=list, memory=MIB)
    pids = [pool.submit("a", fill_cache).result() for _ in range(4)]
    assert pids[0] != pids[1] == pids[2] == pids[3]


def test_worker_that_keeps_an_unloaded_model_is_recycled(pool):
    pool.add("a", load=lambda: leak_memory(None, MODEL_BYTES))
    pid = pool.submit("a", int).result()
    pool.unload("a")
    assert not is_process_running(pid)


def test_max_tasks_per_child_counts_failed_jobs_and_applies_to_services(create_pool, event_log):
    pool = create_pool("a", max_tasks_per_child=2)
    jobs = [pool.submit("a", job) for job in (event_log.run_job, lambda _: 1 / 0, event_log.run_job)]
    assert isinstance(jobs[1].exception(), ZeroDivisionError)
    assert jobs[0].result() != jobs[2].result()
    assert event_log.get_pid("unload", "a") == jobs[0].result()
    pool.add("service", load=os.getpid, service=True)
    pids = [pool.submit("service", int).result() for _ in range(3)]
    assert pids[0] == pids[1] != pids[2]
    assert len(pool.status().workers) == 2
