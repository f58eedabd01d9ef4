"""The interface between `BasePool` and the place where its models live."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from msgspec import Struct

from hotseat.backends.inprocess.model_source import ModelSource
from hotseat.core import ModelSpec
from hotseat.lease.controller import LeaseController


class JobSpec(Struct, frozen=True):
    """A call of `function(model, *args)` under a lease on the model."""

    model_name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: Mapping[str, Any]  # the public keywords, as passed
    is_stream: bool = False


class PoolBackend(Protocol):
    @property
    def job_timeout_options(self) -> frozenset[str]:
        """The names of the durations that a job accepts in addition to `JobOptions`."""

    def register_model(self, spec: ModelSpec) -> None:
        """Complete the declared spec and publish it. Its `backend_config` is a `ModelSource`."""

    def unregister_model(self, name: str) -> None:
        """Remove the model from the scheduler, which unloads its replicas once they are idle."""

    def release_model(self, source: ModelSource) -> None:
        """Free what is kept for a model whose last replica has been unloaded."""

    def run_job(self, job: JobSpec, lease: LeaseController) -> Any:
        """Run a granted job on the calling thread. The result of a stream is an iterator."""

    def abort_jobs(self) -> bool:
        """Kill the running jobs. Return False if that is not possible."""

    def close(self) -> None:
        """Free what remains after the last replica has been unloaded. Idempotent."""
