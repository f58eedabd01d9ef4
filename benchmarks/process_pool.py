"""`ProcessPool` versus `ProcessPoolExecutor`: jobs per minute, the cost of an empty job, a large result, a new worker.

Throughput: 187 models with Zipf popularity, 3 workers, at most 2 jobs running and 16 queued. Jobs and loads sleep, each
for its mean time ±50%, and every system gets the same sequence for the same time.

- The executor's workers each keep their last model. They load freely, and share a semaphore for running.
- First come, first served starts jobs in order, and loads the next one's model into an idle worker meanwhile.
- The limit is `min(max_running / job, workers / (job + miss rate * load))`, at hotseat's own miss rate.

Empty jobs and results are timed with one worker each, in alternating rounds, as the median of the rounds' ratios.
A function of the script itself goes to hotseat's workers by value; the executor sends only its name.
The executor uses the platform's default start method, and returns tensors through torch's shared memory.

A worker whose initializer imports torch is replaced after a crash, and by `max_tasks_per_child`. The time is until the
result of the next job, and the baseline is a new interpreter that imports torch and exits at once.
"""

import multiprocessing
import os
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import hotseat
from benchmarks.measuring import compute_median_ratio, print_header, print_row, run_interleaved, time_command_ms

MODEL_COUNT, WORKER_COUNT, MAX_RUNNING, MAX_QUEUED = 187, 3, 2, 16
JOB_S = 0.04
DURATION_S = 10
ROUND_COUNT = 9
REPLACEMENT_ROUND_COUNT = 5
RESULT_BYTES = 100_000_000

SubmitFunction = Callable[[str, float], Future[Any]]
cached_model: str | None = None  # in an executor's worker
run_slots: Any = None


def generate_jobs() -> Iterator[tuple[str, float]]:
    generator = random.Random(0)
    weights = [1 / rank for rank in range(1, MODEL_COUNT + 1)]
    while True:
        yield str(generator.choices(range(MODEL_COUNT), weights)[0]), JOB_S * generator.uniform(0.5, 1.5)


def get_load_time_s(name: str, mean_s: float) -> float:
    return mean_s * random.Random(name).uniform(0.5, 1.5)


def load_model(name: str, mean_s: float) -> None:
    time.sleep(get_load_time_s(name, mean_s))


def measure_job_rate(submit: SubmitFunction) -> tuple[float, int]:
    """Keep the queue full, and return the jobs per second and the number of completed jobs."""
    pending: set[Future[Any]] = set()
    completed_count, start_s, sequence = 0, time.monotonic(), generate_jobs()
    while time.monotonic() < start_s + DURATION_S:
        while len(pending) < MAX_QUEUED + MAX_RUNNING:
            pending.add(submit(*next(sequence)))
        done, pending = wait(pending, return_when=FIRST_COMPLETED)
        completed_count += len([job.result() for job in done])
    rate = completed_count / (time.monotonic() - start_s)
    for job in pending:
        job.cancel()
    return rate, completed_count


def measure_process_pool(load_s: float) -> tuple[float, float]:
    """Return the jobs per second, and their theoretical limit."""
    with hotseat.ProcessPool(WORKER_COUNT, max_running=MAX_RUNNING, budget="24GiB", device="cpu") as pool:
        for name in map(str, range(MODEL_COUNT)):
            pool.add(name, load=partial(time.sleep, get_load_time_s(name, load_s)), memory="4GiB", slots=WORKER_COUNT)
        while any(worker.state == "starting" for worker in pool.status().workers):
            time.sleep(0.01)
        rate, completed_count = measure_job_rate(lambda name, job_s: pool.submit(name, run_sleep_job, job_s))
        loads = {name: model.loads for name, model in pool.status().models.items()}
    loading_s = sum(count * get_load_time_s(name, load_s) for name, count in loads.items())
    return rate, min(MAX_RUNNING / JOB_S, WORKER_COUNT / (JOB_S + loading_s / completed_count))


def run_sleep_job(_: object, seconds: float) -> None:
    time.sleep(seconds)


def set_run_slots(semaphore: Any) -> None:
    global run_slots
    run_slots = semaphore


def load_and_run(load_s: float, name: str, job_s: float) -> None:
    global cached_model
    if cached_model != name:
        load_model(name, load_s)
        cached_model = name
    with run_slots:
        time.sleep(job_s)


def measure_executor(load_s: float) -> float:
    with ProcessPoolExecutor(
        WORKER_COUNT, initializer=set_run_slots, initargs=(multiprocessing.Semaphore(MAX_RUNNING),)
    ) as executor:
        executor.submit(int).result()
        return measure_job_rate(partial(executor.submit, load_and_run, load_s))[0]


def measure_fifo(load_s: float) -> float:
    with ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1)) for _ in range(WORKER_COUNT)]
        last_futures = {worker: worker.submit(int) for worker in workers}  # the least recently used first
        loaded_models: dict[ProcessPoolExecutor, str] = {}
        slots = threading.Semaphore(MAX_RUNNING)
        wait(last_futures.values())
        start_s = time.monotonic()
        for started_count, (name, job_s) in enumerate(generate_jobs()):
            if time.monotonic() > start_s + DURATION_S:
                return started_count / (time.monotonic() - start_s)
            wait(last_futures.values(), return_when=FIRST_COMPLETED)
            worker = max(
                (candidate for candidate in last_futures if last_futures[candidate].done()),
                key=lambda candidate: loaded_models.get(candidate) == name,
            )
            if loaded_models.get(worker) != name:
                loaded_models[worker] = name
                worker.submit(load_model, name, load_s).result()
            slots.acquire()
            del last_futures[worker]
            last_futures[worker] = worker.submit(time.sleep, job_s)
            last_futures[worker].add_done_callback(lambda _: slots.release())
    raise AssertionError("generate_jobs is infinite")


