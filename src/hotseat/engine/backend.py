"""The backend protocol, and the executor that runs the core's transitions on a backend."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

from hotseat.core import Action, CancelLoad, Event, Replica, Transition, TransitionFinished, TransitionKind
from hotseat.engine.driver import Driver


class Backend(Protocol):
    """Moves replicas between residency tiers.

    The methods block under `ThreadRuntime`, are coroutines under `AsyncioRuntime`, and raise on failure. Each may
    return the seconds that it spent on unrelated work, such as starting a worker, to keep them out of learned timings.
    """

    def load(self, replica: Replica) -> Any:
        """Make a new replica ready or, if `replica.model.loads_offloaded`, put it in its first offload tier."""

    def offload(self, replica: Replica) -> Any:
        """Move it to `replica.tier`, leaving at most `retained_bytes` and `retained_allocations` on the device."""

    def restore(self, replica: Replica) -> Any:
        """Make it ready again, from `replica.tier`."""

    def unload(self, replica: Replica) -> Any:
        """Return once its memory is confirmed free. Also called after a failed transition and after its loss."""


def connect_backend(driver: Driver, backend: Backend) -> None:
    """Run the driver's transitions on `backend`. The backend can therefore be constructed with the driver."""
    driver.add_listener(_TransitionExecutor(driver, backend).handle_actions)


class _TransitionExecutor:
    def __init__(self, driver: Driver, backend: Backend) -> None:
        self._driver = driver
        self._backend = backend
        self._cancel_functions: dict[Replica, Callable[[], object]] = {}

    def handle_actions(self, _: Event, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, Transition):
                self._start_transition(action)
            elif isinstance(action, CancelLoad) and (cancel := self._cancel_functions.get(action.replica)):
                cancel()

    def _start_transition(self, transition: Transition) -> None:
        replica = transition.replica
        function = partial(self._get_method(transition.kind), replica)
        if cancel := self._driver.runtime.start_task(function, partial(self._report_result, replica)):
            self._cancel_functions[replica] = cancel

    def _get_method(self, kind: TransitionKind) -> Callable[[Replica], Any]:
        match kind:
            case TransitionKind.LOAD:
                return self._backend.load
            case TransitionKind.OFFLOAD:
                return self._backend.offload
            case TransitionKind.RESTORE:
                return self._backend.restore
            case TransitionKind.UNLOAD:
                return self._backend.unload

    def _report_result(self, replica: Replica, overhead_s: float | None, error: BaseException | None) -> None:
        self._cancel_functions.pop(replica, None)
        self._driver.send(TransitionFinished(replica, error, overhead_s or 0.0))
