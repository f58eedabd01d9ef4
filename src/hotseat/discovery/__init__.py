"""Finds models on this machine: in files, directories and other programs' stores. It never writes to them."""

from hotseat.discovery.directory import GgufFileScanner, scan_directory
from hotseat.discovery.hub_cache import find_cached_model, get_hub_cache_directory
from hotseat.discovery.hub_names import HubReference
from hotseat.discovery.model import DiscoveredModel, ModelFormat, ModelKind, ScanResult, SkippedModel
from hotseat.discovery.stores import ModelStore, list_stores

__all__ = [
    "DiscoveredModel",
    "GgufFileScanner",
    "HubReference",
    "ModelFormat",
    "ModelKind",
    "ModelStore",
    "ScanResult",
    "SkippedModel",
    "find_cached_model",
    "get_hub_cache_directory",
    "list_stores",
    "scan_directory",
]
