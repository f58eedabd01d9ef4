"""Small models that record their transitions, and threads that hold a lease until they are stopped."""

import threading
from concurrent.futures import Future

import hotseat
from tests.support.gateway import wait_until

TIMEOUT_S = 60


class TransitionLog(list):
    """Entries such as "load a", in order."""

    def add_model(self, pool, name, memory=6, **options):
        def load():
            self.append(f"load {name}")
            return name.upper()

        pool.add(name, load=load, unload=lambda _: self.append(f"unload {name}"), memory=memory, **options)


def run_in_background(function, *args):
    future = Future()

    def run_function():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future


def wait_until_queued(pool, request_count=1):
    wait_until(lambda: pool.status().waiting == request_count)


def is_idle(pool):
    status = pool.status()
    return not status.leases and not status.waiting


class LeaseHolderThread:
    """A thread inside `with request`, which calls `give_way` between steps until `stop`."""

    def __init__(self, request, can_yield=True):
        self.pause_count = self.step_count = 0
        self.granted, self._stopped = threading.Event(), threading.Event()
        self.future = run_in_background(self._hold_lease, request, can_yield)

    def _hold_lease(self, request, can_yield):
        with request:
            self.granted.set()
            while not self._stopped.wait(0.002):
                self.pause_count += can_yield and hotseat.give_way()
                self.step_count += 1

    def wait_until_granted(self):
        wait_until(lambda: self.granted.is_set() or self.future.done())
        assert self.granted.is_set(), self.future.exception()
        return self

    def wait_for_progress(self):
        initial_count = self.step_count
        return wait_until(lambda: self.step_count > initial_count + 5)

    def stop(self):
        self._stopped.set()
        self.future.result(TIMEOUT_S)
