import asyncio
import concurrent.futures
import contextvars
import gc
import itertools
import signal
import subprocess
import sys
import threading
import weakref

import httpx
import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse

import hotseat
from hotseat.pool.job_queue import JobQueue
from tests.support.gateway import wait_until
from tests.support.pools import TIMEOUT_S, is_idle, run_in_background, wait_until_queued


def test_job_gets_the_model_its_arguments_and_the_submitter_context(pool):
    variable = contextvars.ContextVar("variable")
    variable.set("value")
    assert pool.submit("a", lambda model, x: (model, x, variable.get()), 1).result(TIMEOUT_S) == ("A", 1, "value")
    assert list(pool.map("b", lambda model, x, y: model * (x + y), [1, 2], [0, 1])) == ["B", "BBB"]
    assert is_idle(pool)


def test_errors_reach_the_future(pool):
    assert isinstance(pool.submit("a", int).exception(TIMEOUT_S), ValueError)
    assert isinstance(pool.submit("unknown", str).exception(TIMEOUT_S), hotseat.UnknownModel)
    assert isinstance(pool.submit("a", str, prepare=lambda: 1 / 0).exception(TIMEOUT_S), ZeroDivisionError)
    assert "stream" in str(pool.submit("a", lambda model: (x for x in model)).exception(TIMEOUT_S))
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(pool.run("a", lambda _: next(iter(()))))
    assert is_idle(pool)


def test_queued_jobs_use_no_threads_and_can_be_cancelled(pool, log):
    lease = pool.use("a").acquire()
    thread_count = threading.active_count()
    jobs = [pool.submit("b", str) for _ in range(500)]
    assert threading.active_count() < thread_count + 5
    assert all(job.cancel() for job in jobs)
    assert not concurrent.futures.wait(jobs, TIMEOUT_S).not_done
    assert isinstance(pool.submit("b", str, timeout=0.01).exception(TIMEOUT_S), TimeoutError)
    lease.release()
    assert is_idle(pool)
    assert log == ["load a"]


def test_job_submitted_inside_a_lease_runs_after_it(pool):
    with pool.use("a"):
        jobs = [pool.submit(name, str) for name in "ab"]
        with pytest.raises(TimeoutError):
            jobs[1].result(0.05)
    assert [job.result(TIMEOUT_S) for job in jobs] == ["A", "B"]


def test_detached_job_causes_no_deadlock(pool):
    job_submitted = threading.Event()

    def use_nested():
        with pool.use("small"):
            job_submitted.wait(TIMEOUT_S)
            with pool.use("a") as model:
                return model

    with pool.use("a"):
        nested_use = run_in_background(use_nested)
        wait_until(lambda: len(pool.status().leases) == 2)
        job = pool.submit("small", str)
        job_submitted.set()
        wait_until(lambda: nested_use.done() or pool.status().waiting == 2)
    assert (nested_use.result(TIMEOUT_S), job.result(TIMEOUT_S)) == ("A", "SMALL")


def test_holder_that_waits_for_a_job_it_blocks_gets_deadlock(pool):
    with pool.use("a"), pytest.raises(hotseat.Deadlock):
        pool.submit("b", str).result()


def test_job_runs_inside_the_submitter_exclusive_reservation(pool):
    with pool.reserve(exclusive=True):
        assert not concurrent.futures.wait([pool.submit("a", str)], TIMEOUT_S).not_done


def test_jobs_submitted_inside_a_lease_obey_max_running():
    with hotseat.Pool(budget=10, device="cpu", max_running=2) as pool:
        pool.add("a", load=str, memory=1, slots=None)
        with pool.use("a"):
            jobs = [pool.submit("a", lambda _: len(pool.status().leases)) for _ in range(20)]
            assert {job.result() for job in concurrent.futures.wait(jobs, TIMEOUT_S).done} == {2}


def test_job_can_wait_for_a_nested_job_under_max_running():
    with hotseat.Pool(budget=10, device="cpu", max_running=1) as pool:
        pool.add("a", load=lambda: "A", memory=1, slots=None)
        assert pool.submit("a", lambda _: pool.submit("a", str).result()).result(TIMEOUT_S) == "A"


