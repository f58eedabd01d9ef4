"""Workers that crash, hang or are killed."""

import ctypes
import os
import random
import subprocess
import sys
import time
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

import psutil
import pytest

import hotseat
from hotseat.backends.worker import model_runner
from tests.support.gateway import is_process_running, wait_until


def cause_segfault(_):
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def get_worker_pids(pool):
    return {worker.pid for worker in pool.status().workers}


@pytest.mark.parametrize(
    ("crash_job", "message_pattern"), [(cause_segfault, "signal 11"), (lambda _: os._exit(3), "status 3")]
)
def test_crash_fails_only_its_own_job(create_pool, event_log, crash_job, message_pattern):
    pool = create_pool("a b", workers=2)
    unaffected_job = pool.submit("b", event_log.run_job, "go")
    crashing_job, queued_job = pool.submit("a", crash_job), pool.submit("a", event_log.run_job)
    with pytest.raises(hotseat.WorkerLost, match=f"{message_pattern}.* while running a"):
        crashing_job.result()
    assert queued_job.result() != event_log.get_pid("begin", "b")
    event_log.open_gate("go")
    unaffected_job.result()
    assert len(get_worker_pids(pool)) == 2


def test_retries_apply_to_lost_job_but_not_to_exception(create_pool, event_log):
    pool = create_pool("a")

    def crash_then_succeed(model, crash_count):
        event_log.record_event("try", model)
        return "done" if len(event_log.list_names("try")) > crash_count else os._exit(1)

    assert pool.submit("a", crash_then_succeed, 1, retries=1).result() == "done"
    assert isinstance(pool.submit("a", crash_then_succeed, 99, retries=1).exception(), hotseat.WorkerLost)
    assert isinstance(pool.submit("a", crash_then_succeed, None, retries=5).exception(), TypeError)
    assert len(event_log.list_names("try")) == 2 + 2 + 1


def test_idle_worker_death_fails_no_job(create_pool, event_log):
    pool = create_pool("a")
    for _ in range(3):
        pid = pool.submit("a", event_log.run_job).result()
        psutil.Process(pid).kill()
    assert pool.submit("a", event_log.run_job).result() != pid


@pytest.mark.skipif(sys.platform == "win32", reason="counts descriptors")
def test_failed_futures_leak_no_file_descriptors(create_pool, event_log):
    pool = create_pool("a")
    pool.submit("a", event_log.run_job).result()
    initial_fd_count = psutil.Process().num_fds()
    failed_jobs = [pool.submit("a", lambda _: os._exit(1)) for _ in range(3)]
    assert all(isinstance(job.exception(), hotseat.WorkerLost) for job in failed_jobs)
    wait_until(lambda: psutil.Process().num_fds() <= initial_fd_count)


def test_lost_service_is_reloaded_without_a_request(create_pool, event_log):
    pool = create_pool()
    pool.add("safety", load=partial(event_log.load_model, "safety"), service=True)
    initial_pid = pool.submit("safety", event_log.run_job).result()
    psutil.Process(initial_pid).kill()
    wait_until(lambda: event_log.get_pid("load", "safety") != initial_pid)
    pool.remove("safety")
    assert len(get_worker_pids(pool)) == 1


def test_service_that_dies_while_loading_is_reloaded_without_a_request(create_pool, event_log):
    pool = create_pool()
    pool.add("safety", load=partial(event_log.load_model, "safety", "go"), service=True)
    initial_pid = wait_until(lambda: event_log.get_pid("load", "safety"))
    psutil.Process(initial_pid).kill()
    try:
        wait_until(lambda: event_log.get_pid("load", "safety") != initial_pid, 20)
    finally:
        event_log.open_gate("go")
    assert pool.submit("safety", event_log.run_job).result() == event_log.get_pid("load", "safety")


def test_service_that_always_crashes_while_loading_is_tried_three_times_per_load(create_pool, event_log):
    pool = create_pool()
    pool.add("safety", load=lambda: event_log.load_model("safety", "go") and os._exit(3), service=True)
    job = pool.submit("safety", len)
    event_log.open_gate("go")
    assert "status 3" in str(job.exception(60))
    assert event_log.list_names("load") == ["safety"] * 6  # one load for `add`, and one for the job


def test_run_timeout_kills_worker_and_its_children(create_pool, event_log):
    pool, children = create_pool("a"), []

    def spawn_child_and_report_progress(_):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        while True:
            hotseat.progress(child.pid)
            time.sleep(0.01)

    with pytest.raises(hotseat.WorkerLost, match="run_timeout=1 s"):
        pool.submit("a", spawn_child_and_report_progress, run_timeout=1, on_progress=children.append).result()
    assert not is_process_running(children[0])


