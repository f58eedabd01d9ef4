"""The overhead of a `Pool` per call, compared with the standard library's nearest equivalent.

The model is resident, and the work is empty. Short rounds of hotseat and the baseline are interleaved. Each figure is
from the fastest round, which the machine's background load disturbs least.
"""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import hotseat
from benchmarks.measuring import print_header, print_row, run_interleaved

TOTAL_CALL_COUNT = 20_000  # in all rounds together
QUEUE_LENGTHS = 1_000, 10_000
QUEUE_KINDS = "equal requests", "distinct priorities", "distinct owners", "distinct models"


def time_calls_s(run_calls, call_count):
    """Return the seconds per call of one round."""
    started_at_s = time.perf_counter()
    run_calls(call_count)
    return (time.perf_counter() - started_at_s) / call_count


def compare_overhead(metric, call_count, run_calls, baseline_name, run_baseline_calls, goal=""):
    measurements = (partial(time_calls_s, function, call_count) for function in (run_calls, run_baseline_calls))
    call_s, baseline_s = map(min, run_interleaved(TOTAL_CALL_COUNT // call_count, *measurements))
    durations = f"{call_s * 1e6:.1f} µs", f"{baseline_name}: {baseline_s * 1e6:.1f} µs"
    print_row(metric, *durations, f"{call_s / baseline_s:.1f}", goal)


def use_model(pool, call_count):
    for _ in range(call_count):
        with pool.use("0"):
            pass


def acquire_semaphore(call_count):
    semaphore = threading.Semaphore()
    for _ in range(call_count):
        semaphore.acquire()
        semaphore.release()


async def enter_contexts(create_context, call_count):
    for _ in range(call_count):
        async with create_context():
            pass


async def await_calls(function, call_count):
    for _ in range(call_count):
        await function()


async def read_stream(pool, item_count):
    async for _ in pool.stream("0", lambda _: iter(range(item_count))):
        pass


def submit_sequentially(submit, call_count):
    for _ in range(call_count):
        submit().result()


def submit_batch(submit, call_count):
    for future in [submit() for _ in range(call_count)]:
        future.result()


def create_loaded_pool(model_count):
    pool = hotseat.Pool(budget=model_count, device="cpu")
    for name in map(str, range(model_count)):
        pool.add(name, load=object, memory=1)
        pool.submit(name, id).result()
    return pool


def time_queue_s(job_count, kind, options):
    """Return the CPU seconds per job to queue `job_count` jobs behind a reservation, and then run them."""
    names = list(map(str, range(job_count))) if kind == "distinct models" else ["0"] * job_count
    with hotseat.Pool(budget=1, device="cpu") as pool:
        for name in set(names):
            pool.add(name, load=object, memory=1)
        started_at_s = time.process_time()
        lease = pool.reserve(memory="all", exclusive=kind == "distinct owners").acquire()
        with lease if kind == "distinct owners" else contextlib.nullcontext():
            priorities = range(0, -job_count, -1) if kind == "distinct priorities" else [0] * job_count
            jobs = [
                pool.submit(name, id, priority=priority, **options)
                for name, priority in zip(names, priorities, strict=True)
            ]
        lease.release()
        for job in jobs:
            job.result()
        return (time.process_time() - started_at_s) / job_count


def compare_queue_lengths():
    polling_options = {"timeout": 3600, "on_wait": len, "on_wait_after": 0}
    for kind in QUEUE_KINDS:
        for suffix, options in (("", {}), (", `timeout`, `on_wait`", polling_options)):
            short_s, long_s = (time_queue_s(job_count, kind, options) for job_count in QUEUE_LENGTHS)
            durations = f"{long_s * 1e6:.0f} µs", f"1,000 queued: {short_s * 1e6:.0f} µs"
            print_row(f"10,000 queued, {kind}{suffix}", *durations, f"{long_s / short_s:.1f}", "ratio at most 2.5")


def main():
    loop, semaphore = asyncio.new_event_loop(), asyncio.Semaphore()

    def bind_to_loop(coroutine_function, argument):
        return lambda call_count: loop.run_until_complete(coroutine_function(argument, call_count))

    with create_loaded_pool(1) as pool, create_loaded_pool(200) as large_pool, ThreadPoolExecutor(1) as executor:
        print_header()
        for metric, measured_pool in (("`use`", pool), ("`use`, 200 models resident", large_pool)):
            compare_overhead(
                metric, 50, partial(use_model, measured_pool), "Semaphore", acquire_semaphore, "at most 50 µs"
            )

        use_async = bind_to_loop(enter_contexts, partial(pool.use, "0"))
        acquire_async = bind_to_loop(enter_contexts, lambda: semaphore)
        compare_overhead("`async with use`", 200, use_async, "asyncio.Semaphore", acquire_async)

        for metric, call_count, submit_calls in (
            ("`submit`", 100, submit_sequentially),
            ("`submit`, 1,000 queued", 1000, submit_batch),
        ):
            submit_to_pool = partial(submit_calls, partial(pool.submit, "0", id))
            submit_to_executor = partial(submit_calls, partial(executor.submit, id, 0))
            compare_overhead(metric, call_count, submit_to_pool, "ThreadPoolExecutor", submit_to_executor)

        call_in_thread = bind_to_loop(await_calls, partial(asyncio.to_thread, id, 0))
        compare_overhead(
            "`run`", 100, bind_to_loop(await_calls, partial(pool.run, "0", id)), "to_thread", call_in_thread
        )
        compare_overhead("an item of `stream`", 100, bind_to_loop(read_stream, pool), "to_thread", call_in_thread)
    compare_queue_lengths()


if __name__ == "__main__":
    main()
