"""Memory capacity, measurement of memory usage, and stored memory profiles."""

from hotseat.memory.capacity import CapacityTracker
from hotseat.memory.machine_budget import MachineBudget
from hotseat.memory.resource_monitor import POLL_INTERVAL_S, ResourceMonitor

__all__ = ["POLL_INTERVAL_S", "CapacityTracker", "MachineBudget", "ResourceMonitor"]
