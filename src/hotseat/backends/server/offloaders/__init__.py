"""Offloaders: the ways to free a server's device memory while its process stays alive."""

from hotseat.backends.server.offloaders.base import Offloader, OffloadTarget
from hotseat.backends.server.offloaders.registry import select_offloaders

__all__ = ["OffloadTarget", "Offloader", "select_offloaders"]
