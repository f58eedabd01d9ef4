"""Ray actors with statically typed calls."""

from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class TypedActor[A]:
    """Starts an instance of `actor_type` on a node. A call names its method as `ActorType.method`."""

    def __init__(self, actor_type: type[A], node_id: str, **options: Any) -> None:
        _require_connection()
        affinity = NodeAffinitySchedulingStrategy(node_id, soft=False)
        remote_class: Any = ray.remote(actor_type)
        self._handle = remote_class.options(num_cpus=0, scheduling_strategy=affinity, **options).remote()

    def call_coroutine[*Args, R](self, method: Callable[[A, *Args], Awaitable[R]], *args: *Args) -> Future[R]:
        """Start a call to an `async def` method. Ray awaits the coroutine in the actor."""
        future: Future[Any] = self.call(method, *args)
        return future

    def call[*Args, R](self, method: Callable[[A, *Args], R], *args: *Args) -> Future[R]:
        """Start the call. The future fails with `RayTaskError` if the method raised, or else with a `RayError`."""
        future: Future[R] = Future()
        try:
            _require_connection()
            future = getattr(self._handle, method.__name__).remote(*args).future()
        except RayError as error:
            future.set_exception(error)
        return future

    def kill(self) -> None:
        with suppress(RayError, ValueError):  # the handle is from a connection that has ended
            _require_connection()
            ray.kill(self._handle)


def summarize_error(error: BaseException) -> str:
    """Return the last line: Ray's errors end with their cause, after identifiers or a traceback."""
    return (str(error).strip().splitlines() or [repr(error)])[-1].strip().rstrip(".")[:300]


def _require_connection() -> None:
    """Raise if Ray is disconnected, since any call to it would then start a new cluster."""
    if not ray.is_initialized():
        raise RayError("This program has disconnected from Ray.")
