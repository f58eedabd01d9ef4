"""The scheduler, as a lease sees it."""

from typing import Any, Protocol

from hotseat.core import LeaseYielded, Request, RequestReleased, RequestSubmitted, RunSlotReleased

type LeaseEvent = RequestSubmitted | RequestReleased | LeaseYielded | RunSlotReleased


class LeaseScheduler(Protocol):
    """A pool's own scheduler, or a gateway's over a connection. Objects for the same scheduler compare equal."""

    def send(self, event: LeaseEvent, /) -> None: ...

    def get_wait_reason(self, request: Request) -> str | None:
        """Return None unless the request is waiting."""

    def get_queue_position(self, request: Request) -> int | None:
        """Return a recent position of a waiting request, or None if none is known yet."""

    def get_model(self, request: Request) -> Any:
        """Return the leased model, a tuple for several models, or None for a reservation."""

    def get_devices(self, request: Request) -> tuple[str, ...]:
        """Return the names of the leased devices."""

    def record_use(self, request: Request, error: BaseException | None) -> None:
        """Record that the holder has finished, and is about to release its lease."""
