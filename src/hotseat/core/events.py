"""The core's inputs (events) and outputs (actions)."""

from enum import StrEnum

from msgspec import Struct

from hotseat.core.replica import Replica, TransitionCause, TransitionKind
from hotseat.core.request import BaseRequest, Request, ResumeRequest
from hotseat.core.specs import MachineSpec, ModelSpec
from hotseat.errors import Error


class RequestSubmitted(Struct, frozen=True):
    """If the request is granted in this step without queueing, `on_update` is not called: read its `state`."""

    request: Request


class RequestReleased(Struct, frozen=True):
    """The caller is done with the request, in whatever state it is. Idempotent."""

    request: BaseRequest
    error: Error | None = None  # if the request is still waiting, it fails with this


class RequestAwaited(Struct, frozen=True):
    """The leases of `holders`, and no others, cannot end or pause until `request` has ended."""

    request: Request
    holders: tuple[Request, ...]


class LeaseYielded(Struct, frozen=True):
    """The holder of `request` has stopped using its lease and its caller's others, until `resume_request` ends."""

    request: Request
    resume_request: ResumeRequest


class RunSlotReleased(Struct, frozen=True):
    """The lease of `request` keeps its replicas, but no longer counts for `max_running` or exclusivity. Idempotent."""

    request: Request


class TransitionFinished(Struct, frozen=True):
    replica: Replica
    error: BaseException | None = None
    overhead_s: float = 0.0  # spent on other work, such as starting a worker, and excluded from the learned timings


class ReplicaLost(Struct, frozen=True):
    """The replica died. The requests that lease it get `error`, and must still be released."""

    replica: Replica
    error: Error


class BackgroundWorkStarted(Struct, frozen=True):
    """The replica is working with no open request. `request` gets a lease with no slot, or ends if it is not ready."""

    replica: Replica
    request: Request


class SpecsChanged(Struct, frozen=True):
    """Models were added, resized, redefined or removed, or the machine changed. All of it applies atomically.

    Replicas on a device that the new machine lacks are lost.
    """

    models: tuple[ModelSpec, ...] = ()
    removed_models: tuple[str, ...] = ()
    machine: MachineSpec | None = None


class CacheRequested(Struct, frozen=True):
    """Load the cache if it has no replica and fits without an eviction. Otherwise nothing happens."""

    model: str


class UnloadRequested(Struct, frozen=True):
    model: str | None = None  # None: every model


class ShutdownRequested(Struct, frozen=True):
    """Waiting requests fail, leases run to their end, and then every replica is unloaded."""


class TimerFired(Struct, frozen=True):
    pass


type Event = (
    RequestSubmitted
    | RequestReleased
    | RequestAwaited
    | LeaseYielded
    | RunSlotReleased
    | TransitionFinished
    | ReplicaLost
    | BackgroundWorkStarted
    | SpecsChanged
    | CacheRequested
    | UnloadRequested
    | ShutdownRequested
    | TimerFired
)


class Transition(Struct, frozen=True):
    """Run the transition on the backend, and answer with `TransitionFinished`. A replica has one at a time."""

    replica: Replica
    kind: TransitionKind
    cause: TransitionCause
    reason: str

    def __str__(self) -> str:
        return f"{self.kind.name.lower()} {self.replica.model.name}: {self.reason}"


class CancelLoad(Struct, frozen=True):
    """Cancel the replica's load if the backend can. `TransitionFinished` must still follow."""

    replica: Replica


class NotifyRequest(Struct, frozen=True):
    """Call `request.on_update`."""

    request: BaseRequest


class NoticeKind(StrEnum):
    """The values are public in the decision history."""

    READY = "ready"
    FAILURE = "failed"
    GRACE_PERIOD = "hold"
    DRAIN = "drain"
    PAUSE = "pause"
    RESUME = "resume"
    ADVICE = "advice"


class Notice(Struct, frozen=True):
    """A message for the log and the decision history. It requires no work."""

    kind: NoticeKind
    model: str
    text: str

    def __str__(self) -> str:
        return self.text


type Action = Transition | CancelLoad | NotifyRequest | Notice


class ReplicaBusy(Exception):
    """Raised by a backend's `offload` or `unload` that did nothing because the replica has background work.

    `request` is granted a lease on the replica, as for `BackgroundWorkStarted`.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