def test_progress_resets_progress_timeout(create_pool):
    pool, progress_values = create_pool("a", progress_timeout=1), []

    def report_then_hang(_):
        for step in range(15):
            hotseat.progress(step)
            time.sleep(0.1)
        time.sleep(600)

    with pytest.raises(hotseat.WorkerLost, match="progress_timeout=1 s"):
        pool.submit("a", report_then_hang, on_progress=progress_values.append).result()
    assert progress_values == list(range(15))


def test_pool_survives_load_that_hangs_or_raises(create_pool, event_log):
    pool = create_pool("a", load_timeout=1)
    pool.add("hangs", load=partial(time.sleep, 600))
    pool.add("raises", load=lambda: 1 / 0)
    with pytest.raises(hotseat.WorkerLost, match="load_timeout=1 s while loading hangs"):
        pool.submit("hangs", event_log.run_job).result()
    failure = pool.submit("raises", event_log.run_job).exception()
    assert isinstance(failure, hotseat.LoadFailed)
    assert isinstance(failure.__cause__, ZeroDivisionError)
    pool.submit("a", event_log.run_job).result()


@pytest.mark.parametrize(
    ("initializer", "error_type", "message_pattern"),
    [(lambda: 1 / 0, hotseat.LoadFailed, "initializer"), (partial(os._exit, 3), hotseat.WorkerLost, "starting")],
)
def test_failed_worker_start_fails_jobs_and_is_not_retried_forever(
    create_pool, event_log, initializer, error_type, message_pattern
):
    pool = create_pool("a", initializer=initializer)
    with pytest.raises(error_type, match=message_pattern):
        pool.submit("a", event_log.run_job).result()
    wait_until(lambda: not get_worker_pids(pool))


def test_worker_with_broken_gpu_context_is_replaced(create_pool, event_log):
    def break_gpu_context(_):
        def synchronize():
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

        model_runner.synchronize_devices = synchronize

    pool = create_pool("a")
    initial_pid = pool.submit("a", event_log.run_job).result()
    with pytest.raises(hotseat.WorkerLost, match="illegal memory access"):
        pool.submit("a", break_gpu_context).result()
    assert pool.submit("a", event_log.run_job).result() != initial_pid


def test_job_fails_if_worker_dies_while_paused(create_pool, event_log):
    def run_training(model):
        event_log.record_event("begin", model)
        while True:
            hotseat.give_way()
            time.sleep(0.001)

    pool = create_pool("a")
    job = pool.submit("a", run_training)
    pid = wait_until(lambda: event_log.get_pid("begin", "a"))
    with pool.reserve(exclusive=True, priority=1):
        psutil.Process(pid).kill()
        assert isinstance(job.exception(60), hotseat.WorkerLost)


def test_random_kills_complete_every_future_and_leak_nothing():
    seed = random.randrange(1 << 32)
    print("seed", seed)
    generator, observed_pids = random.Random(seed), set()
    with hotseat.ProcessPool(workers=3, max_running=2, budget="4GiB", device="cpu") as pool:
        for number in range(8):
            hooks = {"wake": id, "park": id} if number % 2 else {}
            pool.add(str(number), load=partial(time.sleep, 0.02), memory="1.5GiB", exclusive=number == 7, **hooks)
        pool.add("service", load=str, memory="1GiB", service=True)
        names = [*map(str, range(8)), "service"]
        jobs = [
            pool.submit(generator.choice(names), lambda _, n: time.sleep(0.03) or n, number, retries=number % 2)
            for number in range(120)
        ]
        for _ in range(12):
            done_count = sum(job.done() for job in jobs)
            wait_until(lambda done_count=done_count: sum(job.done() for job in jobs) >= min(done_count + 3, len(jobs)))
            time.sleep(generator.random() / 20)
            observed_pids |= (current_pids := get_worker_pids(pool))
            with suppress(psutil.NoSuchProcess):
                psutil.Process(generator.choice(sorted(current_pids))).kill()
        assert not wait(jobs, 120).not_done
        lost_jobs = [job for job in jobs if isinstance(job.exception(), hotseat.WorkerLost)]
        assert len(lost_jobs) <= 12
        assert all(job.result() == number for number, job in enumerate(jobs) if job not in lost_jobs)
        wait_until(lambda: len(get_worker_pids(pool)) == 4)
        observed_pids |= get_worker_pids(pool)
    status = pool.status()
    assert (status.devices[0].used_bytes, status.limits["workers"][0]) == (0, 0)
    assert not (status.seats or status.leases or status.queue or status.workers)
    assert not any(map(is_process_running, observed_pids))
