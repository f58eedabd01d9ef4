"""A reservation of memory or of the whole GPU, held for another program."""

import asyncio

from hotseat.client.protocol import ReserveMessage
from hotseat.core import (
    LeaseYielded,
    Request,
    RequestReleased,
    RequestSpec,
    RequestState,
    RequestSubmitted,
    ResumeRequest,
    RunSlotReleased,
    parse_memory_size,
)
from hotseat.errors import Error
from hotseat.gateway.state import Gateway


class GatewayReservation:
    """Submits its request when it is constructed. Raises `ValueError` or `Error` if `message` is invalid."""

    def __init__(self, gateway: Gateway, message: ReserveMessage, client_address: str) -> None:
        memory_bytes = parse_memory_size(message.memory)
        if not memory_bytes and not message.is_exclusive:
            raise ValueError('There is nothing to reserve. Give "memory", "exclusive": true, or both.')
        spec = RequestSpec(
            priority=message.priority,
            owner=message.owner or None,
            caller=(message.owner, message.caller) if message.owner else None,
            is_detached=message.is_detached,
            memory_bytes=memory_bytes,
            devices=_select_devices(gateway, message, client_address) if memory_bytes else (),
            is_exclusive=message.is_exclusive,
            is_preemptible=message.is_preemptible,
            can_offload_memory=message.can_offload_memory,
            is_reclaimable=message.is_reclaimable,
            label=message.label,
        )
        self.request = Request(spec, self._notify_subscribers)
        self.subscribers: set[asyncio.Event] = set()  # each is set when the reservation changes
        self._driver = gateway.driver
        self._resume_request: ResumeRequest | None = None
        self._yielded_to: str | None = None
        self._release_error: Error | None = None
        self._driver.send(RequestSubmitted(self.request))

    @property
    def error(self) -> Error | None:
        return self.request.error or self._release_error

    @property
    def is_paused(self) -> bool:
        return self._resume_request is not None and self._resume_request.state is not RequestState.ENDED

    @property
    def preemptor(self) -> str | None:
        """The request to yield to. It stays set during the pause, so that the command's other processes pause too."""
        if self.is_paused:
            return self._yielded_to
        return self.request.lease.preemptor if self.request.lease else None

    def yield_if_preempted(self) -> None:
        if not self.is_paused and (preemptor := self.preemptor):
            self._yielded_to, self._resume_request = preemptor, ResumeRequest(on_update=self._notify_subscribers)
            self._driver.send(LeaseYielded(self.request, self._resume_request))
        self._notify_subscribers()

    def release_run_slot(self) -> None:
        if self.request.state is RequestState.GRANTED:
            self._driver.send(RunSlotReleased(self.request))

    def release(self, error: Error) -> None:
        """Release the reservation. Its remaining connections receive `error`."""
        self._release_error = self._release_error or error
        self._driver.send(RequestReleased(self.request))
        if self._resume_request:
            self._driver.send(RequestReleased(self._resume_request))
        self._notify_subscribers()

    def _notify_subscribers(self, _: object = None) -> None:
        for subscriber in self.subscribers:
            subscriber.set()


def _select_devices(gateway: Gateway, message: ReserveMessage, client_address: str) -> tuple[str, ...]:
    """Return the client's reservable devices, restricted to `message.devices` if that names any of them."""
    reservable = gateway.backend.get_reservable_devices(client_address)
    machine = gateway.driver.query(lambda state, _: state.machine)
    known = reservable or tuple(device.name for device in machine.devices)
    return tuple(name for name in known if name in message.devices) or reservable
