"""Loads a model with a request that ends as soon as the model is ready, without waiting for a slot."""

import logging
from collections.abc import Callable

from hotseat.core import SchedulerState, get_model_state_name
from hotseat.engine import Driver
from hotseat.lease.controller import LeaseController
from hotseat.lease.waiting import run_blocking

log = logging.getLogger("hotseat")


def load_and_wait(driver: Driver, lease: LeaseController) -> None:
    """`lease` is for one model, and has not been submitted."""
    try:
        lease.submit_request()
        _call_when_loaded(driver, lease, lease.withdraw_request)
        run_blocking(lease.wait_for_grant)
    finally:
        lease.withdraw_request()


def load_in_background(driver: Driver, lease: LeaseController) -> None:
    def finish_request() -> None:
        lease.withdraw_request()
        if error := lease.request.error:
            log.warning("%s failed: %s", lease.name, error)

    lease.detach()
    lease.submit_request()
    _call_when_loaded(driver, lease, finish_request)


def _call_when_loaded(driver: Driver, lease: LeaseController, callback: Callable[[], None]) -> None:
    """Call `callback` once the model is ready or the wait has ended."""
    [name] = lease.request.spec.models

    def is_loaded(state: SchedulerState, now_s: float) -> bool:
        has_ended = lease.is_granted or lease.request.error is not None or not lease.is_open
        return has_ended or get_model_state_name(state, now_s, name) == "ready"

    driver.call_when(is_loaded, callback)