def test_run_reenters_the_task_lease_and_job_reenters_its_own(pool):
    def reenter_lease(_):
        with pool.use("a", timeout=0) as model:
            return model

    async def main():
        async with pool.use("a"):
            return await pool.run("a", reenter_lease)

    assert asyncio.run(main()) == "A"


def test_cancelled_run_keeps_its_lease_until_the_function_returns(pool):
    started, proceed = threading.Event(), threading.Event()

    async def main():
        task = asyncio.create_task(pool.run("a", lambda _: (started.set(), proceed.wait(TIMEOUT_S))))
        await asyncio.to_thread(started.wait)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert len(pool.status().leases) == 1
    proceed.set()
    wait_until(lambda: is_idle(pool))


def test_stream_runs_on_one_thread_and_only_on_demand(pool):
    thread_ids, final_lease_counts = [], []

    def generate_items(model):
        try:
            for step in itertools.count():
                thread_ids.append(threading.get_ident())
                yield model, step
        finally:
            final_lease_counts.append(len(pool.status().leases))

    async def main():
        async for _, step in pool.stream("a", generate_items):
            if step == 2:
                break
        await asyncio.to_thread(wait_until, lambda: is_idle(pool))

    asyncio.run(main())
    assert (len(thread_ids), len(set(thread_ids)), final_lease_counts) == (3, 1, [1])


def test_abandoned_stream_releases_its_lease(pool):
    async def main():
        async for _ in pool.stream("a", itertools.repeat):
            break
        with pool.use("b", timeout=TIMEOUT_S):  # blocks the event loop
            pass
        open_stream = pool.stream("a", itertools.repeat)
        assert await anext(open_stream) == "A"
        pool.close(timeout=TIMEOUT_S)
        with pytest.raises(hotseat.Closed):
            await anext(open_stream)

    asyncio.run(main())


def test_stream_error_is_raised_after_its_items(pool):
    received = []

    async def main():
        async for item in pool.stream("a", lambda _: (1 / x for x in (1, 0))):
            received.append(item)

    with pytest.raises(ZeroDivisionError):
        asyncio.run(main())
    assert received == [1]


def test_200_streams_do_not_exhaust_the_web_framework_threads(pool):
    app = FastAPI()

    @app.get("/{name}")
    def stream_response(name: str):
        return StreamingResponse(pool.stream(name, lambda model: iter(model * 5)))

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as client:
            return await asyncio.gather(*(client.get(f"/{name}") for name in "ab" * 100))

    assert [response.text for response in asyncio.run(main())] == ["AAAAA", "BBBBB"] * 100


def test_max_queued_blocks_submitters(log, monkeypatch):
    blocked_jobs, wait_for_admission = [], JobQueue.wait_for_admission

    def record_blocked_job(queue, job, notify):
        blocked_jobs.append(job)
        return wait_for_admission(queue, job, notify)

    monkeypatch.setattr(JobQueue, "wait_for_admission", record_blocked_job)
    with hotseat.Pool(budget=10, device="cpu", max_queued=2) as pool:
        log.add_model(pool, "a")
        lease = pool.use("a").acquire()
        jobs = []
        submitting = run_in_background(lambda: [jobs.append(pool.submit("a", str)) for _ in range(5)])
        awaiting = run_in_background(lambda: (wait_until_queued(pool, 2), asyncio.run(pool.run("a", str)))[1])
        wait_until(lambda: len(blocked_jobs) == 2)
        assert not submitting.done() and not awaiting.done()
        assert len(jobs) == pool.status().waiting == 2
        lease.release()
        submitting.result(TIMEOUT_S)
        assert [job.result(TIMEOUT_S) for job in [*jobs, awaiting]] == ["A"] * 6


def test_progress_reaches_the_submitter_and_is_ignored_outside_a_job(pool):
    received = []
    hotseat.progress("lost")
    pool.submit("a", hotseat.progress, on_progress=received.append).result(TIMEOUT_S)
    assert received == ["A"]


