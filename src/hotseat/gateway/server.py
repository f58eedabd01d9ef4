"""The gateway's entry point: start-up, signal handling and graceful shutdown."""

import asyncio
import gc
import ipaddress
import json
import logging
import shlex
import signal
import ssl
import sys
import time
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from msgspec import Struct

from hotseat.backends.server.backend import ServerBackend
from hotseat.backends.server.local_supervisor import LocalSupervisor
from hotseat.backends.server.supervisor import SupervisorFactory
from hotseat.config import Config, ConfigSource
from hotseat.config.redaction import SecretSet
from hotseat.core import MachineSpec, is_empty
from hotseat.engine import AsyncioRuntime, Driver, connect_backend
from hotseat.errors import Error
from hotseat.gateway.app import build_app, strip_path_prefix
from hotseat.gateway.config_watcher import ConfigWatcher
from hotseat.gateway.console import use_nonblocking_console
from hotseat.gateway.log_store import LogStore
from hotseat.gateway.route_kinds import may_serve_chat
from hotseat.gateway.state import Gateway
from hotseat.status import Status
from hotseat.units import format_budget

log = logging.getLogger("hotseat")
MAX_OPEN_FILES = 65_536
FLUSH_TIMEOUT_S = 5  # at shutdown, for clients to read responses that are already complete
MAX_HEADER_BYTES = 32 << 10  # browsers send the cookies of every local site to localhost
MAX_LOGGED_MODELS = 12
_CLIENT_ERRORS = (HttpProcessingError, web.RequestPayloadError, ConnectionError)


class GatewayOptions(Struct, frozen=True):
    host: str  # empty: every interface
    port: int
    tls_files: tuple[Path, Path] | None = None  # the certificate and its key
    should_watch_config: bool = False
    recording_path: Path | None = None
    path_prefix: str = ""  # with no leading or trailing slash


def run_server(
    source: ConfigSource, options: GatewayOptions, create_supervisor: SupervisorFactory = LocalSupervisor
) -> None:
    """Serve until SIGINT or SIGTERM."""
    watcher = ConfigWatcher(source.watched_paths) if options.should_watch_config else None
    config, secrets = source.load_config(), SecretSet()
    secrets.add_forms(config.secrets)
    with use_nonblocking_console(secrets):
        _run_event_loop(_serve_until_stopped(config, source, options, create_supervisor, secrets, watcher))


def _run_event_loop(coroutine: Coroutine[Any, Any, None]) -> None:
    if sys.platform == "win32":
        asyncio.run(coroutine)
    else:
        import resource

        import uvloop

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(MAX_OPEN_FILES, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, limit), hard_limit))
        uvloop.run(coroutine)


