"""A real driver with a simulated backend and simulated clients."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from hotseat.core import (
    Action,
    Event,
    LeaseYielded,
    MachineSpec,
    ModelSpec,
    Notice,
    Replica,
    Request,
    RequestReleased,
    RequestSpec,
    RequestState,
    RequestSubmitted,
    ResumeRequest,
    SpecsChanged,
    Transition,
    TransitionKind,
)
from hotseat.engine import Driver, connect_backend
from hotseat.errors import Error
from hotseat.simulator.clock import SimulatedTask, VirtualClock


class TransitionTimes(Struct, frozen=True):
    load_s: float = 1.0
    unload_s: float = 0.0
    restore_s: float = 0.0
    offload_s: float = 0.0


@dataclass(eq=False)
class SimulatedRequest:
    """A client that holds its lease for `duration_s` of work, and can yield after each step of `step_s`."""

    request: Request
    duration_s: float
    step_s: float = math.inf
    on_grant: Callable[[], object] | None = None
    on_end: Callable[[], object] | None = None
    granted_at_s: float | None = None
    ended_at_s: float | None = None
    resume_requests: list[ResumeRequest] = field(default_factory=list)

    @property
    def wait_s(self) -> float:
        return math.inf if self.granted_at_s is None else self.granted_at_s - self.request.arrived_at_s

    @property
    def error(self) -> Error | None:
        return self.request.error


class Simulation:
    def __init__(
        self, machine: MachineSpec, models: Sequence[ModelSpec], transition_times: Mapping[str, TransitionTimes]
    ) -> None:
        self.clock = VirtualClock()
        self.transition_times = transition_times
        self.history: list[tuple[float, Transition | Notice]] = []
        self.driver = Driver(machine, self.clock)
        self.driver.add_listener(self._record_actions)
        connect_backend(self.driver, self)
        self.driver.send(SpecsChanged(tuple(models)))

    def submit_request(
        self,
        *models: str,
        at_s: float = 0.0,
        duration_s: float = 0.0,
        step_s: float = math.inf,
        on_grant: Callable[[], object] | None = None,
        on_end: Callable[[], object] | None = None,
        **spec_fields: Any,
    ) -> SimulatedRequest:
        """Submit a request at `at_s`, or now if that has passed."""
        spec = RequestSpec(models, is_preemptible=step_s < math.inf, **spec_fields)
        request = Request(spec, lambda _: self._handle_update(client))
        client = SimulatedRequest(request, duration_s, step_s, on_grant, on_end)
        self.clock.call_at(at_s, lambda: self._send_request(client))
        return client

    def end_request(self, client: SimulatedRequest) -> None:
        """Finish or cancel the request."""
        if client.ended_at_s is None:
            client.ended_at_s = self.clock.get_time()
            for request in (client.request, *client.resume_requests[-1:]):
                self.driver.send(RequestReleased(request))
            if client.on_end:
                client.on_end()

    def send_event_at(self, at_s: float, event: Event) -> None:
        self.clock.call_at(at_s, lambda: self.driver.send(event))

    def run_until(self, end_s: float) -> None:
        self.clock.run_until(end_s)

    def run_until_idle(self) -> None:
        self.clock.run_until(math.inf)

    def list_transitions(self, *kinds: TransitionKind) -> list[str]:
        """Return the model name of each transition of those kinds, in order."""
        transitions = (action for _, action in self.history if isinstance(action, Transition))
        return [transition.replica.model.name for transition in transitions if transition.kind in kinds]

    def format_history(self, max_lines: int | None = None) -> str:
        entries = self.history[-max_lines:] if max_lines else self.history
        return "\n".join(f"{at_s:9.3f} {action}" for at_s, action in entries)

    # The backend

    def load(self, replica: Replica) -> SimulatedTask:
        return self.simulate_transition(replica, TransitionKind.LOAD)

    def offload(self, replica: Replica) -> SimulatedTask:
        return self.simulate_transition(replica, TransitionKind.OFFLOAD)

    def restore(self, replica: Replica) -> SimulatedTask:
        return self.simulate_transition(replica, TransitionKind.RESTORE)

    def unload(self, replica: Replica) -> SimulatedTask:
        return self.simulate_transition(replica, TransitionKind.UNLOAD)

    def simulate_transition(self, replica: Replica, kind: TransitionKind) -> SimulatedTask:
        """Override this to inject faults."""
        return SimulatedTask(getattr(self.transition_times[replica.model.name], f"{kind.name.lower()}_s"))

    # The clients

    def _record_actions(self, _: Event, actions: Sequence[Action]) -> None:
        now_s = self.clock.get_time()
        self.history += ((now_s, action) for action in actions if isinstance(action, Transition | Notice))

    def _send_request(self, client: SimulatedRequest) -> None:
        if client.ended_at_s is None:
            self.driver.send(RequestSubmitted(client.request))
            self._handle_update(client)

    def _handle_update(self, client: SimulatedRequest) -> None:
        if client.error:
            self.clock.call_later(0, lambda: self.end_request(client))
        elif client.request.state is RequestState.GRANTED and client.granted_at_s is None:
            client.granted_at_s = self.clock.get_time()
            self._run_step(client, client.duration_s)
            if client.on_grant:
                client.on_grant()

    def _run_step(self, client: SimulatedRequest, remaining_s: float) -> None:
        def finish_step() -> None:
            next_remaining_s = remaining_s - client.step_s
            if not next_remaining_s > 0 or any(request.error for request in client.resume_requests[-1:]):
                self.end_request(client)
            elif client.request.get_lease().preemptor:
                resume_request = ResumeRequest(on_update=lambda _: self._run_step(client, next_remaining_s))
                client.resume_requests.append(resume_request)
                self.driver.send(LeaseYielded(client.request, resume_request))
            elif client.ended_at_s is None:
                self._run_step(client, next_remaining_s)

        self.clock.call_later(min(remaining_s, client.step_s), finish_step)
