"""`Pool`: models that share devices inside one process."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

from hotseat.backends.inprocess.backend import InProcessBackend
from hotseat.backends.inprocess.model_source import ModelSource
from hotseat.backends.inprocess.registered_model import InProcessModel
from hotseat.client.reserved_budget import limit_budget_to_reservation
from hotseat.core import Event, MachineSpec, ModelSpec, Request, RequestSubmitted
from hotseat.engine import Driver, ModelRegistry, ThreadRuntime, connect_backend
from hotseat.lease.controller import LeaseController, get_current_lease
from hotseat.lease.options import LeaseConfig, LeaseOptions, parse_lease_options
from hotseat.lease.request import LeaseRequest
from hotseat.memory import POLL_INTERVAL_S, MachineBudget, ResourceMonitor
from hotseat.memory.usage import measure_process_usage
from hotseat.pool.backend import JobSpec
from hotseat.pool.base_pool import BasePool, validate_pool_limits
from hotseat.pool.gateway_share import GatewayShare
from hotseat.pool.local_scheduler import LocalScheduler
from hotseat.units import Size, parse_size

if TYPE_CHECKING:
    from hotseat.client.gateway_client import GatewayClient


class Pool(BasePool):
    """Decides which of its models are on the device, and who may use them, within `budget`.

    `budget` is bytes, a size such as "24GiB", a mapping from device to size, or "auto" for the free memory.
    With `gateway`, a URL or the result of `connect`, the pool reserves its budget there while it uses it.
    """

    def __init__(
        self,
        budget: Size | Mapping[str, Size] = "auto",
        *,
        device: Any = None,
        patience: float | None = None,
        max_running: int | None = None,
        max_loading: int | None = None,
        max_queued: int | None = None,
        gateway: str | GatewayClient | None = None,
    ) -> None:
        validate_pool_limits(patience=patience, max_running=max_running, max_loading=max_loading, max_queued=max_queued)
        base_machine = MachineSpec(max_running=max_running, max_loading=max_loading, starvation_timeout_s=patience)
        machine_budget = MachineBudget(budget if gateway else limit_budget_to_reservation(budget), device, base_machine)
        driver = Driver(machine_budget.machine, ThreadRuntime())
        registry: ModelRegistry[InProcessModel] = ModelRegistry(driver)
        backend = InProcessBackend(registry, machine_budget)
        connect_backend(driver, backend)
        share = None
        if gateway is not None:
            share = GatewayShare(driver, _bind_reservation_factory(gateway, budget, registry.machine.devices[0].name))
        self._can_fork = share is None
        super().__init__(
            driver,
            _InProcessPoolBackend(backend, _start_monitor(machine_budget, driver, registry), share),
            device_names=[device_spec.name for device_spec in registry.machine.devices],
            max_queued=max_queued,
            scheduler=_InProcessScheduler(driver, backend),
        )

    def use(self, name: str, /, *others: str, **options: Unpack[LeaseOptions]) -> LeaseRequest:
        """Request one model, or several atomically. Enter the result with `with` or `async with` to get them."""
        names = (name, *others)
        for model_name in names:
            if not isinstance(model_name, str):
                raise TypeError(f"use takes the names passed to add, as in use('a', 'b'), not {type(model_name)}.")
        return LeaseRequest(self._scheduler, names, parse_lease_options(**options) if options else LeaseConfig())


class _InProcessPoolBackend:
    """The `PoolBackend` of a `Pool`. Jobs run on threads of this process."""

    job_timeout_options: frozenset[str] = frozenset()

    def __init__(self, backend: InProcessBackend, monitor: ResourceMonitor, share: GatewayShare | None) -> None:
        self._backend = backend
        self._monitor = monitor
        self._share = share

    def register_model(self, spec: ModelSpec) -> None:
        if spec.is_service and self._share:
            raise ValueError("A pool with gateway= cannot have a service, since it could never return its memory.")
        self._backend.register_model(spec)

    def unregister_model(self, name: str) -> None:
        self._backend.unregister_model(name)

    def release_model(self, source: ModelSource) -> None:
        self._backend.release_model(source)

    def run_job(self, job: JobSpec, lease: LeaseController) -> Any:
        return job.function(lease.model, *job.args)

    def abort_jobs(self) -> bool:
        return False  # a thread cannot be stopped

    def close(self) -> None:
        self._monitor.stop()
        if self._share:
            self._share.close()


class _InProcessScheduler(LocalScheduler):
    """Its leases give access to the model objects."""

    def __init__(self, driver: Driver, backend: InProcessBackend) -> None:
        super().__init__(driver)
        self._backend = backend

    def send(self, event: Event, /) -> None:
        if isinstance(event, RequestSubmitted):
            self.check_process()
            spec = event.request.spec
            # A model that is needed beside other models or memory cannot load alone to be measured.
            if len(spec.models) > 1 or spec.memory_bytes or get_current_lease():
                self._backend.assume_zero_size(spec.models)
            self._backend.refresh_oversized_models(spec.models, spec.memory_bytes)
        super().send(event)

    def get_model(self, request: Request) -> Any:
        model_replicas = request.get_lease().replicas[: len(request.spec.models)]
        models = tuple(map(self._backend.get_model_object, model_replicas))
        return models[0] if len(models) == 1 else models or None

    def record_use(self, request: Request, error: BaseException | None) -> None:
        if not self.is_inherited:
            self._backend.record_use(request.get_lease().replicas, error)


def _bind_reservation_factory(
    gateway: str | GatewayClient, budget: Size | Mapping[str, Size], device_name: str
) -> Callable[[], LeaseController]:
    from hotseat.client.gateway_client import GatewayClient, connect, create_pool_reservation  # imports aiohttp

    if not isinstance(gateway, str | GatewayClient):
        raise TypeError(f"gateway must be a URL or the result of hotseat.connect(), not {gateway!r}.")
    if budget == "auto" or isinstance(budget, Mapping):
        raise ValueError(f"With gateway=, budget must be the size to reserve, such as '8GiB', not {budget!r}.")
    client = connect(gateway) if isinstance(gateway, str) else gateway
    return partial(create_pool_reservation, client, parse_size(budget), device_name)


def _start_monitor(budget: MachineBudget, driver: Driver, registry: ModelRegistry[InProcessModel]) -> ResourceMonitor:
    """Track the memory that other programs use, if the budget depends on it."""
    # Weak references let a pool that was dropped without `close` be garbage-collected.
    monitor = ResourceMonitor(partial(_poll_machine, budget, weakref.ref(driver), weakref.ref(registry)))
    if budget.capacity.needs_polling:
        weakref.finalize(driver, monitor.stop)
        monitor.start()
    return monitor


def _poll_machine(
    budget: MachineBudget, driver_ref: weakref.ref[Driver], registry_ref: weakref.ref[ModelRegistry[InProcessModel]]
) -> float:
    if (driver := driver_ref()) and (registry := registry_ref()):
        measure_usage = partial(measure_process_usage, budget.capacity)
        if machine := budget.poll_machine(driver.get_status(), measure_usage):
            registry.set_machine(machine)
    return POLL_INTERVAL_S
