import asyncio
import contextvars
import threading

import pytest

import hotseat
from tests.support.gateway import wait_until
from tests.support.pools import TIMEOUT_S, LeaseHolderThread, is_idle, run_in_background, wait_until_queued


def reserve_exclusive(pool, label="", priority=0, **options):
    return pool.reserve(exclusive=True, label=label, priority=priority, **options)


def list_paused_leases(pool):
    return [lease.name for lease in pool.status().leases if lease.paused]


def test_holder_pauses_for_higher_priority_and_gets_messages(pool):
    messages = []
    holder = LeaseHolderThread(
        reserve_exclusive(pool, "Generation", on_pause=messages.append, on_resume=messages.append)
    ).wait_until_granted()
    with reserve_exclusive(pool, "Upscaler", 1):
        assert list_paused_leases(pool) == ["Generation"]
        step_count = holder.step_count
        wait_until(lambda: messages)
        assert holder.step_count == step_count
    holder.wait_for_progress()
    holder.stop()
    assert (holder.pause_count, messages) == (1, ["Suspended while Upscaler runs", "Resumed after Upscaler"])


def test_no_preemption_by_equal_priority_or_outside_a_lease(pool):
    assert hotseat.give_way() is False
    holder = LeaseHolderThread(reserve_exclusive(pool)).wait_until_granted()
    equal = LeaseHolderThread(reserve_exclusive(pool))
    wait_until_queued(pool)
    holder.wait_for_progress()
    holder.stop()
    equal.wait_until_granted().stop()
    assert holder.pause_count == 0


def test_on_wait_reports_queue_position_and_blocking_lease(pool):
    messages = []
    holder = LeaseHolderThread(reserve_exclusive(pool, "Generation")).wait_until_granted()
    waiter = LeaseHolderThread(reserve_exclusive(pool, on_wait=messages.append, on_wait_after=0.01))
    wait_until(lambda: messages)
    holder.stop()
    waiter.stop()
    assert messages[0].startswith("Waiting, number 1 in the queue") and "Generation" in messages[0]


def test_offload_hook_ends_before_the_yield_and_hooks_run_on_the_holder_thread(pool, log):
    thread_ids = []

    def create_hook(name):
        return lambda: (log.append(name), thread_ids.append(threading.get_ident()))

    def run_training():
        with pool.reserve(memory=8, park=create_hook("park"), wake=create_hook("wake")):
            wait_until(hotseat.give_way)
            return threading.get_ident()

    training = run_in_background(run_training)
    wait_until(lambda: pool.status().leases)
    assert pool.submit("a", str, priority=1).result(TIMEOUT_S) == "A"
    assert thread_ids[:1] * 2 == [training.result(TIMEOUT_S)] * 2 == thread_ids
    assert log == ["park", "load a", "unload a", "wake"]


def test_no_preemption_if_it_would_not_unblock_the_request(pool):
    holder = LeaseHolderThread(pool.reserve(memory=8, exclusive=True)).wait_until_granted()
    urgent = pool.submit("a", str, priority=1)
    holder.wait_for_progress()
    holder.stop()
    assert (holder.pause_count, urgent.result(TIMEOUT_S)) == (0, "A")


def test_nested_pauses_resume_before_a_new_request_of_equal_priority(pool):
    low = LeaseHolderThread(reserve_exclusive(pool, "low")).wait_until_granted()
    middle = LeaseHolderThread(reserve_exclusive(pool, "middle", 1)).wait_until_granted()
    high = LeaseHolderThread(reserve_exclusive(pool, "high", 2)).wait_until_granted()
    newcomer = LeaseHolderThread(reserve_exclusive(pool, "newcomer"))
    assert sorted(list_paused_leases(pool)) == ["low", "middle"]
    wait_until(lambda: "newcomer" in [request.name for request in pool.status().queue])
    high.stop()
    assert list_paused_leases(pool) == ["low"]
    middle.stop()
    low.wait_for_progress()
    assert not newcomer.granted.is_set()
    low.stop()
    newcomer.wait_until_granted().stop()


def test_repeated_preemption_does_not_starve_a_holder():
    with hotseat.Pool(budget=10, device="cpu", patience=0.2) as pool:
        holder = LeaseHolderThread(reserve_exclusive(pool)).wait_until_granted()
        short = LeaseHolderThread(reserve_exclusive(pool, priority=1)).wait_until_granted()
        step_count = holder.step_count
        for _ in range(100):
            successor = LeaseHolderThread(reserve_exclusive(pool, priority=1))
            wait_until(lambda: any(request.priority for request in pool.status().queue))
            short.wait_for_progress()
            short.stop()
            short = successor.wait_until_granted()
            if holder.step_count > step_count:
                break
        assert holder.step_count > step_count
        short.stop()
        holder.stop()


def test_job_yields_and_nested_leases_pause_together(pool):
    def run_job(_):
        with reserve_exclusive(pool, "outer"), pool.use("small"):
            started.set()
            return wait_until(hotseat.give_way)

    started = threading.Event()
    job = pool.submit("a", run_job)
    assert started.wait(TIMEOUT_S)
    with reserve_exclusive(pool, priority=1):
        assert sorted(list_paused_leases(pool)) == ["a", "outer", "small"]
    assert job.result(TIMEOUT_S) is True


