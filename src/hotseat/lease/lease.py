"""The public `Lease` class."""

from typing import Any, Self

from hotseat.lease.block_exit import LeaseBlock, guard_exit
from hotseat.lease.controller import LeaseController


class Lease(LeaseBlock):
    """Permission to use models, memory or the whole GPU, until `release`. Any thread may use it."""

    def __init__(self, controller: LeaseController) -> None:
        self._controller = controller

    @property
    def model(self) -> Any:
        """The model, a tuple if several were requested, or None for a reservation."""
        return self._controller.model

    @property
    def devices(self) -> tuple[str, ...]:
        """The names of the devices that hold its models and memory."""
        return self._controller.scheduler.get_devices(self._controller.request)

    def release(self, error: BaseException | None = None) -> None:
        """End the lease. Idempotent. If `error` is an out-of-memory error, the model gets more headroom next time."""
        self._controller.release(error)

    def give_way(self) -> bool:
        """Pause here if a request of higher priority is waiting for this lease. Return whether it paused."""
        return self._controller.give_way()

    async def give_way_async(self) -> bool:
        """`give_way` for a coroutine."""
        return await self._controller.give_way_async()

    def release_run_slot(self) -> None:
        """Let other requests run beside this lease, despite `max_running` and `exclusive`. It keeps its models."""
        self._controller.release_run_slot()

    def __enter__(self) -> Self:
        self._entered_lease = self._controller
        self._controller.enter_context()
        return self

    @guard_exit
    def __exit__(self, _: object = None, error: BaseException | None = None, __: object = None) -> None:
        self._entered_lease = self._controller  # `ExitStack.push` calls no `__enter__`
        self._exit_block(error)

    def __repr__(self) -> str:
        request = self._controller.request
        state = request.lease.state if request.lease else request.state
        return f"<Lease on {request.spec.name}, {state.name.lower()}>"