async def _serve_until_stopped(
    config: Config,
    source: ConfigSource,
    options: GatewayOptions,
    create_supervisor: SupervisorFactory,
    console_secrets: SecretSet,
    watcher: ConfigWatcher | None,
) -> None:
    logs = LogStore(config)
    log.addHandler(logs)
    logging.getLogger("aiohttp.server").addFilter(_is_server_error)
    logging.getLogger("aiohttp.websocket").setLevel(logging.ERROR)  # it quotes subprotocols, which may contain a key
    driver = Driver(MachineSpec(), AsyncioRuntime())
    backend = ServerBackend(driver, logs.add_model_output, create_supervisor)
    connect_backend(driver, backend)
    gateway = Gateway(config, source, driver, backend, logs)
    gateway.add_config_listener(lambda new_config: console_secrets.add_forms(new_config.secrets))
    stop_signals = _install_signal_handlers(gateway)
    runner = web.AppRunner(
        build_app(gateway),
        handler_cancellation=True,
        shutdown_timeout=0.5,
        access_log=None,
        read_bufsize=1 << 16,  # each concurrent upload may buffer twice this size
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )
    async with AsyncExitStack() as stack:
        if options.recording_path:
            from hotseat.simulator.recorder import Recorder

            stack.callback(Recorder(options.recording_path, driver).close)
        stack.push_async_callback(backend.close)
        await gateway.apply_config(config)
        await runner.setup()
        if options.path_prefix and runner.server:
            strip_path_prefix(runner.server, options.path_prefix)
        stack.push_async_callback(runner.cleanup)
        stack.callback(logs.close_streams)
        # Requests leave no reference cycles, and collecting at the default rate costs about 7% of the CPU time.
        gc.freeze()
        gc.set_threshold(20_000)
        await _start_listening(runner, options)
        _log_models_and_budget(config, driver.get_status())
        _log_context_lengths(config, backend)
        _log_startup_messages(config, options, *runner.addresses[0][:2])
        gateway.preload_models(*config.preload)
        if watcher:
            gateway.start_background_task(watcher.watch_files(gateway.reload_config))
        await stop_signals.get()
        # A second signal skips the drain.
        tasks = [asyncio.create_task(_drain_requests(gateway, runner)), asyncio.create_task(stop_signals.get())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()


def _install_signal_handlers(gateway: Gateway) -> asyncio.Queue[None]:
    """Reload on SIGHUP. Return a queue that receives one item per SIGINT or SIGTERM."""
    loop = asyncio.get_running_loop()
    stop_signals: asyncio.Queue[None] = asyncio.Queue()

    def install_handler(signal_number: int, callback: Callable[[], object]) -> None:
        signal.signal(signal_number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(callback))

    install_handler(signal.SIGINT, lambda: stop_signals.put_nowait(None))
    install_handler(signal.SIGTERM, lambda: stop_signals.put_nowait(None))
    if sys.platform != "win32":
        install_handler(signal.SIGHUP, lambda: gateway.start_background_task(gateway.reload_config()))
    return stop_signals


async def _start_listening(runner: web.AppRunner, options: GatewayOptions) -> None:
    ssl_context = _create_ssl_context(*options.tls_files) if options.tls_files else None
    try:
        await web.TCPSite(runner, options.host or None, options.port, ssl_context=ssl_context, backlog=4096).start()
    except OSError as error:
        remedy = "Choose another address with --listen HOST:PORT."
        raise Error(f"Cannot listen on {options.host}:{options.port}: {error.strerror}. {remedy}") from None


def _create_ssl_context(certificate_path: Path, key_path: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(certificate_path, key_path)
    except OSError as error:
        raise Error(f"Cannot use {certificate_path} and {key_path} for TLS: {error}. Both must be PEM.") from None
    return context


def _log_models_and_budget(config: Config, status: Status) -> None:
    for report in config.store_reports:
        log.info("%s", report)
    if sizes := {device.name: device.capacity_bytes for device in status.devices if device.capacity_bytes is not None}:
        log.info("budget: %s", format_budget(sizes))


def _log_context_lengths(config: Config, backend: ServerBackend) -> None:
    model_ids = [model_id for model_id in config.models if backend.get_context_sizes(model_id)][:MAX_LOGGED_MODELS]
    if lengths := [f"{backend.get_context_length(model_id)} for {model_id}" for model_id in model_ids]:
        log.info("initial context, in tokens: %s", ", ".join(lengths))


def _log_startup_messages(config: Config, options: GatewayOptions, host: str, port: int) -> None:
    address = ipaddress.ip_address(host)
    url_host = "localhost" if address.is_unspecified else f"[{host}]" if address.version == 6 else host
    url = f"{'https' if options.tls_files else 'http'}://{url_host}:{port}"
    names = list(config.models) or list(config.name_index)
    summary = ", ".join(names[:MAX_LOGGED_MODELS]) or "no models"
    if len(names) > MAX_LOGGED_MODELS:
        summary += f" and {len(names) - MAX_LOGGED_MODELS} more"
    log.info("serving %s at %s, with a dashboard at %s/ui", summary, url, url)
    if chat_name := next((name for name in names if may_serve_chat(config.name_index[name])), None):
        body = json.dumps({"model": chat_name, "messages": [{"role": "user", "content": "Hello"}]}, ensure_ascii=False)
        auth = ' -H "Authorization: Bearer $HOTSEAT_API_KEY"' if config.api_keys else ""
        log.info(
            "try: curl %s/v1/chat/completions%s -H 'Content-Type: application/json' -d %s", url, auth, shlex.quote(body)
        )
    if not address.is_loopback and not config.api_keys:
        log.warning("warning: anyone who can reach this machine can use the models. Set apiKeys, or pass --api-key.")


async def _drain_requests(gateway: Gateway, runner: web.AppRunner) -> None:
    gateway.begin_shutdown()
    if gateway.driver.get_status().leases:
        log.info("stopping once running requests have finished; signal again to stop at once")
    await gateway.wait_until(is_empty)
    assert runner.server
    flush_deadline_s = time.monotonic() + FLUSH_TIMEOUT_S
    # Requests to peers hold no lease, so they may still be in flight.
    while gateway.in_flight_counts.total() or (time.monotonic() < flush_deadline_s and _has_unsent_data(runner.server)):
        await asyncio.sleep(0.05)


def _has_unsent_data(server: web.Server) -> bool:
    return any(client.transport and client.transport.get_write_buffer_size() for client in server.connections)


def _is_server_error(record: logging.LogRecord) -> bool:
    """Filter out malformed requests: they get status 400, and their traceback would quote API keys and prompts."""
    return not (record.exc_info and isinstance(record.exc_info[1], _CLIENT_ERRORS))
