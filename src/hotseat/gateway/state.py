"""The state that all routes share, and the operations on it."""

import asyncio
import difflib
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from hotseat.backends.http import HttpClient
from hotseat.backends.server.backend import ServerBackend
from hotseat.config import ApiKeyPolicy, Config, ConfigSource
from hotseat.core import (
    Action,
    Event,
    Notice,
    NoticeKind,
    Replica,
    ReplicaLost,
    ReplicaState,
    Request,
    RequestReleased,
    RequestSpec,
    RequestState,
    RequestSubmitted,
    SchedulerState,
    ShutdownRequested,
    SpecsChanged,
    Transition,
    TransitionFinished,
    UnloadRequested,
    get_model_state_name,
    is_unload_complete,
)
from hotseat.engine import Driver
from hotseat.errors import Error
from hotseat.gateway.activity import RequestTracker
from hotseat.gateway.context_requests import ContextDemandTracker
from hotseat.gateway.errors import HttpError
from hotseat.gateway.log_store import LogStore
from hotseat.gateway.model_failure import ModelFailure, build_model_failure
from hotseat.status import StateName

log = logging.getLogger("hotseat")

type ResponseListener = Callable[[str, int], None]  # receives the model id ("" if there is none) and the HTTP status


class Gateway:
    def __init__(
        self, config: Config, config_source: ConfigSource, driver: Driver, backend: ServerBackend, logs: LogStore
    ) -> None:
        self.config = config
        self.config_source = config_source
        self.driver = driver
        self.backend = backend
        self.logs = logs
        self.is_shutting_down = False
        self.active_profile: str | None = None
        self.peer_clients: dict[str, HttpClient] = {}
        self.replicated_models: set[str] = set()  # those that may have several replicas
        self.model_urls: dict[str, str] = {}  # of each model's latest replica; its port may not be the configured one
        self.model_failures: dict[str, ModelFailure] = {}  # of those whose latest load failed, or whose server died
        self.requests = RequestTracker()
        self.model_state_changed = asyncio.Event()  # may be set spuriously
        self.in_flight_counts: Counter[str] = Counter()  # waiting and running requests, by `RouteTarget.id`
        self.context_demands = ContextDemandTracker(backend)
        self.waiting_count = 0
        self.buffered_body_bytes = 0
        self._response_listeners: list[ResponseListener] = []
        self._config_listeners: list[Callable[[Config], None]] = []
        self._preloads: dict[Request, list[str]] = {}  # each pending preload, and the models that follow it
        self._reload_lock = asyncio.Lock()
        self._background_tasks: set[asyncio.Task[None]] = set()
        driver.add_listener(self._track_models)

    @property
    def profile_pins(self) -> Mapping[str, str | None]:
        """The name overrides of the active profile. None hides a name."""
        return self.config.profiles[self.active_profile].pins if self.active_profile else {}

    def add_response_listener(self, listener: ResponseListener) -> None:
        self._response_listeners.append(listener)

    def add_config_listener(self, listener: Callable[[Config], None]) -> None:
        """Call `listener` with each configuration, as soon as it is in effect."""
        self._config_listeners.append(listener)

    def report_response(self, model_id: str, status: int) -> None:
        for listener in self._response_listeners:
            listener(model_id, status)

    async def apply_config(self, config: Config) -> None:
        await self.backend.configure(config)
        self.config = config
        self.logs.apply_config(config)
        for listener in self._config_listeners:
            listener(config)
        if self.active_profile not in config.profiles:
            self.active_profile = None
        self.model_state_changed.set()
        for http_client in self.peer_clients.values():
            http_client.close()
        self.peer_clients = {
            peer.id: HttpClient(peer.proxy_url, _build_auth_headers(peer.api_key)) for peer in config.peers.values()
        }
        log.setLevel(config.log_level.upper())
        for warning in config.warnings:
            log.warning("warning: %s", warning)

    async def reload_config(self) -> None:
        """Load and apply the configuration again. An invalid configuration changes nothing."""
        async with self._reload_lock:
            try:
                config = await asyncio.to_thread(self.config_source.load_config)
                if not self.is_shutting_down:
                    preloads = _list_new_preloads(self.config, config)
                    await self.apply_config(config)
                    log.info("reloaded the configuration")
                    self.preload_models(*preloads)
            except Error as error:
                log.error("kept the old configuration: %s", error)

    async def add_pulled_model(self, name: str) -> None:
        """Serve a model from the Hugging Face cache, also after later reloads. No configuration file is read."""
        async with self._reload_lock:
            source = replace(self.config_source, pulled_names=(name,))
            config = await asyncio.to_thread(source.add_pulled_models, replace(self.config, warnings=()))
            if config.warnings:
                raise HttpError(400, config.warnings[0], "pull_failed")
            self.check_not_shutting_down()
            await self.apply_config(config)
            self.config_source = replace(source, pulled_names=(*self.config_source.pulled_names, name))

    async def wait_for_reload(self) -> None:
        """Return once no reload is in progress. During one, the scheduler has the new models before `config` does."""
        async with self._reload_lock:
            pass

    def begin_shutdown(self) -> None:
        self.is_shutting_down = True
        self.model_state_changed.set()
        self.driver.send(ShutdownRequested())

    def check_not_shutting_down(self) -> None:
        if self.is_shutting_down:
            raise HttpError(503, "hotseat is shutting down.", "shutting_down")

    def preload_models(self, *model_ids: str) -> None:
        """Load the models sequentially, in the background."""
        if not model_ids:
            return

        def continue_when_done(request: Request) -> None:
            if request.on_update and request.state is not RequestState.WAITING:
                request.on_update = None
                if request.error:
                    log.warning("could not load %s: %s", request.spec.name, request.error)
                self.driver.send(RequestReleased(request))
                asyncio.get_running_loop().call_soon(self.preload_models, *self._preloads.pop(request))

        first_request = Request(RequestSpec(model_ids[:1]), continue_when_done)
        self._preloads[first_request] = list(model_ids[1:])
        self.driver.send(RequestSubmitted(first_request))
        continue_when_done(first_request)

    def cancel_preloads(self, model_id: str | None, error: Error) -> None:
        """Cancel the running and the future preloads of the model (for None, of every model)."""
        for request, next_ids in list(self._preloads.items()):
            next_ids[:] = [next_id for next_id in next_ids if model_id not in (None, next_id)]
            if model_id in (None, *request.spec.models):
                self.driver.send(RequestReleased(request, error))

    async def unload_model(self, model_id: str | None) -> None:
        """Unload the model (for None, every model) once its running requests have finished, and wait for that."""
        self.driver.send(UnloadRequested(model_id))
        await self.wait_until(partial(is_unload_complete, model=model_id))

    def get_model_state(self, model_id: str) -> StateName:
        return self.driver.query(partial(get_model_state_name, model=model_id))

    def find_ready_replica(self, model_id: str) -> Replica | None:
        """Return a replica that can respond now, without leasing it."""

        def find_replica(state: SchedulerState, _: float) -> Replica | None:
            replicas = state.models[model_id].replicas if model_id in state.models else ()
            return next(
                (replica for replica in replicas if replica.state is ReplicaState.READY and not replica.is_lost), None
            )

        return self.driver.query(find_replica)

    def build_unknown_model_error(self, name: str, key: ApiKeyPolicy) -> HttpError:
        name = name[:200]
        if key.models is not None:  # the same error whether or not the model exists
            cause = f"The API key {key.name!r} may not use a model named {name!r}."
            return HttpError(403, f"{cause} GET /v1/models lists its models.", "model_not_allowed")
        listed_ids = [model.id for model in self.config.models.values() if not model.listing.is_unlisted]
        if similar_names := difflib.get_close_matches(name, self.config.name_index.keys() - {name}):
            hint = f"Did you mean {' or '.join(map(repr, similar_names))}?"
        elif 0 < len(listed_ids) <= 5:
            hint = f"The models are {', '.join(map(repr, listed_ids))}."
        else:
            hint = "GET /v1/models lists the names."
        return HttpError(404, f"No model is named {name!r}. {hint}", "model_not_found")

    async def wait_until(self, condition: Callable[[SchedulerState, float], bool]) -> None:
        satisfied = asyncio.Event()
        self.driver.call_when(condition, satisfied.set)
        await satisfied.wait()

    def start_background_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task and keep a reference to it, because the event loop keeps only a weak one."""
        task = asyncio.create_task(coroutine)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        return task

    def _track_models(self, event: Event, actions: Sequence[Action]) -> None:
        for action in actions:
            if isinstance(action, Transition):
                self.model_state_changed.set()
            elif isinstance(action, Notice) and action.kind is NoticeKind.FAILURE:
                self.model_failures[action.model] = build_model_failure(self.config.redact_secrets(action.text))
            elif isinstance(action, Notice) and action.kind is NoticeKind.READY:
                self.model_failures.pop(action.model, None)
        # This runs twice per request, and `isinstance` is slower for a class with a metaclass.
        if type(event) is SpecsChanged:
            self.replicated_models.update(model.name for model in event.models if model.max_replicas > 1)
        elif type(event) is ReplicaLost and event.replica.is_lost:
            model_id = event.replica.model.name
            self.model_failures[model_id] = build_model_failure(str(event.error), self.logs.get_history(model_id))
        elif type(event) is TransitionFinished:
            self.model_state_changed.set()
            replica = event.replica
            if replica.state is ReplicaState.READY and replica.model.name in self.config.models:
                self.model_urls[replica.model.name] = self.backend.get_client(replica).url


def _list_new_preloads(previous: Config, config: Config) -> list[str]:
    """Omit the unchanged ones: loading them again would evict the models in use, or undo a user's unload."""
    previous_servers = {model_id: previous.models[model_id].server for model_id in previous.preload}
    return [model_id for model_id in config.preload if previous_servers.get(model_id) != config.models[model_id].server]


def _build_auth_headers(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}", "x-api-key": api_key} if api_key else {}
