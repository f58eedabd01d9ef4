"""The top-level functions that act on the caller's current lease."""

import os

from hotseat.client.protocol import RESERVATION_VARIABLE
from hotseat.lease.context import LeaseHolder, current_holder


class _UnjoinedReservation(LeaseHolder):
    """The reservation of `hotseat run`. Most commands never yield, so the first yield imports the client and joins."""

    def yield_if_preempted(self) -> bool:
        global _command_reservation
        from hotseat.client.joined_reservation import join_reservation

        _command_reservation = None  # so that no other thread joins meanwhile
        _command_reservation = join_reservation(os.environ[RESERVATION_VARIABLE])
        return _command_reservation is not None and _command_reservation.yield_if_preempted()


_command_reservation: LeaseHolder | None = _UnjoinedReservation() if RESERVATION_VARIABLE in os.environ else None


def give_way() -> bool:
    """Pause here if a request of higher priority is waiting for the caller's leases. Return whether it paused.

    Raise `Cancelled` in a job that has been cancelled.
    """
    holder = current_holder.get()
    has_paused = holder is not None and holder.give_way()
    return (_command_reservation is not None and _command_reservation.yield_if_preempted()) or has_paused


async def give_way_async() -> bool:
    """`give_way` for a coroutine."""
    holder = current_holder.get()
    has_paused = holder is not None and await holder.give_way_async()
    return (_command_reservation is not None and await _command_reservation.yield_if_preempted_async()) or has_paused


def progress(value: object) -> None:
    """Pass `value` to the running job's `on_progress`, and raise `Cancelled` if the job has been cancelled."""
    if holder := current_holder.get():
        holder.report_progress(value)
        holder.raise_if_cancelled()


def release_run_slot() -> None:
    """Let other requests run beside the caller's innermost lease, despite `max_running` and `exclusive`."""
    if holder := current_holder.get():
        holder.release_run_slot()
