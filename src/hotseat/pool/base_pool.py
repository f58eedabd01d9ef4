"""The public methods that `Pool` and `ProcessPool` share."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, Unpack

from hotseat.backends.inprocess.model_source import ModelSource
from hotseat.core import (
    DEVICE,
    RAM,
    ModelSpec,
    SchedulerState,
    TierSpec,
    UnloadRequested,
    is_unload_complete,
    parse_memory_size,
    rank_models_by_cost,
)
from hotseat.engine import Driver, preload_model
from hotseat.errors import Closed, Deadlock, UnknownModel
from hotseat.lease.context import current_holder
from hotseat.lease.controller import LeaseController, list_current_leases
from hotseat.lease.options import (
    LeaseOptions,
    PauseHook,
    parse_lease_options,
    validate_counts,
    validate_durations,
    validate_priority,
)
from hotseat.lease.request import LeaseRequest, create_reservation_request
from hotseat.pool.backend import JobSpec, PoolBackend
from hotseat.pool.executor import JobExecutor
from hotseat.pool.fork import register_fork_handler
from hotseat.pool.job import Job
from hotseat.pool.job_options import JobOptions
from hotseat.pool.job_queue import JobQueue
from hotseat.pool.local_scheduler import LocalScheduler
from hotseat.pool.preload import load_and_wait, load_in_background
from hotseat.pool.shutdown import PoolShutdown, wait_for_condition
from hotseat.pool.stream import JobStream
from hotseat.status import StatusReport
from hotseat.units import Size, parse_size


class BasePool:
    """A subclass creates the driver and the backend. The first of `device_names` is the default for `add`."""

    _can_fork = False  # whether a forked child has a complete copy of an idle pool

    def __init__(
        self,
        driver: Driver,
        backend: PoolBackend,
        *,
        device_names: Sequence[str],
        max_queued: int | None,
        scheduler: LocalScheduler | None = None,
    ) -> None:
        self._driver = driver
        self._pool_backend = backend
        self._device_names = device_names
        self._scheduler = scheduler or LocalScheduler(driver)
        self._sources: dict[str, ModelSource] = {}
        self._job_queue = job_queue = JobQueue(max_queued)
        self._shutdown = PoolShutdown(driver, backend, job_queue)
        self._job_executor = JobExecutor(self._scheduler, backend, job_queue, self._shutdown)
        register_fork_handler(self, BasePool._handle_fork)

    def add(
        self,
        name: str,
        model: Any = None,
        *,
        load: Callable[[], Any] | None = None,
        unload: Callable[[Any], object] | None = None,
        wake: Callable[[Any], object] | None = None,
        park: Callable[[Any], object] | None = None,
        memory: Size | None = None,
        ram: Size | None = None,
        slots: int | None = 1,
        priority: int = 0,
        patience: float | None = None,
        ttl: float | None = None,
        exclusive: bool = False,
        service: bool = False,
        streaming: bool = True,
        device: str | None = None,
    ) -> None:
        """Register a torch module or pipeline, or the model that `load()` returns. It is loaded on first use."""
        self._scheduler.check_process()
        if self._shutdown.has_started:
            raise Closed("The pool is closed, and accepts no more models.")
        if not isinstance(name, str) or not name:
            raise TypeError(f"The first argument is the model's name, as in add('chat', ...), not {type(name)}.")
        validate_counts(slots=slots)
        validate_durations(patience=patience, ttl=ttl)
        validate_priority(priority)
        if device is not None and str(device) not in self._device_names:
            known_devices = ", ".join(self._device_names)
            raise ValueError(f"The pool has no device {device!r}, only {known_devices}. Add it to budget=.")
        source = ModelSource(model, load, unload, restore=wake, offload=park, may_stream=bool(streaming))
        host_resources = {} if ram is None else {RAM: parse_size(ram)}
        spec = ModelSpec(
            name,
            resources=host_resources | ({} if memory is None else {DEVICE: parse_memory_size(memory)}),
            offload_tiers=(TierSpec(host_resources),) if park else (),
            loads_offloaded=park is not None,
            devices=(self._device_names[0] if device is None else str(device),),
            slots=slots,
            priority=priority or 0,
            starvation_timeout_s=patience,
            ttl_s=ttl,
            is_exclusive=bool(exclusive),
            is_service=bool(service),
            backend_config=source,
        )
        if self._sources.setdefault(name, source) is not source:
            raise ValueError(f"A model named {name!r} already exists. To replace it, call remove({name!r}) first.")
        try:
            self._pool_backend.register_model(spec)
        except BaseException:
            del self._sources[name]
            raise
        if service:
            preload_model(self._driver, name)

    def remove(self, name: str) -> Any:
        """Unload and unregister a model once its leases have ended. Return the object passed to `add`, if any."""
        self._check_model_name(name)
        self._check_self_deadlock(f"remove({name!r})", name)
        self._pool_backend.unregister_model(name)
        wait_for_condition(self._driver, partial(is_unload_complete, model=name))
        source = self._release_model(name)
        return source and source.instance

    def preload(
        self, name: str, *, wait: bool = True, priority: int | None = None, timeout: float | None = None
    ) -> None:
        """Make a model ready, as a request for it would. It can be evicted again like any idle model."""
        self._check_model_name(name)
        config = parse_lease_options(priority=priority, timeout=timeout, label=f"preloading {name}")
        lease = LeaseController(self._scheduler, (name,), config, can_share_caller=True)
        if wait:
            load_and_wait(self._driver, lease)
        else:
            load_in_background(self._driver, lease)

    def unload(self, name: str) -> None:
        """Unload a model once its leases have ended. It stays registered, and its next request loads it again."""
        self._check_model_name(name)
        self._check_self_deadlock(f"unload({name!r})", name)
        self._driver.send(UnloadRequested(name))
        wait_for_condition(self._driver, partial(is_unload_complete, model=name))

    def reserve(
        self, *, park: PauseHook | None = None, wake: PauseHook | None = None, **options: Unpack[LeaseOptions]
    ) -> LeaseRequest:
        """Request `memory` with no model, `exclusive` use of the devices, or both."""
        return create_reservation_request(self._scheduler, parse_lease_options(park=park, wake=wake, **options))

    def submit[T](self, name: str, fn: Callable[..., T], /, *args: Any, **options: Unpack[JobOptions]) -> Future[T]:
        """Run `fn(model, *args)` once a lease on the model is granted."""
        return self._job_executor.submit_job(JobSpec(name, fn, args, options))

    async def run[T](self, name: str, fn: Callable[..., T], /, *args: Any, **options: Unpack[JobOptions]) -> T:
        """`submit` for a coroutine. Cancelling it cancels the job, whose lease lasts until `fn` has stopped."""
        job: Future[T] = await self._job_executor.submit_awaited_job(JobSpec(name, fn, args, options))
        return await asyncio.wrap_future(job)

    def stream[T](
        self, name: str, fn: Callable[..., Iterable[T]], /, *args: Any, **options: Unpack[JobOptions]
    ) -> JobStream[T]:
        """Iterate with `async for` over the generator `fn(model, *args)`, which runs on one thread under one lease."""
        spec = JobSpec(name, fn, args, options, is_stream=True)
        return JobStream(lambda channel: self._job_executor.submit_awaited_job(spec, channel))

    def map[T](
        self, name: str, fn: Callable[..., T], /, *iterables: Iterable[Any], **options: Unpack[JobOptions]
    ) -> Iterator[T]:
        """Submit a job for each tuple of arguments now, and iterate over the results in order."""
        specs = (JobSpec(name, fn, args, options) for args in zip(*iterables, strict=False))
        jobs = deque(map(self._job_executor.submit_job, specs))
        return _iterate_results(jobs)

    def wanted(self) -> list[str]:
        """Return the models' names, ordered by the cost of serving one more request."""
        self._scheduler.check_process()
        return self._driver.query(rank_models_by_cost)

    def status(self) -> StatusReport:
        """Return a snapshot of the devices, models, leases and queue. It prints as tables."""
        self._scheduler.check_process()
        return StatusReport.from_status(self._driver.get_status())

    def close(self, *, cancel: bool = False, timeout: float | None = None) -> None:
        """Wait for the jobs (with `cancel`, only those that have started) and the leases, then unload every model."""
        if self._scheduler.is_inherited:  # its jobs and workers are the parent's
            return
        self._check_self_deadlock("close()")
        try:
            if isinstance(sys.exception(), KeyboardInterrupt):
                self._shutdown.abort()
                cancel = True
            self._shutdown.wait_until_empty(cancels_queued_jobs=cancel, timeout_s=timeout)
        except KeyboardInterrupt:
            self._shutdown.abort()
            raise
        for name in list(self._sources):
            self._release_model(name)
        self._job_executor.stop_threads()
        self._pool_backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.close(cancel=error is not None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: Any) -> None:
        await asyncio.to_thread(self.__exit__, *exception_info)

    def _release_model(self, name: str) -> ModelSource | None:
        if source := self._sources.pop(name, None):
            self._pool_backend.release_model(source)
        return source

    def _handle_fork(self) -> None:
        """In a forked child, keep the pool usable if no thread other than the forking one was at work in it."""
        own_requests = {lease.request for lease in list_current_leases() if lease.scheduler is self._scheduler}

        def is_idle(state: SchedulerState, _: float) -> bool:
            is_busy = state.queues or any(replica.is_in_transition for replica in state.replicas)
            return not is_busy and own_requests.issuperset(state.leases.values())

        if (
            self._can_fork
            and self._job_queue.is_empty
            and self._driver.recover_after_fork()
            and self._driver.query(is_idle)
        ):
            self._job_executor.reset_threads()
        else:
            self._scheduler.is_inherited = True
            if own_requests:
                current_holder.set(None)

    def _check_model_name(self, name: str) -> None:
        self._scheduler.check_process()
        if name not in self._sources:
            raise UnknownModel(f"There is no model named {name!r}. The pool has: {', '.join(self._sources) or 'none'}.")

    def _check_self_deadlock(self, call_text: str, model_name: str | None = None) -> None:
        """Raise if the caller holds a lease of this pool: any lease, or one on `model_name`."""
        for lease in list_current_leases():
            if lease.scheduler is self._scheduler and (model_name is None or model_name in lease.request.spec.models):
                raise Deadlock(f"{call_text} waits for the caller's own lease on {lease.name}. Release that first.")


def validate_pool_limits(
    *, patience: float | None, max_running: int | None, max_loading: int | None, max_queued: int | None
) -> None:
    validate_counts(max_running=max_running, max_loading=max_loading, max_queued=max_queued)
    validate_durations(patience=patience)


def _iterate_results(jobs: deque[Job]) -> Iterator[Any]:
    """Cancel the jobs that have not started if one fails or the iterator is closed."""
    try:
        while jobs:
            yield jobs[0].result()
            jobs.popleft()
    finally:
        for job in jobs:
            job.cancel_if_queued()
