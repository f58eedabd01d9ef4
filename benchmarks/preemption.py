"""The latency of cooperative preemption, compared with a lock that is polled every 0.1 s.

A holder works in steps, and a preemptor arrives at a random time. The yield latency lasts from the holder's
`give_way()` (or its release of the polled lock) until the preemptor runs. The resume latency lasts from the preemptor's
release until the holder runs. Between processes the scheduler is a real gateway, and the polled lock is a file.
Figures are medians.
"""

import contextlib
import multiprocessing
import queue
import random
import statistics
import tempfile
import threading
import time
import timeit
from functools import partial
from pathlib import Path
from time import perf_counter  # the same clock in every process

import hotseat
from benchmarks.measuring import print_header, print_row
from tests.support.gateway import run_gateway

ROUND_COUNT = 30
POLL_INTERVAL_S = 0.1


class FileLock:
    """A lock file with the non-blocking interface of `threading.Lock`."""

    def __init__(self, path):
        self.path = path

    def acquire(self, blocking):
        with contextlib.suppress(FileExistsError):
            self.path.touch(exist_ok=False)
            return True
        return False

    def release(self):
        self.path.unlink()


@contextlib.contextmanager
def acquire_by_polling(lock):
    while not lock.acquire(False):
        time.sleep(POLL_INTERVAL_S)
    yield
    lock.release()


def reserve_exclusive(pool_or_url, priority):
    scheduler = hotseat.connect(pool_or_url) if isinstance(pool_or_url, str) else pool_or_url
    return scheduler.reserve(exclusive=True, priority=priority)


def run_preemptor(create_request, start_signals, timestamps):
    for _ in range(ROUND_COUNT):
        start_signals.get()
        with create_request():
            timestamps.put(perf_counter())
            time.sleep(0.005)
            released_at_s = perf_counter()
        timestamps.put(released_at_s)


def run_yielding_holder(pool_or_url, start_signals, timestamps):
    """Generate a pair of yield latency and resume latency for each round."""
    with reserve_exclusive(pool_or_url, 0):
        for _ in range(ROUND_COUNT):
            start_signals.put(None)
            has_paused = False
            while not has_paused:
                time.sleep(0.01)
                yielded_at_s, has_paused, resumed_at_s = perf_counter(), hotseat.give_way(), perf_counter()
            yield timestamps.get() - yielded_at_s, resumed_at_s - timestamps.get()


def run_polling_holder(lock, start_signals, timestamps):
    for _ in range(ROUND_COUNT):
        with acquire_by_polling(lock):
            start_signals.put(None)
            time.sleep(0.01 + random.random() * POLL_INTERVAL_S)
            released_at_s = perf_counter()
        yield timestamps.get() - released_at_s, 0
        timestamps.get()


def measure_latencies_s(run_holder, create_request, queue_class, thread_or_process_class):
    start_signals, timestamps = queue_class(), queue_class()
    preemptor = thread_or_process_class(target=run_preemptor, args=(create_request, start_signals, timestamps))
    preemptor.start()
    samples = list(run_holder(start_signals, timestamps))
    preemptor.join()
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def compare_latencies(scope, pool_or_url, lock, min_speedup, *concurrency_classes):
    latencies_s = measure_latencies_s(
        partial(run_yielding_holder, pool_or_url), partial(reserve_exclusive, pool_or_url, 1), *concurrency_classes
    )
    baseline_s, _ = measure_latencies_s(
        partial(run_polling_holder, lock), partial(acquire_by_polling, lock), *concurrency_classes
    )
    for metric, latency_s in zip(("yield latency", "resume latency"), latencies_s, strict=True):
        cells = f"{latency_s * 1e3:.2f} ms", f"{baseline_s * 1e3:.0f} ms", f"{baseline_s / latency_s:.0f} times faster"
        print_row(f"{metric}, between {scope}", *cells, f"at least {min_speedup}")


def report_uncontended_cost(scope, request):
    with request:
        cost_s = min(timeit.repeat(hotseat.give_way, number=20_000, repeat=20)) / 20_000
    print_row(f"`give_way()` with no preemptor, {scope}", f"{cost_s * 1e6:.2f} µs", "", "", "about 1 µs at most")


def hold_until_killed(url, granted_signals):
    with reserve_exclusive(url, 0):
        granted_signals.put(None)
        time.sleep(60)


def report_kill_latency(url, spawn_context):
    granted_signals = spawn_context.SimpleQueue()
    holder = spawn_context.Process(target=hold_until_killed, args=(url, granted_signals))
    holder.start()
    granted_signals.get()
    killed_at_s = perf_counter()
    holder.kill()
    with reserve_exclusive(url, 0):
        latency_s = perf_counter() - killed_at_s
    print_row("from a holder's kill to the next grant", f"{latency_s * 1e3:.0f} ms", "", "", "within 1 s")


def main():
    print_header("metric", "hotseat", "polled lock", "ratio", "goal")
    with hotseat.Pool(budget="1GiB", device="cpu") as pool:
        compare_latencies("threads", pool, threading.Lock(), 50, queue.SimpleQueue, threading.Thread)
        report_uncontended_cost("in a pool", reserve_exclusive(pool, 0))
    spawn_context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        gateway = stack.enter_context(run_gateway(directory, {"budget": "1GiB"}))
        lock = FileLock(Path(directory, "lock"))
        compare_latencies("processes", gateway.url, lock, 10, spawn_context.SimpleQueue, spawn_context.Process)
        report_uncontended_cost("on a gateway", reserve_exclusive(gateway.url, 0))
        report_kill_latency(gateway.url, spawn_context)
        with contextlib.redirect_stdout(None):  # hides the gateway's log
            stack.close()


if __name__ == "__main__":
    main()
