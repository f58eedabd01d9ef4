"""Draining: a starving or higher-priority queue stops later requests from renewing the leases that block it."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hotseat.core import policy
from hotseat.core.events import Notice, NoticeKind
from hotseat.core.replica import Replica
from hotseat.core.request import BaseRequest, LeaseRecord
from hotseat.core.request_queue import RequestQueue
from hotseat.core.state import SchedulerState
from hotseat.units import format_duration


class _Cordon(NamedTuple):
    min_priority: float  # that still passes
    request: BaseRequest  # the one that it was set for


class Drains:
    """Lives for one scheduling cycle. A cordon applies to one replica or, for None, to every new lease."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._blocking_leases: set[LeaseRecord] = set()
        self._cordons: dict[Replica | None, _Cordon] = {}
        self._draining: dict[Replica, BaseRequest] = {}
        self._reservation_cordon: BaseRequest | None = None

    def record_blockers(self, queue: RequestQueue, blockers: Sequence[LeaseRecord]) -> bool:
        """Record the leases that block `queue`, and return whether it may delay later requests while it waits.

        It may not while it also waits for a lease of indefinite duration. Only a lease granted before the queue began
        to starve counts as such, or a succession of them could starve it for ever.
        """
        state, request = self._state, queue.head
        self._blocking_leases.update(
            lease for lease in blockers if queue.is_starving or lease.priority < request.priority
        )
        waits_indefinitely = waits_for_reservation = False
        for lease in blockers:
            long_running_at_s = policy.get_long_running_at_s(lease, queue.starvation_timeout_s)
            state.schedule_timer(long_running_at_s)
            if long_running_at_s <= state.now_s:
                waits_indefinitely |= lease.granted_at_s <= request.arrived_at_s + queue.starvation_timeout_s
                waits_for_reservation |= not lease.spec.models
            waits_indefinitely |= lease.is_paused
        if waits_for_reservation and not waits_indefinitely:
            self._reservation_cordon = self._reservation_cordon or request
        return not (waits_indefinitely or waits_for_reservation)

    def cordon(self, queue: RequestQueue, targets: Iterable[Replica | None]) -> None:
        request = queue.head
        stops_all = queue.is_priority_boosted or queue.is_nested
        min_priority = math.inf if stops_all else request.priority + queue.is_starving
        for target in targets:
            self._cordons.setdefault(target, _Cordon(min_priority, request))

    def drain(self, queue: RequestQueue, replicas: Sequence[Replica]) -> None:
        self.cordon(queue, replicas)
        self._draining.update(dict.fromkeys(replicas, queue.head))

    def get_cordoning_request(self, target: Replica | None, request: BaseRequest) -> BaseRequest | None:
        """Return the earlier request whose cordon on `target` stops `request`."""
        cordon = self._cordons.get(target)
        if cordon is None or request.priority >= cordon.min_priority or (target and request in target.bindings):
            return None
        return cordon.request

    def get_reservation_cordon(self, queue: RequestQueue) -> BaseRequest | None:
        """Return the earlier request for which new reservations, such as the head of `queue`, are suspended."""
        request = queue.head
        is_new_reservation = not (request.spec.models or request.bindings or queue.is_nested or queue.paused_leases)
        return self._reservation_cordon if is_new_reservation else None

    def apply(self) -> set[LeaseRecord]:
        """Mark the draining replicas, and return every lease that blocks a request, an unload or a shutdown."""
        state = self._state
        for replica in state.draining_replicas - self._draining.keys():
            replica.is_draining = False
        for replica, request in self._draining.items():
            if not replica.is_draining and replica.leases and not replica.is_reservation:
                waited = format_duration(state.now_s - request.arrived_at_s)
                text = f"drain {replica.model.name}: {request.spec.name} has waited {waited}"
                state.actions.append(Notice(NoticeKind.DRAIN, replica.model.name, text))
            replica.is_draining = True
        state.draining_replicas = set(self._draining)
        terminating = (replica for replica in state.transient_replicas if replica.termination)
        return self._blocking_leases.union(*(replica.leases for replica in terminating))
