"""Idle grace periods: an idle replica is kept from eviction while a follow-up request is likely."""

import math
from typing import NamedTuple

from hotseat.core import policy
from hotseat.core.events import Notice, NoticeKind
from hotseat.core.replica import Replica, ReplicaState
from hotseat.core.request_queue import RequestQueue
from hotseat.core.state import SchedulerState
from hotseat.units import format_duration


class PendingDemand(NamedTuple):
    """The requests that wait for capacity, and that a grace period therefore delays."""

    request_count: int
    service_time_s: float
    oldest_arrival_s: float


def get_pending_demand(state: SchedulerState) -> PendingDemand:
    queues = list(filter(_needs_capacity, state.window.active))
    return PendingDemand(
        sum(len(queue.requests) for queue in queues),
        sum(map(policy.estimate_service_time_s, queues)),
        min((queue.head.arrived_at_s for queue in queues), default=math.inf),
    )


def update_grace_period(state: SchedulerState, replica: Replica, demand: PendingDemand) -> None:
    """Start, adjust or cancel the grace period of an idle, ready replica, and schedule a timer for its end."""
    model = replica.model_state
    is_exempt = replica.is_prefetched or replica.termination or model.lease_count or model.is_reservation
    if is_exempt or model.spec.is_cache or not demand.request_count:
        replica.grace_period_inputs, replica.grace_period_end_s = None, 0.0
        return
    if replica.grace_period_inputs != (inputs := (replica.idle_since_s, demand.request_count)):
        was_active = replica.is_in_grace_period(state.now_s)
        swap_cost_s = policy.estimate_reload_s(model) + demand.service_time_s
        idle_s = state.now_s - replica.idle_since_s
        was_contended = demand.oldest_arrival_s < replica.idle_since_s
        period_s = policy.get_idle_grace_period_s(model.stats, idle_s, swap_cost_s, demand.request_count, was_contended)
        replica.grace_period_inputs, replica.grace_period_end_s = inputs, replica.idle_since_s + period_s
        state.latest_grace_period_end_s = max(state.latest_grace_period_end_s, replica.grace_period_end_s)
        if period_s and not was_active:
            text = (
                f"keep {model.spec.name} for a grace period of {format_duration(period_s - idle_s)}: "
                f"a follow-up request is likely, and a swap costs {format_duration(swap_cost_s)}"
            )
            state.actions.append(Notice(NoticeKind.GRACE_PERIOD, model.spec.name, text))
    state.schedule_timer(replica.grace_period_end_s)


def _needs_capacity(queue: RequestQueue) -> bool:
    return any(model.is_reservation or not model.has_ready_target for model in queue.models) or any(
        replica.target_state is not ReplicaState.READY for replica in queue.paused_replicas
    )
