"""The lease holder of the current thread or task."""

import asyncio
import threading
from contextvars import ContextVar


class LeaseHolder:
    """A lease, or its proxy in another process."""

    __slots__ = ()

    def give_way(self) -> bool:
        """`yield_if_preempted`, with a check for cancellation before it and after a pause."""
        self.raise_if_cancelled()
        if has_paused := self.yield_if_preempted():
            self.raise_if_cancelled()
        return has_paused

    async def give_way_async(self) -> bool:
        self.raise_if_cancelled()
        if has_paused := await self.yield_if_preempted_async():
            self.raise_if_cancelled()
        return has_paused

    def yield_if_preempted(self) -> bool:
        """If preemption is requested, pause until the lease resumes. Return whether it paused."""
        raise NotImplementedError

    async def yield_if_preempted_async(self) -> bool:
        return await asyncio.to_thread(self.yield_if_preempted)

    def report_progress(self, value: object) -> None:
        """Pass `value` to the job's `on_progress`. Do nothing outside a job."""

    def raise_if_cancelled(self) -> None:
        """Raise `Cancelled` if the job has been cancelled. Do nothing outside a job."""

    def release_run_slot(self) -> None:
        """Stop counting for `max_running` and exclusivity, and keep the models."""


current_holder: ContextVar[LeaseHolder | None] = ContextVar("hotseat lease", default=None)


def find_running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def get_task_or_thread() -> object:
    """Return the running task or, outside one, the id of the current thread."""
    return (find_running_loop() and asyncio.current_task()) or threading.get_ident()
