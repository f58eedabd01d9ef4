"""The configuration that every file format and command line is parsed into. "No limit" is None, never zero.

These are internal names. The parsers read the released config keys, and export.py writes the released JSON fields.
"""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from hotseat.config.redaction import redact_text
from hotseat.core import ColocationRules
from hotseat.units import Budget

PORT_PLACEHOLDER = "${PORT}"
PID_PLACEHOLDER = "${PID}"
DEFAULT_START_PORT = 5800

SelectorStrategy = Literal["pin", "warm", "spillover"]
PullPolicy = Literal["local", "all", "none"]  # the clients that may download models through the gateway
LogLevel = Literal["debug", "info", "warn", "error"]
LogStreams = Literal["proxy", "upstream", "both", "none"]


class HttpCall(Struct, frozen=True):
    """One HTTP request to a model's server."""

    path: str
    method: str = "POST"
    body: Any = None  # sent as JSON


class BusyProbeConfig(Struct, frozen=True):
    """The server is busy while any of `fields` in the JSON at `path` is true, non-zero or non-empty."""

    path: str
    fields: tuple[str, ...] = ()  # dotted paths; empty: the whole response


class ServerConfig(Struct, frozen=True):
    """How to run a model's server. `${PORT}` is not substituted, so equality does not depend on the assigned port."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = {}  # added to the inherited environment
    stop_argv: tuple[str, ...] = ()  # may contain ${PID}
    proxy_url: str = f"http://127.0.0.1:{PORT_PLACEHOLDER}"
    health_endpoint: str | None = "/health"
    health_timeout_s: float = 120
    unload_timeout_s: float = 10
    sleep: str | tuple[HttpCall, ...] = ()  # the calls that offload it, or a preset, which also defines the wake calls
    wake_calls: tuple[HttpCall, ...] = ()
    busy_probe: BusyProbeConfig | str | None = None  # a string is a preset
    uses_cuda_checkpoint: bool | None = None  # None: enabled if there is a budget and no `stop_argv`
    saves_slots: bool = False
    starts_warm: bool | None = None  # from a fork server; None: as its engine's adapter says
    is_private: bool = False  # hotseat wrote `argv`, and starts it with an API key that only the gateway has

    @property
    def has_port_placeholder(self) -> bool:
        return any(PORT_PLACEHOLDER in argument for argument in self.argv)

    def bind_port(self, port: int) -> "ServerConfig":
        """Return a copy with `port` substituted for `${PORT}`."""

        def substitute_port(text: str) -> str:
            return text.replace(PORT_PLACEHOLDER, str(port))

        return replace(
            self,
            argv=tuple(map(substitute_port, self.argv)),
            env={name: substitute_port(value) for name, value in self.env.items()},
            stop_argv=tuple(map(substitute_port, self.stop_argv)),
            proxy_url=substitute_port(self.proxy_url),
            health_endpoint=self.health_endpoint and substitute_port(self.health_endpoint),
        )


class RequestFilters(Struct, frozen=True):
    """Edits to a JSON request body, applied in field order. Keys are dotted paths, and none is `model`."""

    strip_keys: tuple[str, ...] = ()
    overrides: Mapping[str, Any] = {}
    overrides_by_name: Mapping[str, Mapping[str, Any]] = {}  # by the model name in the request
    system_prompt: str = ""  # for a chat request that has none
    initial_messages: tuple[Mapping[str, str], ...] = ()  # inserted after a chat request's system prompt

    @property
    def adds_messages(self) -> bool:
        return bool(self.system_prompt or self.initial_messages)

    def __bool__(self) -> bool:
        return bool(self.strip_keys or self.overrides or self.overrides_by_name or self.adds_messages)


class UpstreamTimeouts(Struct, frozen=True):
    connect_s: float | None = 30
    response_header_s: float | None = None


class ModelCapabilities(Struct, frozen=True):
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    supports_tools: bool = False
    is_reranker: bool = False
    context_length: int | None = None


class ModelListing(Struct, frozen=True):
    """How a model or a selector appears in model lists."""

    name: str = ""
    description: str = ""
    is_unlisted: bool = False
    metadata: Mapping[str, Any] = {}
    tags: tuple[str, ...] = ()
    capabilities: ModelCapabilities = ModelCapabilities()
    parameters: Mapping[str, Any] = {}  # those of its Ollama Modelfile


class ModelConfig(Struct, frozen=True):
    id: str
    server: ServerConfig  # the only field whose change requires a restart
    port: int | None = None  # the preferred value of ${PORT}; it changes as other models are added and removed

    memory_bytes: int | None = None  # a lower bound, summed over its devices
    ram_bytes: int | None = None
    devices: tuple[str, ...] = ()
    device_count: int = 1
    max_replicas: int | None = None  # None: as many as idle devices allow
    slots: int | None = None
    priority: int = 0
    starvation_timeout_s: float | None = None
    ttl_s: float | None = None
    eviction_cost_factor: float = 1.0

    aliases: tuple[str, ...] = ()
    upstream_model_name: str | None = None
    served_kinds: tuple[str, ...] = ()  # values of `discovery.ModelKind`, the main one first; empty: unknown
    filters: RequestFilters = RequestFilters()
    timeouts: UpstreamTimeouts = UpstreamTimeouts()
    concurrency_limit: int | None = None  # waiting plus running requests; further ones are rejected
    drain_timeout_s: float = 0  # how long a response is still read after its client has disconnected
    sends_loading_state: bool = False
    ignores_websockets: bool = False
    listing: ModelListing = ModelListing()

    @property
    def bound_server(self) -> ServerConfig:
        """`server` with `port` substituted, for display."""
        return self.server.bind_port(self.port) if self.port else self.server


class PeerConfig(Struct, frozen=True):
    """A remote server, whose models are exposed as `id/model`."""

    id: str
    proxy_url: str
    models: tuple[str, ...]
    api_key: str | None = None
    filters: RequestFilters = RequestFilters()
    timeouts: UpstreamTimeouts = UpstreamTimeouts(response_header_s=60)
    forwarded_headers: tuple[str, ...] = ()  # the lowercase names of the client's credentials that it receives


class PeerModel(Struct, frozen=True):
    peer: PeerConfig
    model: str  # the model's name on the peer


class SelectorConfig(Struct, frozen=True):
    """A name that resolves to one of `targets`, selected for each request."""

    id: str
    strategy: SelectorStrategy
    targets: tuple[str, ...]  # keys of `Config.name_index`, none of them a selector
    spillover_threshold: int = 1
    listing: ModelListing = ModelListing()


class ProfileConfig(Struct, frozen=True):
    pins: Mapping[str, str | None]  # from a requested name to a key of `Config.name_index`; None hides the name
    description: str = ""


class CorsConfig(Struct, frozen=True):
    allowed_origins: tuple[str, ...] = ()  # in addition to local origins; `*` is a wildcard
    allows_credentials: bool = False
    allowed_methods: tuple[str, ...] = ()  # empty: any requested method
    allowed_headers: tuple[str, ...] = ()  # empty: any requested header
    exposed_headers: tuple[str, ...] = ()
    max_age_s: int | None = None
    allows_private_network: bool = False


class GatewayLimits(Struct, frozen=True):
    max_body_bytes: int = 256 << 20  # for one request
    max_buffered_bytes: int = 4 << 30  # for the bodies of all requests together, most of them spooled to files
    max_queue_length: int = 10_000
    stall_timeout_s: float = 60  # for a client that does not read, while other requests are starving
    silence_timeout_s: float | None = None  # for a healthy server that sends nothing, while other requests are starving


class ApiKeyPolicy(Struct, frozen=True):
    """What the holder of an API key may do. The default is that of a gateway without keys."""

    name: str = ""
    owner: str = ""  # keys with the same owner share their requests. Unlike a default name, it survives reordering
    is_restricted: bool = False  # it sees only its own requests, and cannot manage the gateway
    priority: int | None = None  # of its requests; None: that of the model
    models: tuple[str, ...] | None = None  # the names that it may use; None: all


class Config(Struct, frozen=True):
    models: Mapping[str, ModelConfig] = {}
    peers: Mapping[str, PeerConfig] = {}
    selectors: Mapping[str, SelectorConfig] = {}
    profiles: Mapping[str, ProfileConfig] = {}
    name_index: Mapping[str, ModelConfig | PeerModel | SelectorConfig] = {}  # every name that a request may use

    budget: Budget | None = None
    ram_budget_bytes: int | None = None  # None: the machine's RAM
    colocation_rules: ColocationRules | None = None
    max_models: int | None = None
    starvation_timeout_s: float | None = None
    preload: tuple[str, ...] = ()  # model ids
    autoload: bool = True  # False: only an explicit load starts a model

    api_keys: tuple[str, ...] = ()
    key_policies: Mapping[str, ApiKeyPolicy] = {}  # for each of `api_keys`
    pull_policy: PullPolicy = "local"
    allowed_hosts: tuple[str, ...] = ()
    cors: CorsConfig = CorsConfig()
    limits: GatewayLimits = GatewayLimits()
    ignored_path_patterns: tuple[str, ...] = (r".*\.(js|json|css|png|gif|jpg|jpeg|ico|txt)$",)  # for `re.search`
    lists_aliases: bool = False
    log_level: LogLevel = "info"
    log_to_stdout: LogStreams = "proxy"

    store_reports: tuple[str, ...] = ()  # what each store of models contains, if the stores were searched
    warnings: tuple[str, ...] = ()  # shown once each time the configuration is loaded
    secrets: tuple[str, ...] = ()  # with their encoded forms, longest first

    def redact_secrets(self, text: str) -> str:
        """Return `text` with this configuration's keys and tokens replaced by `***`."""
        return redact_text(text, self.secrets)
