"""The driver listener that updates the history and the metrics. It runs twice for every request."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from hotseat.core import (
    Action,
    BaseRequest,
    Event,
    LeaseState,
    LeaseYielded,
    Notice,
    NoticeKind,
    NotifyRequest,
    Replica,
    ReplicaBusy,
    ReplicaLost,
    Request,
    RequestReleased,
    RequestState,
    RequestSubmitted,
    Transition,
    TransitionFinished,
    TransitionKind,
)
from hotseat.gateway.observability.history import END_OF_TRACK, QUEUE_TRACK, RESERVATIONS_LANE, SchedulerHistory
from hotseat.gateway.observability.metrics import GatewayMetrics
from hotseat.status import get_activity

RESERVATION_ACTIVITIES = {LeaseState.RUNNING: "reserved", LeaseState.PAUSED: "paused", LeaseState.ENDED: END_OF_TRACK}


class _StartedTransition(NamedTuple):
    transition: Transition
    started_at_s: float


class ObservabilityListener:
    def __init__(self, history: SchedulerHistory, metrics: GatewayMetrics, get_time: Callable[[], float]) -> None:
        self.event_count = 0
        self._history = history
        self._metrics = metrics
        self._get_time = get_time
        self._waiting_requests: set[BaseRequest] = set()
        self._waiting_counts_by_lane: Counter[str] = Counter()
        self._reservations: set[Request] = set()
        self._latest_transitions: dict[Replica, _StartedTransition] = {}  # of every replica that is not unloaded
        self._lost_replicas: set[Replica] = set()  # those among them whose death has been counted

    def handle_event(self, event: Event, actions: Sequence[Action]) -> None:
        self.event_count += 1
        if isinstance(event, (RequestSubmitted, RequestReleased)):
            is_submission = isinstance(event, RequestSubmitted)
            if not (actions or self._waiting_requests) and (replica := _get_only_replica(event.request)):
                self._handle_uncontended_request(replica, is_submission)
                return
            if is_submission:
                self._handle_submission(event.request)
            self._handle_request_update(event.request)
        elif isinstance(event, LeaseYielded):
            self._handle_request_update(event.request)
        elif isinstance(event, TransitionFinished) and event.replica in self._latest_transitions:
            self._handle_finished_transition(event)
        elif isinstance(event, ReplicaLost):
            self._count_lost_replica(event.replica)
        for action in actions:
            if isinstance(action, Transition):
                self._latest_transitions[action.replica] = _StartedTransition(action, self._get_time())
                self._history.record_decision(action.kind, action.replica.model.name, action.reason)
            elif isinstance(action, NotifyRequest):
                self._handle_request_update(action.request)
            elif isinstance(action, Notice):
                self._handle_notice(action, event)
        # Grace periods and drains can start and end without an action.
        self._record_replica_activity(list(self._latest_transitions))

    def _handle_uncontended_request(self, replica: Replica, is_submission: bool) -> None:
        """The common case, in constant time: only `replica` can change, on its first lease or its last release."""
        if is_submission:
            self._metrics.observe_queue_wait(replica.model.name, 0)
        if len(replica.leases) == (1 if is_submission else 0):
            self._record_replica_activity([replica])

    def _handle_submission(self, request: BaseRequest) -> None:
        if request.state is RequestState.WAITING:
            self._waiting_requests.add(request)
            self._update_waiting_count(request, +1)
        else:
            self._observe_queue_wait(request)

    def _handle_request_update(self, request: BaseRequest) -> None:
        if request in self._waiting_requests and request.state is not RequestState.WAITING:
            self._waiting_requests.remove(request)
            self._update_waiting_count(request, -1)
            self._observe_queue_wait(request)
        if not request.spec.models:
            if isinstance(request, Request) and request.lease:
                self._reservations.add(request)
            self._record_reservation_activity()

    def _handle_finished_transition(self, event: TransitionFinished) -> None:
        transition, started_at_s = self._latest_transitions[event.replica]
        model = event.replica.model.name
        if transition.kind in (TransitionKind.OFFLOAD, TransitionKind.UNLOAD):
            if not isinstance(event.error, ReplicaBusy):
                self._metrics.evictions.labels(model, transition.kind, transition.cause).inc()
        elif not event.error:
            self._metrics.loads.labels(model).inc()
            self._metrics.load_duration.labels(model, transition.kind).observe(self._get_time() - started_at_s)

    def _count_lost_replica(self, replica: Replica) -> None:
        if replica.is_lost and replica in self._latest_transitions and replica not in self._lost_replicas:
            self._lost_replicas.add(replica)
            self._metrics.backend_failures.labels(replica.model.name).inc()

    def _handle_notice(self, notice: Notice, event: Event) -> None:
        # A replica that dies during a transition also fails that transition.
        is_counted = isinstance(event, TransitionFinished) and event.replica in self._lost_replicas
        if notice.kind is NoticeKind.FAILURE and not is_counted:
            self._metrics.backend_failures.labels(notice.model).inc()
        # A grace period can follow every request of an agent, and would flood the decisions. The timeline shows it.
        if notice.kind is not NoticeKind.GRACE_PERIOD:
            self._history.record_decision(notice.kind, notice.model, notice.text)

    def _update_waiting_count(self, request: BaseRequest, delta: int) -> None:
        for lane in request.spec.models or (RESERVATIONS_LANE,):
            self._waiting_counts_by_lane[lane] += delta
            activity = "waiting" if self._waiting_counts_by_lane[lane] else END_OF_TRACK
            self._history.record_activity(lane, QUEUE_TRACK, activity)

    def _observe_queue_wait(self, request: BaseRequest) -> None:
        if isinstance(request, Request) and request.state is RequestState.GRANTED:
            for model in request.spec.models:
                self._metrics.observe_queue_wait(model, request.get_lease().granted_at_s - request.arrived_at_s)

    def _record_reservation_activity(self) -> None:
        """Record every reservation, because those of one caller pause and resume together."""
        for request in list(self._reservations):
            activity = RESERVATION_ACTIVITIES[request.get_lease().state]
            self._history.record_activity(RESERVATIONS_LANE, id(request), activity, request.spec.name)
            if activity == END_OF_TRACK:
                self._reservations.remove(request)

    def _record_replica_activity(self, replicas: Iterable[Replica]) -> None:
        now_s = self._get_time()
        for replica in replicas:
            state_name = replica.state_name
            if state_name == "ready":
                activity = get_activity(state_name, len(replica.leases), replica.is_in_grace_period(now_s))
                self._history.record_activity(replica.model.name, replica.id, activity)
            elif latest := self._latest_transitions.get(replica):
                reason = "" if state_name == "draining" else latest.transition.reason
                self._history.record_activity(replica.model.name, replica.id, state_name, reason)
                if state_name == END_OF_TRACK:
                    del self._latest_transitions[replica]
                    self._lost_replicas.discard(replica)


def _get_only_replica(request: BaseRequest) -> Replica | None:
    """Return the leased replica, if `request` was granted exactly one model and no reservation."""
    if isinstance(request, Request) and (lease := request.lease) and len(lease.replicas) == len(lease.spec.models) == 1:
        return lease.replicas[0]
    return None
