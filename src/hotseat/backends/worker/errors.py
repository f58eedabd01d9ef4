"""The exceptions of calls to worker processes."""

import pickle

from hotseat.errors import Error, WorkerLost


class WorkerUnusable(WorkerLost):
    """Raised in a worker that must be replaced. After most CUDA errors, only a new process can use the GPU."""


class SerializationError(Error, pickle.PicklingError):
    """A value could not be sent to or from a worker."""


class RemoteTraceback(Exception):
    """The `__cause__` of every exception that was raised in a worker. Its message is the worker's traceback."""