def test_close_finishes_submitted_and_chained_jobs(pool):
    lease, chained_jobs = pool.use("a").acquire(), []
    pool.submit("b", str).add_done_callback(lambda _: chained_jobs.append(pool.submit("a", str)))
    closing = run_in_background(pool.close)
    lease.release()
    closing.result(TIMEOUT_S)
    assert chained_jobs[0].result(0) == "A"
    with pytest.raises(hotseat.Closed):
        pool.submit("a", str)


def test_result_is_freed_with_its_future_without_garbage_collection(pool):
    lease = pool.use("a").acquire()
    job = pool.submit("a", lambda _: threading.Event())
    lease.release()
    gc.disable()
    try:
        result = weakref.ref(job.result(TIMEOUT_S))
        del job
        wait_until(lambda: result() is None, 10)
    finally:
        gc.enable()


def test_callback_can_close_the_pool(pool):
    lease, closed = pool.use("a").acquire(), threading.Event()
    pool.submit("a", str).add_done_callback(lambda _: (pool.close(), closed.set()))
    lease.release()
    assert closed.wait(TIMEOUT_S)


@pytest.mark.parametrize("last_statement", ["pass", "del pool; gc.collect()"])
def test_exit_without_close_finishes_the_jobs(last_statement):
    script = f"""
import gc, hotseat, time
pool = hotseat.Pool(budget=1, device="cpu")
for name in "ab":
    pool.add(name, load=lambda name=name: time.sleep(0.1) or name, memory=1)
    pool.submit(name, print)
{last_statement}
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=TIMEOUT_S) == "a\nb\n"


@pytest.mark.parametrize("delay_s", [0.01, 0.02, 0.03])
def test_keyboard_interrupt_during_submissions_completes_every_future(pool, delay_s):
    jobs = []
    with pytest.raises(KeyboardInterrupt), pool:
        threading.Timer(delay_s, signal.raise_signal, [signal.SIGINT]).start()
        for name in itertools.cycle("ab"):
            jobs.append(pool.submit(name, str))
    assert all(job.done() for job in jobs)


def test_exception_in_the_pool_block_cancels_queued_jobs(pool):
    proceed = threading.Event()
    with pytest.raises(ZeroDivisionError), pool:
        running = pool.submit("a", lambda _: proceed.wait(TIMEOUT_S))
        wait_until(running.running)
        waiting = pool.submit("b", str)
        waiting.add_done_callback(lambda _: proceed.set())
        raise ZeroDivisionError
    assert (running.result(0), waiting.cancelled()) == (True, True)


def test_job_that_requests_what_its_waiter_blocks_gets_deadlock(pool):
    def use_model_b(_):
        with pool.use("b"):
            pass

    def wait_inside_lease():
        with pool.use("a"):
            pool.submit("small", use_model_b).result()

    assert isinstance(run_in_background(wait_inside_lease).exception(TIMEOUT_S), hotseat.Deadlock)


def test_waiting_for_a_job_submitted_before_the_lease_raises_deadlock(pool):
    downloaded = threading.Event()
    job = pool.submit("b", str, prepare=downloaded.wait)
    with pool.use("a"):
        downloaded.set()
        assert isinstance(job.exception(TIMEOUT_S), hotseat.Deadlock)


def test_holder_whose_wait_timed_out_causes_no_deadlock(pool):
    proceed = threading.Event()

    def use_model_b(_):
        proceed.wait()
        with pool.use("b") as model:
            return model

    with pool.use("a"):
        job = pool.submit("small", use_model_b)
        with pytest.raises(TimeoutError):
            job.result(1.1)
        proceed.set()
        wait_until_queued(pool)
    assert job.result(TIMEOUT_S) == "B"


def test_callback_can_wait_for_the_next_job(pool):
    proceed, received = threading.Event(), concurrent.futures.Future()
    first, second = pool.submit("a", lambda _: proceed.wait()), pool.submit("a", str)
    first.add_done_callback(lambda _: received.set_result(second.result()))
    proceed.set()
    assert received.result(TIMEOUT_S) == "A"
