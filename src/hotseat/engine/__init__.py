"""Runs the core: the driver, its runtimes, the backend protocol and the model registry."""

from hotseat.engine.backend import Backend, connect_backend
from hotseat.engine.driver import Driver, Listener
from hotseat.engine.model_registry import ModelRegistry, RegisteredModel
from hotseat.engine.preload import preload_model
from hotseat.engine.runtime import AsyncioRuntime, Runtime, ThreadRuntime

__all__ = [
    "AsyncioRuntime",
    "Backend",
    "Driver",
    "Listener",
    "ModelRegistry",
    "RegisteredModel",
    "Runtime",
    "ThreadRuntime",
    "connect_backend",
    "preload_model",
]
