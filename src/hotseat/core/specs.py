"""The scheduler's declarative inputs: the models, and the machine that they share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from hotseat.status import RAM as RAM  # bytes of host memory on the replica's node, unless that is the device itself
from hotseat.units import Size, parse_size

# Amounts by resource name. A resource that the machine does not list is unlimited.
type ResourceAmounts = Mapping[str, int]

DEVICE = "device"  # bytes on whichever device the replica is placed on
WORKERS = "workers"
REPLICAS = "seats"  # a limit on the number of loaded replicas; the name is public in `Status.limits`

WHOLE_DEVICE = 1 << 60  # as a size: all of the device's allocatable capacity
UNKNOWN_CAPACITY = WHOLE_DEVICE  # as a capacity: the device's size is not known

OFFLOADED_TIER = "offloaded"


class TierSpec(Struct, frozen=True):
    """A residency tier between resident and unloaded, and the resources that a replica uses in it."""

    resources: ResourceAmounts = {}
    name: str = OFFLOADED_TIER


class TierTimings(Struct, frozen=True):
    offload_s: float | None = None
    restore_s: float | None = None


class LearnedStats(Struct, frozen=True):
    """What the scheduler has learned about a model and can be given back in a later run. None: not measured."""

    load_s: float | None = None
    lease_s: float | None = None
    tiers: Mapping[str, TierTimings] = {}
    oom_floor_bytes: int = 0  # it ran out of memory with less


class ModelSpec(Struct, frozen=True):
    """A loadable model, and the resources that it uses in each residency tier."""

    name: str
    resources: ResourceAmounts = {}  # while resident; `resources[DEVICE]` is its preferred size
    # Nearest to the device first. A replica can be offloaded from a tier to any later one, and restored from any.
    # The first tier must preserve the replica's state, since paused leases wait in it.
    offload_tiers: tuple[TierSpec, ...] = ()
    min_device_bytes: int | None = None  # used when the preferred size would fail a request; None: the preferred size
    elastic_min_bytes: int | None = None  # the least that it runs with, by streaming the rest; None: it cannot stream
    loads_offloaded: bool = False  # `load` leaves the replica in the first offload tier, and `restore` follows
    is_divisible: bool = False  # an offloaded replica can retain any part of its weights on the device
    shared_bytes: ResourceAmounts = {}  # further device bytes by allocation name, counted once for all who name it
    devices: tuple[str, ...] = ()  # the devices that it may be placed on; empty: any
    device_count: int = 1  # how many devices of one node each replica spans
    slots: int | None = None  # concurrent callers for each replica; None: unlimited
    max_replicas: int = 1
    priority: int = 0
    starvation_timeout_s: float | None = None
    ttl_s: float | None = None
    eviction_cost_factor: float = 1.0
    needs_stable_memory: bool = False  # its load measures free memory, so no other transition may run on its devices
    is_exclusive: bool = False
    is_service: bool = False  # once loaded it is never evicted, and no concurrency limit applies to it
    is_cache: bool = False  # memory that only speeds up other loads: started by `CacheRequested`, and never leased
    learned_stats: LearnedStats = LearnedStats()
    backend_config: Any = None  # opaque to the core; when it changes, the existing replicas terminate

    @property
    def preferred_device_bytes(self) -> int:
        return self.resources.get(DEVICE, 0)

    @property
    def can_shrink(self) -> bool:
        return self.min_device_bytes is not None and self.min_device_bytes < self.preferred_device_bytes

    @property
    def is_elastic(self) -> bool:
        return self.elastic_min_bytes is not None and self.device_count == 1 and bool(self.offload_tiers)

    @property
    def first_tier(self) -> str:
        return self.offload_tiers[0].name if self.offload_tiers else OFFLOADED_TIER

    def get_tier_resources(self, tier: str) -> ResourceAmounts:
        """Return the resources used in `tier`. A new spec may have dropped the tier that a replica is still in."""
        return next((spec.resources for spec in self.offload_tiers if spec.name == tier), {})


class DeviceSpec(Struct, frozen=True):
    """A pool of memory: one GPU, or a machine's RAM."""

    name: str  # unique across nodes
    capacity_bytes: int = UNKNOWN_CAPACITY
    external_bytes: int = 0  # used by other programs
    node: str = ""

    @property
    def allocatable_bytes(self) -> int:
        return self.capacity_bytes - self.external_bytes

    @property
    def has_known_capacity(self) -> bool:
        return self.capacity_bytes < UNKNOWN_CAPACITY


type Placement = tuple[DeviceSpec, ...]  # the devices that one replica is on


class ColocationRules(Protocol):
    """Which models may be resident together on one node, regardless of their sizes."""

    def get_compatible_sets(self, model: str, residents: frozenset[str]) -> Iterable[frozenset[str]]:
        """Return the maximal subsets of `residents` that may stay when `model` loads: at least one, the best first."""


class MachineSpec(Struct, frozen=True):
    """The limits on what is loaded and on what runs."""

    devices: tuple[DeviceSpec, ...] = (DeviceSpec("gpu"),)
    limits: ResourceAmounts = {}  # RAM, WORKERS, REPLICAS: for all nodes together, or for one by `qualify_name`
    colocation_rules: ColocationRules | None = None
    max_running: int | None = None
    max_loading: int | None = None
    starvation_timeout_s: float | None = None


def list_placements(devices: Sequence[DeviceSpec], device_count: int) -> list[Placement]:
    """Return every run of `device_count` consecutive devices on one node."""
    runs = (tuple(devices[start : start + device_count]) for start in range(len(devices) - device_count + 1))
    return [run for run in runs if len({device.node for device in run}) == 1]


def qualify_name(node: str, resource: str) -> str:
    """Return the cluster-wide name of a resource or device on `node`."""
    return f"{node}/{resource}"


def parse_memory_size(size: Size) -> int:
    """Return a `memory` option in bytes. Only `"all"` means `WHOLE_DEVICE`, however large a number is."""
    return WHOLE_DEVICE if size == "all" else min(parse_size(size), WHOLE_DEVICE - 1)
