"""The reservation of `hotseat run`, as seen from inside the command."""

import logging
from contextvars import Context

from hotseat.client.address import GatewayAddress
from hotseat.client.remote_scheduler import RemoteScheduler
from hotseat.errors import Error
from hotseat.lease.context import LeaseHolder
from hotseat.lease.controller import LeaseController, list_current_leases
from hotseat.lease.options import LeaseConfig

log = logging.getLogger("hotseat")


class JoinedReservation(LeaseHolder):
    """Yields on behalf of `hotseat run`, except inside a reservation on the same gateway, which yields for both."""

    def __init__(self, lease: LeaseController) -> None:
        self._lease = lease

    def yield_if_preempted(self) -> bool:
        return self._should_yield() and self._lease.yield_if_preempted()

    async def yield_if_preempted_async(self) -> bool:
        return self._should_yield() and await self._lease.yield_if_preempted_async()

    def _should_yield(self) -> bool:
        scheduler = self._lease.scheduler
        return self._lease.should_yield() and all(lease.scheduler != scheduler for lease in list_current_leases())


def join_reservation(owner: str) -> JoinedReservation | None:
    """Join the reservation with the token `owner`. Return None if it cannot be reached."""
    try:
        return JoinedReservation(Context().run(_acquire_lease, owner))  # an empty context: the lease has no parent
    except Error as error:
        log.warning("give_way() will do nothing: %s", error)
        return None


def _acquire_lease(owner: str) -> LeaseController:
    # A lost connection is only logged, since `hotseat run` itself reports it to the user.
    scheduler = RemoteScheduler(GatewayAddress.resolve(), on_lost=log.info, joined_owner=owner)
    lease = LeaseController(scheduler, (), LeaseConfig(), can_share_caller=False)
    try:
        lease.acquire()
    except BaseException:
        lease.release()
        raise
    return lease
