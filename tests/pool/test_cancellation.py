"""Cancelling running jobs, releasing the run slot early, and preloading and unloading."""

import asyncio
import concurrent.futures
import threading
import time

import pytest

import hotseat
from tests.support.gateway import wait_until
from tests.support.pools import TIMEOUT_S, is_idle, run_in_background


def run_steps(_, started, check=hotseat.give_way):
    started.set()
    while True:
        try:
            check()
        except Exception:
            pytest.fail("`except Exception` caught the cancellation")
        time.sleep(0.001)


@pytest.mark.parametrize("check", [hotseat.give_way, lambda: hotseat.progress(1)])
def test_running_job_stops_at_its_next_check(pool, check):
    started = threading.Event()
    job = pool.submit("a", run_steps, started, check)
    started.wait()
    job.cancel()
    assert concurrent.futures.wait([job], TIMEOUT_S).done == {job}
    assert job.cancelled() and is_idle(pool)
    with pytest.raises(concurrent.futures.CancelledError):
        job.result()


def test_job_that_returns_despite_its_cancellation_keeps_its_result(pool):
    started, proceed = threading.Event(), threading.Event()
    job = pool.submit("a", lambda model: (started.set(), proceed.wait(), model)[-1])
    started.wait()
    assert not job.cancel()
    proceed.set()
    assert job.result(TIMEOUT_S) == "A"


@pytest.mark.parametrize("is_stream", [False, True])
def test_cancelled_task_stops_its_running_job(pool, is_stream):
    started = threading.Event()

    def generate_items(model):
        yield 1
        run_steps(model, started)

    async def consume():
        if is_stream:
            return [item async for item in pool.stream("a", generate_items)]
        return await pool.run("a", run_steps, started)

    async def main():
        task = asyncio.create_task(consume())
        await asyncio.to_thread(started.wait)
        task.cancel()
        assert await pool.run("b", str) == "B"

    asyncio.run(main())


def test_paused_job_is_cancelled_at_once_and_cleans_up_after_it_resumes(pool, log):
    def run_and_clean_up(model):
        try:
            run_steps(model, started)
        finally:
            log.append("cleanup")

    started = threading.Event()
    job = pool.submit("a", run_and_clean_up, exclusive=True)
    started.wait()
    with pool.reserve(exclusive=True, priority=1):
        assert job.cancel() and concurrent.futures.wait([job], 0).done
        assert "cleanup" not in log
    wait_until(lambda: is_idle(pool))
    assert "cleanup" in log


@pytest.mark.parametrize(("max_running", "is_exclusive"), [(1, False), (None, True)])
def test_next_job_runs_once_the_run_slot_is_released(log, max_running, is_exclusive):
    with hotseat.Pool(budget=12, device="cpu", max_running=max_running) as pool:
        log.add_model(pool, "a")
        log.add_model(pool, "b")
        lease = pool.use("a", exclusive=is_exclusive).acquire()
        same_model, other_model = pool.submit("a", str), pool.submit("b", str, exclusive=is_exclusive)
        wait_until(lambda: pool.status().waiting == 2)
        with lease:
            assert not other_model.done()
            hotseat.release_run_slot()
            assert other_model.result(TIMEOUT_S) == "B"
            assert lease.model == "A" and not same_model.done()


def test_preload_and_unload_keep_the_model_registered(pool, log):
    pool.preload("a")
    assert log == ["load a"] and is_idle(pool)
    with pool.use("a").acquire():
        run_in_background(pool.preload, "a").result(TIMEOUT_S)  # it needs no slot
        with pytest.raises(hotseat.Deadlock):
            pool.unload("a")
    pool.unload("a")
    pool.unload("a")
    assert log == ["load a", "unload a"]
    pool.preload("a", wait=False)
    wait_until(lambda: pool.status().models["a"].state == "ready" and is_idle(pool))


def test_preload_and_unload_raise_the_errors_of_a_request(pool):
    pool.add("broken", load=lambda: 1 / 0, memory=1)
    with pytest.raises(hotseat.LoadFailed):
        pool.preload("broken")
    for method in (pool.preload, pool.unload):
        with pytest.raises(hotseat.UnknownModel):
            method("missing")
    lease = pool.use("a").acquire()
    with pytest.raises(TimeoutError):
        pool.preload("b", timeout=0.01)
    lease.release()
    assert is_idle(pool)
