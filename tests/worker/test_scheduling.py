"""Preloading, exclusive jobs, services and pulling work, with real processes."""

import asyncio
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import groupby, pairwise

import pytest

import hotseat
from tests.support.gateway import wait_until


def get_worker_states(pool):
    return {worker.model: worker.state for worker in pool.status().workers}


def list_settled_models(pool):
    """Return the models that have a replica. The scheduler runs inline, so any further load would be listed."""
    replicas = pool.status().seats
    assert not any(replica.is_in_transition for replica in replicas)
    return sorted(replica.model for replica in replicas)


def create_busy_pool(create_pool, event_log, workers):
    """Return a pool with 187 models and a service, and an exclusive job that runs until the gate "flux" opens."""
    pool = create_pool(" ".join(f"m{number}" for number in range(186)), workers=workers, max_running=2)
    pool.add("flux", load=partial(event_log.load_model, "flux"), memory="17GiB", exclusive=True)
    pool.add("safety", load=partial(event_log.load_model, "safety"), memory="1GiB", service=True)
    pool.submit("m0", event_log.run_job).result()
    long_job = pool.submit("flux", event_log.run_job, "flux")
    wait_until(lambda: event_log.get_pid("begin", "flux"))
    return pool, long_job


def test_two_queued_models_are_preloaded_once_and_start_together(create_pool, event_log):
    pool, long_job = create_busy_pool(create_pool, event_log, workers=3)
    jobs = [pool.submit(name, event_log.run_job, "both") for name in ("m1", "m2")]
    wait_until(lambda: get_worker_states(pool) == {"flux": "busy", "m1": "idle", "m2": "idle", "safety": "idle"})
    pool.submit("safety", event_log.run_job).result()
    assert list_settled_models(pool) == ["flux", "m1", "m2", "safety"]
    assert pool.status().waiting == 2
    assert event_log.list_names("begin") == ["m0", "flux", "safety"]
    table = str(pool.status())
    assert str(event_log.get_pid("load", "m1")) in table
    assert "flux" in pool.status().queue[0].reason

    event_log.open_gate("flux")
    wait_until(lambda: {"m1", "m2"} <= set(event_log.list_names("begin")))
    event_log.open_gate("both")
    assert len({job.result() for job in [long_job, *jobs]}) == 3
    assert sorted(event_log.list_names("load")) == ["flux", "m0", "m1", "m2", "safety"]
    assert event_log.list_names("unload") == ["m0"]


def test_two_workers_preload_only_one_model(create_pool, event_log):
    pool, _ = create_busy_pool(create_pool, event_log, workers=2)
    jobs = [pool.submit(name, event_log.run_job) for name in ("m1", "m2")]
    wait_until(lambda: get_worker_states(pool) == {"flux": "busy", "m1": "idle", "safety": "idle"})
    assert list_settled_models(pool) == ["flux", "m1", "safety"]
    assert "m2" not in event_log.list_names("load")
    event_log.open_gate("flux")
    for job in jobs:
        job.result()
    assert sorted(event_log.list_names("load")) == ["flux", "m0", "m1", "m2", "safety"]


def test_model_with_offload_hooks_waits_in_ram_for_capacity(create_pool, event_log):
    pool = create_pool(workers=2, budget={"cuda:0": "24GiB"})  # a device other than host RAM
    for name in "ab":
        hooks = {hook_name: partial(event_log.record_event, hook_name) for hook_name in ("wake", "park")}
        pool.add(name, load=partial(event_log.load_model, name), **hooks, memory="20GiB")
    pool.submit("a", event_log.run_job, "a")
    wait_until(lambda: event_log.get_pid("begin", "a"))
    second_job = pool.submit("b", event_log.run_job)
    wait_until(lambda: get_worker_states(pool).get("b") == "parked")
    event_log.open_gate("a")
    second_job.result()
    events = [f"{event} {name}" for event, name, _ in event_log.read_entries()]
    assert events == ["load a", "wake a", "begin a", "load b", "end a", "park a", "wake b", "begin b", "end b"]


def test_two_loads_run_concurrently_by_default(create_pool, event_log):
    pool = create_pool(workers=3, max_running=8)
    for name in "abc":
        pool.add(name, load=partial(event_log.load_model, name, "loads"), memory="1GiB")
    jobs = [pool.submit(name, event_log.run_job) for name in "abc"]
    wait_until(lambda: len(event_log.list_names("load")) == 2 and "starting" not in get_worker_states(pool).values())
    assert [replica.state for replica in pool.status().seats] == ["loading", "loading"]
    assert len(event_log.list_names("load")) == 2
    event_log.open_gate("loads")
    assert len({job.result() for job in jobs}) == 3


def test_backlog_spreads_over_workers_only_with_slots(create_pool, event_log):
    pool = create_pool(workers=2)
    pool.add("many", load=partial(event_log.load_model, "many"), slots=2)
    jobs = [pool.submit("many", event_log.run_job, "go") for _ in range(4)]
    wait_until(lambda: len(event_log.list_names("begin")) == 2)
    event_log.open_gate("go")
    assert len({job.result() for job in jobs}) == 2
    pool.remove("many")
    pool.add("one", load=dict)
    pool.submit("one", lambda model: model.update(adapter="anime")).result()
    assert set(pool.map("one", lambda model, _: time.sleep(0.03) or model.get("adapter"), range(10))) == {"anime"}


