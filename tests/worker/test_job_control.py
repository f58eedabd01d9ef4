"""Cancellation, phases, and the objects of `multiprocessing` in `initargs`."""

import asyncio
import multiprocessing
import os
import threading
import time
from concurrent.futures import CancelledError, wait

import pytest

import hotseat
from tests.support.gateway import is_process_running, wait_until


@pytest.fixture(scope="module")
def pool():
    with hotseat.ProcessPool(workers=2, max_running=1, budget="1GiB", device="cpu") as pool:
        for name in "ab":
            pool.add(name, load=name.lower, memory="1MiB")
        yield pool


def run_until_cancelled(model, event_log, check):
    event_log.record_event("begin", model)
    try:
        while True:
            check()
            time.sleep(0.001)
    finally:
        event_log.record_event("end", model)


@pytest.mark.parametrize("check", [hotseat.give_way, lambda: hotseat.progress(1)], ids=["give_way", "progress"])
def test_cancelled_job_stops_and_keeps_its_worker(pool, event_log, check):
    job = pool.submit("a", run_until_cancelled, event_log, check)
    pid = wait_until(lambda: event_log.get_pid("begin", "a"))
    job.cancel()
    with pytest.raises(CancelledError):
        job.result(30)
    assert event_log.get_pid("end", "a") == pid
    assert pool.submit("a", lambda _: check() or os.getpid()).result() == pid


def test_abandoned_stream_is_cancelled_within_an_item(pool, event_log):
    def generate_items(model):
        yield 1
        yield run_until_cancelled(model, event_log, hotseat.give_way)

    async def read_until_timeout():
        async def read_items():
            return [item async for item in pool.stream("a", generate_items)]

        task = asyncio.create_task(read_items())
        await asyncio.to_thread(wait_until, lambda: event_log.get_pid("begin", "a"))
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(read_until_timeout())
    wait_until(lambda: event_log.get_pid("end", "a"))


def test_worker_that_ignores_cancellation_is_killed_and_job_is_not_retried(pool, event_log):
    job = pool.submit("a", event_log.run_job, "never", cancel_timeout=0.1, retries=1)
    pid = wait_until(lambda: event_log.get_pid("begin", "a"))
    job.cancel()
    assert wait([job], 30).done
    assert job.cancelled()
    assert not is_process_running(pid)
    assert event_log.list_names("begin") == ["a"]


def test_job_that_finishes_within_cancel_timeout_keeps_its_result_and_worker(pool, event_log):
    job = pool.submit("a", event_log.run_job, "go", cancel_timeout=1)
    pid = wait_until(lambda: event_log.get_pid("begin", "a"))
    job.cancel()
    event_log.open_gate("go")
    assert job.result() == pid
    assert pool.submit("a", lambda _: time.sleep(1.1) or hotseat.give_way() or os.getpid()).result() == pid


def test_pause_does_not_count_towards_cancel_timeout(pool, event_log):
    job = pool.submit("a", run_until_cancelled, event_log, hotseat.give_way, cancel_timeout=0.5)
    pid = wait_until(lambda: event_log.get_pid("begin", "a"))
    with pool.reserve(exclusive=True, priority=1):
        assert job.cancel()
        time.sleep(0.7)
    assert pool.submit("a", lambda _: os.getpid()).result() == pid == event_log.get_pid("end", "a")


def test_job_that_releases_its_run_slot_keeps_its_model(pool, event_log):
    def run_then_upload(model):
        event_log.run_job(model, "computed")
        hotseat.release_run_slot()
        event_log.wait_for_gate("uploaded")
        return model

    first_job = pool.submit("a", run_then_upload)
    wait_until(lambda: event_log.get_pid("begin", "a"))
    same_model_job, other_model_job = pool.submit("a", str), pool.submit("b", str)
    assert not wait([other_model_job], 0.1).done
    event_log.open_gate("computed")
    assert other_model_job.result(30) == "b"
    assert not (first_job.done() or same_model_job.done())
    event_log.open_gate("uploaded")
    assert first_job.result() == same_model_job.result() == "a"


def store_shared_objects(objects):
    global shared_objects
    shared_objects = objects


def use_shared_objects(_):
    is_locked = not shared_objects["lock"].acquire(block=False)
    shared_objects["semaphore"].release()
    shared_objects["event"].set()
    with shared_objects["counter"].get_lock():
        shared_objects["counter"].value += 1
    shared_objects["raw"].value += 1
    shared_objects["queue"].put(os.getpid())
    return is_locked


def is_initial_lock(_, lock):
    return lock is shared_objects["lock"]


def test_objects_in_initargs_are_shared_with_every_worker(create_pool):
    context = multiprocessing.get_context("spawn")
    objects = {
        "lock": context.Lock(),
        "semaphore": context.Semaphore(0),
        "event": context.Event(),
        "counter": context.Value("i"),
        "raw": context.RawValue("i"),
        "queue": context.SimpleQueue(),
    }
    pool = create_pool("a", initializer=store_shared_objects, initargs=(objects,), max_tasks_per_child=2)
    with objects["lock"]:
        assert [pool.submit("a", use_shared_objects).result() for _ in range(3)] == [True] * 3
    assert (objects["counter"].value, objects["raw"].value, objects["event"].is_set()) == (3, 3, True)
    assert [objects["semaphore"].acquire(block=False) for _ in range(4)] == [True, True, True, False]
    assert len({objects["queue"].get() for _ in range(3)}) == 2
    assert pool.submit("a", is_initial_lock, objects["lock"]).result()


def test_thread_lock_in_initargs_is_rejected_with_remedy():
    with pytest.raises(hotseat.Error, match=r"multiprocessing\.get_context"):
        hotseat.ProcessPool(initializer=id, initargs=(threading.Lock(),))
