"""The messages of a reservation's WebSocket. Their tags and encoded field names are a public protocol."""

from typing import Annotated

from msgspec import Meta, Struct, field

RESERVE_PATH = "/hotseat/reserve"
MAX_MESSAGE_BYTES = 4096
MAX_LABEL_LENGTH = 200
# The environment variable in which `hotseat run` passes its reservation's owner token to the command.
RESERVATION_VARIABLE = "HOTSEAT_RESERVATION"
RESERVED_BYTES_VARIABLE = "HOTSEAT_RESERVED_BYTES"
# A holder whose connection was lost tries to reserve again at this interval.
RECONNECT_INTERVAL_S = 0.1

Token = Annotated[str, Meta(max_length=100)]


class ClientMessage(Struct, tag_field="type", forbid_unknown_fields=True):
    pass


class ReserveMessage(ClientMessage, tag="reserve", omit_defaults=True):
    """Request a reservation, which lasts until the connection closes. The fields are those of `RequestSpec`."""

    memory: int | str = 0
    is_exclusive: bool = field(default=False, name="exclusive")
    priority: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0
    label: Annotated[str, Meta(max_length=MAX_LABEL_LENGTH)] = ""
    is_preemptible: bool = field(default=False, name="gives_way")
    can_offload_memory: bool = field(default=False, name="parks_memory")
    owner: Token = ""
    caller: Token = ""
    is_detached: bool = field(default=False, name="detached")
    devices: tuple[Token, ...] = ()
    is_reclaimable: bool = field(default=False, name="reclaimable")
    is_renewal: bool = field(default=False, name="renewal")  # the holder is already using what it reserves


class JoinMessage(ClientMessage, tag="join"):
    """Attach to the reservation that another connection holds, in order to yield on its behalf."""

    owner: Token


class YieldMessage(ClientMessage, tag="give_way"):
    """The holder has paused, and waits for `ResumedMessage`."""


class ReleaseRunSlotMessage(ClientMessage, tag="release_run_slot"):
    """The holder keeps its memory, and no longer takes part in exclusivity."""


class ServerMessage(Struct, tag_field="type"):
    pass


class WaitingMessage(ServerMessage, tag="waiting"):
    queue_position: int = field(name="place")
    reason: str


class GrantedMessage(ServerMessage, tag="granted", omit_defaults=True):
    devices: tuple[str, ...]
    env: dict[str, str]
    whole_device_bytes: int = 0  # the size of a reservation of "all", if the capacity is known


class PreemptionMessage(ServerMessage, tag="asked"):
    preemptor: str | None = field(name="by")  # None: preemption is no longer requested


class ResumedMessage(ServerMessage, tag="resumed"):
    pass


class ErrorMessage(ServerMessage, tag="error"):
    error: str  # the name of the exception class
    message: str
