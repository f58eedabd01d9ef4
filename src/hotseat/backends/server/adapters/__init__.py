"""One adapter for each inference engine, with all that hotseat knows about it."""

from hotseat.backends.server.adapters.base import ContextSizes, EngineAdapter, PromptCache, SleepApi
from hotseat.backends.server.adapters.registry import ADAPTERS, GENERIC_ADAPTER, find_adapter, get_adapter

__all__ = [
    "ADAPTERS",
    "GENERIC_ADAPTER",
    "ContextSizes",
    "EngineAdapter",
    "PromptCache",
    "SleepApi",
    "find_adapter",
    "get_adapter",
]