def test_task_yields_without_blocking_the_event_loop(pool):
    order = []

    async def record_message(message):
        order.append(message)

    async def run_tool():
        async with reserve_exclusive(pool, "Tool", 1):
            await asyncio.sleep(0)
            order.append("tool")

    async def main():
        task = asyncio.create_task(run_tool())
        async with reserve_exclusive(pool, on_pause=record_message, on_resume=record_message):
            while not await hotseat.give_way_async():
                await asyncio.sleep(0)
        await task

    asyncio.run(main())
    assert order == ["Suspended while Tool runs", "tool", "Resumed after Tool"]


def test_acquired_lease_pauses_once_for_several_threads(pool, log):
    lease = pool.reserve(memory=8, park=lambda: log.append("park"), wake=lambda: log.append("wake")).acquire()
    tool = LeaseHolderThread(pool.reserve(memory=8, priority=1))
    wait_until_queued(pool)
    yields = [run_in_background(lease.give_way) for _ in range(3)]
    tool.wait_until_granted()
    yields.append(run_in_background(lease.give_way))
    tool.wait_for_progress()
    assert not any(future.done() for future in yields)
    tool.stop()
    assert all(future.result(TIMEOUT_S) for future in yields)
    lease.release()
    assert log == ["park", "wake"]


def test_release_during_requested_preemption_grants_the_preemptor(pool):
    holder = LeaseHolderThread(reserve_exclusive(pool), can_yield=False).wait_until_granted()
    tool = LeaseHolderThread(reserve_exclusive(pool, priority=1))
    wait_until_queued(pool)
    holder.stop()
    tool.wait_until_granted().stop()
    assert is_idle(pool)


def test_lease_released_while_paused_is_not_resumed(pool):
    messages = []
    lease = reserve_exclusive(pool, on_resume=messages.append).acquire()
    yielding = run_in_background(wait_until, lease.give_way)
    with reserve_exclusive(pool, "Tool", 1):
        run_in_background(lease.release).result(TIMEOUT_S)
        yielding.result(TIMEOUT_S)
        assert [lease.name for lease in pool.status().leases] == ["Tool"]
    assert is_idle(pool) and not messages


def test_cancelled_preemptor_withdraws_the_preemption(pool):
    lease = reserve_exclusive(pool).acquire()
    with pytest.raises(TimeoutError):
        reserve_exclusive(pool, priority=1, timeout=0.01).acquire()
    assert lease.give_way() is False
    lease.release()


def test_holder_reenters_while_preemption_is_requested(pool):
    with reserve_exclusive(pool, "outer"):
        preemptor = LeaseHolderThread(reserve_exclusive(pool, priority=1))
        wait_until_queued(pool)
        with reserve_exclusive(pool, "inner", timeout=0):
            pass
        assert not preemptor.granted.is_set()
    preemptor.wait_until_granted().stop()


def test_equal_labels_do_not_share_a_lease(pool):
    with reserve_exclusive(pool, "Tool"), pytest.raises(TimeoutError):
        run_in_background(reserve_exclusive(pool, "Tool", timeout=0.01).acquire).result(TIMEOUT_S)


def test_repeated_release_does_not_end_another_lease(pool):
    with reserve_exclusive(pool) as first:
        first.release()
        second = reserve_exclusive(pool, "second").acquire()
        first.release()
    assert [lease.name for lease in pool.status().leases] == ["second"]
    second.release()


def test_exception_in_the_preemptor_resumes_the_paused_holder(pool):
    holder = LeaseHolderThread(reserve_exclusive(pool)).wait_until_granted()
    with pytest.raises(ZeroDivisionError), reserve_exclusive(pool, priority=1):
        raise ZeroDivisionError
    holder.wait_for_progress()
    holder.stop()


def test_failing_offload_hook_does_not_yield_the_lease(pool):
    with pool.reserve(memory=8, park=lambda: 1 / 0, wake=list):
        tool = LeaseHolderThread(pool.reserve(memory=8, priority=1))
        with pytest.raises(ZeroDivisionError):
            wait_until(hotseat.give_way)
        assert not tool.granted.is_set()
    tool.wait_until_granted().stop()


def test_exclusive_leases_never_overlap_and_are_granted_in_order(pool):
    grant_order, overlap_lock = [], threading.Lock()

    def run_session(index):
        with reserve_exclusive(pool):
            assert overlap_lock.acquire(blocking=False)
            grant_order.append(index)
            overlap_lock.release()

    with reserve_exclusive(pool):
        sessions = []
        for index in range(8):
            sessions.append(run_in_background(run_session, index))
            wait_until_queued(pool, index + 1)
    assert [future.result(TIMEOUT_S) for future in sessions] == [None] * 8
    assert grant_order == list(range(8))


def test_one_pause_yields_the_leases_of_a_block_and_of_its_thread(pool):
    def yield_once():
        with pool.reserve(exclusive=True):
            is_nested.set()
            wait_until(hotseat.give_way)
            return is_served.is_set()

    def preempt():
        is_nested.wait()
        with pool.reserve(exclusive=True, priority=1):
            is_served.set()

    is_nested, is_served = threading.Event(), threading.Event()
    run_in_background(preempt)
    with pool.reserve(exclusive=True):
        assert run_in_background(contextvars.copy_context().run, yield_once).result(TIMEOUT_S)
