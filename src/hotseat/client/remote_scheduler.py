"""A gateway's scheduler, reached through one connection for each request."""

import os
import secrets
from weakref import WeakKeyDictionary

from hotseat.client.address import GatewayAddress
from hotseat.client.connection import ReservationConnection
from hotseat.client.protocol import (
    MAX_LABEL_LENGTH,
    RESERVATION_VARIABLE,
    RESERVED_BYTES_VARIABLE,
    JoinMessage,
    ReserveMessage,
)
from hotseat.core import (
    WHOLE_DEVICE,
    BaseRequest,
    LeaseYielded,
    Request,
    RequestReleased,
    RequestSpec,
    RequestSubmitted,
    RunSlotReleased,
)
from hotseat.lease.options import MessageCallback
from hotseat.lease.scheduler import LeaseEvent

# The tokens that identify this process's owners and callers to a gateway.
_tokens_by_identity: WeakKeyDictionary[object, str] = WeakKeyDictionary()


class RemoteScheduler:
    """A `LeaseScheduler`. With `joined_owner`, a request joins that owner's reservation and reserves nothing itself."""

    def __init__(self, address: GatewayAddress, on_lost: MessageCallback, joined_owner: str = "") -> None:
        self.address = address
        self._on_lost = on_lost
        self._joined_owner = joined_owner
        self._connections: dict[BaseRequest, ReservationConnection] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteScheduler) and other.address.url == self.address.url

    def __hash__(self) -> int:
        return hash(self.address.url)

    def send(self, event: LeaseEvent, /) -> None:
        match event:
            case RequestSubmitted(request):
                owner = self._joined_owner
                message = JoinMessage(owner) if owner else _build_reserve_message(request.spec)
                self._connections[request] = ReservationConnection(self.address, request, message, self._on_lost)
            case LeaseYielded(request, resume_request):
                if connection := self._connections.get(request):
                    connection.yield_lease(resume_request)
            case RunSlotReleased(request):
                if connection := self._connections.get(request):
                    connection.release_run_slot()
            case RequestReleased():
                if connection := self._connections.pop(event.request, None):
                    connection.close()

    def get_wait_reason(self, request: Request) -> str:
        return self._connections[request].waiting_message.reason

    def get_queue_position(self, request: Request) -> int:
        return self._connections[request].waiting_message.queue_position

    def get_model(self, request: Request) -> None:
        """Return None: a gateway grants only reservations."""

    def get_devices(self, request: Request) -> tuple[str, ...]:
        return self._connections[request].granted_message.devices

    def record_use(self, request: Request, error: BaseException | None) -> None:
        """Do nothing: a reservation has no model to learn about."""

    def build_environment(self, request: Request) -> dict[str, str]:
        """Return the variables that a command needs to use the granted devices, and to join the reservation."""
        spec, granted = request.spec, self._connections[request].granted_message
        reserved_bytes = granted.whole_device_bytes if spec.memory_bytes == WHOLE_DEVICE else spec.memory_bytes
        environment = {name: value for name, value in granted.env.items() if name.startswith("CUDA_")}
        if spec.memory_bytes:
            environment[RESERVED_BYTES_VARIABLE] = str(reserved_bytes)
        return environment | {"HOTSEAT_URL": self.address.url, RESERVATION_VARIABLE: _get_owner_token(spec)}


def _build_reserve_message(spec: RequestSpec) -> ReserveMessage:
    return ReserveMessage(
        memory="all" if spec.memory_bytes == WHOLE_DEVICE else spec.memory_bytes,
        is_exclusive=spec.is_exclusive,
        priority=spec.priority or 0,
        label=spec.label[:MAX_LABEL_LENGTH],
        is_preemptible=spec.is_preemptible,
        can_offload_memory=spec.can_offload_memory,
        owner=_get_owner_token(spec),
        caller=_get_token(spec.caller),
        is_detached=spec.is_detached,
        devices=spec.devices,
        is_reclaimable=spec.is_reclaimable,
    )


def _get_owner_token(spec: RequestSpec) -> str:
    """Under `hotseat run`, every request is nested in the command's reservation."""
    return os.environ.get(RESERVATION_VARIABLE) or _get_token(spec.owner)


def _get_token(identity: object) -> str:
    return _tokens_by_identity.setdefault(identity, secrets.token_hex(16))
