"""One harness over every interface, so that each invariant is tested once.

A harness serves models by name on a budget of 10 GiB. The models append their events to one file, in the format of
the fake server.
"""

import asyncio
import contextlib
import json
import threading
import time
from functools import partial

import pytest

import hotseat
from tests.support.gateway import build_fake_model, run_gateway
from tests.support.pools import run_in_background

BUDGET = "10GiB"
STARVATION_TIMEOUT_S = 0.5
SIZES_GIB = {"a": 6, "b": 6, "c": 6, "small": 2, "huge": 11, "broken": 2}
ERROR_CLASSES_BY_CODE = {
    "model_not_found": hotseat.UnknownModel,
    "model_too_large": hotseat.ModelTooLarge,
    "load_failed": hotseat.LoadFailed,
}


class Harness:
    """`submit(name, work_s, priority)` returns a future of the name of the model that served the request."""

    def __init__(self, events_path, submit, get_status, shut_down):
        self._events_path, self._submit = events_path, submit
        self.get_status, self.shut_down = get_status, shut_down

    def submit_request(self, name, work_s=0, priority=0):
        return self._submit(name, work_s, priority)

    def list_events(self, *kinds):
        events = map(json.loads, self._events_path.read_text().split("\n")[:-1])
        return [f"{event['event']} {event['model']}" for event in events if event["event"] in kinds]


def add_models(pool, events_path):
    """Add the models, and return the job function. Closures are used so that workers receive them by value."""

    def record_event(event, name):
        with events_path.open("a") as file:
            print(json.dumps({"event": event, "model": name}), file=file)
        return name

    def load_model(name):
        if name == "broken":
            raise OSError("bad checkpoint")
        return record_event("start", name)

    def run_job(name, work_s):
        record_event("begin", name)
        time.sleep(work_s)
        return record_event("end", name)

    for name, size_gib in SIZES_GIB.items():
        unload_model = partial(record_event, "exit")
        pool.add(name, load=partial(load_model, name), unload=unload_model, memory=size_gib << 30, slots=1)
    return run_job


def build_pool_harness(pool, events_path, submit):
    def get_status():
        status = pool.status()
        return {"queue": [{"reason": request.reason} for request in status.queue], "leases": status.leases}

    return Harness(events_path, submit, get_status, pool.close)


@contextlib.contextmanager
def open_thread_harness(events_path):
    def use_model(name, work_s, priority):
        with pool.use(name, priority=priority) as model:
            return run_job(model, work_s)

    with hotseat.Pool(BUDGET, device="cpu", patience=STARVATION_TIMEOUT_S) as pool:
        run_job = add_models(pool, events_path)
        yield build_pool_harness(pool, events_path, partial(run_in_background, use_model))


@contextlib.contextmanager
def open_task_harness(events_path):
    async def use_model(name, work_s, priority):
        async with pool.use(name, priority=priority) as model:
            return await asyncio.to_thread(run_job, model, work_s)

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    with hotseat.Pool(BUDGET, device="cpu", patience=STARVATION_TIMEOUT_S) as pool:
        run_job = add_models(pool, events_path)
        yield build_pool_harness(
            pool, events_path, lambda *args: asyncio.run_coroutine_threadsafe(use_model(*args), loop)
        )
    loop.call_soon_threadsafe(loop.stop)


@contextlib.contextmanager
def open_job_harness(events_path, create_pool=hotseat.Pool):
    def submit_job(name, work_s, priority):
        return pool.submit(name, run_job, work_s, priority=priority)

    with create_pool(budget=BUDGET, device="cpu", patience=STARVATION_TIMEOUT_S) as pool:
        run_job = add_models(pool, events_path)
        yield build_pool_harness(pool, events_path, submit_job)


def open_process_harness(events_path):
    return open_job_harness(events_path, partial(hotseat.ProcessPool, 2))


@contextlib.contextmanager
def open_gateway_harness(events_path):
    def send_chat_request(name, work_s, priority):
        response = gateway.chat(name, {"X-Hotseat-Priority": str(priority)}, work_s=work_s)
        if response.is_error:
            error = response.json()["error"]
            raise ERROR_CLASSES_BY_CODE[error["code"]](error["message"])
        return response.json()["choices"][0]["message"]["content"]

    def get_status():
        return gateway.get("/hotseat/status").json()

    def shut_down():
        gateway.process.terminate()
        gateway.process.wait()

    flags = {"broken": ("--fail", "bad checkpoint")}
    models = {
        name: build_fake_model(name, *flags.get(name, ()), memory=size_gib << 30, slots=1)
        for name, size_gib in SIZES_GIB.items()
    }
    with run_gateway(
        events_path.parent, {"budget": BUDGET, "patience": STARVATION_TIMEOUT_S, "models": models}
    ) as gateway:
        yield Harness(events_path, partial(run_in_background, send_chat_request), get_status, shut_down)


HARNESS_FACTORIES = {
    "threads": open_thread_harness,
    "tasks": open_task_harness,
    "jobs": open_job_harness,
    "processes": open_process_harness,
    "gateway": open_gateway_harness,
}


@pytest.fixture(params=HARNESS_FACTORIES)
def harness(request, tmp_path):
    events_path = tmp_path / "events.jsonl"
    events_path.touch()
    with HARNESS_FACTORIES[request.param](events_path) as harness:
        yield harness
