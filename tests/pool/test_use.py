import asyncio
import contextvars
import gc
import signal
import threading
import weakref

import pytest

import hotseat
from tests.support.gateway import wait_until
from tests.support.pools import TIMEOUT_S, LeaseHolderThread, is_idle, run_in_background, wait_until_queued


def use_once(pool, *names, **options):
    with pool.use(*names, **options) as model:
        return model


def test_model_is_loaded_once_and_evicted_for_another(pool, log):
    assert [use_once(pool, name) for name in "aab"] == ["A", "A", "B"]
    assert log == ["load a", "unload a", "load b"]
    models = pool.status().models
    assert (models["a"].state, models["b"].state, models["b"].loads) == ("unloaded", "ready", 1)
    assert "6 B of 10 B" in str(pool.status())


def test_several_models_are_granted_atomically(pool, log):
    assert use_once(pool, "small", "a") == ("SMALL", "A")
    with pytest.raises(hotseat.ModelTooLarge):
        use_once(pool, "a", "b")
    assert "load b" not in log


def test_timeout_names_the_block_reason_and_dequeues_the_request(pool, log):
    lease = pool.use("a").acquire()
    with pytest.raises(TimeoutError, match=r"Timed out waiting for b after 0\.05 s: .*\ba\b"):
        use_once(pool, "b", timeout=0.05)
    lease.release()
    assert is_idle(pool)
    assert use_once(pool, "a", timeout=0) == "A"
    assert log == ["load a"]


def test_keyboard_interrupt_dequeues_the_request(pool):
    holder = LeaseHolderThread(pool.use("a")).wait_until_granted()
    run_in_background(
        lambda: (wait_until_queued(pool), signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))
    )
    with pytest.raises(KeyboardInterrupt):
        use_once(pool, "b")
    holder.stop()
    assert is_idle(pool)


def test_cancelled_task_releases_its_request_or_lease(pool):
    async def hold_lease(name):
        async with pool.use(name):
            await asyncio.sleep(TIMEOUT_S)

    async def main():
        tasks = [asyncio.create_task(hold_lease(name)) for name in "ab"]
        await asyncio.to_thread(wait_until, lambda: pool.status().leases and pool.status().waiting)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(main())
    assert is_idle(pool)


def test_load_blocks_neither_the_event_loop_nor_another_model(pool):
    loading, proceed = threading.Event(), threading.Event()
    pool.add("slow", load=lambda: (loading.set(), proceed.wait(TIMEOUT_S))[1], memory=6)

    async def use_model(name):
        async with pool.use(name) as model:
            return model

    async def main():
        slow = asyncio.create_task(use_model("slow"))
        await asyncio.to_thread(loading.wait)
        assert await use_model("small") == "SMALL"
        proceed.set()
        return await slow

    assert asyncio.run(main()) is True


def test_owner_reenters_its_lease_while_others_wait(pool):
    with pool.use("a"):
        others = [run_in_background(use_once, pool, name) for name in "ab"]
        wait_until_queued(pool, 2)
        assert use_once(pool, "a", timeout=0) == "A"
        pool.use("a", timeout=0).acquire().release()
    assert [other.result(TIMEOUT_S) for other in others] == ["A", "B"]


def test_nested_request_blocked_by_own_lease_raises_deadlock(pool):
    with pool.use("a"), pytest.raises(hotseat.Deadlock, match=r"\ba\b.*\bb\b|\bb\b.*\ba\b"):
        use_once(pool, "b")


def test_circular_wait_raises_deadlock_in_one_holder(pool):
    barrier = threading.Barrier(2)

    def use_nested(first, second):
        with pool.use(first):
            barrier.wait(TIMEOUT_S)
            use_once(pool, second)

    futures = [run_in_background(use_nested, "a", "small"), run_in_background(use_nested, "small", "a")]
    assert {type(future.exception(TIMEOUT_S)) for future in futures} == {hotseat.Deadlock, type(None)}


