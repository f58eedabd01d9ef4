"""Names exported from `hotseat`, their signatures, and the attributes of the objects that they return."""

import asyncio
import inspect
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from inspect import Parameter

import pytest

import hotseat
from tests.compatibility.harness import GIB, MIB, STATUS_FIELDS, STATUS_ITEM_FIELDS, TIMEOUT_S, wait_until

ERROR_NAMES = ["Closed", "Deadlock", "LoadFailed", "ModelTooLarge", "UnknownModel", "WorkerLost"]
OTHER_EXPORTS = ["Error", "Lease", "Pool", "ProcessPool", "connect", "give_way", "give_way_async", "progress"]

# Each lambda has the released signature. Options that were released as `**options` are tested by calling.
POOL_METHODS = {
    "remove": lambda self, name: ...,
    "reserve": lambda self, *, park=None, wake=None: ...,
    "wanted": lambda self: ...,
    "status": lambda self: ...,
    "close": lambda self, *, cancel=False, timeout=None: ...,
    "submit": lambda self, name, fn, /, *args: ...,
    "run": lambda self, name, fn, /, *args: ...,
    "stream": lambda self, name, fn, /, *args: ...,
    "map": lambda self, name, fn, /, *iterables: ...,
}
ADD_DEFAULTS = {
    **dict.fromkeys(["load", "unload", "wake", "park", "memory", "ram", "patience", "ttl", "device"]),
    **{"slots": 1, "priority": 0, "exclusive": False, "service": False},
}
POOL_DEFAULTS = dict.fromkeys(["device", "patience", "max_running", "max_loading", "max_queued"])
PROCESS_POOL_DEFAULTS = {
    **POOL_DEFAULTS,
    **dict.fromkeys(["initializer", "load_timeout", "run_timeout", "progress_timeout", "ray"]),
    **{"budget": "auto", "max_loading": 2, "initargs": ()},
}
SIGNATURES = {
    "Pool": (lambda budget="auto": ..., POOL_DEFAULTS),
    "Pool.add": (lambda self, name, model=None: ..., ADD_DEFAULTS),
    "Pool.use": (lambda self, name, /, *others: ..., {}),
    "ProcessPool": (lambda workers=2: ..., PROCESS_POOL_DEFAULTS),
    "ProcessPool.add": (lambda self, name, model=None, *, slots=None, loads_to_ram=False: ..., {}),
    **{f"{pool}.{name}": (stub, {}) for pool in ("Pool", "ProcessPool") for name, stub in POOL_METHODS.items()},
    "Lease.release": (lambda self, error=None: ..., {}),
    "Lease.give_way": (lambda self: ..., {}),
    "Lease.give_way_async": (lambda self: ..., {}),
    "connect": (lambda url=None, *, api_key=None: ..., {}),
    "give_way": (lambda: ..., {}),
    "give_way_async": (lambda: ..., {}),
    "progress": (lambda value: ..., {}),
}
REQUEST_OPTIONS = {
    "priority": 1,
    "timeout": TIMEOUT_S,
    "label": "labelled",
    "memory": "1MiB",
    "exclusive": True,
    "on_wait": len,
    "on_wait_after": 1,
    "on_pause": len,
    "on_resume": len,
}
JOB_OPTIONS = {**REQUEST_OPTIONS, "prepare": dict, "retries": 1, "on_progress": repr}


@pytest.fixture
def pool():
    with hotseat.Pool("1GiB", device="cpu") as pool:
        for name in ("chat", "coder"):
            pool.add(name, load=lambda name=name: name, memory="600MiB")
        yield pool


@pytest.fixture(scope="module")
def process_pool():
    with hotseat.ProcessPool(1, budget="1GiB", device="cpu", initializer=max, initargs=(1, 2)) as pool:
        pool.add("chat", load=lambda: "chat", memory="600MiB")
        yield pool


