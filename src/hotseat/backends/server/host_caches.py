"""Accounts for the host RAM that launchers hold between starts. The core admits and evicts it as a cache."""

import itertools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from hotseat.config import ModelConfig, ServerConfig
from hotseat.core import (
    DEVICE,
    RAM,
    UNKNOWN_CAPACITY,
    CacheRequested,
    ModelSpec,
    Replica,
    SpecsChanged,
    UnloadRequested,
    get_model_state_name,
)
from hotseat.engine import Driver


@dataclass(eq=False)
class HostCache:
    name: str  # as `hotseat ps` shows it
    free_memory: Callable[[], Awaitable[None]]
    users: dict[str, ServerConfig] = field(default_factory=dict)  # by model id
    is_resident: bool = False
    is_removed: bool = False
    size_bytes: int = 0  # 0: the core does not know of it yet


class HostCacheRegistry:
    """Use it on the event loop. The backend passes it the transitions of replicas whose spec has `is_cache`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._caches: dict[str, HostCache] = {}

    def create_cache(self, label: str, free_memory: Callable[[], Awaitable[None]]) -> HostCache:
        names = (label if number == 1 else f"{label} #{number}" for number in itertools.count(1))
        cache = HostCache(next(name for name in names if name not in self._caches), free_memory)
        self._caches[cache.name] = cache
        return cache

    def request_memory(self, cache: HostCache, size_bytes: int) -> bool:
        """Set the cache's size, and return whether it may hold that memory. Nothing is evicted to admit it."""
        if cache.is_removed:
            return False
        if size_bytes != cache.size_bytes:
            self._resize_cache(cache, size_bytes)
        if not cache.is_resident:
            self._driver.send(CacheRequested(cache.name))
        state_name = self._driver.query(lambda state, now_s: get_model_state_name(state, now_s, cache.name))
        cache.is_resident = state_name in ("loading", "ready")
        return cache.is_resident

    def release_memory(self, cache: HostCache) -> None:
        if cache.is_resident and not cache.is_removed:
            self._driver.send(UnloadRequested(cache.name))

    def remove_unused_caches(self, models: Mapping[str, ModelConfig]) -> None:
        """Remove the caches that serve none of the configured `models`."""
        for cache in list(self._caches.values()):
            if not any(name in models and models[name].server == server for name, server in cache.users.items()):
                cache.is_removed = True
                del self._caches[cache.name]
                if cache.size_bytes:
                    self._driver.send(SpecsChanged(removed_models=(cache.name,)))

    async def unload_cache(self, replica: Replica) -> None:
        cache: HostCache = replica.model.backend_config
        cache.is_resident = False
        await cache.free_memory()

    def _resize_cache(self, cache: HostCache, size_bytes: int) -> None:
        status = self._driver.get_status()
        if RAM in status.limits:
            resource, (used_bytes, capacity_bytes) = RAM, status.limits[RAM]
        else:  # RAM is the device itself
            device = status.devices[0]
            resource, used_bytes = DEVICE, device.used_bytes + device.taken_bytes
            capacity_bytes = device.capacity_bytes or UNKNOWN_CAPACITY
        # The core would resolve an overcommitment by evicting idle models first.
        if size_bytes - cache.size_bytes > max(0, capacity_bytes - used_bytes):
            self.release_memory(cache)
        cache.size_bytes = size_bytes
        spec = ModelSpec(cache.name, {resource: size_bytes}, is_cache=True, backend_config=cache)
        self._driver.send(SpecsChanged((spec,)))
