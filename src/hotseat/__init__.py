"""Many models, one GPU, no thrash."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hotseat.errors import Cancelled, Closed, Deadlock, Error, LoadFailed, ModelTooLarge, UnknownModel, WorkerLost

if TYPE_CHECKING:
    from hotseat.api import give_way, give_way_async, progress, release_run_slot
    from hotseat.client.gateway_client import connect
    from hotseat.lease.lease import Lease
    from hotseat.pool.pool import Pool
    from hotseat.pool.process_pool import ProcessPool

__all__ = [
    "Cancelled",
    "Closed",
    "Deadlock",
    "Error",
    "Lease",
    "LoadFailed",
    "ModelTooLarge",
    "Pool",
    "ProcessPool",
    "UnknownModel",
    "WorkerLost",
    "connect",
    "give_way",
    "give_way_async",
    "progress",
    "release_run_slot",
]

_MODULES_BY_EXPORT = {
    "Lease": "hotseat.lease.lease",
    "Pool": "hotseat.pool.pool",
    "ProcessPool": "hotseat.pool.process_pool",
    "connect": "hotseat.client.gateway_client",
    "give_way": "hotseat.api",
    "give_way_async": "hotseat.api",
    "progress": "hotseat.api",
    "release_run_slot": "hotseat.api",
}


def __getattr__(name: str) -> Any:
    """Re-export on first use, so that a program imports only the interface that it uses."""
    if name not in _MODULES_BY_EXPORT:
        raise AttributeError(f"module 'hotseat' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_MODULES_BY_EXPORT[name]), name)
    return value
