"""A pool under Ctrl-C and fork."""

import asyncio
import multiprocessing
import signal
import sys
import threading

import pytest

import hotseat
from hotseat.core import admission
from tests.support.gateway import wait_until
from tests.support.pools import TIMEOUT_S, is_idle

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
needs_fork = pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")


@pytest.mark.parametrize("function_name", ["submit_request", "release_request"])
def test_keyboard_interrupt_in_the_scheduler_is_deferred_and_leaks_no_lease(pool, monkeypatch, request, function_name):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    original_function, results = getattr(admission, function_name), []

    def call_with_interrupt(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        results.append(original_function(*args))
        return True

    monkeypatch.setattr(admission, function_name, call_with_interrupt)
    with pytest.raises(KeyboardInterrupt), pool.use("a"):
        pass
    assert results
    assert is_idle(pool)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with pool.use("b", timeout=TIMEOUT_S) as model:
        assert model == "B"


def interrupt_next_call():
    """Raise `KeyboardInterrupt` as the next Python function starts, as a pending SIGINT does."""

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    sys.settrace(raise_interrupt)


def interrupt_block(manager):
    with manager:
        interrupt_next_call()


async def interrupt_async_block(manager):
    with pytest.raises(KeyboardInterrupt):
        async with manager:
            interrupt_next_call()


@pytest.mark.parametrize("kind", ["use", "reserve", "lease", "async"])
def test_keyboard_interrupt_as_a_block_ends_leaks_no_lease(pool, kind):
    manager = pool.reserve(memory="all") if kind == "reserve" else pool.use("a")
    if kind == "async":
        asyncio.run(interrupt_async_block(manager))
    else:
        with pytest.raises(KeyboardInterrupt) as kept_traceback:  # as a notebook keeps it
            interrupt_block(manager.acquire() if kind == "lease" else manager)
        assert kept_traceback.traceback[-2].name == "__exit__"
    assert is_idle(pool)
    with pool.use("b") as model:
        assert model == "B"


def run_in_forked_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    try:
        child.join(TIMEOUT_S)
        assert child.exitcode == 0
    finally:
        child.kill()


@needs_fork
def test_forked_child_can_use_a_pool_that_was_idle(pool):
    def use_pool():
        assert pool.submit("b", str, timeout=TIMEOUT_S).result() == "B"

    pool.submit("a", str).result()
    wait_until(lambda: pool._job_queue.is_empty)
    run_in_forked_child(use_pool)


@needs_fork
def test_forked_child_gets_an_error_from_a_pool_that_was_busy(pool):
    def use_pool():
        for call in (job.result, pool.use("a").acquire, lambda: pool.submit("a", str), lambda: pool.unload("a")):
            with pytest.raises(hotseat.Error, match="parent process"):
                call()
        pool.close()

    started, proceed = threading.Event(), threading.Event()
    job = pool.submit("a", lambda _: (started.set(), proceed.wait()))
    started.wait()
    try:
        run_in_forked_child(use_pool)
    finally:
        proceed.set()
