from contextlib import ExitStack, suppress
from functools import partial

import pytest

import hotseat
from tests.support.event_log import EventLog


def interrupt_pool(pool):
    with suppress(KeyboardInterrupt), pool:
        raise KeyboardInterrupt


@pytest.fixture
def event_log(tmp_path):
    return EventLog(tmp_path)


@pytest.fixture
def create_pool(event_log):
    """`create_pool("a b", workers=2)`: a pool whose models write to the event log. Teardown kills its jobs."""
    with ExitStack() as stack:

        def create(names="", **options):
            pool = hotseat.ProcessPool(**{"workers": 1, "budget": "24GiB", "device": "cpu", **options})
            stack.callback(interrupt_pool, pool)
            for name in names.split():
                pool.add(name, load=partial(event_log.load_model, name), unload=event_log.unload_model, memory="1GiB")
            return pool

        yield create


@pytest.fixture(scope="module")
def pool():
    """A pool with one worker and one model, "text"."""
    with hotseat.ProcessPool(workers=1, budget="1GiB", device="cpu") as pool:
        pool.add("text", load=lambda: "text")
        yield pool
