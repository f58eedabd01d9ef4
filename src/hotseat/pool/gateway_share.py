"""Reserves a pool's budget on a gateway while the pool uses it, and returns it when the gateway needs it."""

import logging
import threading
from collections.abc import Callable, Sequence
from contextvars import Context

from hotseat.core import (
    WHOLE_DEVICE,
    Action,
    Event,
    Request,
    RequestReleased,
    RequestSpec,
    RequestState,
    RequestSubmitted,
    ShutdownRequested,
    get_queue_positions,
)
from hotseat.engine import Driver
from hotseat.lease.controller import LeaseController
from hotseat.system.torch_runtime import free_cached_memory

log = logging.getLogger("hotseat")

CLOSE_TIMEOUT_S = 5.0
PLACEHOLDER_SPEC = RequestSpec(memory_bytes=WHOLE_DEVICE, label="the gateway")


class GatewayShare:
    """While the gateway has the memory, a placeholder reservation occupies the pool's whole device.

    The pool's own scheduler therefore decides when the running work has ended, and offloads the models for it.
    `create_reservation` returns an unsubmitted lease on the gateway, for the pool's budget.
    """

    def __init__(self, driver: Driver, create_reservation: Callable[[], LeaseController]) -> None:
        self._driver = driver
        self._create_reservation = create_reservation
        self._changed = threading.Event()
        self._is_shutting_down = self._is_closed = False
        self._needs_events = True  # False while the pool has the memory, so that its requests do not wake the thread
        self._placeholder = self._submit_placeholder()
        driver.add_listener(self._handle_event)
        # An empty context, so that the reservations are not nested in a lease of the constructor's caller.
        self._thread = threading.Thread(target=Context().run, args=(self._run,), name="hotseat-share", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Release the reservation. The pool's models must have been unloaded."""
        self._is_shutting_down = self._is_closed = True
        self._changed.set()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        while self._wait_until(self._has_waiting_requests):
            reservation = self._create_reservation()
            try:
                if self._acquire_reservation(reservation):
                    self._hold_reservation(reservation)
            finally:
                reservation.release()
        self._driver.send(RequestReleased(self._placeholder))

    def _acquire_reservation(self, reservation: LeaseController) -> bool:
        """Return False if the pool no longer needs it, or if it failed, which fails the waiting requests too."""
        reservation.submit_request(self._notify_thread)
        request = reservation.request
        self._wait_until(lambda: request.lease or request.error or not self._has_waiting_requests())
        if request.error:
            for waiting_request in self._driver.query(get_queue_positions):
                self._driver.send(RequestReleased(waiting_request, request.error))
        return reservation.is_granted

    def _hold_reservation(self, reservation: LeaseController) -> None:
        """Return once the placeholder is granted again, or the pool has closed."""
        self._needs_events = False
        self._driver.send(RequestReleased(self._placeholder))
        while self._wait_until(lambda: reservation.preemptor):
            self._placeholder = self._submit_placeholder()
            self._wait_until(lambda: self._placeholder.state is not RequestState.WAITING or not reservation.preemptor)
            if self._placeholder.state is RequestState.GRANTED and not self._is_shutting_down:
                self._needs_events = True
                free_cached_memory()
                return
            self._driver.send(RequestReleased(self._placeholder))
            if (error := self._placeholder.error) and not self._is_shutting_down:
                log.warning("The pool cannot return its memory to the gateway: %s", error)
                self._wait_until(lambda: not reservation.preemptor)
        while not self._is_closed:  # the models are still being unloaded
            self._changed.wait()
            self._changed.clear()

    def _submit_placeholder(self) -> Request:
        placeholder = Request(PLACEHOLDER_SPEC, self._notify_thread)
        self._driver.send(RequestSubmitted(placeholder))
        return placeholder

    def _has_waiting_requests(self) -> bool:
        return self._driver.query(lambda state, _: bool(state.queues))

    def _wait_until(self, condition: Callable[[], object]) -> bool:
        """Return False if the pool shuts down first."""
        while not (self._is_shutting_down or condition()):
            self._changed.wait()
            self._changed.clear()
        return not self._is_shutting_down

    def _handle_event(self, event: Event, _: Sequence[Action]) -> None:
        if isinstance(event, ShutdownRequested):
            self._is_shutting_down = True
        if self._needs_events or self._is_shutting_down:
            self._changed.set()

    def _notify_thread(self, _: object) -> None:
        self._changed.set()