def test_copied_context_does_not_share_the_slot(pool):
    with pool.use("a"):
        other = run_in_background(contextvars.copy_context().run, use_once, pool, "a")
        wait_until_queued(pool)
    assert other.result(TIMEOUT_S) == "A"


def test_block_that_awaits_its_own_thread_raises_deadlock(pool):
    async def main():
        async with pool.use("a"):
            await asyncio.to_thread(use_once, pool, "b")

    with pytest.raises(hotseat.Deadlock):
        asyncio.run(main())


def test_context_that_outlives_its_block_holds_no_lease(pool):
    with pool.use("a"):
        stale_context = contextvars.copy_context()
    with pool.use("a"), pytest.raises(TimeoutError):
        stale_context.run(use_once, pool, "a", timeout=0.01)


def test_acquired_lease_belongs_to_no_thread(pool):
    lease = pool.use("a").acquire()
    with pytest.raises(TimeoutError):
        use_once(pool, "a", timeout=0.01)
    assert run_in_background(lambda: lease.model).result(TIMEOUT_S) == "A"
    run_in_background(lease.release).result(TIMEOUT_S)
    assert is_idle(pool)
    with pytest.raises(hotseat.Error, match="has ended"):
        assert lease.model


def test_generator_can_resume_in_other_threads_and_contexts(pool):
    def generate_items():
        with pool.use("a") as model:
            yield model
            yield model

    generator = generate_items()
    assert [run_in_background(next, generator, None).result(TIMEOUT_S) for _ in range(3)] == ["A", "A", None]
    assert is_idle(pool)


def test_failed_load_reaches_every_waiter_and_frees_the_partial_model(pool):
    proceed, weak_references = threading.Event(), []

    def load():
        partial_model = threading.Event()
        weak_references.append(weakref.ref(partial_model))
        proceed.wait(TIMEOUT_S)
        raise OSError("no such checkpoint")

    pool.add("broken", load=load, memory=10)
    waiters = [run_in_background(use_once, pool, "broken") for _ in range(3)]
    wait_until_queued(pool, 3)
    proceed.set()
    for waiter in waiters:
        error = waiter.exception(TIMEOUT_S)
        assert isinstance(error, hotseat.LoadFailed)
        assert isinstance(error.__cause__, OSError)
    assert [reference() for reference in weak_references] == [None]
    assert use_once(pool, "a") == "A"


def test_out_of_memory_load_is_retried_after_an_eviction(pool, log):
    def load():
        if "unload a" not in log:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")
        return "BIG"

    pool.add("big", load=load, memory=3)
    use_once(pool, "a")
    assert use_once(pool, "big") == "BIG"


def test_model_with_offload_hooks_loads_once_and_is_offloaded_on_close(log):
    def create_hook(name):
        return lambda *_: log.append(name) or "V"

    with hotseat.Pool(budget=10, device="cpu") as pool:
        pool.add("video", load=create_hook("load"), wake=create_hook("wake"), park=create_hook("park"), memory=8, ram=1)
        pool.add("other", load=str, memory=8)
        assert [use_once(pool, name) for name in ("video", "other", "video")] == ["V", "", "V"]
    assert log == ["load", "wake", "park", "wake", "park"]


def test_model_without_a_size_loads_alone_once_and_is_measured(log):
    with hotseat.Pool(budget="1GiB", device="cpu") as pool:
        log.add_model(pool, "a")
        pool.add("x", load=lambda: b"x" * (64 << 20))
        for name in "axax":
            use_once(pool, name)
        assert log == ["load a", "unload a", "load a"]
        assert pool.status().models["x"].size_bytes == pytest.approx(64 << 20, rel=0.25)


def test_models_without_a_size_can_be_used_together():
    with hotseat.Pool(device="cpu") as pool:
        for name in "xyz":
            pool.add(name, load=name.upper)
        with pool.use("x", "y") as pair:
            assert (*pair, use_once(pool, "z")) == ("X", "Y", "Z")


