"""The reservation that `hotseat run` holds while its command runs."""

from typing import Any

from hotseat.client.address import GatewayAddress
from hotseat.client.remote_scheduler import RemoteScheduler
from hotseat.lease.controller import list_current_leases
from hotseat.lease.options import MessageCallback, parse_lease_options
from hotseat.lease.request import create_reservation_request
from hotseat.units import Size

ON_WAIT_DELAY_S = 0.2


class CommandReservation:
    """A context manager. The constructor raises `ValueError` for invalid options.

    `on_message` receives the queue position while the request waits, and a warning if the connection is lost.
    """

    def __init__(
        self,
        address: GatewayAddress,
        *,
        memory: Size | None,
        is_exclusive: bool,
        priority: int,
        label: str,
        on_message: MessageCallback,
    ) -> None:
        config = parse_lease_options(
            priority=priority,
            label=label,
            memory=memory,
            exclusive=is_exclusive,
            on_wait=on_message,
            on_wait_after=ON_WAIT_DELAY_S,
        )
        self._scheduler = RemoteScheduler(address, on_lost=on_message)
        self._request = create_reservation_request(self._scheduler, config)

    def __enter__(self) -> dict[str, str]:
        """Wait for the grant, and return the variables to add to the command's environment."""
        self._request.__enter__()
        return self._scheduler.build_environment(list_current_leases()[0].request)

    def __exit__(self, *exception_info: Any) -> None:
        self._request.__exit__(*exception_info)
