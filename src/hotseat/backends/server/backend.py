"""The server backend: runs the core's transitions on a supervisor, and feeds measurements back into the specs."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from hotseat.backends.http import BodyPart, HttpClient, HttpResponse
from hotseat.backends.server.adapters import ContextSizes
from hotseat.backends.server.busy_probe import BackgroundWorkTracker
from hotseat.backends.server.context_sizing import ContextDemand, ContextSizer
from hotseat.backends.server.conversation_log import ConversationLog
from hotseat.backends.server.delegated_servers import DeviceOccupied
from hotseat.backends.server.host_caches import HostCacheRegistry
from hotseat.backends.server.local_supervisor import LocalSupervisor
from hotseat.backends.server.machine import build_machine_spec, find_port_resources, validate_devices
from hotseat.backends.server.messages import LaunchRequest, ServerInspection, StartedServer
from hotseat.backends.server.planning import CapacityPlan
from hotseat.backends.server.server_model import ServerModel
from hotseat.backends.server.supervisor import SupervisorCallbacks, SupervisorFactory
from hotseat.backends.server.swap_timer import SwapPhase, SwapTimer
from hotseat.backends.server.threads import run_in_thread
from hotseat.config import Config, ConfigError, ModelConfig, ServerConfig
from hotseat.core import (
    Action,
    Event,
    MachineSpec,
    Replica,
    ReplicaLost,
    Request,
    RequestReleased,
    RequestState,
    RequestSubmitted,
    ShutdownRequested,
    get_learned_stats,
    get_reserved_bytes,
    rank_models_by_cost,
)
from hotseat.engine import Driver, ModelRegistry
from hotseat.errors import LoadFailed, OutOfMemory, WorkerLost
from hotseat.memory import POLL_INTERVAL_S, ResourceMonitor
from hotseat.memory.profile_store import MemoryProfile, ProfileStore
from hotseat.units import format_size

log = logging.getLogger("hotseat")

ACTIVE_POLL_INTERVAL_S = 0.5  # while a replica is in use or in transition
SAVE_INTERVAL_S = 10


class ServerBackend:
    """Implements `engine.Backend`. Construct and use it on one running event loop."""

    def __init__(
        self,
        driver: Driver,
        on_output: Callable[[str, int, bytes], None],
        create_supervisor: SupervisorFactory = LocalSupervisor,
    ) -> None:
        self.swap_timer = SwapTimer()
        self._driver = driver
        self._conversation_log = ConversationLog()
        self._config = Config()
        self._port_resources: dict[str, str] = {}
        self._registry = ModelRegistry[ServerModel](driver)
        self._host_caches = HostCacheRegistry(driver)
        self._profile_store = ProfileStore()
        self._saved_at_s = time.monotonic()
        self._models_by_replica: dict[Replica, ServerModel] = {}
        self._clients: dict[Replica, HttpClient] = {}
        self._used_replicas: set[Replica] = set()  # since they were last measured
        self._prefetch_tasks: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_configuring = False
        self._is_shutting_down = False
        self._monitor = ResourceMonitor.from_coroutine(self._poll_resources, ACTIVE_POLL_INTERVAL_S)
        self._supervisor = create_supervisor(
            SupervisorCallbacks(on_output, self._handle_server_lost, self._handle_capacity_changed, self._host_caches)
        )
        self._work_tracker = BackgroundWorkTracker(driver, self._supervisor, self._start_task, self._release_request)
        self._is_configured = False
        driver.add_listener(self._handle_event)
        self._monitor.start()

    async def configure(self, config: Config) -> None:
        """Publish the machine and the models, at startup and on each reload.

        It does not suspend after publishing, so the caller can switch to `config` in the same step of the event loop.
        """
        if config.budget is not None:
            for warning in await run_in_thread(lambda: CapacityPlan(config).list_warnings()):
                log.warning("warning: %s", warning)
        self._is_configuring = True
        try:
            await self._configure_supervisor(config)
            inspections = await self._supervisor.inspect_servers([model.server for model in config.models.values()])
        finally:
            self._is_configuring = False
        self._copy_learned_stats()
        self._work_tracker.limits = config.limits
        self._config, self._port_resources = config, find_port_resources(config.models.values())
        machine = self._build_machine_spec()
        models = list(map(partial(self._reconcile_model, machine), config.models.values(), inspections))
        self._registry.replace_all(models, machine)
        self._host_caches.remove_unused_caches(config.models)
        self._is_configured = True
        self._monitor.wake()

    def get_client(self, replica: Replica) -> HttpClient:
        return self._clients[replica]

    def get_configured_server(self, replica: Replica) -> ServerConfig:
        """Return the replica's server as the configuration had it, without a chosen context length."""
        return self._models_by_replica[replica].config.server

    async def is_healthy(self, replica: Replica) -> bool:
        return await self._supervisor.is_healthy(replica.id)

    def get_reservable_devices(self, client_address: str) -> tuple[str, ...]:
        return self._supervisor.get_reservable_devices(client_address)

    def get_device_environment(self, devices: tuple[str, ...]) -> dict[str, str]:
        return self._supervisor.get_device_environment(devices)

    async def describe_occupant(self, devices: tuple[str, ...]) -> str:
        return await self._supervisor.describe_occupant(devices)

    def record_response(self, request: Request, path: str, body: Sequence[BodyPart], response: HttpResponse) -> None:
        """Record a response to a granted request, for the swap timer and the prompt cache."""
        model = request.get_lease().replicas[0].model
        if request.caused_load and response.body_started_at_s:
            self.swap_timer.record_response(model.name, request.arrived_at_s, response.body_started_at_s)
        if model.backend_config.saves_slots and response.status == 200:
            self._conversation_log.record_request(model.name, path, body, b"".join(response.last_chunks))

    def release_lease(self, request: Request) -> None:
        """Release a granted request. Background work that it started keeps the replica leased."""
        replicas = request.lease.replicas if request.lease else ()
        if replicas and (server := replicas[0].model.backend_config) and server.busy_probe:
            self._start_task(self._work_tracker.release_after_probe(request, replicas[0]))
        else:
            self._release_request(request)

    async def close(self) -> None:
        self._monitor.stop()
        for task in self._tasks:
            task.cancel()
        await self._supervisor.close()
        await self._save_profiles()

    def get_physical_bytes(self) -> int | None:
        """Return the memory of all GPUs together, or the RAM if that is the device. None: unknown."""
        models = filter(None, map(self._registry.get_model, self._config.models))
        return next((model.inspection.physical_bytes for model in models), None)

    # Context lengths.

    def get_context_length(self, model_id: str) -> int | None:
        """Return the number of tokens that one request has now, or will have after the next load. Thread-safe."""
        model = self._registry.get_model(model_id)
        return (
            model.context_length or model.reported_context_length or model.inspection.context_length if model else None
        )

    def get_replica_context_length(self, replica: Replica) -> int | None:
        """Return None unless hotseat chose it."""
        return self._models_by_replica[replica].context_length

    def get_context_sizes(self, model_id: str) -> ContextSizes | None:
        """Return None unless hotseat chooses the model's context length."""
        model = self._registry.get_model(model_id)
        return model.inspection.context_sizes if model and model.context_length else None

    def find_max_context_length(self, model_id: str) -> int | None:
        """Return the longest context that a request can get through a restart. None: hotseat does not choose it."""
        model = self._registry.get_model(model_id)
        if not (model and model.context_length):
            return None
        return max(model.context_length, self._create_context_sizer(model).find_max_length())

    def check_context_length(self, model_id: str, required_length: int) -> None:
        """Raise `ContextUnavailable` unless `resize_context` can provide `required_length`."""
        model = self._registry.get_model(model_id)
        if model and model.context_length and required_length > model.context_length:
            self._create_context_sizer(model).check_length(model_id, model.context_length, required_length)

    def resize_context(self, model_id: str, demand: ContextDemand) -> None:
        """Choose the context length for `demand`, which covers all the model's requests.

        It shrinks only while the model has no replica. If it grows, the replicas drain, and are started again.
        """
        model = self._registry.get_model(model_id)
        if not (model and (length := model.context_length)):
            return
        has_replica = any(other.name == model_id for other in self._models_by_replica.values())
        if has_replica and max(demand) <= length:
            return
        sizer = self._create_context_sizer(model)
        length = length if has_replica else sizer.choose_initial_length(model.get_default_context_length())
        if (length := sizer.choose_length(length, demand)) != model.context_length:
            if has_replica:
                log.info("restarting %s, since its requests need a context of about %d tokens", model_id, max(demand))
            self._copy_learned_stats()
            self._registry.register(self._create_model(model.config, model.inspection, length))

    def _create_context_sizer(self, model: ServerModel) -> ContextSizer:
        return model.create_context_sizer(self._registry.machine, self._driver.query(get_reserved_bytes))

    # Transitions.

    async def load(self, replica: Replica) -> None:
        if replica.model.is_cache:
            return  # its owner fills it
        name, server = replica.model.name, replica.model.backend_config
        model = self._registry.get_model(name)
        if not model or model.server != server:
            raise LoadFailed(f"The settings of model {name!r} changed as it was about to start.")
        self._models_by_replica[replica] = model
        self._monitor.wake()
        if prefetch_task := self._prefetch_tasks.pop(name, None):
            prefetch_task.cancel()
        devices = tuple(device.name for device in replica.placement)
        request = LaunchRequest(name, server, model.config.port, devices, model.is_size_reserved(replica.model))
        if model.context_length:
            message = "%s gets a context of %d tokens, and up to %d on request"
            log.info(message, name, model.context_length, self.find_max_context_length(name))
        try:
            with self.swap_timer.measure_load(name, SwapPhase.RESTORE) as durations_s:
                started = await self._supervisor.start_server(replica.id, request)
                durations_s.update(started.phase_durations_s)
        except (LoadFailed, OutOfMemory) as error:
            error_type = LoadFailed if isinstance(error, LoadFailed) else OutOfMemory
            raise error_type(self._config.redact_secrets(str(error))) from None
        self._clients[replica] = HttpClient(started.url, started.headers)
        # Its files may have changed since it was configured.
        inspection = started.inspection
        if model.context_length:
            (inspection,) = await self._supervisor.inspect_servers([model.config.server])
        with self._registry.update(model):
            model.inspection, model.reported_context_length = inspection, started.context_length
            self._select_profile(model, started)
            model.record_load(started.usage)

    def _select_profile(self, model: ServerModel, started: StartedServer) -> None:
        """Use the stored profile, or after a constrained load one that lasts only until the server stops."""
        model.profile = self._profile_store.get_profile(model.profile_key)
        if not model.is_load_constrained(started):
            return
        if model.expected_bytes:
            log.warning(
                "%s took %s of the %s that it needs, since its GPU had no more. It probably runs with a shorter "
                "context or with layers on the CPU.",
                model.name,
                format_size(started.usage.device_bytes or 0),
                format_size(model.expected_bytes),
            )
        model.profile = MemoryProfile(is_measured_after_use=True, learned_stats=model.profile.learned_stats)

    async def offload(self, replica: Replica) -> None:
        with self.swap_timer.measure_eviction(replica.model.name, SwapPhase.OFFLOAD):
            await self._prepare_eviction(replica)
            with self._disable_offloading_on_failure(replica) as model:
                model.record_offload(replica.tier, await self._supervisor.offload_server(replica.id, replica.tier))

    async def restore(self, replica: Replica) -> None:
        with (
            self.swap_timer.measure_load(replica.model.name, SwapPhase.RESTORE),
            self._disable_offloading_on_failure(replica) as model,
        ):
            model.record_usage(await self._supervisor.restore_server(replica.id), is_after_use=False)

    async def unload(self, replica: Replica) -> None:
        if replica.model.is_cache:
            await self._host_caches.unload_cache(replica)
        if not (model := self._models_by_replica.get(replica)):
            return
        with self.swap_timer.measure_eviction(model.name, SwapPhase.SAVE) as durations_s:
            await self._prepare_eviction(replica)
            if client := self._clients.get(replica):
                client.close()
            may_restart = not self._is_shutting_down and self._registry.is_registered(model)
            conversations = self._conversation_log.record_eviction(model.name)
            durations_s.update(await self._supervisor.stop_server(replica.id, may_restart, conversations))
        del self._models_by_replica[replica]
        self._work_tracker.forget_replica(replica)
        self._clients.pop(replica, None)
        with self._registry.update(model):
            model.current_bytes = 0
            if model not in self._models_by_replica.values():
                model.profile, model.reported_context_length = self._profile_store.get_profile(model.profile_key), None

    async def _prepare_eviction(self, replica: Replica) -> None:
        """Raise `ReplicaBusy` if it has background work. Otherwise take a last measurement."""
        await self._work_tracker.raise_if_busy(replica)
        if replica in self._used_replicas and (usage := await self._supervisor.measure_server(replica.id)):
            model = self._models_by_replica[replica]
            model.record_usage(usage, self._is_usage_representative(model))

    @contextmanager
    def _disable_offloading_on_failure(self, replica: Replica) -> Iterator[ServerModel]:
        model = self._models_by_replica[replica]
        try:
            yield model
        except LoadFailed as error:
            model.has_offload_failed |= not isinstance(error, DeviceOccupied)
            raise
        finally:
            self._registry.publish([model])

    # Configuration.

    async def _configure_supervisor(self, config: Config) -> None:
        await self._supervisor.configure(config.budget, config.ram_budget_bytes, config.api_keys)
        try:
            validate_devices(config.models.values(), self._supervisor.get_capacity(), self._models_by_replica)
        except ConfigError:
            previous = self._config
            await self._supervisor.configure(previous.budget, previous.ram_budget_bytes, previous.api_keys)
            raise

    def _reconcile_model(self, machine: MachineSpec, config: ModelConfig, inspection: ServerInspection) -> ServerModel:
        """Return the model for `config`. One that has a replica keeps its measurements, unless its server changed."""
        model, budget = self._registry.get_model(config.id), self._config.budget
        if not model or model.config.server != config.server or model not in self._models_by_replica.values():
            previous_length = model.context_length if model and model.config.server == config.server else None
            model = self._create_model(config, inspection, previous_length if inspection.context_sizes else None)
            if inspection.context_sizes and not model.context_length:
                length = model.create_context_sizer(machine, {}).choose_initial_length(
                    model.get_default_context_length()
                )
                model = self._create_model(config, inspection, length)
        elif model.inspection.fingerprint == inspection.fingerprint:
            model.inspection = inspection
        model.config, model.budget, model.port_resource = config, budget, self._port_resources.get(config.id)
        return model

    def _create_model(
        self, config: ModelConfig, inspection: ServerInspection, context_length: int | None
    ) -> ServerModel:
        port_resource = self._port_resources.get(config.id)
        model = ServerModel(config, self._config.budget, inspection, MemoryProfile(), port_resource, context_length)
        model.profile = self._profile_store.get_profile(model.profile_key)
        return model

    def _build_machine_spec(self) -> MachineSpec:
        return build_machine_spec(self._config, self._supervisor.get_capacity(), self._port_resources.values())

    # Measurement.

    async def _poll_resources(self) -> float | None:
        """Return the delay until the next poll, or None if there is nothing to measure."""
        if not self._is_configured:
            return None
        await self._start_task(self._measure_replicas())
        if self._prefetch_tasks:
            for name in self._prefetch_tasks.keys() - self._driver.query(rank_models_by_cost):
                self._prefetch_tasks.pop(name).cancel()
        is_idle = not (self._models_by_replica or self._supervisor.get_capacity().needs_polling)
        if is_idle or time.monotonic() > self._saved_at_s + SAVE_INTERVAL_S:
            await self._save_profiles()
        if is_idle:
            return None
        is_active = any(replica.leases or replica.is_in_transition for replica in self._models_by_replica)
        return ACTIVE_POLL_INTERVAL_S if is_active or self._used_replicas else POLL_INTERVAL_S

    async def _measure_replicas(self) -> None:
        used_replicas, self._used_replicas = self._used_replicas, set()
        activity_levels = {
            replica.id: 2 if replica.leases else int(replica in used_replicas) for replica in self._models_by_replica
        }
        usages = await self._supervisor.poll_usage(activity_levels, self._driver.query(get_reserved_bytes))
        measured = {replica: model for replica, model in self._models_by_replica.items() if replica.id in usages}
        with self._registry.update(*measured.values()):
            for replica, model in measured.items():
                model.record_usage(
                    usages[replica.id], replica in used_replicas and self._is_usage_representative(model)
                )
            if not self._is_configuring:  # otherwise the capacity may belong to a budget that will be rejected
                self._registry.set_machine(self._build_machine_spec())

    def _is_usage_representative(self, model: ServerModel) -> bool:
        """Return whether a measurement after a request shows the model's working size."""
        return not model.allocates_per_job or self._work_tracker.has_finished_work(model.name)

    async def _save_profiles(self) -> None:
        self._saved_at_s = time.monotonic()
        self._copy_learned_stats()
        await run_in_thread(self._profile_store.save_profiles)

    def _copy_learned_stats(self) -> None:
        for name, stats in self._driver.query(get_learned_stats).items():
            if model := self._registry.get_model(name):
                model.profile.learned_stats = stats

    # Events.

    def _release_request(self, request: Request) -> None:
        if request.lease:
            self._used_replicas.update(request.lease.replicas)
        self._driver.send(RequestReleased(request))

    def _handle_event(self, event: Event, actions: Sequence[Action]) -> None:
        if isinstance(event, RequestSubmitted) and event.request.state is RequestState.WAITING:
            for name in event.request.spec.models:
                model = self._registry.get_model(name)
                if model and name not in self._prefetch_tasks and model not in self._models_by_replica.values():
                    self._prefetch_tasks[name] = self._start_task(
                        self._supervisor.prepare_start(LaunchRequest(name, model.server))
                    )
        elif isinstance(event, ShutdownRequested):
            self._is_shutting_down = True

    def _handle_server_lost(self, replica_id: int, reason: str) -> None:
        if replica := next((replica for replica in self._models_by_replica if replica.id == replica_id), None):
            self._driver.send(ReplicaLost(replica, WorkerLost(self._config.redact_secrets(reason))))

    def _handle_capacity_changed(self) -> None:
        self._registry.set_machine(self._build_machine_spec())
        self._monitor.wake()

    def _start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that `close` cancels."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