def test_remove_and_close_wait_for_leases(pool, log):
    for name, unload in (("a", lambda: pool.remove("a")), ("b", pool.close)):
        holder = LeaseHolderThread(pool.use(name)).wait_until_granted()
        future = run_in_background(unload)
        wait_until(lambda name=name: future.done() or pool.status().seats[0].state == "draining")  # noqa: B023
        assert not future.done()
        holder.stop()
        future.result(TIMEOUT_S)
        assert log[-1] == f"unload {name}"
    with pytest.raises(hotseat.Closed):
        use_once(pool, "small")


def test_removed_name_is_unknown_until_it_is_added_again(pool):
    use_once(pool, "a")
    pool.remove("a")
    with pytest.raises(hotseat.UnknownModel):
        use_once(pool, "a")
    pool.add("a", load=lambda: "new", memory=1)
    assert use_once(pool, "a") == "new"


def test_remove_and_close_raise_deadlock_inside_a_lease(pool):
    with pool.use("a"):
        for unload in (lambda: pool.remove("a"), pool.close):
            with pytest.raises(hotseat.Deadlock, match="Release that first"):
                unload()


def test_close_timeout_names_the_blocking_lease(pool):
    lease = pool.use("a", label="Forgotten").acquire()
    with pytest.raises(TimeoutError, match="Forgotten"):
        pool.close(timeout=0.01)
    lease.release()


@pytest.mark.parametrize(
    ("invalid_call", "error_class", "message"),
    [
        (lambda pool: pool.add("a", load=str), ValueError, "already"),
        (lambda pool: pool.add("x"), TypeError, "either"),
        (lambda pool: pool.add("x", object()), TypeError, "cannot offload"),
        (lambda pool: pool.add("x", load="path"), TypeError, "plain function"),
        (lambda pool: pool.add("x", load=str, park=str), TypeError, "together"),
        (lambda pool: pool.add("x", load=str, memory="lots"), ValueError, "not a size"),
        (lambda pool: pool.add("x", load=str, slots=0), ValueError, "slots"),
        (lambda pool: pool.add("x", load=str, device="cuda:7"), ValueError, "no device"),
        (lambda pool: pool.use(["a", "b"]), TypeError, "names"),
        (lambda pool: pool.use("a", priority="high"), TypeError, "integer"),
        (lambda pool: pool.use("a", timeout=float("nan")), ValueError, "timeout"),
        (lambda pool: pool.use("a", on_wait="hello"), TypeError, "on_wait= must be a function"),
        (lambda pool: pool.reserve(), ValueError, "nothing to reserve"),
        (lambda pool: pool.submit("a", str, seed=1), TypeError, "functools.partial"),
        (lambda pool: use_once(pool, "smal"), hotseat.UnknownModel, "small"),
        (lambda pool: pool.remove("x"), hotseat.UnknownModel, "no model"),
    ],
)
def test_invalid_argument_raises_and_leaves_the_pool_usable(pool, invalid_call, error_class, message):
    with pytest.raises(error_class, match=message):
        invalid_call(pool)
    assert use_once(pool, "a") == "A"


def test_none_for_priority_or_exclusive_means_the_default(pool):
    pool.add("plain", load=lambda: "P", memory=1, priority=None, exclusive=None)
    with pool.use("plain", priority=None, exclusive=None) as model:
        assert model == "P"


def test_lease_exposes_only_its_documented_members(pool):
    with pool.reserve(exclusive=True) as lease:
        members = {name for name in dir(lease) if not name.startswith("_")}
    assert members == {"model", "devices", "release", "give_way", "give_way_async", "release_run_slot"}


def test_unreferenced_pool_is_garbage_collected():
    pool = hotseat.Pool(device="cpu")
    pool.add("a", load=threading.Event)
    model_reference = weakref.ref(use_once(pool, "a"))
    del pool
    wait_until(lambda: (gc.collect(), model_reference())[1] is None)
