"""Learns each model's peak activation memory, at negligible cost to a lease."""

import threading
from collections.abc import Hashable
from time import monotonic

import torch

SAMPLE_INTERVAL_S = 0.05
DECAY_PER_SAMPLE = 0.995
GRANULARITY_BYTES = 32 << 20  # smaller changes are not reported
FRAGMENTATION_FACTOR = 9 / 8


class ActivationProfiler[Owner: Hashable]:
    """Samples the high-water mark of torch's CUDA allocator. Other devices have none, so their peaks stay unknown."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_supported = device.type == "cuda"
        self._next_sample_at_s = 0.0
        self._baseline_bytes = 0
        self._active_owners: set[Owner] = set()  # used since the last sample
        self._peak_bytes: dict[Owner, float] = {}
        self._lock = threading.RLock()  # the garbage collector can end a lease at any point

    def get_peak_bytes(self, owner: Owner) -> int | None:
        if (peak_bytes := self._peak_bytes.get(owner)) is None:
            return None
        return round(peak_bytes * FRAGMENTATION_FACTOR / GRANULARITY_BYTES) * GRANULARITY_BYTES

    def record_use(self, owner: Owner) -> bool:
        """Record the end of a lease, and return whether to call `sample_peak` now."""
        self._active_owners.add(owner)
        return self._is_supported and (monotonic() >= self._next_sample_at_s or owner not in self._peak_bytes)

    def record_out_of_memory(self, owner: Owner, weight_bytes: int) -> None:
        """The shortfall is unknown, so the peak doubles each time."""
        with self._lock:
            self._peak_bytes[owner] = max(2 * self._peak_bytes.get(owner, 0), weight_bytes / 4, GRANULARITY_BYTES)

    def sample_peak(self) -> list[Owner]:
        """Attribute the latest peak to the models used since the last sample, and return them."""
        if not self._is_supported:
            return []
        with self._lock:
            allocated = torch.cuda.memory_stats_as_nested_dict(self._device)["allocated_bytes"]["all"]
            torch.cuda.reset_peak_memory_stats(self._device)
            # Memory that was allocated before or after, such as a restored or offloaded model, is not activations.
            peak_bytes = allocated["peak"] - max(allocated["current"], self._baseline_bytes)
            self._baseline_bytes, self._next_sample_at_s = allocated["current"], monotonic() + SAMPLE_INTERVAL_S
            owners, self._active_owners = list(self._active_owners), set()
            if len(owners) == 1:
                self._peak_bytes[owners[0]] = max(peak_bytes, DECAY_PER_SAMPLE * self._peak_bytes.get(owners[0], 0))
            else:
                excess_bytes = max(0, peak_bytes - sum(self._peak_bytes.get(owner, 0) for owner in owners))
                for owner in owners:
                    self._peak_bytes[owner] = self._peak_bytes.get(owner, 0) + excess_bytes / len(owners)
            return owners

    def remove_owner(self, owner: Owner) -> None:
        with self._lock:
            self._peak_bytes.pop(owner, None)
            self._active_owners.discard(owner)
