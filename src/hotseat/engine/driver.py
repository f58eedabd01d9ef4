"""The driver: passes events to the core one at a time, and dispatches the resulting actions."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hotseat.core import (
    Action,
    Event,
    MachineSpec,
    Notice,
    NoticeKind,
    NotifyRequest,
    SchedulerState,
    TimerFired,
    Transition,
    get_status,
    handle_event,
)
from hotseat.engine.runtime import Runtime
from hotseat.status import Status
from hotseat.system.signals import defer_interrupts

log = logging.getLogger("hotseat")

type Listener = Callable[[Event, Sequence[Action]], None]
type Query[T] = Callable[[SchedulerState, float], T]


class _ConditionCallback(NamedTuple):
    condition: Query[bool]
    callback: Callable[[], object]


class Driver:
    """Thread-safe. The core runs inline on the caller's thread under one lock; callbacks run outside that lock.

    Transitions are executed by a listener: see `connect_backend`.
    """

    def __init__(self, machine: MachineSpec, runtime: Runtime) -> None:
        self.runtime = runtime
        self._state = SchedulerState(machine)
        self._listeners: list[Listener] = []
        self._lock = threading.RLock()
        self._is_in_core = False
        self._deferred_events: deque[Event] = deque()
        self._condition_callbacks: list[_ConditionCallback] = []
        self._timer_at_s = math.inf

    def add_listener(self, listener: Listener) -> None:
        """Call `listener` with every event and its actions, before any request is notified."""
        self._listeners.append(listener)

    @defer_interrupts
    def send(self, event: Event) -> None:
        state = self._state
        with self._lock:
            # The garbage collector can finalize a generator, and so release its lease, while the core is running.
            if self._is_in_core:
                self._deferred_events.append(event)
                return
            self._is_in_core = True
            try:
                actions = handle_event(state, event, self.runtime.get_time())
                # A timer that fires early is harmless, but none may outlast a shutdown.
                if state.timer_at_s < self._timer_at_s or state.is_shutting_down:
                    self._set_timer(state.timer_at_s)
            finally:
                self._is_in_core = False
        for action in actions:
            _log_action(action)
        for listener in self._listeners:
            _run_callback(listener, event, actions)
        for action in actions:
            if isinstance(action, NotifyRequest) and (on_update := action.request.on_update):
                _run_callback(on_update, action.request)
        if self._condition_callbacks:
            self._run_condition_callbacks()
        if self._deferred_events:
            self._send_deferred_events()

    def query[T](self, query: Query[T]) -> T:
        """Run a read-only query between events: `driver.query(rank_models_by_cost)`."""
        with self._lock:
            was_in_core, self._is_in_core = self._is_in_core, True
            try:
                result = query(self._state, self.runtime.get_time())
            finally:
                self._is_in_core = was_in_core
        if not was_in_core:
            self._send_deferred_events()
        return result

    def get_status(self) -> Status:
        return self.query(get_status)

    def call_when(self, condition: Query[bool], callback: Callable[[], object]) -> None:
        """Call `callback` once, as soon as `condition` is true."""
        with self._lock:
            self._condition_callbacks.append(_ConditionCallback(condition, callback))
        self._run_condition_callbacks()

    def recover_after_fork(self) -> bool:
        """Call in a forked child. Return False if another thread was in the core, which leaves the driver unusable."""
        self._timer_at_s = math.inf  # the timer's thread does not exist here
        if is_unlocked := self._lock.acquire(blocking=False):
            self._lock.release()
        return is_unlocked

    def _run_condition_callbacks(self) -> None:
        def pop_satisfied(state: SchedulerState, now_s: float) -> list[_ConditionCallback]:
            satisfied = [entry for entry in self._condition_callbacks if entry.condition(state, now_s)]
            self._condition_callbacks = [entry for entry in self._condition_callbacks if entry not in satisfied]
            return satisfied

        for entry in self.query(pop_satisfied):
            _run_callback(entry.callback)

    def _send_deferred_events(self) -> None:
        with self._lock:
            events, self._deferred_events = self._deferred_events, deque()
        for event in events:
            self.send(event)

    def _set_timer(self, at_s: float) -> None:
        try:
            self.runtime.set_timer(at_s, self._on_timer)
            self._timer_at_s = at_s
        except RuntimeError as error:
            self._timer_at_s = math.inf
            log.warning("The scheduler's timer could not be set, and is set again at the next event: %s.", error)

    def _on_timer(self) -> None:
        with self._lock:
            self._timer_at_s = math.inf
        self.send(TimerFired())


def _run_callback[*Arguments](callback: Callable[[*Arguments], object], *arguments: *Arguments) -> None:
    """The state has already changed, so one callback's exception must not keep the other actions from running."""
    try:
        callback(*arguments)
    except Exception:
        log.exception("%r raised an exception, which was ignored.", callback)


def _log_action(action: Action) -> None:
    if isinstance(action, Notice) and action.kind in (NoticeKind.FAILURE, NoticeKind.ADVICE):
        log.warning("%s", action)
    elif isinstance(action, Notice | Transition):
        log.info("%s", action)
