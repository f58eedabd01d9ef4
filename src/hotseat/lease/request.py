"""The result of `use` and `reserve`: a request that has not been submitted yet."""

from collections.abc import Awaitable
from typing import Any

from hotseat.errors import Error
from hotseat.lease.block_exit import LeaseBlock, guard_exit
from hotseat.lease.controller import LeaseController, list_current_leases
from hotseat.lease.lease import Lease
from hotseat.lease.options import LeaseConfig
from hotseat.lease.scheduler import LeaseScheduler


class LeaseRequest(LeaseBlock):
    """Enter it with `with` or `async with`, or call `acquire` for a lease that can be passed between threads."""

    def __init__(self, scheduler: LeaseScheduler, models: tuple[str, ...], config: LeaseConfig) -> None:
        self._scheduler = scheduler
        self._models = models
        self._config = config

    def acquire(self) -> Lease:
        """Wait for a lease that belongs to no thread. The caller must `release` it."""
        lease = self._create_unscoped_lease()
        try:
            lease.acquire()
            return Lease(lease)
        except BaseException:
            self._cancel(lease)
            raise

    async def acquire_async(self) -> Lease:
        """`acquire` for a coroutine."""
        lease = self._create_unscoped_lease()
        try:
            await lease.acquire_async()
            return Lease(lease)
        except BaseException:
            self._cancel(lease)
            raise

    def __enter__(self) -> Any:
        lease = LeaseController(self._scheduler, self._models, self._config, can_share_caller=True)
        try:
            lease.acquire()
            return self._enter_lease(lease)
        except BaseException:
            self._cancel(lease)
            raise

    async def __aenter__(self) -> Any:
        lease = LeaseController(self._scheduler, self._models, self._config, can_share_caller=True)
        try:
            await lease.acquire_async()
            return self._enter_lease(lease)
        except BaseException:
            self._cancel(lease)
            raise

    @guard_exit
    def __exit__(self, _: object = None, error: BaseException | None = None, __: object = None) -> None:
        self._exit_block(error)

    @guard_exit
    def __aexit__(self, _: object = None, error: BaseException | None = None, __: object = None) -> Awaitable[None]:
        self._exit_block(error)  # not in the coroutine, which starts after `async with` has dropped this method
        return _return_none()

    def _enter_lease(self, lease: LeaseController) -> Any:
        if self._entered_lease:
            raise Error("This request has already been entered. Call `use` or `reserve` once for each `with`.")
        self._entered_lease = lease
        lease.enter_context()
        return lease.model if self._models else Lease(lease)

    def _cancel(self, lease: LeaseController) -> None:
        if self._entered_lease is lease:
            self._entered_lease = None
        lease.exit_context()

    def _create_unscoped_lease(self) -> LeaseController:
        # It may move to another thread, so it must not pause with the enclosing block unless it needs that one's slot.
        is_reentrant = any(set(self._models) & set(lease.request.spec.models) for lease in list_current_leases())
        return LeaseController(self._scheduler, self._models, self._config, can_share_caller=is_reentrant)


async def _return_none() -> None:
    pass


def create_reservation_request(scheduler: LeaseScheduler, config: LeaseConfig) -> LeaseRequest:
    if not config.memory_bytes and not config.is_exclusive:
        raise ValueError("There is nothing to reserve. Pass memory=, exclusive=True, or both.")
    if (config.offload_memory is None) != (config.restore_memory is None):
        raise ValueError("Pass park= and wake= together: park frees your memory before a pause, and wake restores it.")
    return LeaseRequest(scheduler, (), config)
