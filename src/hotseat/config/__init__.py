"""Parses llama-swap's YAML, llama.cpp's router options and model arguments into one `Config`."""

from hotseat.config.engine_support import EngineSupport
from hotseat.config.errors import ConfigError
from hotseat.config.schema import (
    PID_PLACEHOLDER,
    PORT_PLACEHOLDER,
    ApiKeyPolicy,
    BusyProbeConfig,
    Config,
    CorsConfig,
    GatewayLimits,
    HttpCall,
    ModelCapabilities,
    ModelConfig,
    ModelListing,
    PeerConfig,
    PeerModel,
    ProfileConfig,
    RequestFilters,
    SelectorConfig,
    ServerConfig,
    UpstreamTimeouts,
)
from hotseat.config.source import ConfigSource

__all__ = [
    "PID_PLACEHOLDER",
    "PORT_PLACEHOLDER",
    "ApiKeyPolicy",
    "BusyProbeConfig",
    "Config",
    "ConfigError",
    "ConfigSource",
    "CorsConfig",
    "EngineSupport",
    "GatewayLimits",
    "HttpCall",
    "ModelCapabilities",
    "ModelConfig",
    "ModelListing",
    "PeerConfig",
    "PeerModel",
    "ProfileConfig",
    "RequestFilters",
    "SelectorConfig",
    "ServerConfig",
    "UpstreamTimeouts",
]
