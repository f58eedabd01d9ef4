"""Deadlock detection among holders that wait for further leases."""

import math
from collections.abc import Iterable

from hotseat.core import policy
from hotseat.core.concurrency import exceeds_max_running, get_conflicting_leases
from hotseat.core.feasibility import ReplicaHolders, fits_beside_leases
from hotseat.core.replica import Replica
from hotseat.core.request import LeaseRecord
from hotseat.core.request_queue import RequestQueue
from hotseat.core.state import SchedulerState
from hotseat.core.wait_graph import get_blocked_leases, get_blocked_leases_by_queue
from hotseat.errors import Deadlock

STALL_TIMEOUT_S = 300.0


def find_deadlock(state: SchedulerState) -> tuple[RequestQueue, Deadlock] | None:
    """Return the queue to fail among those that could not be served even if every other holder finished.

    That is the youngest nested request or, if there is none, the holder that paused last.

    This is graph reduction: a queue that can be served beside the blocked leases releases its own, until none can.
    """
    if not state.nested_request_count and len(state.resume_requests) < 2:
        return None
    blocked_by_queue = get_blocked_leases_by_queue(state)
    has_timed_out = state.now_s >= get_stall_deadline_s(state)
    while True:
        blocked = _BlockedLeases(lease for leases in blocked_by_queue.values() for lease in leases)
        servable = (
            []
            if has_timed_out
            else [
                # An unschedulable queue fails by its own timeout, and its holder then releases its leases.
                queue
                for queue in blocked_by_queue
                if queue.fail_at_s is not None or blocked.allows(state, queue)
            ]
        )
        if not servable:
            break
        for queue in servable:
            del blocked_by_queue[queue]
    if not blocked_by_queue:
        return None
    queue = max(blocked_by_queue, key=lambda queue: (queue.is_nested, queue.head.arrived_at_s))
    own_leases = blocked_by_queue[queue]
    held = " and ".join(dict.fromkeys(lease.spec.name for lease in own_leases))
    cause = "they cannot be granted together"
    if _BlockedLeases(own_leases).allows(state, queue):
        others = " and ".join(dict.fromkeys(lease.spec.name for lease in blocked.leases if lease not in own_leases))
        cause = f"the holder of {others} is waiting too"
    if queue.paused_leases:
        return queue, Deadlock(
            f"{held} cannot resume, because the available memory has shrunk and {cause}. Increase `budget`."
        )
    return queue, Deadlock(
        f"Waiting for {queue.head.spec.name} while holding {held} would deadlock: {cause}. "
        f"Release {held} first, acquire everything in one request, or increase `budget` or `slots`."
    )


def update_resume_dependencies(state: SchedulerState) -> None:
    """Set `is_blocked_by_holders` on the queue of each paused holder."""
    if state.resume_requests:
        blocked_by_queue = get_blocked_leases_by_queue(state)
        blocked = _BlockedLeases(lease for leases in blocked_by_queue.values() for lease in leases)
        for queue in blocked_by_queue:
            queue.is_blocked_by_holders = bool(queue.paused_leases) and not blocked.allows(state, queue)


def is_stalled(state: SchedulerState) -> bool:
    """Return whether a holder is waiting while every lease is blocked and no transition is running."""
    if not state.nested_request_count or state.window.deferred:
        return False
    blocked = get_blocked_leases(state)
    return blocked.issuperset(state.leases) and not any(replica.is_in_transition for replica in state.replicas)


def get_stall_deadline_s(state: SchedulerState) -> float:
    """Return when a stall counts as a deadlock. This is the backstop for a cycle that graph reduction misses."""
    if not is_stalled(state):
        return math.inf
    nested = (queue for queue in state.window.active if queue.is_nested)
    times_s = [queue.head.arrived_at_s + queue.starvation_timeout_s for queue in nested]
    times_s += (
        max(replica.idle_since_s, policy.get_time_slice_end_s(replica, state.now_s)) for replica in state.replicas
    )
    return max(times_s) + STALL_TIMEOUT_S


class _BlockedLeases:
    """A set of leases that cannot end, summarized so that each queue is checked against it in constant time."""

    def __init__(self, leases: Iterable[LeaseRecord]) -> None:
        self.leases = dict.fromkeys(leases)
        self._job_count = sum(lease.uses_run_slot and bool(lease.spec.models) for lease in self.leases)
        self._holders_by_replica: dict[Replica, ReplicaHolders] = {}
        for lease in self.leases:
            for replica in lease.replicas:
                if lease in replica.leases:
                    caller_keys, are_paused = self._holders_by_replica.get(replica, (set(), True))
                    caller_keys.add(lease.caller_key)
                    self._holders_by_replica[replica] = ReplicaHolders(caller_keys, are_paused and lease.is_paused)

    def allows(self, state: SchedulerState, queue: RequestQueue) -> bool:
        """Return whether the queue could be served if every other lease ended."""
        request = queue.head
        if any(lease in self.leases for lease in get_conflicting_leases(state, request)):
            return False
        if exceeds_max_running(state, request) and self._job_count >= (state.machine.max_running or 0):
            return False
        return fits_beside_leases(state, state.resources, queue, self._holders_by_replica)