def do_nothing(_: object = None) -> None:
    pass


@cache
def get_large_array() -> Any:
    import numpy

    return numpy.ones(RESULT_BYTES, dtype=numpy.uint8)


def create_result(_: object, kind: str) -> Any:
    # A new tensor on the old memory: torch would move the kept one into shared memory once, and never copy again.
    return __import__("torch").from_numpy(get_large_array()) if kind == "torch" else get_large_array()


def time_sequential_jobs(submit: Callable[..., Future[Any]], count: int = 500) -> float:
    start_s = time.perf_counter()
    for _ in range(count):
        submit().result()
    return (time.perf_counter() - start_s) / count


def time_concurrent_jobs(submit: Callable[..., Future[Any]], count: int = 2000) -> float:
    start_s = time.perf_counter()
    for job in [submit() for _ in range(count)]:
        job.result()
    return (time.perf_counter() - start_s) / count


def compare_timings(
    measure: Callable[..., float], submit_to_pool: Any, submit_to_executor: Any
) -> tuple[float, float, float]:
    hotseat_times_s, executor_times_s = run_interleaved(
        ROUND_COUNT, partial(measure, submit_to_pool), partial(measure, submit_to_executor)
    )
    return (
        statistics.median(hotseat_times_s),
        statistics.median(executor_times_s),
        compute_median_ratio(hotseat_times_s, executor_times_s),
    )


def report_throughput() -> None:
    for factor in (1, 4):
        metric, goals = (
            f"jobs per minute, loads {factor}x jobs",
            ("over 1", "at least 0.85") if factor == 1 else ("", ""),
        )
        hotseat_result, limit = measure_process_pool(factor * JOB_S)
        baselines = [
            ("executor", measure_executor(factor * JOB_S), goals[0]),
            ("in order", measure_fifo(factor * JOB_S), goals[0]),
            ("limit", limit, goals[1]),
        ]
        for baseline, rate, goal in baselines:
            print_row(
                metric,
                f"{hotseat_result * 60:.0f}",
                f"{baseline} {rate * 60:.0f}",
                f"{hotseat_result / rate:.2f}",
                goal,
            )


def report_overheads() -> None:
    with ProcessPoolExecutor(1) as executor:
        executor.submit(int).result()  # starts the worker
        with hotseat.ProcessPool(1, budget="1GiB", device="cpu") as pool:
            pool.add("model", load=str, memory=2 * RESULT_BYTES)  # its jobs cache the large array
            submit = partial(pool.submit, "model")
            for metric, measure, function in (
                ("one by one", time_sequential_jobs, os.path.isabs),
                ("one by one, defined in the script", time_sequential_jobs, do_nothing),
                ("2,000 at once", time_concurrent_jobs, os.path.isabs),
            ):
                submit_functions = partial(submit, function), partial(executor.submit, function, "")
                hotseat_result, executor_result, ratio = compare_timings(measure, *submit_functions)
                times = f"{hotseat_result * 1e6:.0f} µs", f"executor {executor_result * 1e6:.0f} µs"
                print_row(f"empty job, {metric}", *times, f"{ratio:.2f}", "at most 1.5")
            for kind in ("numpy", "torch"):
                submit_functions = (
                    partial(submit, create_result, kind),
                    partial(executor.submit, create_result, None, kind),
                )
                hotseat_result, executor_result, ratio = compare_timings(
                    partial(time_sequential_jobs, count=1), *submit_functions
                )
                times = f"{hotseat_result * 1e3:.0f} ms", f"executor {executor_result * 1e3:.0f} ms"
                print_row(f"100 MB result, {kind}", *times, f"{1 / ratio:.1f}x faster", "at least 2")


def time_replacement_ms(pool: hotseat.ProcessPool, crashes: bool) -> float:
    previous_pid = pool.submit("model", lambda _: os.getpid()).result()
    start_s = time.perf_counter()
    pool.submit("model", lambda _: crashes and os._exit(1)).exception()
    assert pool.submit("model", lambda _: os.getpid()).result() != previous_pid
    elapsed_ms = (time.perf_counter() - start_s) * 1e3
    pool.submit("model", lambda _: os._exit(1)).exception()  # the next round starts with an unused worker
    pool.preload("model")
    return elapsed_ms


def report_replacement() -> None:
    time_new_interpreter_ms = partial(time_command_ms, sys.executable, "-c", "import os, torch; os._exit(0)")
    options: dict[str, Any] = {"initializer": __import__, "initargs": ("torch",), "max_tasks_per_child": 2}
    with hotseat.ProcessPool(1, budget="1GiB", device="cpu", **options) as pool:
        pool.add("model", load=str, memory=1)
        pool.preload("model")
        for metric, crashes in (("crashed", True), ("recycled", False)):
            cold_times_ms, warm_times_ms = run_interleaved(
                REPLACEMENT_ROUND_COUNT, time_new_interpreter_ms, partial(time_replacement_ms, pool, crashes)
            )
            print_row(
                f"replacing a {metric} torch worker",
                f"{statistics.median(warm_times_ms):.0f} ms",
                f"new interpreter {statistics.median(cold_times_ms):.0f} ms",
                f"{compute_median_ratio(cold_times_ms, warm_times_ms):.1f}x faster",
                "at least 5",
            )


if __name__ == "__main__":
    print_header()
    report_throughput()
    report_overheads()
    report_replacement()
