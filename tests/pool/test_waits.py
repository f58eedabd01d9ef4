"""Waits that must not hang, hold a thread, or be mistaken for a deadlock, and results that must not outlive a lease."""

import asyncio
import concurrent.futures
import contextvars
import io
import itertools
import threading

import anyio.to_thread
import pytest

import hotseat
from tests.support.gateway import wait_until
from tests.support.pools import TIMEOUT_S, is_idle


def use_model(pool):
    with pool.use("b") as model:
        return model


async def use_model_async(pool):
    async with pool.use("b") as model:
        return model


async def acquire_model(pool):
    with await pool.use("b").acquire_async() as lease:
        return lease.model


REQUESTERS = [
    use_model_async,
    acquire_model,
    lambda pool: pool.run("b", str),
    lambda pool: asyncio.to_thread(use_model, pool),
    lambda pool: anyio.to_thread.run_sync(use_model, pool),
]


async def wait_in_task_group(coroutine):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(coroutine)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def wait_for_set(coroutine):
    [task], _ = await asyncio.wait([asyncio.create_task(coroutine)])
    task.result()


def test_requests_that_the_block_does_not_wait_for_run_after_it(pool, monkeypatch):
    monkeypatch.setattr("hotseat.lease.wait_poller.MIN_ATTACH_INTERVAL_S", 0.005)

    async def main():
        async with asyncio.TaskGroup() as group, pool.use("a"):
            tasks = [group.create_task(request(pool)) for request in REQUESTERS]
            await asyncio.wait(tasks, timeout=0.1)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.shield(tasks[0]), 0.1)
            await asyncio.wait([*tasks, group.create_task(asyncio.sleep(0.1))], return_when=asyncio.FIRST_COMPLETED)
        return [task.result() for task in tasks]

    assert asyncio.run(main()) == ["B"] * len(REQUESTERS)


@pytest.mark.parametrize("request_model", REQUESTERS)
@pytest.mark.parametrize(
    "wait", [asyncio.create_task, asyncio.gather, asyncio.shield, wait_in_task_group, wait_for_set]
)
def test_block_that_awaits_a_request_it_blocks_gets_deadlock(pool, wait, request_model):
    async def main():
        async with pool.use("a"):
            await wait(request_model(pool))

    with pytest.raises(hotseat.Deadlock):
        asyncio.run(asyncio.wait_for(main(), 10))


@pytest.mark.parametrize("is_in_task", [False, True])
def test_block_that_waits_for_a_thread_it_blocks_gets_deadlock(pool, is_in_task):
    def wait_in_block():
        with concurrent.futures.ThreadPoolExecutor() as executor, pool.use("a"):
            executor.submit(contextvars.copy_context().run, use_model, pool).result()

    async def main():
        wait_in_block()

    with pytest.raises(hotseat.Deadlock):
        asyncio.run(main()) if is_in_task else wait_in_block()


def test_block_that_runs_an_event_loop_gets_deadlock(pool):
    with pool.use("a"), pytest.raises(hotseat.Deadlock):
        asyncio.run(use_model_async(pool))


def test_jobs_with_timeouts_and_callbacks_wait_without_threads(pool):
    messages, thread_count = [], threading.active_count()
    with pool.use("a"):
        jobs = [pool.submit("a", str, timeout=TIMEOUT_S, on_wait=messages.append, on_wait_after=0) for _ in range(100)]
        wait_until(lambda: len(messages) >= 100)
        assert threading.active_count() < thread_count + 15
        assert "Timed out waiting for a" in str(wait_until_failed(pool.submit("a", str, timeout=0.01)))
        failing_job = pool.submit("a", str, on_wait=lambda _: 1 / 0, on_wait_after=0)
        assert isinstance(wait_until_failed(failing_job), ZeroDivisionError)
    assert {job.result(TIMEOUT_S) for job in jobs} == {"A"}
    assert {int(message.split()[2]) for message in messages} == set(range(1, 101))


def wait_until_failed(job):
    concurrent.futures.wait([job], TIMEOUT_S)
    return job.exception(0)


class ModelIterator:
    def __iter__(self):
        return self

    def __next__(self):
        raise StopIteration


@pytest.mark.parametrize(
    "result", [ModelIterator(), map(str, "a"), itertools.chain("a"), (1, {"tokens": (token for token in "a")})]
)
def test_lazy_result_is_rejected(pool, result):
    with pytest.raises(TypeError, match="after its lease had ended"):
        pool.submit("a", lambda _: result).result(TIMEOUT_S)


@pytest.mark.parametrize("result", [io.BytesIO(b"image"), iter([1]), range(3)])
def test_file_or_container_iterator_is_a_valid_result(pool, result):
    assert pool.submit("a", lambda _: result).result(TIMEOUT_S) is result


def test_awaited_stream_raises_before_its_first_item_and_loses_none(pool):
    pool.add("broken", load=lambda: 1 / 0, memory=1)

    async def main():
        with pytest.raises(hotseat.LoadFailed):
            await pool.stream("broken", iter)
        return [
            [item async for item in await pool.stream("a", lambda _, items: iter(items), items)] for items in ("", "xy")
        ]

    assert asyncio.run(main()) == [[], ["x", "y"]]


@pytest.mark.parametrize("name", ["a", "b"])
def test_unread_stream_is_stopped_once_it_blocks_a_request(log, monkeypatch, name):
    monkeypatch.setattr("hotseat.pool.stream.POLL_INTERVAL_S", 0.005)

    async def main():
        async with hotseat.Pool(budget=10, device="cpu", patience=0.05) as pool:
            log.add_model(pool, "a")
            log.add_model(pool, "b")
            stream = pool.stream("a", lambda _: itertools.count(), read_timeout=0.01)
            assert await anext(stream) == 0
            await asyncio.sleep(0.05)
            assert await anext(stream) == 1
            assert await pool.run(name, str, timeout=10) == name.upper()
            with pytest.raises(TimeoutError, match="read_timeout"):
                await anext(stream)
            assert is_idle(pool)

    asyncio.run(main())
