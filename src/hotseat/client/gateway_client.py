"""`hotseat.connect`: reservations with the interface of a pool's, granted by a gateway."""

import logging
import os
import sys
from pathlib import Path
from typing import Self, Unpack

from hotseat.client.address import GatewayAddress
from hotseat.client.remote_scheduler import RemoteScheduler
from hotseat.lease.controller import LeaseController
from hotseat.lease.options import LeaseConfig, LeaseOptions, MessageCallback, PauseHook, parse_lease_options
from hotseat.lease.request import LeaseRequest, create_reservation_request

log = logging.getLogger("hotseat")


class GatewayClient:
    """It holds only an address. Each reservation opens its own connection, and lasts as long as that does."""

    def __init__(self, address: GatewayAddress) -> None:
        self._address = address

    def reserve(
        self,
        *,
        park: PauseHook | None = None,
        wake: PauseHook | None = None,
        on_lost: MessageCallback | None = None,
        **options: Unpack[LeaseOptions],
    ) -> LeaseRequest:
        """As `Pool.reserve`. `on_lost` is called on another thread if the connection is lost during the lease."""
        options.setdefault("label", _get_default_label())
        scheduler = RemoteScheduler(self._address, on_lost or log.warning)
        return create_reservation_request(scheduler, parse_lease_options(park=park, wake=wake, **options))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def connect(url: str | None = None, *, api_key: str | None = None) -> GatewayClient:
    """Return a client for `url`, else HOTSEAT_URL, else the default address. `api_key` defaults to HOTSEAT_API_KEY."""
    return GatewayClient(GatewayAddress.resolve(url, api_key))


def create_pool_reservation(gateway: GatewayClient, memory_bytes: int, device_name: str) -> LeaseController:
    """Return an unsubmitted reservation of a pool's budget, which any request on the gateway can reclaim."""
    config = LeaseConfig(
        label=_get_default_label(),
        memory_bytes=memory_bytes,
        # With CUDA_VISIBLE_DEVICES, this process and the gateway may number the GPUs differently.
        devices=() if "CUDA_VISIBLE_DEVICES" in os.environ else (device_name,),
        is_reclaimable=True,
    )
    return LeaseController(RemoteScheduler(gateway._address, log.warning), (), config, can_share_caller=False)


def _get_default_label() -> str:
    script_path = Path(getattr(sys.modules["__main__"], "__file__", "python"))
    return f"{script_path.name} (pid {os.getpid()})"