def test_exclusive_job_runs_alone_and_no_job_starves(create_pool, event_log):
    pool = create_pool("a b", workers=2, patience=0.1)
    stop = threading.Event()

    def submit_until_stopped(name, **options):
        while not stop.is_set():
            for job in [pool.submit(name, event_log.run_job, **options) for _ in range(3)]:
                job.result()

    with ThreadPoolExecutor(2) as threads:
        submitters = [
            threads.submit(submit_until_stopped, "a"),
            threads.submit(submit_until_stopped, "b", exclusive=True, memory="20GiB"),
        ]
        try:
            wait_until(lambda: len(list(groupby(event_log.list_names("begin")))) > 4)
        finally:
            stop.set()
    assert [submitter.result() for submitter in submitters] == [None, None]
    events = [(event, name) for event, name, _ in event_log.read_entries() if event in ("begin", "end")]
    running_count = 0
    for (event, name), next_event in pairwise(events):
        if (event, name) == ("begin", "b"):
            assert (running_count, next_event) == (0, ("end", "b"))
        running_count += 1 if event == "begin" else -1


def test_model_of_unknown_size_is_measured(create_pool):
    pool = create_pool()
    pool.add("blob", load=lambda: b"x" * 200_000_000)
    pool.submit("blob", len).result()
    assert pool.status().devices[0].used_bytes == pytest.approx(200_000_000, rel=0.1)


def test_prepare_does_not_hold_a_lease(create_pool, event_log):
    pool = create_pool("a", max_running=1)
    preparing_job = pool.submit("a", event_log.run_job, prepare=partial(event_log.wait_for_gate, "download"))
    pool.submit("a", event_log.run_job).result()
    assert not preparing_job.done()
    event_log.open_gate("download")
    preparing_job.result()


def test_jobs_chain_from_callbacks_and_coroutines_with_full_queue(create_pool, event_log):
    pool = create_pool("draw", max_running=1, max_queued=1)
    pool.add("check", load=lambda: str.upper, service=True)
    results = [Future() for _ in range(5)]

    def submit_check(result, draw_job):
        result.set_result(pool.submit("check", lambda upper, text: upper(text), draw_job.result()).result())

    for result in results:
        pool.submit("draw", lambda model: model).add_done_callback(partial(submit_check, result))
    assert [result.result(60) for result in results] == ["DRAW"] * 5

    async def run_pipeline():
        return await pool.run("check", lambda upper, text: upper(text), await pool.run("draw", lambda model: model))

    async def run_pipelines():
        return await asyncio.gather(*(run_pipeline() for _ in range(5)))

    assert asyncio.run(run_pipelines()) == ["DRAW"] * 5


def test_wanted_ranks_loaded_model_first_and_full_queue_blocks_submission(create_pool, event_log):
    pool = create_pool("a b c", max_queued=1)
    pool.submit("b", event_log.run_job).result()
    assert pool.wanted()[0] == "b"
    pool.submit("b", event_log.run_job, "go")
    pool.submit("b", event_log.run_job)

    def submit_third_job():
        pool.submit("b", event_log.run_job)
        return event_log.list_names("end")

    async def run_fourth_job():
        task = asyncio.ensure_future(pool.run("b", event_log.run_job))
        await asyncio.sleep(0)  # runs the task until it blocks
        assert pool.status().waiting == 1
        event_log.open_gate("go")
        await task

    with ThreadPoolExecutor(1) as executor:
        jobs_ended_before_admission = executor.submit(submit_third_job)
        try:
            asyncio.run(run_fourth_job())
        finally:
            event_log.open_gate("go")
    assert len(jobs_ended_before_admission.result()) >= 2


def test_initializer_runs_once_per_worker_and_is_excluded_from_load_time(create_pool, event_log):
    def initialize_worker(name):
        event_log.record_event("start", name)
        time.sleep(1.5)

    pool = create_pool("a b", initializer=initialize_worker, initargs=("worker",), load_timeout=1.4)
    assert pool.submit("a", event_log.run_job).result() == pool.submit("b", event_log.run_job).result()
    assert event_log.list_names("start") == ["worker"]
    assert pool.status().models["a"].load_s < 1.4


def test_preempted_job_has_its_model_offloaded_while_paused(create_pool, event_log):
    pool = create_pool(workers=2, max_running=1, budget={"cuda:0": "24GiB"})
    for name in ("long", "short"):
        hooks = {hook_name: partial(event_log.record_event, hook_name) for hook_name in ("wake", "park")}
        pool.add(name, load=partial(event_log.load_model, name), **hooks, memory="20GiB")

    def run_training(model):
        event_log.record_event("begin", model)
        while not hotseat.give_way():
            time.sleep(0.001)
        event_log.record_event("resume", model)
        return hotseat.give_way()

    messages = []
    long_job = pool.submit("long", run_training, on_pause=messages.append)
    wait_until(lambda: event_log.get_pid("begin", "long"))
    pool.submit("short", event_log.run_job, priority=1, label="Upscaler").result()
    assert long_job.result() is False
    events = [f"{event} {name}" for event, name, _ in event_log.read_entries()][3:]
    assert events == [
        *("load short", "park long", "wake short", "begin short", "end short"),
        *("park short", "wake long", "resume long"),
    ]
    assert messages == ["Suspended while Upscaler runs"]


def test_paused_time_does_not_count_towards_timeouts(create_pool, event_log):
    pool = create_pool("a")

    def run_training(model):
        event_log.record_event("begin", model)
        while not hotseat.give_way():
            time.sleep(0.001)
        return "done"

    job = pool.submit("a", run_training, run_timeout=2, progress_timeout=2)
    wait_until(lambda: event_log.get_pid("begin", "a"))
    with pool.reserve(exclusive=True, priority=1):
        time.sleep(2.2)
    assert job.result() == "done"


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        {"workers": None},
        {"run_timeout": -1},
        {"max_loading": 0},
        {"cancel_timeout": -1},
        {"max_tasks_per_child": 0},
    ],
)
def test_invalid_option_is_named_in_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        hotseat.ProcessPool(**options)