@pytest.fixture(params=["pool", "process_pool"])
def any_pool(request):
    return request.getfixturevalue(request.param)


def test_exports():
    assert {*ERROR_NAMES, *OTHER_EXPORTS} <= set(hotseat.__all__)
    assert all(callable(getattr(hotseat, name)) for name in ERROR_NAMES + OTHER_EXPORTS)


@pytest.mark.parametrize("name", ERROR_NAMES)
def test_exception_hierarchy(name):
    error_class = getattr(hotseat, name)
    assert error_class.__name__ == name  # The reservation protocol sends this name.
    assert issubclass(error_class, hotseat.Error) and issubclass(hotseat.Error, Exception)
    assert [other for other in ERROR_NAMES if issubclass(error_class, getattr(hotseat, other))] == [name]


@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(path):
    function = hotseat
    for name in path.split("."):
        function = getattr(function, name)
    stub, keyword_defaults = SIGNATURES[path]
    keywords = [Parameter(name, Parameter.KEYWORD_ONLY, default=value) for name, value in keyword_defaults.items()]
    unmatched = dict(inspect.signature(function).parameters)
    parameters = list(unmatched.values())
    for index, expected in enumerate([*inspect.signature(stub).parameters.values(), *keywords]):
        actual = unmatched[expected.name] if expected.kind is Parameter.KEYWORD_ONLY else parameters[index]
        del unmatched[actual.name]
        assert (actual.kind, actual.default) == (expected.kind, expected.default), expected.name
        if expected.kind is Parameter.POSITIONAL_OR_KEYWORD:
            assert actual.name == expected.name
    for added in unmatched.values():
        assert added.default is not Parameter.empty or added.kind in (Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL)


def test_add_options(any_pool):
    any_pool.add(
        name="configured",
        load=lambda: "configured",
        unload=len,
        wake=len,
        park=len,
        memory="1MiB",
        ram="1MiB",
        slots=1,
        priority=1,
        patience=1,
        ttl=60,
        exclusive=True,
        service=False,
        device="cpu",
    )
    assert any_pool.submit("configured", str.upper).result(TIMEOUT_S) == "CONFIGURED"
    assert "configured" in any_pool.wanted()
    any_pool.remove(name="configured")
    assert "configured" not in any_pool.status().models


def test_job_methods_and_options(any_pool):
    def add_suffix(model, suffix):
        hotseat.progress(suffix)
        return model + suffix

    def generate_items(model, count):
        yield from [model] * count

    async def call_async_methods():
        assert await any_pool.run("chat", add_suffix, "!", **JOB_OPTIONS) == "chat!"
        assert [item async for item in any_pool.stream("chat", generate_items, 2, **JOB_OPTIONS)] == ["chat", "chat"]
        stream = any_pool.stream("chat", generate_items, 2)
        assert await anext(stream) == "chat"
        await stream.aclose()

    progress_values = []
    job = any_pool.submit("chat", add_suffix, "!", **JOB_OPTIONS | {"on_progress": progress_values.append})
    assert isinstance(job, Future)
    assert (job.result(timeout=TIMEOUT_S), job.exception(timeout=TIMEOUT_S)) == ("chat!", None)
    assert wait_until(lambda: progress_values) == ["!"]
    assert list(any_pool.map("chat", add_suffix, "12", **JOB_OPTIONS)) == ["chat1", "chat2"]
    asyncio.run(call_async_methods())


def test_reserve_options(any_pool):
    with any_pool.reserve(park=dict, wake=dict, **REQUEST_OPTIONS) as lease:
        assert isinstance(lease, hotseat.Lease)
        assert (lease.model, lease.devices) == (None, ("cpu",))


