"""An immutable snapshot of the scheduler. Field names and state names are public, in Python and in JSON."""

from typing import Literal

from msgspec import Struct

RAM = "ram"  # the name of host memory in budgets and in `Status.limits`

# "waking" is restoring, "parking" is offloading, "parked" is offloaded, and "freeing" is unloading.
StateName = Literal["unloaded", "loading", "waking", "ready", "draining", "parking", "parked", "freeing"]


class DeviceStatus(Struct, frozen=True):
    name: str
    node: str
    capacity_bytes: int | None  # None: unknown
    used_bytes: int
    taken_bytes: int  # used by other programs


class ReplicaStatus(Struct, frozen=True):
    id: int
    model: str
    state: StateName
    age_s: float  # time in that state
    node: str
    device_bytes: dict[str, int]
    leases: int
    held: bool  # idle, and in its grace period

    @property
    def is_in_transition(self) -> bool:
        return self.state in ("loading", "waking", "parking", "freeing")


class ModelStatus(Struct, frozen=True):
    state: StateName  # of the replica that is closest to serving
    loads: int  # completed loads and restores
    resident_bytes: int
    size_bytes: int | None  # None: unknown
    leases: int
    waiting: int
    load_s: float | None  # the learned load time
    expires_in_s: float | None  # until its TTL expires
    reason: str  # for its latest transition
    streamed_bytes: int = 0  # the weights that exceed its grant, and are transferred for each forward pass


class LeaseStatus(Struct, frozen=True):
    name: str
    models: tuple[str, ...]  # empty for a reservation
    priority: int
    memory_bytes: int
    exclusive: bool
    age_s: float
    paused: bool


class RequestStatus(Struct, frozen=True):
    name: str
    models: tuple[str, ...]
    priority: int
    place: int  # queue position, from 1
    waited_s: float
    due: bool  # starving: it has waited past its starvation timeout
    reason: str  # what blocks it


class WorkerStatus(Struct, frozen=True):
    pid: int
    model: str | None  # None: the worker is empty
    state: str
    age_s: float  # time in that state
    node: str = ""


class Status(Struct, frozen=True):
    devices: tuple[DeviceStatus, ...]
    limits: dict[str, tuple[int, int]]  # usage and capacity of host RAM, workers and other counted resources
    models: dict[str, ModelStatus]
    seats: tuple[ReplicaStatus, ...]  # the replicas
    leases: tuple[LeaseStatus, ...]
    queue: tuple[RequestStatus, ...]  # at most the first 100 requests of each of the first 200 queues
    waiting: int
