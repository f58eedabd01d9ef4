"""The scheduler of a pool, as its leases and jobs see it."""

from functools import partial
from typing import Any

from hotseat.core import (
    BaseRequest,
    Event,
    LeaseYielded,
    Request,
    RequestState,
    RequestSubmitted,
    get_queue_positions,
    get_wait_reason,
)
from hotseat.engine import Driver
from hotseat.errors import Error
from hotseat.lease.snapshot import SharedSnapshot


class LocalScheduler:
    """A `LeaseScheduler` for a driver in this process. Its leases give no access to model objects."""

    def __init__(self, driver: Driver) -> None:
        self.is_inherited = False  # this process is a forked child, in which the driver cannot be used
        self._driver = driver
        self._queue_positions: SharedSnapshot[dict[BaseRequest, int]] = SharedSnapshot({})

    def check_process(self) -> None:
        if self.is_inherited:
            raise Error(
                "This pool belongs to the parent process, since its workers, jobs or leases were active at the fork. "
                "Create a pool in the child process."
            )

    def send(self, event: Event, /) -> None:
        if not self.is_inherited:
            self._driver.send(event)
        elif isinstance(event, RequestSubmitted):
            self.check_process()
        elif isinstance(event, LeaseYielded):
            event.resume_request.state = RequestState.ENDED

    def get_wait_reason(self, request: Request) -> str | None:
        return self._driver.query(partial(get_wait_reason, request=request))

    def get_queue_position(self, request: Request) -> int | None:
        return self._queue_positions.get_value(partial(self._driver.query, get_queue_positions)).get(request)

    def get_model(self, request: Request) -> Any:
        return None

    def get_devices(self, request: Request) -> tuple[str, ...]:
        replicas = request.get_lease().replicas
        return tuple(dict.fromkeys(device.name for replica in replicas for device in replica.placement))

    def record_use(self, request: Request, error: BaseException | None) -> None:
        pass