def test_process_pool_timeouts_and_worker_status(process_pool):
    job = process_pool.submit("chat", lambda _: os.getpid(), run_timeout=TIMEOUT_S, progress_timeout=TIMEOUT_S)
    pid = job.result(TIMEOUT_S)
    wait_until(lambda: process_pool.status().workers[0].state == "idle")
    [worker] = process_pool.status().workers
    assert (worker.pid, worker.model, worker.node) == (pid, "chat", "") and worker.age_s >= 0
    assert process_pool.status().limits["workers"] == (1, 1)
    with pytest.raises(hotseat.WorkerLost):
        process_pool.submit("chat", lambda _: os._exit(1)).result(TIMEOUT_S)


def test_lease_methods(pool):
    async def call_async_methods():
        async with pool.use("chat") as model:
            assert (model, await hotseat.give_way_async()) == ("chat", False)
        lease = await pool.use("chat").acquire_async()
        assert await lease.give_way_async() is False
        lease.release()
        async with pool as entered_pool:
            assert entered_pool is pool

    with pool.use("chat", **REQUEST_OPTIONS) as model:
        assert (model, hotseat.give_way()) == ("chat", False)
    lease = pool.use("chat").acquire()
    assert isinstance(lease, hotseat.Lease)
    assert (lease.model, lease.devices, lease.give_way()) == ("chat", ("cpu",), False)
    lease.release()
    asyncio.run(call_async_methods())


def test_raised_exceptions(pool):
    pool.add("broken", load=lambda: 1 / 0, memory="1MiB")
    with pytest.raises(hotseat.LoadFailed):
        pool.use("broken").acquire()
    with pytest.raises(hotseat.UnknownModel):
        pool.use("missing").acquire()
    with pytest.raises(hotseat.ModelTooLarge):
        pool.use("chat", "coder").acquire()
    with pool.use("chat"):
        with pytest.raises(hotseat.Deadlock), pool.use("coder"):
            pass
        with ThreadPoolExecutor() as executor, pytest.raises(TimeoutError):
            executor.submit(lambda: pool.use("coder", timeout=0).acquire()).result(TIMEOUT_S)
    pool.close(cancel=True, timeout=TIMEOUT_S)
    with pytest.raises(hotseat.Closed):
        pool.use("chat").acquire()


def test_status_attributes(pool):
    lease = pool.use("chat", label="holder", priority=2).acquire()
    job = pool.submit("coder", str.upper, label="waiter")
    status = pool.status()
    lease.release()
    assert job.result(TIMEOUT_S) == "CODER"

    assert set(dir(status)) >= STATUS_FIELDS
    for name, fields in STATUS_ITEM_FIELDS.items():
        assert fields <= set(dir(getattr(status, name)["chat" if name == "models" else 0])), name
    model, [device], [holder], [waiter] = status.models["chat"], status.devices, status.leases, status.queue
    assert (model.state, model.loads, model.resident_bytes) == ("ready", 1, 600 * MIB)
    assert (device.name, device.capacity_bytes, device.used_bytes) == ("cpu", GIB, 600 * MIB)
    assert (holder.name, holder.models, holder.priority) == ("holder", ("chat",), 2)
    assert (waiter.name, waiter.models, waiter.place, status.waiting) == ("waiter", ("coder",), 1, 1)
    assert "chat" in str(status) and "chat" in status._repr_html_()


def test_logger_name(pool, caplog):
    with caplog.at_level(logging.INFO, logger="hotseat"), pool.use("chat"):
        wait_until(lambda: any("chat" in record.getMessage() for record in caplog.records))
    assert {record.name.partition(".")[0] for record in caplog.records} == {"hotseat"}


def test_connect(gateway):
    with hotseat.connect(url=gateway.url, api_key="unused") as client:
        with client.reserve(park=dict, wake=dict, on_lost=len, **REQUEST_OPTIONS) as lease:
            assert isinstance(lease, hotseat.Lease) and lease.devices == ("cuda:0",)
            assert [each["name"] for each in gateway.get_status()["leases"]] == ["labelled"]
        with pytest.raises(hotseat.ModelTooLarge):
            client.reserve(memory="2GiB").acquire()
